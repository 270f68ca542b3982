"""The generator of fused loops: one formula, evaluated over strided operands.

The domain is a nest of axes: any number of outer ones, a middle one, and the inner one, along
which vectors run. A tile's bands, times `scale`, are a range of the flattened domain, and its
columns bound the inner axis. Sizes and strides are arguments. Only the formula, and whether each
operand's inner stride is 0, 1, 2 or anything else, is compiled in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from legato.ir import dtypes
from legato.runtime.codegen import (
    Kernel,
    Pointer,
    Value,
    Variable,
    cpu,
    fma,
    half,
    maximum,
    minimum,
    where,
)
from legato.runtime.kernels import pointwise

SAME, ADJACENT, EVERY_OTHER, STRIDED = range(4)  # how an operand moves along the inner axis
_SUM_BLOCK = 4096  # long sums are taken in blocks, which keeps their rounding error small
_HALVES = ("float16", "bfloat16")


class Instruction(NamedTuple):
    """An op of `pointwise.OPS`, "Cast", "BitCast" or "Pow" on earlier instructions, or one of:

    Load     operand `source`
    Tap      operand `source` at the current tap of the enclosing fold
    Pick     operand `source`, moved along one axis by the index that is its argument
    Fold.Op  its argument, combined over all taps by Op
    Fold.Arg its second argument at the first tap where its first is greatest; negative ones lose
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    source: int = -1

    @property
    def checks(self) -> bool:
        """Whether it can fail. Its first parameter is then the code to report."""
        divides = self.op in ("Div", "Mod", "Mod.1") and self.dtype.startswith(("int", "uint"))
        return divides or self.op in ("Pick", "Place")

    @property
    def parameter_count(self) -> int:
        """A pick's are the code, the stride and the size of its axis; a fold's, the tap count."""
        return 3 if self.op in ("Pick", "Place") else int(self.checks or self.op.startswith("Fold"))


class LoopSpec(NamedTuple):
    """Operand 0 receives instruction `result`, combined with what is there by `combine` if any.

    A "Place" instruction, which is to operand 0 what a pick is to others, makes it a scatter.
    """

    instructions: tuple[Instruction, ...]
    strides: tuple[int, ...]
    result: int
    combine: str | None


def identity(op: str, dtype: dtypes.DType) -> float:
    limits = {"Max": dtypes.lowest, "Min": dtypes.highest}
    return limits[op](dtype) if op in limits else int(op == "Mul")


def _stored(dtype: str) -> str:
    return "uint16" if dtype in _HALVES else dtype


def _held(dtype: str) -> str:
    return "float32" if dtype in _HALVES else dtype


def _from_memory(value: Value, dtype: str) -> Value:
    return half.from_bits(value, dtype) if dtype in _HALVES else value


def _to_memory(value: Value, dtype: str) -> Value:
    return half.exact_bits(value, dtype) if dtype in _HALVES else value


def _rounded(value: Value, dtype: str) -> Value:
    return half.from_bits(half.to_bits(value, dtype), dtype) if dtype in _HALVES else value


class _Operand(NamedTuple):
    pointer: Pointer
    inner: Value
    middle: Value
    taps: Pointer


