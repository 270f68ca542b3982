"""Weights of float16, which LiteRT stores as they are and widens once, as it loads them."""

from dataclasses import replace

import numpy as np

from legato.ir import Graph, Node, Tensor
from legato.ir.dtypes import FLOAT16, FLOAT32
from legato.litert.translator import DOMAIN

_SMALLEST = 256  # elements, below which a node takes more bytes than it saves


def has_halves(graph: Graph) -> bool:
    tensors = (x for each in graph.graphs() for x in each.tensors())
    return any(x.value is not None and x.dtype == FLOAT16 for x in tensors)


def with_halves(graph: Graph) -> Graph:
    """Each constant that loses nothing as float16 is stored so, behind a DEQUANTIZE."""
    nodes: list[Node] = []
    twins: dict[Tensor, Tensor] = {}

    def twin(x: Tensor, reader: Node) -> Tensor:
        if x not in twins:
            twins[x] = x
            if (halves := _as_halves(x)) is not None:
                twins[x] = y = Tensor(FLOAT32, x.shape)
                stored = Tensor.holding(halves, x.name)
                y.node = Node(f"{DOMAIN}::DEQUANTIZE", (stored,), {}, (y,), origin=reader.origin)
                nodes.append(y.node)
        return twins[x]

    for node in graph.nodes:
        inputs = tuple(x if x is None else twin(x, node) for x in node.inputs)
        bodies = {name: with_halves(x) for name, x in node.attrs.items() if isinstance(x, Graph)}
        nodes.append(replace(node, inputs=inputs, attrs=node.attrs | bodies))
    return replace(graph, nodes=nodes)


def _as_halves(x: Tensor) -> np.ndarray | None:
    if x.value is None or x.dtype != FLOAT32 or x.value.size < _SMALLEST:
        return None
    with np.errstate(over="ignore"):
        halves = x.value.astype(FLOAT16)
    return halves if np.array_equal(halves, x.value) else None
