"""The user's own graph, node for node, with other weights."""

import hashlib
import itertools
from dataclasses import replace

import numpy as np
import onnx

from legato.errors import LegatoError
from legato.frontends.arrays import Arrays
from legato.frontends.writer import write_model
from legato.ir import Graph, Module, Node, Tensor, dtypes

_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def with_weights(module: Module, weights: Arrays) -> Module:
    """Names that the model lacks, such as the optimizer's, are passed over.

    Each array takes the dtype that the model stores.
    """
    graph, twins, nodes, added = module.graph, {}, [], []
    for x in (x for x in (*graph.inputs, *graph.initializers) if x.name in weights):
        twin = twins[x] = Tensor(x.known_dtype, x.known_shape, x.name)
        twin.declared = x.declared
        value = _cast(x, weights[str(x.name)], x.dtype)
        twin.value, twin.default = (None if a is None else value for a in (x.value, x.default))
    for node in graph.nodes:
        if node.op in ("Constant", "Identity", "Cast") and node.output.name in weights:
            value = _cast(node.output, weights[str(node.output.name)], _dtype(node))
            if node.op == "Constant":
                node = replace(node, attrs={"value": value}, proto=node.proto_without_attributes())
            else:  # an alias of an array that was stored once, and now differs
                added.append(Tensor.holding(value, f"{node.output.name}_tuned"))
                node = replace(node, inputs=(added[-1],))
        nodes.append(node)
    changed = replace(graph, nodes=nodes, initializers=graph.initializers + added)
    inner = {
        x: _cast(x, weights[name], x.dtype if x.node is None else _dtype(x.node))
        for name, x in graph.inner_weights().items()
        if name in weights
    }
    return replace(module, graph=_with_inner_weights(changed, inner).substituted(twins))


def _dtype(node: Node) -> dtypes.DType:
    """Of what a Constant makes, or an Identity or a Cast of something stored."""
    if node.op == "Identity":
        source = node.inputs[0]
        return source.dtype if source.node is None else _dtype(source.node)
    return (
        node.attrs["value"].dtype if node.op == "Constant" else dtypes.from_onnx(node.attrs["to"])
    )


def _cast(x: Tensor, array: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and not np.isfinite(result).all():
        remedy = "lower --lr, or `legato convert --dtype float32` first"
        raise LegatoError(f"'{x.name}' has grown past what {dtype} holds; {remedy}")
    return result


def with_initializers(module: Module, added: list[Tensor]) -> Module:
    header = onnx.ModelProto()
    header.CopyFrom(module.header)
    if 0 < header.ir_version < _FREE_INITIALIZERS:
        header.ir_version = _FREE_INITIALIZERS
    graph = replace(module.graph, initializers=module.graph.initializers + added)
    return replace(module, graph=graph, header=header)


def fresh_name(wanted: str, taken: set[str]) -> str:
    """It is taken afterwards."""
    numbered = (f"{wanted}_{number}" for number in itertools.count(1))
    name = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
    taken.add(name)
    return name


def _with_inner_weights(graph: Graph, values: dict[Tensor, np.ndarray]) -> Graph:
    def changed(node: Node) -> Node:
        if node.op == "Constant" and node.output in values:
            attrs = {"value": values[node.output]}
            return replace(node, attrs=attrs, proto=node.proto_without_attributes())
        bodies = {k: v for k, v in node.attrs.items() if isinstance(v, Graph)}
        bodies = {name: _with_inner_weights(body, values) for name, body in bodies.items()}
        return replace(node, attrs=node.attrs | bodies)

    twins = {x: Tensor.holding(values[x], x.name) for x in graph.initializers if x in values}
    graph = replace(graph, nodes=list(map(changed, graph.nodes)))
    return graph.substituted(twins) if twins else graph


def fingerprint(module: Module) -> str:
    """Of the nodes and of every weight."""
    digest = hashlib.sha256()

    def store(array: np.ndarray, proto: onnx.TensorProto) -> None:
        proto.ClearField("doc_string")
        proto.ClearField("metadata_props")
        proto.dims.extend(array.shape)
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())

    digest.update(write_model(module, store).graph.SerializeToString(deterministic=True))
    return digest.hexdigest()
