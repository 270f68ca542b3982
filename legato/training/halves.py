"""A float32 twin of a half-precision model, in which no update or gradient is too small."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import Graph, Node, Tensor, dtypes
from legato.ir.dtypes import FLOAT32, HALVES
from legato.ir.signatures import DTYPE_ATTRIBUTES

_HALF_CODES = set(map(dtypes.to_onnx, HALVES))


def has_halves(graph: Graph) -> bool:
    """Of a graph that has its types."""
    made = (y for node in graph.walk() for y in node.results())
    return any(x.known_dtype in HALVES for x in (*graph.inputs, *graph.initializers, *made))


def widened(graph: Graph, trained: Container[str]) -> Graph:
    """Frozen matrices stay narrow behind a Cast, and the runtime reads them as they are."""
    twins, casts = {}, []
    for x in (*graph.inputs, *graph.initializers):
        if x.known_dtype not in HALVES:
            continue
        twin = twins[x] = Tensor(FLOAT32, x.known_shape, x.name)
        if x in graph.inputs or x.rank < 2 or x.name in trained:
            twin.value, twin.default = map(_wide, (x.value, x.default))
        else:
            twin.name = None
            twin.node = Node("Cast", (x,), {"to": dtypes.to_onnx(FLOAT32)}, (twin,))
            casts.append(twin.node)
    nodes = [_wide_node(node, trained) for node in graph.nodes]
    wide = replace(graph, nodes=nodes).substituted(twins)
    stored = [old if new.node else new for old, new in zip(graph.initializers, wide.initializers)]
    return replace(wide, nodes=casts + wide.nodes, initializers=stored)


def _wide(value: Any) -> Any:
    is_half = isinstance(value, np.ndarray) and value.dtype in HALVES
    return value.astype(FLOAT32) if is_half else value


def _wide_node(node: Node, trained: Container[str]) -> Node:
    attrs = {}
    for name, value in node.attrs.items():
        if name in DTYPE_ATTRIBUTES and value in _HALF_CODES:
            value = dtypes.to_onnx(FLOAT32)
        attrs[name] = widened(value, trained) if isinstance(value, Graph) else _wide(value)
    if all(attrs[name] is value for name, value in node.attrs.items()):
        return node
    return replace(node, attrs=attrs, proto=node.proto_without_attributes())
