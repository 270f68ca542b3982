"""The softmax of a formula, along the inner axis of a loop. Tiles must hold whole rows.

Three rows are under way, each in another pass, so that none waits for its own maximum or sum.
Between the passes they lie in scratch, aligned and filled up to whole vectors with minus infinity.
"""

import math
import operator
from collections.abc import Iterator

from legato.runtime.codegen import Kernel, Pointer, Value, cpu, elementary, minimum, where
from legato.runtime.kernels.loop import ADJACENT, LoopSpec, LoopWriter, Point
from legato.runtime.sizes import Size, round_up

_HELD = 4  # rows in scratch: a power of two
_AHEAD = 2  # rows: a mask or a bias often comes from beyond the core's own cache
_SUMMED = 64  # vectors: long sums are taken in blocks, which keeps their rounding error small


def scratch_size(row: Size, dtype: str) -> Size:
    """In elements."""
    return round_up(row, cpu.lanes(dtype)) * _HELD


def softmax(k: Kernel, spec: LoopSpec) -> None:
    """Its arguments are those of `loop`, and then the scratch."""
    _SoftmaxWriter(k, spec).write()


def _greater(a: Value, b: Value) -> Value:
    """It may drop a NaN, which spoils its row's sum anyway."""
    return where(a > b, a, b)


class _SoftmaxWriter(LoopWriter):
    def __init__(self, k: Kernel, spec: LoopSpec) -> None:
        super().__init__(k, spec)
        self.scratch, self.lanes = k.pointer(self.dtype), cpu.lanes(self.dtype)
        self.pitch = (self.inner + self.lanes - 1) & -self.lanes

    def do_rows(self, starts: list[Pointer], i: Value, end: Value, *columns: Value) -> None:
        k, figures = self.k, self.k.array(self.dtype, _HELD)

        def held(n: Value) -> tuple[Pointer, Pointer]:
            slot = n & (_HELD - 1)
            return self.scratch + slot * self.pitch, figures + slot

        for n in k.range(i, end + 2):
            with k.when(n < end):
                row, figure = held(n)
                figure[0] = self._evaluate(self.row(starts, n), row)
            with k.when((n > i) & (n <= end)):
                row, figure = held(n - 1)
                figure[0] = self._exponentiate(row, figure[0])
            with k.when(n > i + 1):
                row, figure = held(n - 2)
                self._divide(row, figure[0], starts[0] + (n - 2) * self.operands[0].middle)

    def _vectors(self) -> Iterator[tuple[Value, Value | None]]:
        """Loops over a row: each vector's column, and its mask."""
        k, edge = self.k, self.inner & -self.lanes
        for column in k.range(0, edge, self.lanes):
            yield column, None
        with k.when(edge < self.inner):
            yield edge, k.first(self.inner - edge, self.lanes)

    def _evaluate(self, row: Point, held: Pointer) -> Value:
        """Returns the maximum."""
        top = self.k.variable(-math.inf, self.dtype, self.lanes)
        sources = list(zip(row.rows, self.operands, self.spec.strides))[1:]
        ahead = [at + _AHEAD * x.middle for at, x, kind in sources if kind == ADJACENT]
        for column, mask in self._vectors():
            for start in ahead:
                (start + column).prefetch()
            x = row.but(column=column, lanes=self.lanes, mask=mask)[self.spec.result]
            x = x.splat(self.lanes) if mask is None else where(mask, x, -math.inf)
            (held + column).store(x)
            top.value = _greater(top.value, x)
        return top.value.reduce(_greater)

    def _exponentiate(self, held: Pointer, top: Value) -> Value:
        """Returns the sum."""
        k, lanes = self.k, self.lanes
        total, top = k.variable(0, self.dtype, lanes), top.splat(lanes)
        for block in k.range(0, self.pitch, _SUMMED * lanes):
            part = k.variable(0, self.dtype, lanes)
            for column in k.range(block, minimum(block + _SUMMED * lanes, self.pitch), lanes):
                power = elementary.exp((held + column).load(lanes) - top)
                (held + column).store(power)
                part.value += power
            total.value += part.value
        return total.value.reduce(operator.add)

    def _divide(self, held: Pointer, total: Value, target: Pointer) -> None:
        total = total.splat(self.lanes)
        for column, mask in self._vectors():
            (target + column).store((held + column).load(self.lanes) / total, mask)
