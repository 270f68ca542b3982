"""Tasks: kernel calls, with what the scheduler must know to fuse and place it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels import loop as loops
from legato.runtime.kernels import transpose
from legato.runtime.kernels.loop import Instruction, LoopSpec
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import (
    Buffer,
    Level,
    Place,
    View,
    dense_rows,
    in_memory_order,
    nest,
    offsets,
    require_within,
)

_NO_TAPS = np.zeros(1, np.int64)


class Access(NamedTuple):
    """A task's use of a buffer.

    If the task is cut into `rows` equal runs, or a divisor of that, run `i` touches only run `i`
    of the buffer. Two tasks of which that holds can go through the buffer together, tile by tile.
    """

    buffer: Buffer
    rows: int = 1


@dataclass(eq=False)
class Task:
    """Its work can be cut into `rows` equal runs, or a divisor of that."""

    reads: list[Access]
    write: Access
    rows: int
    work: int  # in elementwise operations, roughly
    # The calls, with `Place`s for pointers, given into how many rows the work is cut.
    calls: Callable[[int], list[Call]] = field(repr=False)
    kind: str = "loop"
    origin: str = ""
    flops: int = 0
    # The rows and columns of a tile, for a task that has a preference, and all its columns.
    tile: tuple[int, int] | None = None
    columns: int = 0
    follows: bool = True  # whether it may join the step that makes its input
    leads: bool = True  # whether others may join its step
    team: object = None  # tasks of one team try to share a step even if they share no buffer
    scratch: Buffer | None = None  # that each worker needs for itself
    most_parts: int = 0  # if it keeps a partial result for each part
    whole_runs: int = 0  # if its work is this many runs, each of which one worker must do in order

    @property
    def written(self) -> list[Buffer]:
        return [self.write.buffer]

    def within_columns(self, columns: int) -> Task | None:
        """The same work as a matrix with that many columns, if it can be tiled by them."""
        return None

    def overwritable(self) -> list[Buffer]:
        """The buffers that it reads only at the very element that it is about to write."""
        return []


class HostTask(Task):
    """An op for which there is no kernel, such as a sort. NumPy runs it between two tables."""

    def __init__(
        self,
        kind: str,
        function: Callable[..., Sequence[np.ndarray]],
        inputs: Sequence[View],
        outputs: Sequence[View],
    ) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs
        reads = [Access(view.buffer) for view in inputs]
        super().__init__(reads, Access(outputs[0].buffer), 1, 0, NotImplemented, kind)
        self.follows = self.leads = False

    @property
    def written(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]


class Recipe:
    """A formula as instructions over numbered operands, with equal parts merged."""

    def __init__(self, *formulas: Formula) -> None:
        self.operands: list[Formula] = []  # from number 1; number 0 is the destination
        self.instructions: list[Instruction] = []
        self.parameters: list[int] = []
        numbers: dict[Formula, int] = {}
        seen: dict[Any, int] = {}
        for part in (part for formula in formulas for part in formula.parts):
            args = tuple(numbers[arg] for arg in part.args)
            key = (part.op, part.dtype, args, part.view, id(part.taps), part.parameters)
            if key not in seen:
                seen[key] = len(self.instructions)
                self.operands += [part] if part.view else []
                source = len(self.operands) if part.view else -1
                self.instructions.append(Instruction(part.op, part.dtype.name, args, source))
                self.parameters += part.parameters
            numbers[part] = seen[key]
        self.result, self.dtype = numbers[formulas[0]], formulas[0].dtype
        self.cost = sum(formula.cost for formula in formulas) + len(self.operands) + 1
        self.views: list[Any] = [operand.view for operand in self.operands]

    def dominant(self) -> int:
        """The index of the view whose layout the loops should follow: the largest and latest."""

        def weight(index: int) -> tuple[int, bool, int]:
            view, is_picked = self.views[index], self.operands[index].op == "Pick"
            size = math.prod(view.shape) if is_picked else view.footprint
            return size, view.buffer.is_computed, view.buffer.serial

        return max(range(len(self.views)), key=weight)

    def loops(self) -> list[Level]:
        """Over its own views, in the best order for them."""
        return in_memory_order(nest(self.views), self.dominant())


def merged(loops: Sequence[Level]) -> list[Level]:
    """With neighbours joined where every operand allows it."""
    result: list[Level] = []
    for level in loops:
        if result and all(a == b * level.size for a, b in zip(result[-1].strides, level.strides)):
            level = level._replace(size=result.pop().size * level.size)
        result.append(level)
    return result or [Level(1, ())]


class LoopTask(Task):
    """Evaluates a recipe into `target`. The strides of `loops` start with the target's."""

    def __init__(
        self,
        recipe: Recipe,
        target: Place,
        loops: Sequence[Level],
        combine: str | None = None,
        rows: int | None = None,
        overwrites: bool = False,
    ) -> None:
        count = 1 + len(recipe.views)
        self.loops = [level._replace(strides=level.strides or (1,) * count) for level in loops]
        self.recipe, self.target, self.combine = recipe, target, combine
        self.overwrites = overwrites
        self.extent = math.prod(level.size for level in loops)
        self.places = [target, *(view.place for view in recipe.views)]
        self._require_within_buffers()
        write, *reads = (
            Access(buffer, dense_rows(buffer, ((x.size, x.strides[i]) for x in self.loops)))
            for i, (buffer, *_) in enumerate(self.places)
        )
        super().__init__(reads, write, rows or self.extent, self.extent * recipe.cost, self._calls)

    def _require_within_buffers(self) -> None:
        recipe = self.recipe
        nests = [[(x.size, x.strides[i]) for x in self.loops] for i in range(len(self.places))]
        parameters = iter(recipe.parameters)
        for instruction in recipe.instructions:
            own = [next(parameters) for _ in range(instruction.parameter_count)]
            if instruction.op in ("Pick", "Place"):
                _, stride, size = own
                if not size:  # every index fails before anything is read
                    return
                nests[max(instruction.source, 0)].append((size, stride))
        for factors, operand in zip(nests[1:], recipe.operands):
            if operand.taps is not None:
                factors += [
                    (2, min(int(operand.taps.min()), 0)),
                    (2, max(int(operand.taps.max()), 0)),
                ]
        types = [recipe.dtype, *(operand.dtype for operand in recipe.operands)]
        for place, factors, dtype in zip(self.places, nests, types):
            require_within(place, factors, dtype)

    def _calls(self, rows: int) -> list[Call]:
        *outer, middle, inner = [Level(1, (0,) * len(self.places)), *self.loops]
        strides = (stride if stride in (0, 1, 2) else loops.STRIDED for stride in inner.strides)
        recipe = self.recipe
        spec = LoopSpec(tuple(recipe.instructions), tuple(strides), recipe.result, self.combine)
        table = np.array([(level.size, *level.strides) for level in outer[:0:-1]], np.int64)
        args = [self.extent // rows, inner.size, middle.size, len(table), self.overwrites, table]
        all_taps = [None, *(operand.taps for operand in recipe.operands)]
        for place, *steps, taps in zip(self.places, inner.strides, middle.strides, all_taps):
            args += [place, *steps, _NO_TAPS if taps is None else taps]
        return [Call(kernel(loops.loop, spec), args + recipe.parameters)]

    def within_columns(self, columns: int) -> Task | None:
        *outer, inner = self.loops
        if inner.size % columns or not inner.strides[0] or self.rows != self.extent:
            return None
        rows = Level(inner.size // columns, tuple(s * columns for s in inner.strides))
        split = [*outer, *[rows] * (rows.size > 1), inner._replace(size=columns)]
        task = LoopTask(self.recipe, self.target, split, self.combine, self.extent // columns)
        task.origin, task.most_parts = self.origin, self.most_parts
        task.write = self.write if self.most_parts else task.write
        return task

    def overwritable(self) -> list[Buffer]:
        target = self.write.buffer
        if self.combine or not self.write.rows == self.extent == target.size:
            return []
        if any(instruction.op == "Place" for instruction in self.recipe.instructions):
            return []
        uses = list(zip(self.recipe.operands, self.reads))
        elsewhere = {
            x.buffer for operand, x in uses if x.rows != target.size or operand.op != "Load"
        }
        alike = (x.buffer for x in self.reads if x.buffer.nbytes == target.nbytes)
        return [x for x in alike if x not in elsewhere and x.size == target.size]


def transposition(source: View, target: View) -> Task:
    """A copy between layouts whose innermost axes differ. The target's must be adjacent."""
    for view in (source, target):
        require_within(view.place, itertools.chain(*view.axes), source.buffer.dtype)
    outer = in_memory_order(nest([target, source]), 0)
    inner = [outer.pop()]  # a row is all that is adjacent in the target, but not in the source
    while outer and outer[-1].strides[0] == _count(inner) < 64 and outer[-1].strides[1] != 1:
        inner.insert(0, outer.pop())
    outer = in_memory_order(outer, 1)
    starts = [offsets((level.size, level.strides[i]) for level in outer) for i in (0, 1)]
    columns = offsets((level.size, level.strides[1]) for level in inner)
    itemsize, rows = source.buffer.dtype.itemsize, _count(outer)
    call = transpose.call(itemsize, target.place, starts[0], source.place, starts[1], columns)
    return Task(
        [Access(source.buffer)], Access(target.buffer), rows, 8 * rows * len(columns),
        lambda _: [call], "transposition", follows=False, leads=False,
        tile=(max(64, 2**15 // len(columns) // 64 * 64), 512), columns=len(columns),
    )  # fmt: skip


def _count(loops: Sequence[Level]) -> int:
    return math.prod(level.size for level in loops)
