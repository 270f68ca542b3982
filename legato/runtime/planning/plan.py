"""A plan: a table of steps for a range of sizes, ready to run."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from legato.errors import InputError, about_node
from legato.host.memory import require_memory
from legato.ir import DType, Tensor
from legato.runtime.alignment import aligned
from legato.runtime.codegen import Address, Call
from legato.runtime.codegen.control import leaves
from legato.runtime.execute.binding import SizeProgram
from legato.runtime.execute.layout import ROUND, Step, image
from legato.runtime.execute.table import StepTable
from legato.runtime.planning.arena import Layout
from legato.runtime.planning.finishing import with_finishes
from legato.runtime.planning.recurrences import with_rounds
from legato.runtime.planning.schedule import PlannedStep, grids, schedule
from legato.runtime.planning.tasks import Turn
from legato.runtime.planning.views import Place
from legato.runtime.planning.worklist import RunFailure, Worklist
from legato.runtime.sizes import Guards, Size, is_fixed, typical


class Timing(NamedTuple):
    """What one step did, and how long it took."""

    origins: Sequence[str]  # that of the most work first
    flops: int
    seconds: float


Outputs = tuple[tuple[int, ...], DType, int]  # a shape, a dtype, and how many in a row have them


class Registers(NamedTuple):
    """Where the program of a plan's table puts these."""

    arena: int
    work: int
    shapes: Sequence[list[int]]  # of the outputs


class Draft:
    """A plan's steps and memory, while they are still objects that can be looked at."""

    def __init__(self, work: Worklist) -> None:
        self.work = work
        steps = _with_fills(schedule(with_finishes(work), work.threads), work)
        self.steps = with_rounds(steps, work.threads)
        self.grids = grids(self.steps, work.threads)
        self.layout = Layout(self.steps, self.grids, work.threads)
        if is_fixed(self.layout.size):
            require_memory(self.layout.size)

    def table_steps(self) -> list[Step]:
        firsts = [step.tasks[0] for step in self.steps]
        labels = {task.label: i for i, task in enumerate(firsts) if isinstance(task, Turn)}
        result = []
        for step, grid, first in zip(self.steps, self.grids, firsts):
            with about_node(first.origin):
                calls = [x for task in step.tasks for x in task.calls(step.bands)]
                calls = [self._placed(call, step) for call in calls]
            is_jump = isinstance(first, Turn) and first.target is not None
            jump = (labels[first.target], first.cost) if is_jump else ()  # type: ignore[attr-defined]
            rounds = step.rounds.count if step.rounds else 1
            result.append(Step(calls, grid, *jump)._replace(rounds=rounds))
        return result

    def _placed(self, call: Call, step: PlannedStep) -> Call:
        def address(place: Place) -> Address:
            is_counter = step.rounds and place.buffer.owner is step.rounds.counter
            return ROUND if is_counter else self.layout.address(place)

        flat = leaves(call.args, stop=Place)
        return Call(call.kernel, [address(x) if isinstance(x, Place) else x for x in flat])


class Plan:
    """It holds nothing but numbers, names and constants, so that it can be stored."""

    def __init__(self, draft: Draft, guards: Guards, outputs: Sequence[Tensor]) -> None:
        self.threads, self.uses_amx = draft.work.threads, draft.work.uses_amx
        self._places: dict[Size, int] = {}  # of the sizes that are reported
        self._arena = self._place(draft.layout.size)
        self._shapes = [tuple(map(self._place, y.shape)) for y in outputs]
        alike = itertools.groupby(zip(self._shapes, (y.dtype for y in outputs)))
        self._outputs = [(shape, dtype, len(list(each))) for (shape, dtype), each in alike]
        self._output_bytes = self._place(sum(y.size * y.dtype.itemsize for y in outputs))
        self._faults = [
            x._replace(sizes=tuple(map(self._place, x.sizes))) for x in draft.work.errors
        ]
        self._flops = [self._place(sum(x.flops for x in step.tasks)) for step in draft.steps]
        tasks = [task for step in draft.steps for task in step.tasks]
        self._work = self._place(sum(n * x for x, n in Counter(x.work for x in tasks).items()))
        self.has_loop = any(isinstance(task, Turn) and task.cost != 0 for task in tasks)
        self._origins = list(map(_origins, draft.steps))
        self._image = image(draft.table_steps(), guards, list(self._places))
        self._places.clear()
        self._sizes: list[int] = []

    @functools.cached_property
    def _table(self) -> StepTable:
        held = [aligned(x) if isinstance(x, np.ndarray) else x for x in self._image.held]
        return StepTable(self._image._replace(held=held))

    def copy_of_table(self) -> tuple[StepTable, Registers]:
        """One that can be bound to other sizes than the plan is."""
        own = self._table.image
        program = SizeProgram(own.program.words.copy())
        _, _, *reported = own.reported.tolist()
        shapes = [[reported[i] for i in shape] for shape in self._shapes]
        table = StepTable(own._replace(words=own.words.copy(), program=program))
        return table, Registers(reported[self._arena], reported[self._work], shapes)

    def _place(self, size: Size) -> int:
        return self._places.setdefault(size, len(self._places))

    def bind(self, numbers: np.ndarray) -> tuple[int, list[Outputs]] | None:
        """Returns the arena's size and the outputs, or None if any overflows."""
        sizes = self._table.bind(numbers)
        if sizes is None:
            return None
        self._sizes = sizes
        require_memory(sizes[self._arena] + sizes[self._output_bytes])
        outputs = [(tuple([sizes[i] for i in x]), dtype, n) for x, dtype, n in self._outputs]
        return sizes[self._arena], outputs

    def run(self, bases: Sequence[int], timings: list[Timing] | None = None) -> None:
        error, seconds = self._table.run(bases, self.threads, timed=timings is not None)
        if error:
            raise self._error(self._faults[error])
        if timings is not None and seconds is not None:
            flops = (self._sizes[place] for place in self._flops)
            timings += map(Timing, self._origins, flops, seconds.tolist())

    def _error(self, fault: RunFailure) -> InputError:
        sizes = [self._sizes[place] for place in fault.sizes]
        return InputError(fault.message.format(*sizes) if sizes else fault.message).at(fault.origin)


def _origins(step: PlannedStep) -> list[str]:
    heaviest = max(step.tasks, key=lambda task: typical(task.work))
    return list(dict.fromkeys(task.origin for task in (heaviest, *step.tasks)))


def _with_fills(steps: Sequence[PlannedStep], work: Worklist) -> list[PlannedStep]:
    """Accumulators are filled just before their first use, which keeps their lives short."""
    result, filled = [], set()
    for step in steps:
        for task in step.tasks:
            buffer = task.write.buffer
            if buffer.fill is not None and buffer not in filled:
                filled.add(buffer)
                work.origin = task.origin
                work.fill(buffer)
                result.append(PlannedStep(work.tasks[-1]))
        result.append(step)
    return result
