"""A float32 twin of a half-precision model, in which no update or gradient is too small.

`convert --dtype float32` would not do: it widens the frozen weights too, which doubles their
memory, it narrows float64, and it leaves in halves the state that a Loop carries.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from legato.editing.edits import edited
from legato.ir import Graph, Module, Node, Tensor, dtypes
from legato.ir.dtypes import FLOAT32, HALVES
from legato.ir.signatures import DTYPE_ATTRIBUTES

_HALF_CODES = set(map(dtypes.to_onnx, HALVES))


def has_halves(graph: Graph) -> bool:
    """Whether any tensor of a typed graph is float16 or bfloat16."""
    made = (y for node in graph.walk() for y in node.results())
    return any(x.known_dtype in HALVES for x in (*graph.inputs, *graph.initializers, *made))


def widened(module: Module, trained: Container[str]) -> Module:
    """In float32. Frozen matrices stay behind a Cast, which the runtime reads through."""
    graph, twins = module.graph, {}
    inputs = (x for body in graph.graphs() for x in body.inputs)
    for x in (x for x in (*inputs, *graph.initializers) if x.known_dtype in HALVES):
        twins[x] = Tensor(FLOAT32, x.known_shape, x.name)
    frozen = {
        x: Tensor.holding(x.numpy(), x.name)
        for x in graph.initializers
        if x in twins and x.rank > 1 and x.name not in trained
    }
    casts = []
    for x, twin in twins.items():
        if x in frozen:
            twin.name = None
            casts.append(Node("Cast", (frozen[x],), {"to": dtypes.to_onnx(FLOAT32)}, (twin,)))
        else:
            twin.value, twin.default = _wide(x.value), _wide(x.default)
    initializers = [frozen.get(x, x) for x in graph.initializers]
    graph = replace(graph, nodes=casts + graph.nodes, initializers=initializers)
    nodes = {node: [_wide_node(node)] for node in graph.walk()}
    return edited(replace(module, graph=graph), twins, nodes)


def _wide(value: Any) -> Any:
    is_half = isinstance(value, np.ndarray) and value.dtype in HALVES
    return value.astype(FLOAT32) if is_half else value


def _wide_node(node: Node) -> Node:
    attrs = {}
    for name, value in node.attrs.items():
        names_a_half = name in DTYPE_ATTRIBUTES and value in _HALF_CODES
        attrs[name] = dtypes.to_onnx(FLOAT32) if names_a_half else _wide(value)
    is_same = all(attrs[name] is value for name, value in node.attrs.items())
    return node if is_same else node.with_attributes(attrs)
