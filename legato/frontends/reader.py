"""From ONNX's protocol buffers to a graph. Nothing is folded, inferred or removed."""

import heapq
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from legato.errors import ModelError, UnsupportedError
from legato.frontends.nesting import require_within_limits
from legato.frontends.weights import Weights
from legato.host.memory import collector_paused
from legato.ir import Graph, Module, Node, Output, Tensor, dims, dtypes, schemas, traits

Names = ChainMap[str, Tensor]

_BULKY = (AttributeProto.TENSOR, AttributeProto.GRAPH)
_HOLDING_TENSORS = (
    AttributeProto.TENSORS, AttributeProto.GRAPHS, AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
)  # fmt: skip
_NO_NAME = ("", "?", "None", "-1")  # what exporters write for a size of which they know nothing
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@collector_paused()
def read_model(proto: onnx.ModelProto, weights: Weights) -> Module:
    if not proto.HasField("graph"):
        raise ModelError("it holds no graph, so it is not an ONNX model")
    opsets = _opsets(proto.opset_import)
    if not opsets:
        raise ModelError("it names no opset, so it is cut short or not an ONNX model")
    if not proto.graph.output:
        raise ModelError("its graph has no outputs")
    _require_text(opsets)
    require_within_limits(proto)
    if _reads_as_oldest(proto.graph, opsets.get("", schemas.WORKING)):
        opsets[""] = schemas.OLDEST_READ
    opset = opsets.get("", schemas.WORKING)
    if not schemas.OLDEST_READ <= opset <= schemas.NEWEST:
        remedy = "upgrade the onnx package" if opset > schemas.NEWEST else "export it again"
        known = f"{schemas.OLDEST_READ} to {schemas.NEWEST}"
        raise UnsupportedError(f"it has opset {opset}, and Legato reads {known}; {remedy}")
    functions = {(qualified(f.domain, f.name), f.overload): _copy(f) for f in proto.functions}
    graph = _Reader(opset, weights).graph(proto.graph, ChainMap())
    _tie_caches(graph)
    if proto.ir_version < 4:  # which had to list every initializer among the inputs
        for tensor in graph.inputs:
            tensor.value = tensor.default
    header = _copy(proto, "graph", "opset_import", "functions")
    for message in (header, *functions.values()):
        weights.embed(message)
    return Module(graph, opsets, functions, header, weights.files)


def _tie_caches(graph: Graph) -> None:
    """A decoder's fused attention needs one batch, and caches that grow together."""
    caches = {node.input(i) for node in graph.nodes for i in traits.CACHES.get(node.op, ())}
    for x in () if caches.isdisjoint(graph.inputs) else graph.inputs:
        for axis, name in enumerate(map(dims.name_of, x.known_shape or ())):
            if name is not None and (x in caches or axis == 0):
                x.known_shape = dims.replaced(x.shape, axis, dims.named(name, axis))


def _reads_as_oldest(graph: onnx.GraphProto, opset: int) -> bool:
    """Whether the opset is too old, but none of these ops had changed by the oldest one read."""
    return 0 < opset < schemas.OLDEST_READ and all(
        isinstance(node.op_type, str)
        and schemas.same_version(qualified(node.domain, node.op_type), opset, schemas.OLDEST_READ)
        and all(_reads_as_oldest(attribute.g, opset) for attribute in node.attribute)
        for node in graph.node
    )


