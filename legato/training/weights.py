"""The user's own graph, node for node, with other weights."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx

from legato.frontends.arrays import Arrays
from legato.frontends.writer import write_model
from legato.ir import Graph, Module, Node, Tensor


def with_weights(module: Module, weights: Arrays) -> Module:
    """Names that the model lacks, such as the optimizer's, are passed over."""
    graph, twins, nodes, added = module.graph, {}, [], []
    for x in (x for x in (*graph.inputs, *graph.initializers) if x.name in weights):
        twin = twins[x] = Tensor(x.known_dtype, x.known_shape, x.name)
        twin.declared = x.declared
        twin.value, twin.default = (
            None if a is None else weights[str(x.name)] for a in (x.value, x.default)
        )
    for node in graph.nodes:
        if node.op in ("Constant", "Identity", "Cast") and node.output.name in weights:
            value = weights[str(node.output.name)]
            if node.op == "Constant":
                node = replace(node, attrs={"value": value}, proto=node.proto_without_attributes())
            else:  # an alias of an array that was stored once, and now differs
                added.append(Tensor.holding(value, f"{node.output.name}_tuned"))
                node = replace(node, inputs=(added[-1],))
        nodes.append(node)
    changed = replace(graph, nodes=nodes, initializers=graph.initializers + added)
    inner = {x: weights[name] for name, x in graph.inner_weights().items() if name in weights}
    return replace(module, graph=_with_inner_weights(changed, inner).substituted(twins))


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
