"""Whether a model is valid ONNX, asked of every rewrite before it can be written.

Files that runtimes load are often not valid in some way. So each check stands alone, and a rewrite
is blamed only for one that its source passed.
"""

from collections import ChainMap
from collections.abc import Container, Iterator, MutableMapping

import numpy as np
import onnx

from legato.errors import UnsupportedError, warn
from legato.frontends import writer
from legato.host.memory import collector_paused
from legato.ir import Module, dtypes, schemas
from legato.ir.inference import SMALL

Faults = dict[str, str]  # by the check that found it


def require_sound(result: Module, source: Module) -> None:
    if not (found := faults(result)):
        return
    inherited = found if result is source else faults(source)
    for check, fault in found.items():
        if check not in inherited:
            raise UnsupportedError(f"the result would not be valid ONNX, so there is none: {fault}")
    warn(f"it was not valid ONNX as it was read, and still is not: {next(iter(found.values()))}")


@collector_paused()
def faults(module: Module) -> Faults:
    model = writer.write_model(module, _store_small)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, module.opsets
    found = dict(_in_graph(model.graph, ChainMap(), context))
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        found["types"] = _first_line(error)
    return found


def _store_small(array: np.ndarray, proto: onnx.TensorProto) -> None:
    """Inference reads the values of shapes and axes, but not those of weights."""
    if array.size <= SMALL:
        return writer.store_inline(array, proto)
    proto.dims.extend(array.shape)
    proto.data_type = dtypes.to_onnx(array.dtype)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _in_graph(
    graph: onnx.GraphProto, outer: ChainMap[str, None], context: onnx.checker.C.CheckerContext
) -> Iterator[tuple[str, str]]:
    given = (*graph.input, *graph.initializer, *(t.values for t in graph.sparse_initializer))
    tensors, labels = outer.new_child({x.name: None for x in given}), {""}
    for node in graph.node:
        label = f"node '{node.name or node.op_type}'"
        if node.name and node.name in labels:
            yield "node names", f"two nodes are named '{node.name}'"
        labels.add(node.name)
        for name in node.input:
            if name and name not in tensors:
                yield "order", f"{label} reads '{name}', which nothing before it produces"
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            yield from _in_graph(body, tensors, context)
        if fault := None if bodies else _against_schema(node, context):
            yield f"{node.domain} {node.op_type}", f"{label}: {fault}"
        yield from _defined(node, tensors)
    yield from _in_declarations(graph, tensors)


def _in_declarations(graph: onnx.GraphProto, tensors: Container[str]) -> Iterator[tuple[str, str]]:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.HasField("tensor_type") and not info.type.tensor_type.elem_type:
            yield "declarations", f"'{info.name}' is declared without an element type"
    for y in graph.output:
        if y.name not in tensors:
            yield "order", f"nothing produces the output '{y.name}'"


def _defined(node: onnx.NodeProto, tensors: MutableMapping[str, None]) -> Iterator[tuple[str, str]]:
    for name in filter(None, node.output):
        if name in tensors:
            yield "tensor names", f"two tensors are named '{name}'"
        tensors[name] = None


def _against_schema(node: onnx.NodeProto, context: onnx.checker.C.CheckerContext) -> str | None:
    if node.domain == "legato":
        return f"{node.op_type} is Legato's own op"
    has_tensor = any(attribute.HasField("t") for attribute in node.attribute)
    if node.domain or has_tensor or not schemas.schema(node.op_type):
        return None
    try:
        onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        return _first_line(error)
    return None
