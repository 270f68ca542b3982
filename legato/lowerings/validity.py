"""What ONNX's schemas say against a node, so that a model is blamed only for its own faults."""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from legato.errors import ModelError
from legato.frontends import writer
from legato.ir import Graph, Node, schemas
from legato.ir.control import Subgraph
from legato.ir.inference import SMALL

_KINDS: dict[str, Any] = {
    "INT": int,
    "FLOAT": int | float,
    "STRING": str,
    "TENSOR": np.ndarray,
    "GRAPH": Graph | Subgraph,
}


def check_structure(node: Node) -> None:
    """Its inputs, outputs and attributes. Any opset's form will do, since exporters mix them."""
    own, newest = schemas.schema(node.op, node.opset), schemas.schema(node.op)
    faults = [_fault(node, schema) for schema in (own, newest) if schema]
    if faults and all(faults):
        raise ModelError(faults[0]).at(node.origin)


def _fault(node: Node, schema: Any) -> str | None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"{node.op} does not take {len(node.inputs)} inputs"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return f"{node.op} does not give {len(node.outputs)} outputs"
    for formals, given in ((schema.inputs, node.inputs), (schema.outputs, node.outputs[:1])):
        for index, x in enumerate(given):
            formal = formals[min(index, len(formals) - 1)]
            may_lack = formal.option.name == "Optional" or not formal.is_homogeneous
            if x is None and not may_lack:
                return f"'{formal.name}' of {node.op} is missing"
    for name, formal in schema.attributes.items():
        if name not in node.attrs and formal.required:
            return f"attribute '{name}' of {node.op} is missing"
        if name in node.attrs and not _is_of_kind(node.attrs[name], formal.type.name):
            return f"attribute '{name}' of {node.op} must be of type {formal.type.name}"
    return None


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind.endswith("S"):
        return isinstance(value, tuple) and all(_is_of_kind(each, kind[:-1]) for each in value)
    return isinstance(value, _KINDS.get(kind, object))


def inferred_types(node: Node) -> dict[str, onnx.TypeProto]:
    """By ONNX's own inference, which raises many kinds of errors. Outputs are named y0, y1..."""
    schema: Any = schemas.schema(node.op, node.opset)
    given = {f"x{i}": x for i, x in enumerate(node.inputs) if x is not None}
    types = {name: writer.value_info(name, x).type for name, x in given.items()}
    small = {name: x for name, x in given.items() if x.value is not None and x.size <= SMALL}
    values = {name: numpy_helper.from_array(x.numpy(), name) for name, x in small.items()}
    return onnx.shape_inference.infer_node_outputs(schema, bare_proto(node), types, values)


def check_types(node: Node) -> None:
    """Its operands' types and shapes. This is stricter than exporters are, and slow."""
    is_typed = all(x.known_dtype is not None for x in node.inputs if x is not None)
    if is_typed and schemas.schema(node.op, node.opset) and not node.subgraphs():
        try:
            inferred_types(node)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            cause = str(error).splitlines()[0].rpartition("] ")[2]
            raise ModelError(f"it is not a valid {node.op}: {cause}").at(node.origin) from None


def bare_proto(node: Node) -> onnx.NodeProto:
    """The node alone, with its inputs and outputs named by position."""
    inputs = ["" if x is None else f"x{i}" for i, x in enumerate(node.inputs)]
    outputs = ["" if y is None else f"y{i}" for i, y in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs)
    proto.attribute.extend(writer.write_attribute(node, *entry) for entry in node.attrs.items())
    return proto
