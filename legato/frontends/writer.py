"""From a graph to ONNX's protocol buffers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from legato.errors import ModelError
from legato.frontends.weights import Weights
from legato.host.memory import collector_paused
from legato.ir import Dim, Expr, Graph, Module, Node, Output, Tensor, dims, dtypes, schemas, traits

# Fills in a TensorProto from an array, in the file or outside it.
Store = Callable[[np.ndarray, onnx.TensorProto], None]

# The IR version that brought each element type, by its code. Earlier ones need no more than 4.
_TYPE_IR_VERSIONS = {17: 9, 18: 9, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13}
_TYPE_IR_VERSIONS |= {27: 14, 28: 14}


def ir_version_of(dtype: dtypes.DType) -> int:
    return _TYPE_IR_VERSIONS.get(dtypes.to_onnx(dtype), 0)


def store_inline(array: np.ndarray, proto: onnx.TensorProto) -> None:
    if array.dtype in dtypes.ORDINARY:
        proto.dims.extend(array.shape)
        proto.data_type = dtypes.to_onnx(array.dtype)
        proto.raw_data = numpy_helper.tobytes_little_endian(array)
    else:
        proto.MergeFrom(numpy_helper.from_array(array))


@collector_paused()
def write_model(module: Module, store: Store = store_inline) -> onnx.ModelProto:
    """A header without an IR version gets the lowest that fits."""
    proto = onnx.ModelProto()
    proto.CopyFrom(module.header)
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in module.opsets.items())
    proto.functions.extend(module.functions.values())
    writer = _Writer(module.graph, store)
    writer.graph(module.graph, proto.graph, is_main=True)
    if not proto.ir_version:
        _drop_stale_annotations(proto.graph)
        versions = [
            _ir_version_for_notes(proto.graph),
            writer.lowest_ir_version,
            helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True),
        ]
        versions += [_ir_version_for_function(function) for function in proto.functions]
        versions += map(ir_version_of, writer.dtypes)
        proto.ir_version = max(*versions, 11 if proto.configuration else 0)
    return proto


def _drop_stale_annotations(graph: onnx.GraphProto) -> None:
    """Those that name a tensor which a rewrite has removed."""
    if graph.quantization_annotation:
        names = {x.name for x in (*graph.input, *graph.initializer)}
        names.update(*(node.output for node in graph.node))
        for entry in list(graph.quantization_annotation):
            parameters = (each.value for each in entry.quant_parameter_tensor_names)
            if not names.issuperset([entry.tensor_name, *parameters]):
                graph.quantization_annotation.remove(entry)


def _ir_version_for_notes(graph: onnx.GraphProto) -> int:
    owners: Any = (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer)
    if any(owner.metadata_props for owner in owners):
        return 10
    return max(5 if graph.quantization_annotation else 0, _ir_version_for_nodes(graph.node))


def _ir_version_for_nodes(nodes: Iterable[onnx.NodeProto]) -> int:
    version = 0
    for node in nodes:
        if node.metadata_props:
            return 10
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                version = max(version, _ir_version_for_notes(attribute.g))
            elif attribute.type == AttributeProto.TENSOR and attribute.t.metadata_props:
                return 10
    return version


def _ir_version_for_function(function: onnx.FunctionProto) -> int:
    if function.overload or function.metadata_props or function.value_info:
        return 10
    return max(9 if function.attribute_proto else 8, _ir_version_for_nodes(function.node))


def value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    """A declaration of what was inferred. Only the model's own dimensions have names."""
    if tensor.known_dtype is None:
        return onnx.ValueInfoProto(name=name)
    shape = None if tensor.known_shape is None else list(map(_dimension, tensor.known_shape))
    return helper.make_tensor_value_info(name, dtypes.to_onnx(tensor.known_dtype), shape)


def _inferred_type(tensor: Tensor, declared: onnx.ValueInfoProto) -> onnx.TypeProto:
    """Runtimes share a buffer between tensors whose sizes have the same names.

    They fill in a missing name by ONNX's inference, which is wrong after an inverse DFT. So a size
    that had a name gets its formula as one, and a size that had none gets no name.
    """
    kind = value_info("", tensor).type
    old, new = declared.type.tensor_type.shape.dim, kind.tensor_type.shape.dim
    for before, after, size in zip(old, new, tensor.known_shape or ()):
        if isinstance(size, Expr) and not before.WhichOneof("value"):
            after.Clear()
        elif isinstance(size, Expr) and all(atom.kind == "name" for atom in size.atoms):
            after.dim_param = str(dims.by_name(size))
    return kind


