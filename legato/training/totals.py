"""The sums over a whole batch that its parts need, found by passes over the parts."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from legato.autodiff.division import Total
from legato.ir import Arrays, Module, Output
from legato.training.programs import PrunedProgram
from legato.training.world import World


class Totals:
    """`module_for` gives the module that computes some outputs of the graph with the totals."""

    def __init__(
        self,
        totals: Sequence[Total],
        module_for: Callable[[list[Output]], Module],
        threads: int,
        world: World,
    ) -> None:
        self.world, self.rounds = world, []
        for number in sorted({total.round for total in totals}):
            own = [total for total in totals if total.round == number]
            outputs = [Output(f"part of {total.whole.name}", total.part) for total in own]
            self.rounds.append((PrunedProgram(module_for(outputs), threads), own))

    def over(self, parts: Callable[[], Iterable[Arrays]]) -> Arrays:
        """`parts` gives the feeds of this rank's parts, anew for each round."""
        found: Arrays = {}
        for program, totals in self.rounds:
            sums = [np.zeros(total.whole.static_shape) for total in totals]
            for feeds in parts():
                for summed, part in zip(sums, program(feeds | found)):
                    summed += part
            for total, summed in zip(totals, sums):
                self.world.add_up(summed.reshape(-1))
                found[str(total.whole.name)] = summed.astype(total.whole.dtype)
        return found