@dataclass
class Point:
    """Evaluates the formula on some lanes of one row, each instruction once."""

    loop: LoopWriter
    rows: list[Pointer]
    known: dict[int, Value]
    column: Value
    lanes: int = 1
    mask: Value | None = None
    tap: Value | None = None

    def but(self, **changes: Any) -> Point:
        """What the new point evaluates is not known to this one."""
        return replace(self, known=dict(self.known), **changes)

    def __getitem__(self, index: int) -> Value:
        if index not in self.known:
            self.known[index] = self._evaluate(index)
        return self.known[index]

    def _evaluate(self, index: int) -> Value:
        instruction, parameters = self.loop.spec.instructions[index], self.loop.parameters[index]
        op, dtype, args, source = instruction
        if op.startswith("Fold"):
            return self._fold(instruction, *parameters)
        values = [self[arg] for arg in args]
        if op in ("Pick", "Place"):
            offset = self._offset(values[0], *parameters)
            return offset if op == "Place" else _from_memory(self.load(source, offset), dtype)
        if op in ("Load", "Tap"):
            taps = self.loop.operands[source].taps
            offset = self.loop.k.constant(0) if op == "Load" or self.tap is None else taps[self.tap]
            return _from_memory(self.load(source, offset), dtype)
        if op == "BitCast":
            bits = _to_memory(values[0], self.loop.spec.instructions[args[0]].dtype)
            if "bool" in (dtype, bits.dtype):
                return bits.astype(dtype)
            return _from_memory(bits.bitcast(_stored(dtype)), dtype)
        if instruction.checks:
            self._require(values[1] != 0, *parameters)
        if op == "Cast":
            result = values[0].astype(_held(dtype))
        else:
            result = (self.loop.power if op == "Pow" else pointwise.OPS[op])(*values)
        return _rounded(result, dtype)

    def _require(self, holds: Value, code: Value) -> None:
        broken = ~holds if self.mask is None or holds.lanes == 1 else ~holds & self.mask
        with self.loop.k.when(broken.any() if broken.lanes > 1 else broken):
            self.loop.k.fail(code)
            self.loop.k.leave()

    def _offset(self, index: Value, code: Value, stride: Value, size: Value) -> Value:
        index = index.astype(np.int64)
        self._require((index >= -size) & (index < size), code)
        return where(index < 0, index + size, index) * stride

    def _place(self, source: int, offset: Value) -> tuple[Pointer, Value | None]:
        """Where the lanes of an operand start, and their offsets unless they are adjacent."""
        kind, stride = self.loop.spec.strides[source], self.loop.operands[source].inner
        if kind == SAME:
            return self.rows[source], offset
        step = self.loop.k.constant(1) if kind == ADJACENT else stride
        start = self.rows[source] + self.column * step
        if kind == ADJACENT and offset.lanes == 1:
            return start + offset, None
        return start, self.loop.k.iota(self.lanes) * step + offset

    def load(self, source: int, offset: Value) -> Value:
        start, offsets = self._place(source, offset)
        if offsets is None:
            return start.load(self.lanes, self.mask)
        if self.loop.spec.strides[source] == EVERY_OTHER and offset.lanes == 1 < self.lanes:
            on = self.loop.k.constant([True, False] * self.lanes, bool)
            if self.mask is not None:
                on &= self.mask.shuffle(lane // 2 for lane in range(2 * self.lanes))
            return (start + offset).load(2 * self.lanes, on).shuffle(range(0, 2 * self.lanes, 2))
        return start.gather(offsets, self.mask)

    def store(self, value: Value, offset: Value) -> None:
        start, offsets = self._place(0, offset)
        if offsets is None:
            start.store(value.splat(self.lanes), self.mask)
        else:
            start.scatter(offsets, value, self.mask)

    def _fold(self, instruction: Instruction, count: Value) -> Value:
        k, op = self.loop.k, instruction.op.removeprefix("Fold.")
        dtype = np.dtype(_held(self.loop.spec.instructions[instruction.args[0]].dtype))
        total = k.variable(identity("Max" if op == "Arg" else op, dtype), dtype, self.lanes)
        label = k.variable(-1, instruction.dtype, self.lanes) if op == "Arg" else total
        for tap in k.range(count):
            inside = self.but(tap=tap)
            term, best = self.loop.spec.instructions[instruction.args[0]], total.value
            if op == "Arg":
                value = inside[instruction.args[0]]
                wins = (value > best) | (label.value < 0) | ((value != value) & (best == best))
                label.value = where(wins, inside[instruction.args[1]], label.value)
                total.value = where(wins, value, best)
            elif (op, term.op) == ("Add", "Mul"):
                total.value = fma(inside[term.args[0]], inside[term.args[1]], best)
            else:
                total.value = pointwise.OPS[op](best, inside[instruction.args[0]])
        return label.value


class LoopWriter:
    def __init__(self, k: Kernel, spec: LoopSpec) -> None:
        self.k, self.spec = k, spec
        self.power = functools.partial(pointwise.power, k)
        self.scale, self.inner, self.middle, self.outer_rank, self.overwrites = k.integers(5)
        self.outer = k.table()  # for each outer axis, innermost first: its size, then the strides
        self.dtype = spec.instructions[spec.result].dtype
        types = {each.source: each.dtype for each in spec.instructions} | {0: self.dtype}
        self.operands = [
            _Operand(k.pointer(_stored(types[i])), k.integer(), k.integer(), k.table())
            for i in range(len(spec.strides))
        ]
        self.parameters = [k.integers(each.parameter_count) for each in spec.instructions]
        self.place = next((i for i, x in enumerate(spec.instructions) if x.op == "Place"), None)

        varies: set[int] = set()
        tapped: set[int] = set()
        for index, (op, _, args, source) in enumerate(spec.instructions):
            if (source > 0 and spec.strides[source] != SAME) or varies.intersection(args):
                varies.add(index)
            if op == "Tap" or (tapped.intersection(args) and not op.startswith("Fold")):
                tapped.add(index)
        self.once_a_row = [i for i in range(len(spec.instructions)) if i not in varies | tapped]
        # Lanes that might scatter to one element must take turns.
        collides = self.place is not None and (self.place in varies or spec.strides[0] == SAME)
        self.wide, self.lanes = (1, 1) if collides else self._widths()
        # AVX2 masks nothing narrower than a word, so LLVM would go through such lanes one by one.
        is_bytes = self.operands[0].pointer.dtype.itemsize == 1 and not spec.combine
        self.masks_slowly = cpu.vector_bytes() == 32 and is_bytes and self.wide > self.lanes

    def write(self) -> None:
        k = self.k
        position, end = k.variable(k.band_start * self.scale), k.band_stop * self.scale
        with k.loop(lambda: position.value < end):
            row, start = position.value // self.inner, position.value % self.inner
            stop = minimum(self.inner, start + end - position.value)
            first = row % self.middle
            whole_rows = minimum(self.middle - first, (end - position.value) // self.inner)
            count = where(stop - start < self.inner, 1, whole_rows)
            position.value += count * (stop - start)
            starts = self._outer_pointers(row // self.middle)
            start, stop = maximum(start, k.column_start), minimum(stop, k.column_stop)
            self.do_rows(starts, first, first + count, start, stop)

    def do_rows(self, starts: list[Pointer], i: Value, end: Value, *columns: Value) -> None:
        """Those from `i` to `end` of the middle axis."""
        for index in self.k.range(i, end):
            self._row(self.row(starts, index), *columns)

    def row(self, starts: list[Pointer], i: Value) -> Point:
        rows = [at + i * operand.middle for at, operand in zip(starts, self.operands)]
        row = Point(self, rows, {}, self.k.constant(0))
        for index in self.once_a_row:
            row[index]
        return row

    def _outer_pointers(self, index: Value) -> list[Pointer]:
        k, rest = self.k, self.k.variable(index)
        offsets = [k.variable(0) for _ in self.operands]
        for axis in k.range(self.outer_rank):
            entry = self.outer + axis * (1 + len(offsets))
            coordinate, rest.value = rest.value % entry[0], rest.value // entry[0]
            for i, offset in enumerate(offsets):
                offset.value += coordinate * entry[1 + i]
        return [operand.pointer + offset.value for operand, offset in zip(self.operands, offsets)]

    def _sweep(self, row: Point, start: Value, stop: Value, do: Callable[[Point], None]) -> None:
        """Go along a row in wide steps, and then through the rest under a mask."""
        k = self.k
        edge = start + (maximum(stop - start, 0) & -self.wide)
        for column in k.range(start, edge, self.wide):
            do(row.but(column=column, lanes=self.wide))
        if self.wide > 1:
            for column in k.range(edge, stop, self.lanes):
                mask = k.iota(self.lanes, np.int32) < (stop - column).astype(np.int32)
                for each in k.masks(stop - column, self.lanes) if self.masks_slowly else [mask]:
                    do(row.but(column=column, lanes=self.lanes, mask=each))

    def _widths(self) -> tuple[int, int]:
        """The lanes of a wide step and of a masked one. Several vectors at a time hide latency."""
        lanes, instructions = cpu.lanes(np.float32), self.spec.instructions
        is_slow = any(x.op in pointwise.LANE_BY_LANE or x.dtype == "float64" for x in instructions)
        if is_slow or max(self.spec.strides) > ADJACENT:
            return lanes, lanes
        return (4 * lanes, 2 * lanes) if cpu.vector_bytes() == 64 else (2 * lanes, lanes)

    def _row(self, row: Point, start: Value, stop: Value) -> None:
        if self.spec.combine and self.spec.strides[0] == SAME and self.place is None:
            self._reduce_row(row, start, stop, self.spec.combine)
        else:
            self._sweep(row, start, stop, self._put)

    def _put(self, point: Point) -> None:
        value = point[self.spec.result]
        offset = self.k.constant(0) if self.place is None else point[self.place]
        if self.spec.combine:
            value = pointwise.OPS[self.spec.combine](point.load(0, offset), value)
        point.store(_to_memory(value, self.dtype), offset)

    def _reduce_row(self, row: Point, start: Value, stop: Value, op: str) -> None:
        k, combine, nothing = self.k, pointwise.OPS[op], identity(op, np.dtype(self.dtype))
        total = k.variable(nothing, self.dtype, self.lanes)
        for block in k.range(start, stop, _SUM_BLOCK):
            wide = k.variable(nothing, self.dtype, self.wide)

            def add(point: Point, wide: Variable = wide) -> None:
                value = point[self.spec.result]
                if point.mask is None:
                    wide.value = combine(value, wide.value)  # `maximum` is quicker on its second
                else:
                    total.value = combine(total.value, where(point.mask, value, nothing))

            self._sweep(row, block, minimum(block + _SUM_BLOCK, stop), add)
            lanes = range(0, wide.value.lanes, self.lanes)
            parts = [wide.value.shuffle(range(i, i + self.lanes)) for i in lanes]
            total.value = combine(total.value, functools.reduce(combine, parts))
        result, target = total.value.reduce(combine), row.rows[0]
        target[0] = where(self.overwrites != 0, result, combine(target[0], result))


def loop(k: Kernel, spec: LoopSpec) -> None:
    LoopWriter(k, spec).write()
