"""Targets: which nodes are legal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from legato.ir import Node, primitives, schemas
from legato.ir.dtypes import DType
from legato.legalize.signatures import operand_dtypes
from legato.legalize.targets import onnxruntime_kernels

# What a list attribute holds for each axis when it is left out. The schemas say it only in prose.
_IMPLIED = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


@dataclass(frozen=True)
class Target:
    name: str
    opset: int | None = None  # the one that it asks for
    newest_opset: int = schemas.NEWEST
    primitives_only: bool = False
    onnxruntime_only: bool = False
    allow: frozenset[str] | None = None  # if given, no other op is legal
    also: frozenset[str] = frozenset()  # legal, though the built-in target lacks them
    deny: frozenset[str] = frozenset()
    deny_dtypes: frozenset[DType] = frozenset()
    limits: Mapping[str, Mapping[str, tuple[Any, ...]]] = field(default_factory=dict)

    def has(self, op: str) -> bool:
        return op not in self.deny and (self.allow is None or op in self.allow)

    def lacks(self, node: Node, opset: int) -> str | None:
        """Why a node, spelled in `opset`, is not legal whatever its outputs are."""
        if node.op == "Constant":  # the driver stores it as an initializer if it must
            return None
        is_known = schemas.schema(node.op) or (self.onnxruntime_only and node.domain)
        if not self.has(node.op) or not (is_known or node.op in self.also):
            return f"the target has no {node.op}"
        if self.primitives_only and node.op not in self.also and not primitives.is_primitive(node):
            return f"this {node.op} is not a primitive"
        asks_onnxruntime = self.onnxruntime_only and node.op not in self.also
        return onnxruntime_kernels.refuses(node, opset) if asks_onnxruntime else None

    def refuses(self, node: Node, opset: int) -> str | None:
        """Why a node that it does not lack is not legal. The node is typed and spelled in `opset`.

        Denied dtypes are a separate question.
        """
        limits = {} if node.op == "Constant" else self.limits.get(node.op, {})
        for name, legal in limits.items():
            for value in _elements(node, name, opset):
                if not any(schemas.same_value(value, other) for other in legal):
                    return f"the target has no {node.op} with {value!r} in '{name}'"
        return None

    def denied_dtype(self, node: Node) -> DType | None:
        """Operands for which ONNX allows only one dtype, such as shapes, are exempt."""
        if not self.deny_dtypes or node.op == "Constant":
            return None
        chosen = (dtype for formal, dtype in operand_dtypes(node) if len(formal.allowed) > 1)
        return next((dtype for dtype in chosen if dtype in self.deny_dtypes), None)


def _elements(node: Node, name: str, opset: int) -> tuple[Any, ...]:
    """An attribute's values, with the default filled in."""
    default = _IMPLIED.get(name, schemas.default(node.op, name, opset))
    if name == "kernel_shape" and (weights := node.input(1)) is not None:
        default = tuple(weights.known_shape or ())[2:]
    value = node.attrs.get(name, default)
    return () if value is None else value if isinstance(value, tuple) else (value,)


BUILT_IN = {
    "primitives": Target("primitives", primitives_only=True),
    "minimal": Target("minimal", primitives_only=True, deny=frozenset({"Conv"})),
    "onnx": Target("onnx"),
    "onnxruntime": Target(
        "onnxruntime", newest_opset=onnxruntime_kernels.NEWEST_OPSET, onnxruntime_only=True
    ),
}
