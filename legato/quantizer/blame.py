"""Which layers cause the error, from one model in which a switch quantizes each of them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.ir import Module, Node, Tensor, dtypes
from legato.ir.graph import fresh_name
from legato.quantizer.measuring import Yardstick
from legato.quantizer.rewrite import Draft, Replacement, Rewrite, with_nodes

_RUNS = 256  # of a batch, over all layers. Each layer gets at least one
# For texts: the most tokens times weights over all runs, and the runs that are made even so.
_WORK, _FEWEST_RUNS = 10**12, 16


class LayerError(NamedTuple):
    name: str
    op: str
    error: float  # of the outputs, when no other layer is quantized
    share: float  # of the sum of the squares of all those errors
    among: int = 1  # the neighbours that were measured together, whose error it has a part of

    @property
    def label(self) -> str:
        return self.name if self.among == 1 else f"{self.name} (mean of {self.among} layers)"


class Switchboard:
    def __init__(self, job: Rewrite, yardstick: Yardstick) -> None:
        self._job, self._yardstick = job, yardstick
        self._input = fresh_name("switches", set(job.module.graph.by_name()))
        self._run = yardstick.program(_switched(job, self._input))

    def error(self, quantized: Collection[int], batches: int | None = None) -> float:
        """With only the replacements of these numbers."""
        switches = np.isin(np.arange(len(self._job.replacements)), list(quantized))
        return max(self._yardstick.errors(self._run, {self._input: switches}, batches).values())

    def layer_errors(self) -> list[LayerError]:
        """One for each replacement."""
        layers = [each.draft.like for each in self._job.replacements]
        numbers, runs = list(range(len(layers))), self._affordable_runs()
        if runs >= len(layers):
            batches = max(1, int(min(runs, _RUNS)) // len(layers))
            found = self._shared([[number] for number in numbers], batches, "measuring layers")
        else:
            size = math.ceil(2 * len(layers) / runs)
            groups = [numbers[start : start + size] for start in numbers[::size]]
            found = self._shared(groups, 1, "measuring groups of layers")
            groups.sort(key=lambda group: -found[group[0]][0])
            worst = groups[: max(1, int(runs) // 2 // size)]
            found |= self._shared([[n] for group in worst for n in group], 1, "measuring layers")
        errors, counts = zip(*(found[number] for number in numbers))
        squares = np.square(np.minimum(errors, 1e6))
        shares = squares / (squares.sum() or 1)
        return [
            LayerError(node.origin, node.op_type, error, float(share), count)
            for node, error, share, count in zip(layers, errors, shares, counts)
        ]

    def _shared(
        self, groups: list[list[int]], batches: int, title: str
    ) -> dict[int, tuple[float, int]]:
        """For each layer, an even part of its group's error, and the size of that group."""
        found: dict[int, tuple[float, int]] = {}
        for group in self._job.progress.track(groups, title):
            part = self.error(group, batches) / math.sqrt(len(group))
            found |= dict.fromkeys(group, (part, len(group)))
        return found

    def _affordable_runs(self) -> float:
        """A large language model has too many layers to be run for each."""
        mask = self._yardstick.samples.masks[0]
        if mask is None:
            return math.inf
        weights = sum(x.numpy().size for x in self._job.module.graph.initializers)
        return max(_FEWEST_RUNS, _WORK // max(1, mask.size * weights))


def _switched(job: Rewrite, name: str) -> Module:
    switches = Tensor(dtypes.BOOL, [len(job.replacements)], name)
    graph = replace(job.module.graph, inputs=[*job.module.graph.inputs, switches])
    nodes: dict[Node, Sequence[Node]] = {
        each.old[-1]: _either(each, switches, number)
        for number, each in enumerate(job.replacements)
    }
    return with_nodes(replace(job.module, graph=graph), nodes, {})


def _either(replacement: Replacement, switches: Tensor, number: int) -> list[Node]:
    """The last old node, the new nodes, and a choice between their results."""
    last, choice = replacement.old[-1], Draft(replacement.draft.like)
    exact, rough = ({y: Tensor() for y in last.results()} for _ in range(2))
    is_on = choice.op("Gather", switches, np.int64(number))
    for y in last.results():
        choice.op("Where", is_on, rough[y], exact[y], into=y)
    new = [_renamed(node, rough) for node in replacement.draft.nodes]
    return [_renamed(last, exact), *new, *choice.nodes]


def _renamed(node: Node, twins: dict[Tensor, Tensor]) -> Node:
    inputs, outputs = (tuple(twins.get(x, x) for x in each) for each in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)
