"""Spelling a node in the opset that is written, or finding that it cannot be said there."""

from dataclasses import replace

import onnx

from legato.ir import Builder, Node, dtypes, schemas
from legato.ir.signatures import operand_dtypes
from legato.lowerings.opsets.differences import SPECIAL, Unsayable
from legato.lowerings.opsets.upgrade import RENAMED


def spell(g: Builder, node: Node, opset: int) -> Node:
    """The node as `opset` spells it: itself, or a twin that shares its outputs."""
    if node.domain or (node.proto is not None and node.opset == opset):
        return node
    schema = schemas.schema(node.op, opset)
    if schema is None or schema.deprecated:
        raise Unsayable(f"opset {opset} has no {node.op}")
    if node.is_legacy:
        if not schemas.same_version(node.op, node.opset, opset):
            raise Unsayable(f"opset {opset} spells {node.op} differently")
        return node
    twin = replace(node, attrs=dict(node.attrs))
    if node.op in SPECIAL:
        SPECIAL[node.op](g, twin, opset)
    twin.opset = opset
    _move_inputs_to_attributes(twin, schema)
    _drop_newer_attributes(twin)
    _check_operands(twin, schema)
    return twin


def _move_inputs_to_attributes(node: Node, schema: onnx.defs.OpSchema) -> None:
    newest = schemas.schema(node.op)
    if newest is None or len(node.inputs) > max(newest.max_input, schema.max_input):
        raise Unsayable(f"{node.op} does not take {len(node.inputs)} inputs")
    old_names = {new: old for (op, old), new in RENAMED.items() if op == node.op}
    for index in range(schema.max_input, len(node.inputs)):
        name, tensor = newest.inputs[index].name, node.inputs[index]
        formal = schema.attributes.get(old_names.get(name, name))
        if tensor is None:
            continue
        if formal is None or tensor.value is None:
            what = "no input" if formal is None else "only a constant"
            raise Unsayable(f"{node.op} takes {what} '{name}' at opset {node.opset}")
        is_list = formal.type in (formal.type.INTS, formal.type.FLOATS)
        if formal.required and not tensor.value.size:
            raise Unsayable(f"{node.op} takes no empty '{name}' at opset {node.opset}")
        if tensor.value.size or not is_list:
            value = tuple(tensor.value.ravel().tolist()) if is_list else tensor.item()
            node.attrs[formal.name] = value
    node.inputs = node.inputs[: schema.max_input]


def _drop_newer_attributes(node: Node) -> None:
    for name in sorted(node.attrs.keys() - schemas.attribute_names(node.op, node.opset)):
        value = node.attrs.pop(name)
        is_idle = name == "dilations" and set(value) <= {1}
        if not is_idle and not schemas.same_value(value, schemas.default(node.op, name)):
            raise Unsayable(f"{node.op} has no attribute '{name}' at opset {node.opset}")


def _check_operands(node: Node, schema: onnx.defs.OpSchema) -> None:
    if len(node.inputs) < schema.min_input or len(node.outputs) > schema.max_output:
        raise Unsayable(f"{node.op} has other inputs or outputs at opset {node.opset}")
    bound: dict[str, dtypes.DType] = {}
    for formal, dtype in operand_dtypes(node, node.opset):
        if formal.allowed and dtype not in formal.allowed:
            raise Unsayable(f"{node.op} takes no {dtype} at opset {node.opset}")
        if formal.is_homogeneous and bound.setdefault(formal.variable, dtype) != dtype:
            mixed = f"{bound[formal.variable]} with {dtype}"
            raise Unsayable(f"{node.op} does not mix {mixed} at opset {node.opset}")
