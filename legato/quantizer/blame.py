"""Which layers cause the error, from one model in which a switch quantizes each of them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.ir import Module, Node, Tensor, dtypes
from legato.ir.graph import fresh_name
from legato.quantizer.measuring import Yardstick
from legato.quantizer.rewrite import Draft, Replacement, Rewrite, with_nodes

_RUNS = 256  # of a batch, over all layers. Each layer gets at least one


class LayerError(NamedTuple):
    name: str
    op: str
    error: float  # of the outputs, when no other layer is quantized
    share: float  # of the sum of the squares of all those errors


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
        batches = max(1, _RUNS // len(layers))
        numbers = self._job.progress.track(range(len(layers)), "measuring layers")
        errors = [self.error([number], batches) for number in numbers]
        squares = np.square(np.minimum(errors, 1e6))
        shares = squares / (squares.sum() or 1)
        return [
            LayerError(node.origin, node.op_type, error, float(share))
            for node, error, share in zip(layers, errors, shares)
        ]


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
