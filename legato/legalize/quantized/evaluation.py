"""A few nodes of a graph, computed in NumPy."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Graph, Module, Node, Output, Tensor, inference, primitives, traits
from legato.lowerings.lowerer import ToPrimitives

Values = Mapping[Tensor, np.ndarray]


class Evaluator:
    """It lowers the nodes once, for inputs like `example`. All else that they read is stored."""

    def __init__(self, module: Module, nodes: Sequence[Node], example: Values) -> None:
        g = ToPrimitives(module)
        g.trusts_shapes = False
        self._twins = {x: g.input(None, array.dtype, array.shape) for x, array in example.items()}
        made = [y for node in nodes for y in node.results()]
        read = {x for node in nodes for x in node.reads()}
        self._twins |= {x: g.const(x.numpy()) for x in read.difference(made, example)}
        g.replay(Graph([], [], list(nodes)), self._twins)
        self._made = made
        self._nodes = g.finish([Output(None, self._twins[y]) for y in made]).nodes
        for node in self._nodes:
            is_plain = node.op in primitives.PRIMITIVES or node.op == "Constant"
            if not is_plain or node.op in traits.RANDOM or not node.output.is_static:
                raise UnsupportedError(f"{node.op} cannot be computed ahead of a run")

    def __call__(self, given: Values) -> dict[Tensor, np.ndarray]:
        """The results of all the nodes."""
        known = {self._twins[x]: array for x, array in given.items()}
        for node in self._nodes:
            if node.op == "Constant":
                known[node.output] = node.attrs["value"]
            else:
                arrays = (None if x is None else known.get(x, x.value) for x in node.inputs)
                known.update(zip(node.outputs, inference.compute(node, *arrays)))
        return {y: known[self._twins[y]] for y in self._made}


def fixed_tensors(graph: Graph) -> set[Tensor]:
    """Those that follow from stored tensors alone."""
    fixed = {x for each in graph.graphs() for x in each.tensors() if x.is_stored}
    for node in graph.walk():
        is_plain = node.op not in traits.RANDOM and not node.subgraphs()
        if is_plain and fixed.issuperset(node.reads()):
            fixed.update(node.results())
    return fixed


def makers(x: Tensor, ends: Iterable[str] = ()) -> list[Node]:
    """The nodes that compute a fixed tensor, in order, back to stored tensors or to these ops."""
    found: dict[Node, None] = {}
    pending = [(x, False)]
    while pending:
        y, is_ready = pending.pop()
        if y.node is None or y.is_stored or y.node in found:
            continue
        if is_ready or y.node.op in ends:
            found[y.node] = None
        else:
            pending += [(y, True), *((operand, False) for operand in y.node.reads())]
    return list(found)


def fixed_value(module: Module, x: Tensor) -> np.ndarray:
    return x.numpy() if x.is_stored else Evaluator(module, makers(x), {})({})[x]
