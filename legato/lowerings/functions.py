"""Which of a model's local functions are in use."""

from collections.abc import Iterable, Iterator

import onnx

from legato.frontends.reader import qualified
from legato.ir import Module, Node

Functions = dict[tuple[str, str], onnx.FunctionProto]


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


def _nodes(function: onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """With those of the graphs that are its attributes' defaults."""
    defaults = (node for attribute in function.attribute_proto for node in attribute.g.node)
    return _walk([*function.node, *defaults])


def ops_within(function: onnx.FunctionProto) -> set[str]:
    return {qualified(node.domain, node.op_type) for node in _nodes(function)}


def reachable(module: Module, nodes: Iterable[Node]) -> Functions:
    """The functions that the nodes call, directly or not, in the model's order."""
    waiting = [(node.op, node.proto.overload if node.proto else "") for node in nodes]
    found = set()
    while waiting:
        if (key := waiting.pop()) in module.functions and key not in found:
            found.add(key)
            calls = _nodes(module.functions[key])
            waiting += [(qualified(call.domain, call.op_type), call.overload) for call in calls]
    return {key: function for key, function in module.functions.items() if key in found}
