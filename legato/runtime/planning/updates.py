"""Writes outputs over the inputs that they replace, as a training step does with its weights."""

from collections import Counter
from collections.abc import Sequence

from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import Buffer, View
from legato.runtime.planning.worklist import Worklist


def write_in_place(work: Worklist, updates: Sequence[tuple[Formula, View]]) -> None:
    """Every other task must be in the list already, so that nothing later reads an old value.

    An input is overwritten once no other update needs it. An update that stands in the way of
    that, or reads its own input at other places than it writes, goes through a copy.
    """
    pending = {target.buffer: (formula, target) for formula, target in updates}

    def others(formula: Formula, target: View) -> set[Buffer]:
        return {view.buffer for view in formula.views if view.buffer in pending} - {target.buffer}

    for buffer, (formula, target) in pending.items():
        own = [part for part in formula.parts if part.view and part.view.buffer is buffer]
        if any(part.op != "Load" or part.view != target for part in own):
            pending[buffer] = formulas.load(work.copy(formula)), target
    readers = Counter(buffer for update in pending.values() for buffer in others(*update))
    while pending:
        free = [buffer for buffer in pending if not readers[buffer]]
        for buffer in free or [next(x for x in pending if others(*pending[x]))]:
            formula, target = pending[buffer]
            readers.subtract(others(formula, target))
            if free:
                work.write(formula, target)
                del pending[buffer]
            else:
                pending[buffer] = formulas.load(work.copy(formula)), target
