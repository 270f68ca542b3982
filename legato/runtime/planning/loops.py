"""Tasks that evaluate a formula, or change a layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.ir import DType
from legato.runtime.codegen import Call, Nest, Words, kernel
from legato.runtime.kernels import loop as loops
from legato.runtime.kernels import transpose
from legato.runtime.kernels.loop import Instruction, LoopSpec
from legato.runtime.planning import views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Sharing, Task, Tiles
from legato.runtime.planning.views import Buffer, Factor, Level, Place, View
from legato.runtime.sizes import Size, divides, typical

_SQUARE = 64  # rows and columns that are transposed together
_TURNED_TILE, _TURNED_WIDTH = 2**15, 512  # the elements and the columns of a transposition's tile
_TURNING_COST = 8  # elementwise operations for each element


class LoopRecipe:
    """A formula as instructions over numbered operands, with equal parts merged."""

    def __init__(self, *formulas: Formula) -> None:
        self.operands: list[Formula] = []  # from number 1; number 0 is the destination
        self.instructions: list[Instruction] = []
        self.parameters: list[Size] = []
        numbers: dict[Formula, int] = {}
        seen: dict[Any, int] = {}
        for part in (part for formula in formulas for part in formula.parts):
            args = tuple(numbers[arg] for arg in part.args)
            key = (part.op, part.dtype, args, part.view, part.taps, part.parameters)
            if key not in seen:
                seen[key] = len(self.instructions)
                if part.view:
                    self.operands.append(part)
                source = len(self.operands) if part.view else -1
                self.instructions.append(_instruction(part.op, part.dtype, args, source))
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
            return typical(size), view.buffer.is_computed, view.buffer.serial

        return max(range(len(self.views)), key=weight)

    def loops(self) -> list[Level]:
        """Over its own views, in the best order for them."""
        return views.in_memory_order(views.nest(self.views), self.dominant())


@views.remembered
def _instruction(op: str, dtype: DType, args: tuple[int, ...], source: int) -> Instruction:
    return Instruction(op, dtype.name, args, source)


def merged(loops: Sequence[Level]) -> list[Level]:
    """With neighbours joined where every operand allows it."""
    return list(_merged(*loops))


@views.remembered
def _merged(*loops: Level) -> tuple[Level, ...]:
    result: list[Level] = []
    for level in loops:
        if result and all(a == b * level.size for a, b in zip(result[-1].strides, level.strides)):
            level = level._replace(size=result.pop().size * level.size)
        result.append(level)
    return tuple(result) or (Level(1, ()),)


class Loop(NamedTuple):
    """Evaluates a recipe into `target`. The strides of `levels` start with the target's."""

    recipe: LoopRecipe
    target: Place
    levels: Sequence[Level]
    combine: str | None = None  # the op that joins each value with what the target holds
    overwrites: bool = False  # whether a reduced row takes the place of that instead

    @property
    def places(self) -> list[Place]:
        return [self.target, *(view.place for view in self.recipe.views)]

    @property
    def extent(self) -> Size:
        return _count(self.levels)

    @property
    def scatters(self) -> bool:
        return any(instruction.op == "Place" for instruction in self.recipe.instructions)

    def task(self, origin: str, bands: Size | None = None) -> LoopTask:
        """By default, each element is a band."""
        once = Level(1, (1,) * len(self.places))
        loop = self._replace(levels=[x if x.strides else once for x in self.levels])
        nests = [[(x.size, x.strides[i]) for x in loop.levels] for i in range(len(self.places))]
        buffers = [place.buffer for place in self.places]
        write, *reads = (Access(x, views.dense_bands(x, each)) for x, each in zip(buffers, nests))
        self._require_within_buffers(nests)
        parts = write.buffer.size // self.target.per_part if self.target.per_part != 0 else 0
        if parts or self.scatters:
            write = Access(write.buffer)
        return LoopTask(
            kind="loop", origin=origin, reads=[*reads, write] if self.scatters else reads,
            write=write, bands=self.extent if bands is None else bands,
            work=self.extent * self.recipe.cost, calls=loop.calls,
            sharing=Sharing(most_parts=parts), loop=loop,
        )  # fmt: skip

    def _require_within_buffers(self, nests: list[list[Factor]]) -> None:
        recipe = self.recipe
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
                factors += operand.taps.factors
        types = [recipe.dtype, *(operand.dtype for operand in recipe.operands)]
        for place, factors, dtype in zip(self.places, nests, types):
            views.require_within(place, factors, dtype)

    def calls(self, bands: Size, write: Callable[..., None] = loops.loop) -> list[Call]:
        *outer, middle, inner = [Level(1, (0,) * len(self.places)), *self.levels]
        kinds = (step if step in range(loops.STRIDED) else loops.STRIDED for step in inner.strides)
        recipe = self.recipe
        spec = LoopSpec(tuple(recipe.instructions), tuple(kinds), recipe.result, self.combine)
        table = Words(tuple(n for level in outer[:0:-1] for n in (level.size, *level.strides)))
        rank = len(outer[1:])
        args = [self.extent // bands, inner.size, middle.size, rank, self.overwrites, table]
        all_taps = [None, *(operand.taps for operand in recipe.operands)]
        for place, *steps, taps in zip(self.places, inner.strides, middle.strides, all_taps):
            args += [place, *steps, taps or 0]
        return [Call(kernel(write, spec), args + recipe.parameters)]


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopTask(Task):
    loop: Loop

    def within_columns(self, columns: Size) -> Task | None:
        *outer, inner = self.loop.levels
        is_whole = divides(columns, inner.size) and self.bands == self.loop.extent
        if not is_whole or inner.strides[0] == 0:
            return None
        if inner.size != columns:
            outer.append(Level(inner.size // columns, tuple(s * columns for s in inner.strides)))
        split = self.loop._replace(levels=[*outer, inner._replace(size=columns)])
        return split.task(self.origin, self.bands // columns)

    def overwritable(self) -> list[Buffer]:
        loop, target = self.loop, self.write.buffer
        if loop.combine or loop.scatters or not self.write.bands == loop.extent == target.size:
            return []
        uses = zip(loop.recipe.operands, self.reads)
        elsewhere = {x.buffer for part, x in uses if x.bands != target.size or part.op != "Load"}
        alike = (x.buffer for x in self.reads if x.buffer.nbytes == target.nbytes)
        return [x for x in alike if x not in elsewhere and x.size == target.size]


def transposition(origin: str, source: View, target: View) -> Task:
    """A copy between layouts whose innermost axes differ. The target's must be adjacent."""
    for view in (source, target):
        views.require_within(view.place, itertools.chain(*view.axes), source.buffer.dtype)
    outer = views.in_memory_order(views.nest([target, source]), 0)
    inner = [outer.pop()]  # a row is all that is adjacent in the target, but not in the source
    while outer and outer[-1].strides[0] == _count(inner):
        if typical(_count(inner)) >= _SQUARE or outer[-1].strides[1] == 1:
            break
        inner.insert(0, outer.pop())
    outer = views.in_memory_order(outer, 1)
    starts = [Nest(views.axis_of(outer, i)) for i in (0, 1)]
    columns = Nest(views.axis_of(inner, 1))
    itemsize, rows = source.buffer.dtype.itemsize, _count(outer)
    call = transpose.call(itemsize, target.place, starts[0], source.place, starts[1], columns)
    height = max(_TURNED_TILE // typical(columns.size) // _SQUARE, 1) * _SQUARE
    return Task(
        kind="transposition", origin=origin, reads=[Access(source.buffer)],
        write=Access(target.buffer), bands=rows, work=_TURNING_COST * rows * columns.size,
        calls=lambda _: [call], tiles=Tiles(height, _TURNED_WIDTH, columns.size), sharing=ALONE,
    )  # fmt: skip


def _count(loops: Sequence[Level]) -> Size:
    return math.prod(level.size for level in loops)
