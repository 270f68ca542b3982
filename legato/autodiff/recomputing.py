"""`--recompute`: keep only what passes between segments of the forward pass, and compute each
segment again just before its backward pass.

The copies start from `Max(x, x)`, which is `x`. That keeps any engine from merging them with the
originals, as it would after an Identity.
"""

import bisect
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from legato.autodiff.driver import WATCH
from legato.ir import Graph, Node, Tensor, dims, dtypes, traits

_USUAL_SIZE = 64  # of a symbolic axis: only the proportions matter
_KEPT = {*traits.RANDOM, *traits.CONTROL_FLOW, WATCH, "Shape", "legato::Uniform"}
_MARKS = {**dict.fromkeys(dtypes.ORDINARY, "Max"), dtypes.BOOL: "And"}


def with_recomputation(graph: Graph, forward_nodes: Container[Node]) -> Graph:
    is_forward = {node: node in forward_nodes or node.op == "Constant" for node in graph.nodes}
    forward = [node for node in graph.nodes if is_forward[node]]
    made = {y for node in forward for y in node.results()}
    for node in graph.nodes:  # a size is read early, so that its tensor need not stay for it
        is_forward[node] |= node.op == "Shape" and node.inputs[0] in made
    backward = [node for node in graph.nodes if not is_forward[node]]
    activations = _activations(graph, forward)
    repeatable = [node for node in forward if _is_repeatable(node, activations)]
    saved = {x for node in backward for x in node.reads()}
    segments = _segments(repeatable, saved)[:-1]  # the last is needed again at once

    kept = {y.tensor for y in graph.outputs}
    owners: dict[Tensor, _Segment] = {}
    for nodes in segments:
        inside = set(nodes)
        read_later = (x for node in forward if node not in inside for x in node.reads())
        segment = _Segment(nodes, kept.union(read_later), activations)
        owners |= dict.fromkeys(segment.makers, segment)
    nodes = [node for node in graph.nodes if is_forward[node]]
    for node in backward:
        twins = {x: owners[x].again(x, nodes) for x in node.reads() if x in owners}
        nodes += Graph([], [], [node]).substituted(twins).nodes if twins else [node]
    return replace(graph, nodes=nodes)


def _activations(graph: Graph, forward: Sequence[Node]) -> set[Tensor]:
    """What changes from step to step, the weights aside."""
    found = {x for x in graph.inputs if x.default is None or not x.is_float}
    for node in forward:
        if node.op != "Shape" and not found.isdisjoint(node.reads()):
            found.update(y for y in node.results() if y.content is None)
    return found


def _is_repeatable(node: Node, activations: set[Tensor]) -> bool:
    results = node.results()
    is_plain = all(y.known_dtype in dtypes.ORDINARY and y in activations for y in results)
    return is_plain and bool(results) and node.op not in _KEPT and not node.subgraphs()


def _bytes(x: Tensor) -> int:
    return 0 if x.known_shape is None else dims.at_size(x.size, _USUAL_SIZE) * x.dtype.itemsize


def _segments(nodes: Sequence[Node], saved: set[Tensor]) -> list[Sequence[Node]]:
    """Cut where little passes, so that the cuts and one segment weigh about the same."""
    last_read = {x: index for index, node in enumerate(nodes) for x in node.reads()}
    changes, weights = [0] * (len(nodes) + 1), []
    for index, node in enumerate(nodes):
        for y in node.results():
            changes[index] += _bytes(y)
            changes[last_read.get(y, index)] -= _bytes(y)
        weights.append(sum(_bytes(y) for y in node.results() if y in saved))
    passing, reached = list(itertools.accumulate(changes)), list(itertools.accumulate(weights))
    if not any(weights):
        return []
    usual_cut = sorted(passing)[len(passing) // 10] or max(weights)
    share = math.sqrt(reached[-1] * usual_cut)
    cuts = [0, *_cuts(passing, reached, share), len(nodes)]
    return [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]


def _cuts(passing: Sequence[int], reached: Sequence[int], share: float) -> Iterator[int]:
    start, before = 0, 0
    while reached[-1] - before > 1.5 * share:
        first = bisect.bisect_left(reached, before + share / 2, start)
        last = bisect.bisect_right(reached, min(reached[first] + share, reached[-1] - share / 2))
        best = min(range(first, max(last, first + 1)), key=passing.__getitem__)
        start, before = best + 1, reached[best]
        yield start


class _Segment:
    def __init__(self, nodes: Sequence[Node], kept: set[Tensor], activations: set[Tensor]) -> None:
        self.nodes, self.activations = nodes, activations
        self.makers = {y: node for node in nodes for y in node.results() if y not in kept}
        self.twins: dict[Tensor, Tensor] = {}

    def again(self, y: Tensor, emitted: list[Node]) -> Tensor:
        """The twin of one of its results. The nodes that this needs are added to `emitted`."""
        missing, wanted = [], {y}
        for node in reversed(self.nodes) if y not in self.twins else ():
            if not wanted.isdisjoint(node.outputs):
                missing.append(node)
                wanted.update(x for x in node.reads() if x in self.makers and x not in self.twins)
        for node in reversed(missing):
            inputs = tuple(self._input(x, node, emitted) for x in node.inputs)
            outputs = tuple(
                None if x is None else Tensor(x.dtype, x.known_shape) for x in node.outputs
            )
            emitted.append(_made(replace(node, inputs=inputs, outputs=outputs, name=None)))
            self.twins.update(
                (x, twin)
                for x, twin in zip(node.outputs, outputs)
                if x is not None and twin is not None
            )
        return self.twins[y]

    def _input(self, x: Tensor, reader: Node, emitted: list[Node]) -> Tensor:
        if x not in self.twins and x in self.activations and x.known_dtype in _MARKS:
            self.twins[x] = Tensor(x.dtype, x.known_shape)
            mark = Node(_MARKS[x.dtype], (x, x), {}, (self.twins[x],), origin=reader.origin)
            emitted.append(_made(mark))
        return self.twins.get(x, x)


def _made(node: Node) -> Node:
    for y in node.results():
        y.node = node
    return node
