"""`--free` for the axis of a sequence, along which nodes may work, and whose size may change."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from legato.convert.free.mending import Mender
from legato.errors import UnsupportedError
from legato.ir import Dim, Module, Node, Shape, Tensor, dims, needed, traits
from legato.ir.builder import END


class LengthMender(Mender):
    def __init__(self, module: Module, length: dims.Expr, size: int) -> None:
        super().__init__(module, length, size)
        self.tables: list[str] = []  # those that end at the old length, and so bound the new one
        self._lengths: dict[Dim, Dim] = {size: length}  # the first that had each old size

    def _check(self, node: Node, results: Sequence[Tensor | None]) -> None:
        """Nothing is wrong with losing the axis."""
        sizes = (n for y in results if y is not None for n in y.known_shape or ())
        for size in filter(self._holds, sizes):
            self._lengths.setdefault(self._as_before(size), size)

    def _meant(self, node: Node, wanted: Dim, size: Dim) -> Dim:
        """A Resize to the size of an earlier tensor follows that one, as in a decoder of images."""
        if node.op == "Resize" and wanted != self._as_before(size):
            earlier = self._lengths.get(wanted, wanted)
            return earlier if wanted != 1 and self.can_compute(earlier) else wanted
        return super()._meant(node, wanted, size)

    def _mended(self, node: Node) -> Node | Tensor:
        x = node.inputs[0]
        if node.op == "Gather" and (axis := node.attrs.get("axis", 0) % x.rank) in self._axes(x):
            return replace(node, inputs=(x, self._positions(node.inputs[1], x.shape[axis])))
        if node.op == "Slice" and all(p is None or p.value is not None for p in node.inputs[1:]):
            given = node.input(3)
            axes = range(int(node.inputs[1].size)) if given is None else given.ints()
            bounds = [
                self.const([self._bound(n, x.shape[axis]) for n, axis in zip(p.ints(), axes)])
                for p in node.inputs[1:3]
            ]
            others = (p if p is None else p.astype(np.int64) for p in node.inputs[3:])
            return replace(node, inputs=(x, *bounds, *others))
        return super()._mended(node)

    def _positions(self, indices: Tensor, size: Dim) -> Tensor:
        if indices.value is None:
            return indices
        if indices.size == 1:
            return self.const(np.full_like(indices.value, self._bound(indices.item(), size)))
        if indices.value.max(initial=0) * 2 > int(self._as_before(size)):
            raise UnsupportedError("its indices are for the old length")
        return indices

    def _bound(self, position: int, size: Dim) -> int:
        """A traced model has the old length where it meant the end, and one less for the last."""
        before = self._as_before(size)
        if not self._holds(size) or not isinstance(before, int) or abs(position) > before:
            return position
        if 2 * position > before and position >= before - 1:
            return END if position == before else -1
        if abs(position) > 1 and (position >= before // 2 or abs(position) == self.fixed_size):
            raise UnsupportedError(f"position {position} may count from the start or from the end")
        return position

    def _repeated(self, x: Tensor, axis: int, size: Dim) -> Tensor:
        """A constant with an entry for each position."""
        if size != self.batch:
            return super()._repeated(x, axis, size)
        lookup = x.made_by("Gather")
        source = lookup.inputs[1] if lookup and axis < lookup.inputs[1].rank else x
        if source.value is not None and _is_fitted(np.moveaxis(source.value, axis, 0)):
            raise UnsupportedError(f"'{source.name or self.origin}' was made for the old length")
        if lookup and lookup.attrs.get("axis", 0) == 0 and axis < lookup.inputs[1].rank:
            table, indices = lookup.inputs
            if (positions := self._counting(indices, axis)) is not None:
                self.tables.append(f"'{table.name}' has {table.shape[0]}")
                return self.gather(table, positions)
        if (positions := self._counting(x, axis)) is not None:
            return positions
        self.tables.append(f"'{x.name or self.origin}' has {self.fixed_size}")
        return self.narrow(x, axis, 0, size)

    def _spread(self, node: Node, x: Tensor) -> Tensor:
        """A causal mask is made anew."""
        value, other = x.value, next(each for each in node.inputs if self._axes(each))
        is_square = value is not None and value.shape[-2:] == (self.fixed_size,) * 2
        if value is not None and is_square and other.shape[-2:] == (self.batch,) * 2:
            below, above = value[..., -1:, :1], value[..., :1, -1:]
            if np.array_equal(value, np.where(np.tri(self.fixed_size, dtype=bool), below, above)):
                rows, columns = (self.iota((self.batch,) * 2, axis) for axis in (0, 1))
                return self.where(rows < columns, self.const(above), self.const(below))
        return super()._spread(node, x)

    def _is_mendable(self, x: Tensor) -> bool:
        """Whether it comes from stored tensors alone."""
        nodes, used = needed(self.nodes, [x])
        return used.isdisjoint(self.inputs) and not any(node.op in traits.RANDOM for node in nodes)

    def _counting(self, x: Tensor, axis: int) -> Tensor | None:
        """If it counts up by one along an axis, the same for the new length."""
        if x.value is None or (np.diff(x.value.astype(float), axis=axis) != 1).any():
            return None
        steps = self.iota(dims.replaced(x.shape, axis, self.batch), axis, x.dtype)
        return steps + self.const(x.value.take([0], axis))

    def _reshaped(self, x: Tensor, before: Shape, after: Shape) -> Tensor:
        """Axes that a Reshape leaves alone keep their sizes, however many hold the length."""
        held = self._axes(x)
        if len(held) == 1 and dims.exact_quotient(x.shape[held[0]], self.batch) is not None:
            return super()._reshaped(x, before, after)
        sizes = list(after)
        for old, new in _groups(before, after):
            if any(axis in held for axis in old):
                places = [axis for axis in new if after[axis] != 1] or new[-1:]
                if len(places) != 1:
                    raise UnsupportedError(f"its shape {dims.show(after)} splits the axis")
                sizes[places[0]] = dims.product(x.shape[axis] for axis in old)
        return self.reshape(x, sizes)


def _is_fitted(table: np.ndarray) -> bool:
    """Whether its rows depend on how many there are, as those of a window or a ramp may."""
    rows = table.reshape(len(table), -1).astype(float)
    if not np.isfinite(rows).all():
        return False
    return _is_symmetric(rows) or _is_symmetric(rows[1:]) or _is_fitted_ramp(rows)


def _is_symmetric(rows: np.ndarray) -> bool:
    return len(rows) > 2 and np.allclose(rows, rows[::-1]) and not np.allclose(rows, rows[0])


def _is_fitted_ramp(rows: np.ndarray) -> bool:
    """Whether it takes equal steps up to 0, 1 or the negative of its start."""
    steps = np.diff(rows, axis=0)
    if len(steps) < 2 or not steps.any() or not np.allclose(steps, steps[0], 1e-2):
        return False
    first, last, step = (row[steps[0] != 0] for row in (rows[0], rows[-1], steps[0]))
    ends = (last, last + step / 2, last + step)
    return any(np.allclose(end, goal, atol=1e-4) for end in ends for goal in (0, 1, -first))


def _groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The fewest axes of each shape that hold the same elements, in order."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (before, after)]
    common = [end for end in dict.fromkeys(ends[0]) if end in ends[1]]

    def axes(side: list[Dim], low: Dim | None, high: Dim) -> list[int]:
        start = 0 if low is None else len(side) - side[::-1].index(low)
        return list(range(start, len(side) - side[::-1].index(high)))

    return [(axes(ends[0], *pair), axes(ends[1], *pair)) for pair in zip([None, *common], common)]
