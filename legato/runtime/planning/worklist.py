"""The tasks of a plan, and the ways to add a loop to them: write, reduce and scatter."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from legato.ir import dtypes
from legato.runtime.codegen import Nest
from legato.runtime.kernels import transpose
from legato.runtime.kernels.amx import Amx
from legato.runtime.kernels.loop import identity
from legato.runtime.planning import amx_trial, formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.loops import Loop, LoopRecipe, merged, transposition
from legato.runtime.planning.short_loops import SHORT_LOOP, widened
from legato.runtime.planning.tasks import Sharing, Task
from legato.runtime.planning.views import Buffer, Level, NoView, Place, View
from legato.runtime.sizes import Size, typical
from legato.runtime.weights import Share

PARTS_PER_THREAD = 4  # so that a thread that was held up is not waited for
_LONGEST_SUM = 2048  # terms that are added one by one, as far as partial sums can limit that
_SHORTEST_SUM = 8  # terms that are worth a partial sum
_MOST_PARTS = 1024
_FEW_LANES = 8


class RunFailure(NamedTuple):
    message: str
    origin: str = ""
    sizes: tuple[Size, ...] = ()


class Worklist:
    def __init__(self, threads: int, shared: Share) -> None:
        self.threads = threads
        self.shared = shared
        self.tasks: list[Task] = []
        self.copies: dict[object, View] = {}  # that products made of their operands, to use again
        self.errors = [RunFailure("")]  # by code
        self.origin = ""
        self.is_in_loop = False
        self._compiled: set[Hashable] = set()
        self.uses_amx: bool | None = None  # None while no task has depended on that

    def amx(self) -> Amx | None:
        unit = amx_trial.usable_amx()
        self.uses_amx = unit is not None
        return unit

    def add(self, task: Task) -> None:
        self.tasks.append(task)

    def add_loop(self, loop: Loop, bands: Size | None = None) -> None:
        self.add(loop.task(self.origin, bands))

    def compile_ahead(self, kind: Hashable, add_tasks: Callable[[], None]) -> None:
        """Compile what another shape might need, so that meeting that shape compiles nothing.

        That is done once for each `kind`.
        """
        if kind in self._compiled:
            return
        self._compiled.add(kind)
        count = len(self.tasks)
        add_tasks()
        for task in self.tasks[count:]:
            task.calls(task.bands)
        del self.tasks[count:]

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """For tasks that may not run, so that no later one counts on their results."""
        copies = dict(self.copies)
        yield
        self.copies = copies

    @contextlib.contextmanager
    def repeatedly(self) -> Iterator[None]:
        """For the tasks of a Loop's body."""
        outer, self.is_in_loop = self.is_in_loop, True
        with self.conditionally():
            yield
        self.is_in_loop = outer

    def fill(self, buffer: Buffer) -> None:
        value = formulas.constant(buffer.fill, buffer.dtype, (buffer.size,))
        self.write(value, View.dense(buffer, [buffer.size]))

    def error(self, message: str, *sizes: Size) -> int:
        """The code that a kernel fails with. The sizes go into the message's braces."""
        self.errors.append(RunFailure(message, self.origin, sizes))
        return len(self.errors) - 1

    def store(self, formula: Formula) -> View:
        """The formula's values in memory, laid out like its largest operand."""
        if formula.op == "Load" and formula.view:
            return formula.view
        recipe = LoopRecipe(widened(formula, self.add_loop))
        loops = recipe.loops()
        view, strides = views.laid_out(formula.dtype, len(formula.shape), loops)
        self.add_loop(Loop(recipe, view.place, merged(with_target(loops, strides))))
        return view

    def store_here(self, formula: Formula) -> View:
        """By a task that no schedule makes earlier, and so neither what follows from it."""
        view = self.store(formula)
        self.tasks[-1] = replace(self.tasks[-1], kind="late loop", sharing=Sharing(follows=False))
        return view

    def copy(self, formula: Formula, order: Sequence[int] | None = None) -> View:
        """The formula's values in a new buffer, in row-major order or with the axes in `order`."""
        view = View.new(formula.dtype, formula.shape, order)
        self.write(formula, view)
        return view

    def plain(self, formula: Formula, axes: Sequence[int]) -> View:
        """The formula's values in memory, with a single stride along each of `axes`."""
        view = self.store(formula)
        if any(len(view.axes[axis]) > 1 for axis in axes):
            return self.copy(formulas.load(view), axis_order(formulas.load(view)))
        return view

    def compatible(self, args: Sequence[Formula]) -> Sequence[Formula]:
        """Formulas of one shape, copied if no loop nest can go through them together."""
        every = [view for arg in args for view in arg.views]
        if len(args) > 1 and any(len(axis) > 1 for view in every for axis in view.axes):
            try:
                views.nest(every)
            except NoView:
                return [formulas.load(self.copy(arg)) for arg in args]
        return args

    def write(self, formula: Formula, target: View) -> None:
        if 0 in target.shape:
            return
        formula = self.expand(formula, target.shape)
        recipe = LoopRecipe(widened(formula, self.add_loop))
        loops = views.in_memory_order(views.nest([target, *recipe.views]), 0)
        source = 1 + recipe.dominant()
        crosses = (
            loops
            and loops[-1].strides[0] == 1
            and loops[-1].strides[source] not in (-1, 0, 1)
            and any(level.strides[source] == 1 for level in loops)
        )
        if crosses and formula.dtype.itemsize in transpose.ITEMSIZES:
            self.add(transposition(self.origin, self.store(formula), target))
        else:
            self.add_loop(Loop(recipe, target.place, _longer_inside(merged(loops), source)))

    def pad(
        self, formula: Formula, before: Sequence[Size], after: Sequence[Size], value: Formula,
        order: Sequence[int] | None = None, in_one_step: bool = False,
    ) -> View:  # fmt: skip
        """The formula's values with a border along its last axes. A negative width crops.

        If it is made `in_one_step`, a reader can join that, and the copy stays in the cache.
        """
        first = len(formula.shape) - len(before)
        sizes = formula.shape[first:]
        shape = (*formula.shape[:first], *(n + a + b for n, a, b in zip(sizes, before, after)))
        kept = [n + _cropped(a) + _cropped(b) for n, a, b in zip(sizes, before, after)]
        order = order or (None if 0 in sizes else axis_order(formula))
        target = View.new(formula.dtype, shape, order)
        if any(n <= 0 for n in kept):
            self.write(value.expand(shape), target)
            return target
        if kept != list(sizes):
            starts = [-_cropped(a) for a in before]
            formula = self.move(formula, lambda view: view.crop(starts, kept))
        inside = target
        borders = []
        for axis, (a, n) in enumerate(zip(before, kept), first):
            start = a - _cropped(a)
            spans = [(0, start), (start + n, shape[axis] - start - n)]
            borders += [inside.narrow(axis, *span) for span in spans if span[1] != 0]
            inside = inside.narrow(axis, start, n)
        self.write(formula, inside)
        first_task = len(self.tasks) - 1
        for border in borders:
            self.write(value.expand(border.shape), border)
        for index in range(first_task, len(self.tasks)) if in_one_step else ():
            task = self.tasks[index]
            self.tasks[index] = replace(task, sharing=task.sharing._replace(team=target.buffer))
        return target

    def move(self, formula: Formula, move: Callable[[View], View]) -> Formula:
        """Apply a movement to a formula, after a copy if its views cannot follow."""
        try:
            return formula.moved(move)
        except NoView:
            return formulas.load(move(self.copy(formula)))

    def expand(self, formula: Formula, shape: tuple[Size, ...]) -> Formula:
        return formula if shape == formula.shape else self.move(formula, lambda x: x.expand(shape))

    def reduce(self, op: str, formula: Formula, axes: Sequence[int]) -> Formula:
        """The result keeps the reduced axes, with size 1."""
        dtype = dtypes.accumulator(formula.dtype)
        recipe = LoopRecipe(widened(formula, self.add_loop).astype(dtype))
        loops = recipe.loops()
        kept = [level for level in loops if level.axis not in axes]
        if len(kept) == len(loops):
            return formula
        # An inner loop that is too short for vectors waits for a second, small reduction.
        is_short = len(loops) > 2 and typical(loops[-1].size) < SHORT_LOOP and loops[-2] in kept
        in_two_steps = is_short and loops[-1] not in kept and len(kept) < len(loops) - 1
        if in_two_steps:
            kept.append(loops[-1])
        view, strides = views.laid_out(dtype, len(formula.shape), kept)
        steps = iter(strides)
        loops = merged(with_target(loops, [next(steps) if x in kept else 0 for x in loops]))
        if loops[0].strides[0] != 0:
            bands = _free_bands(loops)
            overwrites = bands == view.buffer.size and all(x.strides[0] != 0 for x in loops[:-1])
            view.buffer.fill = None if overwrites else identity(op, dtype)
            self.add_loop(Loop(recipe, view.place, loops, op, overwrites), bands)
        else:
            self._reduce_in_parts(op, recipe, view.buffer, loops)
        result = formulas.load(view)
        return (self.reduce(op, result, axes) if in_two_steps else result).astype(formula.dtype)

    def _reduce_in_parts(
        self, op: str, recipe: LoopRecipe, target: Buffer, loops: list[Level]
    ) -> None:
        """Where the outermost loop is reduced, each part of the step gets a result of its own."""
        count = typical(math.prod(level.size for level in loops) // target.size)
        one_by_one = count if loops[-1].strides[0] != 0 else count // typical(loops[-1].size)
        parts = max(PARTS_PER_THREAD * self.threads, min(one_by_one // _LONGEST_SUM, _MOST_PARTS))
        partial = self.partial_results(op, target, max(min(parts, count // _SHORTEST_SUM), 2))
        self.add_loop(Loop(recipe, Place(partial, per_part=target.size), loops, op))
        self.combine_parts(op, partial, target)

    @staticmethod
    def partial_results(op: str, target: Buffer, parts: int) -> Buffer:
        return Buffer(target.dtype, parts * target.size, fill=identity(op, target.dtype))

    def combine_parts(self, op: str, partial: Buffer, target: Buffer) -> None:
        starts = Nest(((partial.size // target.size, target.size),))
        each = formulas.tap(View.dense(partial, [target.size]), starts)
        self.write(formulas.fold(op, starts.size, each), View.dense(target, [target.size]))

    def scatter(
        self, op: str | None, target: View, axis: int, index: Formula, updates: Formula, code: int
    ) -> None:
        """Update `target`, which has a single stride along every axis, in place."""
        index = self.expand(index, updates.shape)
        place = Formula("Place", dtypes.INT64, (index,), parameters=picking(target, axis, code))
        recipe = LoopRecipe(updates, place)
        reached = across(target, axis, updates.shape)
        loops = views.in_memory_order(views.nest([reached, *recipe.views]), 1 + recipe.dominant())
        loops = merged(loops)
        self.add_loop(Loop(recipe, reached.place, loops, op), _free_bands(loops))


def picking(view: View, axis: int, code: int) -> tuple[int, Size, Size]:
    """The parameters of an instruction that moves along an axis by an index."""
    return code, view.stride(axis), view.shape[axis]


def across(view: View, axis: int, shape: Sequence[Size]) -> View:
    """The corner of `view` that has `shape`, standing still along one axis."""
    counts = [1 if index == axis else n for index, n in enumerate(shape)]
    return view.crop([0] * len(shape), counts).expand(shape)


def axis_order(formula: Formula) -> list[int]:
    """The formula's axes, outermost in memory first."""
    order = list(dict.fromkeys(level.axis for level in LoopRecipe(formula).loops()))
    for axis in range(len(formula.shape)):
        if axis not in order:  # it has size 1
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return order


def is_by_planes(image: Formula, leading: int = 2) -> bool:
    """Whether its `leading` axes, the batch and the channels, are also outermost in memory."""
    return 0 not in image.shape and axis_order(image)[:leading] == list(range(leading))


def _longer_inside(loops: list[Level], source: int) -> list[Level]:
    """A few channels that are gathered cost more than a row that is scattered."""
    *outer, middle, inner = [Level(1, ()), *loops]
    is_turned = outer and middle.strides[source] == 1 and inner.strides[source] not in (0, 1)
    if is_turned and typical(inner.size) < _FEW_LANES < typical(middle.size):
        return [*outer[1:], inner, middle]
    return loops


def _cropped(width: Size) -> Size:
    """Unlike `min`, it has the same guard for a width of 0 as for a larger one."""
    return 0 if width >= 0 else width


def with_target(loops: Sequence[Level], strides: Sequence[Size]) -> list[Level]:
    return [level._replace(strides=(s, *level.strides)) for level, s in zip(loops, strides)]


def _free_bands(loops: Sequence[Level]) -> Size:
    """How many rounds of the outer loops write to elements of their own."""
    moving = itertools.takewhile(lambda level: level.strides[:1] not in ((), (0,)), loops)
    return math.prod(level.size for level in moving)
