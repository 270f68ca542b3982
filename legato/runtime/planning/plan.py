"""A plan: tables of steps for one set of shapes, ready to run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from legato.errors import InputError, about_node
from legato.ir.limits import require_memory
from legato.runtime.codegen import Compiled
from legato.runtime.codegen.control import leaves
from legato.runtime.execute.table import Call, Step, Table
from legato.runtime.planning.arena import Layout
from legato.runtime.planning.schedule import PlannedStep, schedule
from legato.runtime.planning.tasks import HostTask, Task
from legato.runtime.planning.views import Place, View
from legato.runtime.planning.worklist import Worklist


@dataclass
class Timing:
    """What one step did, and how long it took."""

    tasks: Sequence[Task]
    seconds: float


class Plan:
    def __init__(self, work: Worklist) -> None:
        self.threads, self.errors = work.threads, work.errors
        self.steps = _with_fills(schedule(work.tasks, work.threads), work)
        tilings = [step.tiling(self.threads) for step in self.steps]
        self.layout = Layout(self.steps, [tiles for tiles, _ in tilings], self.threads)
        require_memory(self.layout.size)
        self.tables: list[tuple[Table | HostTask, list[PlannedStep]]] = []
        entries: list[Step] = []
        for index, (step, tiling) in enumerate(zip(self.steps, tilings), 1):
            if isinstance(step.tasks[0], HostTask):
                self.tables.append((step.tasks[0], [step]))
                continue
            with about_node(step.tasks[0].origin):
                calls = [call for task in step.tasks for call in task.calls(step.bands)]
            entries.append(Step([self._placed(*call) for call in calls], *tiling))
            if index == len(self.steps) or isinstance(self.steps[index].tasks[0], HostTask):
                self.tables.append((Table(entries), self.steps[index - len(entries) : index]))
                entries = []

    def _placed(self, kernel: Compiled, args: Sequence[object]) -> Call:
        flat = leaves(args, stop=Place)
        return Call(kernel, [self.layout.address(x) if isinstance(x, Place) else x for x in flat])

    def run(self, bases: Sequence[int], timings: list[Timing] | None = None) -> bool:
        """Returns False if an algorithm that needs finite values met others."""
        finite = True
        for table, steps in self.tables:
            if isinstance(table, HostTask):
                start = time.perf_counter()
                with about_node(table.origin):
                    results = table.function(*(self._array(x, bases) for x in table.inputs))
                for view, result in zip(table.outputs, results):
                    self._array(view, bases)[...] = result
                seconds: Sequence[float] = [time.perf_counter() - start]
            else:
                outcome = table.run(bases, self.threads, timed=timings is not None)
                if outcome.error:
                    raise InputError(self.errors[outcome.error])
                finite, seconds = finite and not outcome.not_finite, outcome.seconds  # type: ignore[assignment]
            if timings is not None:
                timings += (Timing(step.tasks, each) for step, each in zip(steps, seconds))
        return finite

    def _array(self, view: View, bases: Sequence[int]) -> np.ndarray:
        slot, offset, *_ = self.layout.address(Place(view.buffer))
        return view.numpy(bases[slot] + offset)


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
