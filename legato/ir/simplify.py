"""Identities that spare a new primitive. Each is exact, NaN and infinity included."""

from __future__ import annotations

from typing import TYPE_CHECKING

from legato.ir.graph import Node
from legato.ir.tensor import Tensor
from legato.ir.traits import RESHAPES

if TYPE_CHECKING:
    from legato.ir.builder import Builder

# The operand that changes nothing, and whether it may also come first.
_NEUTRAL = {"Add": (0, True), "Sub": (0, False), "Mul": (1, True), "Div": (1, False)}
_NEUTRAL |= {"Pow": (1, False), "And": (1, True)}


def _is_scalar(x: Tensor, number: int) -> bool:
    return x.is_constant and x.size == 1 and x.item() == number


def simplified(g: Builder, node: Node) -> Tensor | None:
    """A tensor that equals the typed node's result and is cheaper, if there is one."""
    op, x, y = node.op, node.input(0), node.output
    if x is None or (op != "Identity" and (x.known_shape is None or y.known_shape is None)):
        return None
    if op == "Identity" or (op in ("Cast", "BitCast") and x.known_dtype == y.dtype):
        return x
    if op in (*RESHAPES, "Expand", "ReduceSum", "ReduceMax", "ReduceProd") and x.shape == y.shape:
        return x
    if op in _NEUTRAL:
        (number, commutes), other = _NEUTRAL[op], node.inputs[1]
        if _is_scalar(other, number) and x.shape == y.shape:
            return x
        if commutes and _is_scalar(x, number) and other.known_shape == y.shape:
            return other
    if op in ("Neg", "Not") and (inner := x.made_by(op)):
        return inner.inputs[0]
    if op == "Where" and (_is_scalar(x, 0) or _is_scalar(x, 1)):
        taken = node.inputs[1 if x.item() else 2]
        return taken if taken.known_shape == y.shape else None
    if op == "Concat" and len(node.inputs) == 1:
        return x
    if op == "Pad" and node.inputs[1].is_constant and not any(node.inputs[1].ints()):
        return x
    if op == "Slice" and x.shape == y.shape:
        steps = node.input(4)
        return x if steps is None or (steps.is_constant and min(steps.ints()) > 0) else None
    if op == "Transpose":
        perm = permutation(node)
        if inner := x.made_by("Transpose"):
            return inner.inputs[0].transpose(*(permutation(inner)[axis] for axis in perm))
        return x if perm == tuple(range(x.rank)) else None
    if op in RESHAPES and x.node and x.node.op in RESHAPES:
        source = x.node.inputs[0]
        if source.known_shape == y.shape or (source.is_static and y.is_static):
            return g.reshape(source, y.shape)
    return None


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(transpose.inputs[0].rank)))
