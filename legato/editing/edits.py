"""The one way to edit a user's graph.

A pass replays a graph into a builder, which types its nodes, drops dead ones and moves the weights
of subgraphs out. An edit names the tensors and nodes that change, and all else stays as it is.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

from legato.ir import Graph, Module, Node, Tensor

_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def edited(
    module: Module,
    tensors: Mapping[Tensor, Tensor],
    nodes: Mapping[Node, Sequence[Node]],
    initializers: Sequence[Tensor] = (),
) -> Module:
    """With others in the place of some tensors and nodes, at any depth, and more initializers."""
    graph = _relinked(module.graph.substituted(tensors, nodes))
    graph.initializers += initializers
    header = copy.deepcopy(module.header)
    if initializers and 0 < header.ir_version < _FREE_INITIALIZERS:
        header.ir_version = _FREE_INITIALIZERS
    return replace(module, graph=graph, header=header)


def _relinked(graph: Graph) -> Graph:
    """With results of its own, so that `Tensor.node` leads to the edited node, not the source's."""
    results = (y for node in graph.walk() for y in node.results())
    twins = {y: Tensor(y.known_dtype, y.known_shape, y.name) for y in results}
    graph = graph.substituted(twins)
    for node in graph.walk():
        for y in node.results():
            twins[y].node, twins[y].declared = node, y.declared
        node.outputs = tuple(map(twins.get, node.outputs))
    return graph
