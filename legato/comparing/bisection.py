"""Bisection of a graph: the fewest nodes, taken in order, that still show a fault."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from legato.ir import Graph, Node, Tensor

Finding = TypeVar("Finding")


def shortest_failing(
    nodes: Sequence[Node], trial: Callable[[Sequence[Node]], Finding | None]
) -> tuple[Sequence[Node], Finding] | None:
    """A prefix that fails though it passes without its last node, and what its trial found.

    A trial returns None for a pass, and so does this if all the nodes together pass.
    """
    passing, failing = 0, len(nodes)
    finding = trial(nodes) if nodes else None
    if finding is None:
        return None
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if (found := trial(nodes[:middle])) is None:
            passing = middle
        else:
            failing, finding = middle, found
    return nodes[:failing], finding


def frontier(graph: Graph, nodes: Sequence[Node]) -> list[Tensor]:
    """The results of some nodes that the rest of the graph needs.

    A trial asks for no others, since an engine cannot fuse away a tensor that it must hand out.
    """
    within = set(nodes)
    needed = {x for node in graph.nodes if node not in within for x in node.reads()}
    needed.update(y.tensor for y in graph.outputs)
    return [y for node in nodes for y in node.results() if y in needed]