def _contradicts(declared: onnx.TensorShapeProto, tensor: Tensor) -> bool:
    """Exporters guess the rank after an If, and edits leave old sizes. Engines refuse both."""
    pairs = zip(declared.dim, tensor.shape)
    fixed = ((dim.dim_value, n) for dim, n in pairs if dim.dim_value > 0 and isinstance(n, int))
    return len(declared.dim) != tensor.rank or any(said != size for said, size in fixed)


def _dimension(dim: Dim) -> int | str | None:
    if not isinstance(dim, Expr):
        return int(dim)
    return dims.name_of(dim)


def _holds(sparse: onnx.SparseTensorProto, array: np.ndarray) -> bool:
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        return False
    dense = Weights().array(sparse)
    return dense.dtype == array.dtype and np.array_equal(dense, array)


class _Names:
    """Hands out names that are unique in the whole model."""

    def __init__(self) -> None:
        self.taken: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.taken[wanted] += 1
            name = f"{wanted}_{self.taken[wanted]}"
        self.taken[name] = 0
        return name


class _Writer:
    def __init__(self, main: Graph, store: Store) -> None:
        self.store = store
        self.lowest_ir_version = 3
        self.dtypes: set[dtypes.DType] = set()
        self.tensor_names, self.node_names = _Names(), _Names()
        self.names: dict[Tensor, str] = {
            x: self.tensor_names.claim(str(x.name)) for x in main.inputs
        }
        # A tensor takes the name of the output that it is, unless it is a weight and has its own.
        for name, tensor, _ in main.outputs:
            if name is not None and name not in self.tensor_names.taken:
                self.tensor_names.claim(name)
                if tensor.node is not None or tensor.name in (None, name):
                    self.names.setdefault(tensor, name)
        for tensor in main.tensors():
            if tensor.name is not None and tensor not in self.names:
                self.names[tensor] = self.tensor_names.claim(tensor.name)
        self.labels = {node: self.node_names.claim(node.name) for node in main.walk() if node.name}
        # A rewrite moves the weights of a subgraph to the main graph, so their notes are pooled.
        headers = (graph.header for graph in [*main.graphs()[1:], main] if graph.header is not None)
        self.notes = {tensor.name: tensor for header in headers for tensor in header.initializer}

    def name(self, tensor: Tensor | None, hint: str = "value") -> str:
        if tensor is None:
            return ""
        if tensor not in self.names:
            self.names[tensor] = self.tensor_names.claim(tensor.name or hint)
        if tensor.known_dtype is not None:
            self.dtypes.add(tensor.known_dtype)
        return self.names[tensor]

    def graph(self, graph: Graph, proto: onnx.GraphProto, is_main: bool = False) -> None:
        if graph.header is not None:
            proto.CopyFrom(graph.header)
        proto.name = proto.name or "graph"
        sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        proto.ClearField("sparse_initializer")
        proto.ClearField("initializer")
        for tensor in graph.inputs:
            proto.input.append(
                self.declaration(self.name(tensor, "input"), tensor, tensor.declared)
            )
            if tensor.default is not None:
                self.initializer(self.name(tensor), tensor.default, proto, sparse)
        for tensor in graph.initializers:
            self.initializer(self.name(tensor, "weight"), tensor.numpy(), proto, sparse)
        # At IR version 3, each initializer is an input, and none can be overridden.
        if graph.initializers or any(x.default is not x.value for x in graph.inputs):
            self.lowest_ir_version = max(self.lowest_ir_version, 4)
        for node in graph.nodes:
            self.node(node, proto.node.add())
        made = {tensor: None for node in graph.nodes for tensor in node.results()}
        for output in graph.outputs:
            self.output(output, proto, is_main, made)
        self.value_infos([*graph.initializers, *made], proto)

    def value_infos(self, tensors: list[Tensor], proto: onnx.GraphProto) -> None:
        """For those that the source declared."""
        for tensor in tensors:
            if (declared := tensor.declared) is None:
                continue
            if declared.HasField("type") or declared.doc_string or declared.metadata_props:
                proto.value_info.append(self.declaration(self.name(tensor), tensor, declared))
                if tensor.known_dtype is not None:  # what was inferred is the better witness
                    proto.value_info[-1].type.CopyFrom(_inferred_type(tensor, declared))

    def initializer(
        self,
        name: str,
        array: np.ndarray,
        proto: onnx.GraphProto,
        sparse: dict[str, onnx.SparseTensorProto],
    ) -> None:
        """One that was read as a sparse tensor, and has not changed, is written as it was."""
        if name in sparse and _holds(sparse[name], array):
            self.lowest_ir_version = 6
            proto.sparse_initializer.append(sparse[name])
        else:
            stored = proto.initializer.add(name=name)
            if name in self.notes:
                stored.MergeFrom(self.notes[name])
            self.store(array, stored)

    def output(
        self, output: Output, proto: onnx.GraphProto, is_main: bool, made: dict[Tensor, None]
    ) -> None:
        source = self.name(output.tensor)
        if is_main:
            name = output.name or source
        else:  # a subgraph must make each of its outputs itself
            name = source if output.tensor in made else self.tensor_names.claim(f"{source}_result")
        if name != source:
            label = self.node_names.claim(f"{name}/Identity")
            proto.node.append(helper.make_node("Identity", [source], [name], label))
        else:
            made.pop(output.tensor, None)
        proto.output.append(self.declaration(name, output.tensor, output.declared))

    @staticmethod
    def declaration(
        name: str, tensor: Tensor, declared: onnx.ValueInfoProto | None
    ) -> onnx.ValueInfoProto:
        info = value_info(name, tensor)
        if declared is not None:
            inferred = info
            info = onnx.ValueInfoProto()
            info.CopyFrom(declared)
            info.name = name
            if not declared.type.WhichOneof("value") and inferred.HasField("type"):
                info.type.CopyFrom(inferred.type)
            shape = info.type.tensor_type.shape
            has_ranks = info.type.tensor_type.HasField("shape") and tensor.known_shape is not None
            if has_ranks and _contradicts(shape, tensor):
                shape.CopyFrom(inferred.type.tensor_type.shape)
            elif info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
                code = info.type.tensor_type.elem_type or inferred.type.tensor_type.elem_type
                info.type.MergeFrom(inferred.type)
                info.type.tensor_type.elem_type = code
        return info

    def node(self, node: Node, proto: onnx.NodeProto) -> None:
        if node.proto is not None:
            proto.CopyFrom(node.proto)
        if node in self.labels:
            proto.name = self.labels[node]
        elif node.proto is None or proto.name:  # which was its name within a function
            name = f"{node.origin}/{node.op_type}" if node.origin else node.op_type
            proto.name = self.node_names.claim(name)
        proto.op_type = node.op_type
        if node.domain or proto.domain:
            proto.domain = node.domain
        proto.input.extend(self.name(x) for x in node.inputs)
        hint = f"{proto.name or node.op_type}_output"
        proto.output.extend(self.name(y, hint) for y in node.outputs)
        read = {attribute.name: attribute for attribute in proto.attribute}
        if node.op == traits.GRADIENT or (node.op == "Constant" and "value" not in read and read):
            return  # its attributes stay as they were read
        for name, value in node.attrs.items():
            if name not in read:
                self.attribute(node, value, proto.attribute.add(name=name))
            elif not read[name].type:  # only its notes were kept
                self.attribute(node, value, read[name])

    def attribute(self, node: Node, value: Any, proto: AttributeProto) -> None:
        if isinstance(value, Graph):
            proto.type = AttributeProto.GRAPH
            self.graph(value, proto.g)
        elif isinstance(value, np.ndarray):
            proto.type = AttributeProto.TENSOR
            self.dtypes.add(value.dtype)
            self.store(value, proto.t)
        else:
            proto.CopyFrom(write_attribute(node, proto.name, value))


def write_attribute(node: Node, name: str, value: Any) -> AttributeProto:
    """In the type that the op's schema gives it."""
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    schema: Any = schemas.schema(node.op, node.opset)
    kind: Any = int(schema.attributes[name].type) if schema and name in schema.attributes else None
    if kind is None and value == ():
        kind = AttributeProto.INTS
    try:
        value = float(value) if kind == AttributeProto.FLOAT else value
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{node.label}: attribute '{name}' cannot be {value!r}") from error
