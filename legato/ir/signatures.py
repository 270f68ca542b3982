"""The element types that an op's schema allows, and those that a node has."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import onnx

from legato.ir import Node, dtypes, schemas
from legato.ir.dtypes import DType

# The attributes that name the element type of the first output.
DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Formal(NamedTuple):
    """An input or output of a schema. Those with one `variable` have one dtype."""

    variable: str
    allowed: frozenset[DType]
    is_homogeneous: bool


def _formal(parameter: onnx.defs.OpSchema.FormalParameter) -> Formal:
    names = (text[7:-1].upper() for text in parameter.types if text.startswith("tensor("))
    allowed = frozenset(dtypes.from_onnx(onnx.TensorProto.DataType.Value(n)) for n in names)
    return Formal(parameter.type_str, allowed, parameter.is_homogeneous)


@cache
def signature(op: str, opset: int = schemas.NEWEST) -> tuple[list[Formal], list[Formal]]:
    """The inputs and the outputs. Both are empty for an op that the opset lacks."""
    schema = schemas.schema(op, opset)
    if schema is None:
        return [], []
    return list(map(_formal, schema.inputs)), list(map(_formal, schema.outputs))


def formal_at(formals: Sequence[Formal], index: int) -> Formal:
    """The last one may be variadic."""
    return formals[min(index, len(formals) - 1)]


def named_dtype(node: Node) -> DType | None:
    """The dtype that an attribute gives to the first output."""
    if node.op in ("Constant", "ConstantOfShape"):
        return node.attrs["value"].dtype if "value" in node.attrs else dtypes.FLOAT32
    for name in DTYPE_ATTRIBUTES:
        if code := node.attrs.get(name):
            return dtypes.from_onnx(code)
    return None


def operand_dtypes(node: Node, opset: int = schemas.NEWEST) -> Iterator[tuple[Formal, DType]]:
    """What is known of a node's dtypes before its outputs are inferred."""
    inputs, outputs = signature(node.op, opset)
    for index, x in enumerate(node.inputs if inputs else ()):
        if x is not None and x.known_dtype is not None:
            yield formal_at(inputs, index), x.known_dtype
    if outputs and (dtype := named_dtype(node)) is not None:
        yield outputs[0], dtype