def _require_text(names: Iterable[str | bytes]) -> None:
    """A name that is not UTF-8 is parsed as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"it is damaged: the name {name!r} is not UTF-8")


def read_function(proto: onnx.FunctionProto, caller: Node, opset: int) -> Graph:
    """A function's body for one call, with the caller's attributes filled in."""
    given = {a.name: _attribute_value(a, Weights()) for a in proto.attribute_proto} | caller.attrs
    reader = _Reader(_opsets(proto.opset_import).get("", opset), Weights(), given, caller.origin)
    inputs = [Tensor() for _ in proto.input]
    names: Any = {name: x if caller.input(i) is not None else None
                  for i, (name, x) in enumerate(zip(proto.input, inputs))}  # fmt: skip
    scope = ChainMap(names)
    nodes = reader.nodes(proto.node, scope, {})
    for node in nodes:  # names within a function are its own, and would clash between calls
        node.name = None
        for tensor in node.results():
            tensor.name = None
    wanted = zip(proto.output, caller.outputs)
    results = [Tensor() if y is None else _find(scope, name, "an output") for name, y in wanted]
    return Graph(inputs, [Output(None, y) for y in results], nodes)


def qualified(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"


def declared_type(info: onnx.ValueInfoProto) -> Tensor:
    """A tensor of the type that a file declares. Sequences and maps have no dtype.

    Each axis has a size of its own: exporters give one name to axes that differ, and no engine
    holds a caller to it.
    """
    tensor, kind = Tensor(name=info.name), info.type.tensor_type
    if kind.elem_type:
        tensor.known_dtype = dtypes.from_onnx(kind.elem_type)
    if kind.HasField("shape"):
        axes = enumerate(kind.shape.dim)
        tensor.known_shape = tuple(_dimension(dim, info.name, axis) for axis, dim in axes)
    tensor.declared = _copy(info)
    return tensor


def _dimension(dim: onnx.TensorShapeProto.Dimension, owner: str, axis: int) -> dims.Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    _require_text([dim.dim_param])
    if dim.dim_param in _NO_NAME or not owner:
        return dims.unknown()
    return dims.named(dim.dim_param, owner, axis)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _copy(message: Any, *without: str) -> Any:
    """A copy that does not keep the parsed file, and all its weights, alive."""
    fields = {f.name: value for f, value in message.ListFields() if f.name not in without}
    try:
        return type(message)(**fields)
    except UnicodeDecodeError:
        raise ModelError("it is damaged: some of its text is not UTF-8") from None


def _has_notes(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.doc_string or tensor.metadata_props)


def _only(message: Any, *kept: str) -> Any:
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name in kept})


def _notes(tensor: onnx.TensorProto) -> onnx.TensorProto:
    return _only(tensor, "name", "doc_string", "metadata_props")


def _differentiated(node: Node, earlier: list[Node], names: Names) -> Graph:
    """The part of the graph that a Gradient node speaks of by name."""
    listed = (*node.attrs.get("xs", ()), *node.attrs.get("zs", ()))
    inputs = [_find(names, name, node.label) for name in listed]
    y = _find(names, node.attrs.get("y", ""), node.label)
    used, nodes = {y}, []
    for other in reversed(earlier):
        if used.intersection(other.outputs).difference(inputs):
            used.update(other.reads())
            outputs = tuple(Tensor() if x in inputs else x for x in other.outputs)
            nodes.append(replace(other, name=None, outputs=outputs))
    return Graph(inputs, [Output(None, y)], nodes[::-1])


def _find(names: Mapping[str, Tensor], name: str, user: str) -> Tensor:
    if name not in names:
        raise ModelError(f"{user} reads '{name}', which nothing produces")
    return names[name]


def _attribute_value(attribute: AttributeProto, weights: Weights) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return weights.array(value)
        return tuple(map(convert, value)) if isinstance(value, list) else value

    return convert(helper.get_attribute_value(attribute))


def _names_read(node: onnx.NodeProto) -> set[str]:
    """With every name that its subgraphs mention, which does no harm to an ordering."""
    names = set(node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            used = set().union(*map(_names_read, graph.node), (y.name for y in graph.output))
            own = (*graph.input, *graph.initializer, *(t.values for t in graph.sparse_initializer))
            names |= used.difference((x.name for x in own), *(n.output for n in graph.node))
        elif attribute.name == "y" and qualified(node.domain, node.op_type) == traits.GRADIENT:
            names.add(attribute.s.decode(errors="replace"))
    return names - {""}


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Iterable[int]:
    """A topological order, which is the file's own if that is one."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    waits = [{producer[n] for n in _names_read(node) if n in producer} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(waits):
        for source in sources:
            users[source].append(index)
    ready = [index for index, sources in enumerate(waits) if not sources]
    while ready:
        yield (index := heapq.heappop(ready))
        for user in users[index]:
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    if stuck := next((node for node, sources in zip(nodes, waits) if sources), None):
        raise ModelError(f"node '{stuck.name or stuck.op_type}' depends on a cycle of nodes")


