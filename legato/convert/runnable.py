"""Faults that fixed sizes make certain, though every node has a shape."""

import contextlib
from dataclasses import replace

import numpy as np

from legato.errors import LegatoError, ModelError, about_node
from legato.ir import Graph, Module, Node, Output, Tensor, dims, inference, primitives, traits
from legato.lowerings.lowerer import ToPrimitives
from legato.lowerings.typed import typed

_INDEXING = traits.GATHERS | traits.SCATTERS
_LARGEST = 2**24  # the most elements that are computed on the way to an index


def require_runnable(module: Module) -> None:
    """Raises if a node of a typed module would fail whatever the inputs hold."""
    graph = typed(module) if module.functions else module.graph
    values = _constant_indices(replace(module, graph=graph))
    _check(graph, values)


def _check(graph: Graph, values: dict[Tensor, np.ndarray]) -> None:
    for node in graph.nodes:
        with about_node(node.origin):
            if isinstance(node.refusal, ModelError):
                raise node.refusal
            _check_operands(node, values)
        _check_bodies(node, values)


def _check_bodies(node: Node, values: dict[Tensor, np.ndarray]) -> None:
    """One of an If's branches runs, and so does the body of a Loop that is sure to start."""
    if node.op == "Loop":
        limits = [x.value for x in node.inputs[:2] if x is not None]
        if any(limit is None or not (limit > 0).all() for limit in limits):
            return
    errors = []
    for body in node.subgraphs() if node.op in traits.CONTROL_FLOW else ():
        try:
            return _check(body, values)
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _check_operands(node: Node, values: dict[Tensor, np.ndarray]) -> None:
    x, other = node.input(0), node.input(1)
    if x is None or x.known_shape is None:
        return
    value = None if other is None else values.get(other, other.value)
    if node.op in _INDEXING and value is not None:
        _check_indices(node, value)
    if node.op in traits.DIVISIONS and value is not None and not x.is_float and not value.all():
        raise ModelError(f"this {node.op} divides an integer by 0")
    if node.op in ("ArgMax", "ArgMin") and x.shape[node.attrs.get("axis", 0)] == 0:
        raise ModelError(f"this {node.op} has no element to choose")
    if node.op in traits.WINDOWS and 0 in (node.output.known_shape or ())[2:] and 0 not in x.shape:
        raise ModelError(f"the kernel of this {node.op} is larger than {dims.show(x.shape[2:])}")


def _check_indices(node: Node, indices: np.ndarray) -> None:
    shape = node.inputs[0].shape
    if node.op.endswith("ND"):
        pairs = zip(shape[node.attrs.get("batch_dims", 0) :], np.moveaxis(indices, -1, 0))
    else:
        pairs = zip([shape[node.attrs.get("axis", 0)]], [indices])
    for size, along in pairs:
        for index in (along.min(), along.max()) if along.size else ():
            if isinstance(size, int) and not -size <= int(index) < size:
                raise ModelError(f"this {node.op} has the index {index} for an axis of {size}")


def _constant_indices(module: Module) -> dict[Tensor, np.ndarray]:
    """Those that depend on no input, but are too large to have been folded."""
    graph, fed = module.graph, set(module.graph.inputs)
    for node in graph.nodes:
        if node.op in traits.RANDOM or not fed.isdisjoint(node.reads()):
            fed.update(node.results())
    indices = [node.inputs[1] for node in graph.nodes if node.op in _INDEXING]
    indices = [x for x in indices if x not in fed and x.value is None]
    part = Graph([], [Output(None, x) for x in indices], graph.nodes, graph.initializers).pruned()
    with contextlib.suppress(LegatoError):
        part = ToPrimitives(module).rebuild(part)
        values = _computed(part)
        return {x: values[y.tensor] for x, y in zip(indices, part.outputs) if y.tensor in values}
    return {}


def _computed(graph: Graph) -> dict[Tensor, np.ndarray]:
    values = {x: x.value for x in graph.tensors() if x.value is not None}
    for node in graph.nodes:
        is_small = all(y.is_static and int(y.size) <= _LARGEST for y in node.results())
        is_plain = primitives.is_primitive(node) and node.inputs and not node.subgraphs()
        if is_small and is_plain and all(x in values for x in node.reads()):
            values.update(zip(node.outputs, inference.compute(node, *map(values.get, node.inputs))))
    return values
