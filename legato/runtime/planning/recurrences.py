"""Takes each tile through all rounds of a Loop whose body can be one step.

Within a step, a tile reads nothing that another writes. So its next round needs only its own last
one, and no thread has to wait for another: each takes its rows of a recurrent layer to the end.
"""

from collections.abc import Sequence
from dataclasses import replace

from legato.runtime.planning.schedule import PlannedStep
from legato.runtime.planning.tasks import Turn

_MOST_WORK = 2**37  # that may be done with no pause for a Ctrl-C: a few seconds'


def with_rounds(steps: Sequence[PlannedStep], threads: int) -> list[PlannedStep]:
    result: list[PlannedStep] = []
    opening, start = None, 0  # the latest turn, and where the steps after it begin
    for step in steps:
        turn = step.tasks[0]
        if not isinstance(turn, Turn):
            result.append(step)
            continue
        if opening and opening.rounds and turn.target is opening.label:
            cost, body = opening.rounds.count * turn.cost, _as_one(result[start:], threads)
            if body and 0 <= cost <= _MOST_WORK:
                body.rounds, result[start:] = opening.rounds, [body]
                step = PlannedStep(replace(turn, target=opening.target, cost=cost))
        result.append(step)
        opening, start = turn, len(result)
    return result


def _as_one(steps: Sequence[PlannedStep], threads: int) -> PlannedStep | None:
    """Tasks that share no buffer have steps of their own, but may share their bands.

    An accumulator must be filled by a step of its own.
    """
    tasks = [task for step in steps for task in step.tasks]
    if not tasks or any(task.write.buffer.fill is not None for task in tasks):
        return None
    step = PlannedStep(tasks[0])
    return step if all(step.admit(task, threads) for task in tasks[1:]) else None