class _Reader:
    def __init__(
        self, opset: int, weights: Weights, given: dict[str, Any] | None = None, origin: str = ""
    ) -> None:
        self.opset, self.weights, self.given, self.origin = opset, weights, given or {}, origin
        self.context = onnx.checker.C.CheckerContext()
        self.context.ir_version, self.context.opset_imports = onnx.IR_VERSION, {"": opset}

    def graph(self, proto: onnx.GraphProto, outer: Names) -> Graph:
        _require_text(x.name for x in (*proto.input, *proto.output, *proto.initializer))
        inputs = [declared_type(info) for info in proto.input]
        own = {info.name: tensor for info, tensor in zip(proto.input, inputs)}
        if len(own) < len(inputs):
            raise ModelError("two inputs have the same name")
        infos = {info.name: info for info in (*proto.value_info, *proto.output)}
        initializers = []
        stored = [(t.name, t) for t in proto.initializer]
        for name, tensor in stored + [(t.values.name, t) for t in proto.sparse_initializer]:
            value = self.weights.array(tensor)
            if name in own and (own[name].value is not None or own[name].default is not None):
                raise ModelError(f"two initializers are named '{name}'")
            if name in own:
                own[name].default = value
            else:
                own[name] = Tensor.holding(value, name)
                own[name].declared = _copy(infos[name]) if name in infos else None
                initializers.append(own[name])
        names = outer.new_child(own)
        nodes = self.nodes(proto.node, names, infos)
        outputs = [
            Output(y.name, _find(names, y.name, "an output"), _copy(y)) for y in proto.output
        ]
        contents = ("node", "initializer", "input", "output", "value_info")
        header = _copy(proto, *contents)
        self.weights.embed(header)
        header.initializer.extend(_notes(t) for t in proto.initializer if _has_notes(t))
        return Graph(inputs, outputs, nodes, initializers, header)

    def nodes(
        self, protos: Sequence[onnx.NodeProto], names: Names, infos: dict[str, onnx.ValueInfoProto]
    ) -> list[Node]:
        protos, nodes = list(protos), list[Node]()
        for index in _in_order(protos):
            proto = protos[index]
            node = self.node(proto, self.origin or proto.name or f"{proto.op_type}#{index}", names)
            if node.op == traits.GRADIENT:
                node.attrs["body"] = _differentiated(node, nodes, names)
            for tensor in node.results():
                if tensor.name in names.maps[0]:
                    raise ModelError(f"{node.label} writes '{tensor.name}', which exists already")
                tensor.node, names[str(tensor.name)] = node, tensor
                tensor.declared = _copy(infos[tensor.name]) if tensor.name in infos else None
            nodes.append(node)
        return nodes

    def node(self, proto: onnx.NodeProto, origin: str, names: Names) -> Node:
        _require_text([proto.name, proto.op_type, proto.domain, *proto.output])
        _require_text(attribute.name for attribute in proto.attribute)
        inputs: list[Any] = [
            _find(names, name, f"node '{origin}'") if name else None for name in proto.input
        ]
        fewest = 2 if proto.op_type == "Loop" else 0
        while len(inputs) > fewest and inputs[-1] is None:
            inputs.pop()
        outputs = tuple(Tensor(name=name) if name else None for name in proto.output)
        op = qualified(proto.domain, proto.op_type)
        node = Node(op, tuple(inputs), {}, outputs, self.opset, proto.name or None, origin)
        node.proto = _copy(proto, "input", "output", "attribute")
        for attribute in proto.attribute:
            self.attribute(node, attribute, lambda graph: self.graph(graph, names))
        if op == "Constant":
            self.plain_constant(node)
            if any(attribute.HasField("sparse_tensor") for attribute in proto.attribute):
                node.proto = node.proto_without_attributes()  # which few runtimes read
        elif not proto.domain and not node.subgraphs() and not self.origin:
            try:
                onnx.checker.check_node(self.self_contained(proto), self.context)
            except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
                node.defect = str(error).splitlines()[0]
        return node

    def self_contained(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        """The checker would look for external data in the working folder."""
        if any(attribute.t.external_data for attribute in proto.attribute):
            self.weights.embed(proto := _copy(proto))
        return proto

    def attribute(
        self, node: Node, attribute: AttributeProto, read: Callable[[onnx.GraphProto], Graph]
    ) -> None:
        if attribute.ref_attr_name:
            if attribute.ref_attr_name in self.given:
                value = self.given[attribute.ref_attr_name]
                is_default_graph = isinstance(value, onnx.GraphProto)  # which sees this scope
                node.attrs[attribute.name] = read(value) if is_default_graph else value
        elif attribute.type == AttributeProto.GRAPH:
            node.attrs[attribute.name] = read(attribute.g)
        elif attribute.type == AttributeProto.UNDEFINED:
            raise ModelError(f"attribute '{attribute.name}' has no type").at(node.origin)
        else:
            node.attrs[attribute.name] = _attribute_value(attribute, self.weights)
        if node.proto is None or attribute.ref_attr_name:
            return
        if attribute.type not in _BULKY:
            node.proto.attribute.append(attribute)
            if attribute.type in _HOLDING_TENSORS:
                self.weights.embed(node.proto.attribute[-1])
        elif attribute.doc_string or _has_notes(attribute.t):  # the writer fills in the rest
            node.proto.attribute.append(_only(attribute, "name", "doc_string"))
            if _has_notes(attribute.t):
                node.proto.attribute[-1].t.CopyFrom(_notes(attribute.t))

    @staticmethod
    def plain_constant(node: Node) -> None:
        if len(node.attrs) != 1:
            raise ModelError("a Constant takes exactly one attribute").at(node.origin)
        ((name, value),) = node.attrs.items()
        dtype = _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s"))
        try:
            node.attrs = {"value": np.asarray(value, dtype)}
        except (TypeError, ValueError):
            raise ModelError(f"attribute '{name}' cannot be {value!r}").at(node.origin) from None
