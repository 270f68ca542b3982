"""Cutting a graph into parts that a device and its host run by turns."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from legato.errors import UnsupportedError
from legato.ir import Graph, Node, Output, Tensor


class Part(NamedTuple):
    is_on_device: bool
    graph: Graph


def _turns(nodes: list[Node], on_host: Container[Node], host_starts: bool) -> dict[Node, int]:
    """The number of each node's part. Taking the earliest possible gives the fewest parts."""
    turns: dict[Node, int] = {}
    for node in nodes:
        ready = max((turns[x.node] for x in node.reads() if x.node in turns), default=0)
        is_hosts_turn = (ready % 2 == 0) == host_starts
        turns[node] = ready if is_hosts_turn == (node in on_host) else ready + 1
    return turns


def parts_of(graph: Graph, illegal: set[Node]) -> list[Part]:
    """The host takes the illegal nodes, and those whose subgraphs hold one.

    Tensors pass by name. Each part has its own copy of the constants and weights that it reads.
    """
    on_host = {n for n in graph.nodes if not illegal.isdisjoint(Graph([], [], [n]).walk())}
    nodes = [node for node in graph.nodes if node.op != "Constant"]
    if not nodes:
        return [Part(True, graph)]
    turns = min(
        (_turns(nodes, on_host, host_starts) for host_starts in (False, True)),
        key=lambda turns: len(set(turns.values())),
    )
    groups = [[n for n in nodes if turns[n] == turn] for turn in sorted(set(turns.values()))]
    passed = {x for n in nodes for x in n.reads() if x.node in turns and turns[x.node] != turns[n]}
    _name_uniquely(graph, passed)
    parts = []
    for group in groups:
        made = {y: None for node in group for y in node.results()}
        outputs = [y for y in graph.outputs if y.tensor in made]
        if group is groups[-1]:  # it also hands on what no node makes
            outputs += [y for y in graph.outputs if y.tensor.node not in turns]
        named = {y.name for y in outputs}
        outputs += [Output(y.name, y) for y in made if y in passed and y.name not in named]
        parts.append(Part(group[0] not in on_host, _graph(graph, group, outputs)))
    return parts


def _name_uniquely(graph: Graph, passed: set[Tensor]) -> None:
    owners: dict[str | None, Tensor] = {x.name: x for x in reversed(graph.tensors())}
    owners |= {y.name: y.tensor for y in graph.outputs}
    for number, x in enumerate(x for x in graph.tensors() if x in passed):
        if x.known_dtype is None or x.known_shape is None:
            raise UnsupportedError(f"'{x.name}' would pass between parts, and has no known type")
        name = x.name or f"passed_{number}"
        while owners.setdefault(name, x) is not x:
            name += "_"
        x.name = name


def _graph(whole: Graph, nodes: list[Node], outputs: list[Output]) -> Graph:
    made = {y for node in nodes for y in node.results()}
    read = [x for node in nodes for x in node.reads()] + [y.tensor for y in outputs]
    outer = [x for x in dict.fromkeys(read) if x not in made]
    constants = [x.node for x in outer if x.node is not None and x.node.op == "Constant"]
    weights = set(whole.initializers)
    inputs = [x for x in outer if x not in weights and x.node not in constants]
    return replace(
        whole,
        inputs=inputs,
        outputs=outputs,
        nodes=[*constants, *nodes],
        initializers=[x for x in outer if x in weights],
    )
