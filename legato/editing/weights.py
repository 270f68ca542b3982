"""The user's own graph, node for node, with other weights."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx

from legato.editing.edits import edited
from legato.errors import LegatoError
from legato.frontends.writer import write_model
from legato.ir import Arrays, Module, Node, Tensor, dtypes


def with_weights(module: Module, weights: Arrays) -> Module:
    """The model with these arrays, each cast to the dtype that the model stores.

    Names that the model lacks, such as the optimizer's, are passed over.
    """
    graph, twins, nodes, added = module.graph, {}, {}, []
    makers = {y: node for node in graph.walk() for y in node.results()}
    named = {x: x.name for x in graph.tensors()}
    named |= {x: name for name, x in graph.inner_weights().items()}
    for x, name in named.items():
        if name not in weights:
            continue
        node = makers.get(x)
        if node is None:
            twins[x] = _twin(x, _cast(x, weights[name], x.dtype))
        elif node.op == "Constant":
            nodes[node] = [node.with_attributes({"value": _cast(x, weights[name], _dtype(node))})]
        elif node.op in ("Identity", "Cast"):  # an alias of an array, from which it now differs
            added.append(Tensor.holding(_cast(x, weights[name], _dtype(node)), f"{name}_tuned"))
            nodes[node] = [replace(node, inputs=(added[-1],))]
    return edited(module, twins, nodes, added)


def _twin(x: Tensor, value: np.ndarray) -> Tensor:
    """An initializer, or an input that has a default, with another value."""
    twin = Tensor(x.known_dtype, x.known_shape, x.name)
    twin.declared = x.declared
    twin.value = None if x.value is None else value
    twin.default = None if x.default is None else value
    return twin


def _dtype(node: Node) -> dtypes.DType:
    """The dtype that a Constant gives, or an Identity or a Cast of a stored tensor."""
    if node.op == "Identity":
        source = node.inputs[0]
        return source.dtype if source.node is None else _dtype(source.node)
    if node.op == "Cast":
        return dtypes.from_onnx(node.attrs["to"])
    return node.attrs["value"].dtype


def _cast(x: Tensor, array: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and not np.isfinite(result).all():
        remedy = "lower --lr, or `legato convert --dtype float32` first"
        raise LegatoError(f"'{x.name}' has grown past what {dtype} holds; {remedy}")
    return result


def fingerprint(module: Module) -> str:
    """A SHA-256 of the nodes and of every weight."""
    digest = hashlib.sha256()

    def store(array: np.ndarray, proto: onnx.TensorProto) -> None:
        proto.ClearField("doc_string")
        proto.ClearField("metadata_props")
        proto.dims.extend(array.shape)
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())

    digest.update(write_model(module, store).graph.SerializeToString(deterministic=True))
    return digest.hexdigest()
