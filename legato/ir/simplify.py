"""Identities that spare a new primitive. Each is exact, NaN and infinity included."""

from __future__ import annotations

from typing import TYPE_CHECKING

from legato.ir import traits
from legato.ir.graph import Node
from legato.ir.tensor import Tensor

if TYPE_CHECKING:
    from legato.ir.builder import Builder

# The operand that changes nothing, and whether it may also come first.
_NEUTRAL = {"Add": (0, True), "Sub": (0, False), "Mul": (1, True), "Div": (1, False)}
_NEUTRAL |= {"Pow": (1, False), "And": (1, True)}
_IDLE_AT_SAME_SHAPE = traits.RESHAPES | {"Expand", "ReduceSum", "ReduceMax", "ReduceProd"}


def _is_scalar(x: Tensor, number: int) -> bool:
    return x.is_constant and x.size == 1 and x.item() == number


def simplified(g: Builder, node: Node) -> Tensor | None:
    """A tensor that equals the typed node's result and is cheaper, if there is one."""
    op, x, y = node.op, node.input(0), node.output
    if x is None or (op != "Identity" and (x.known_shape is None or y.known_shape is None)):
        return None
    if op == "Identity" or _changes_nothing(node):
        return x
    if op in _NEUTRAL:
        return _without_neutral(node)
    if op in ("Neg", "Not") and (inner := x.made_by(op)):
        return inner.inputs[0]
    if op == "Where" and (_is_scalar(x, 0) or _is_scalar(x, 1)):
        taken = node.inputs[1 if x.item() else 2]
        return taken if taken.known_shape == y.shape else None
    if op == "Transpose":
        return _transposed_once(node)
    if op in traits.RESHAPES and x.node and x.node.op in traits.RESHAPES:
        source = x.node.inputs[0]
        if source.known_shape == y.shape or (source.is_static and y.is_static):
            return g.reshape(source, y.shape)
    return None


def _changes_nothing(node: Node) -> bool:
    x, y = node.inputs[0], node.output
    match node.op:
        case "Cast" | "BitCast":
            return x.known_dtype == y.dtype
        case "Concat":
            return len(node.inputs) == 1
        case "Pad":
            return node.inputs[1].is_constant and not any(node.inputs[1].ints())
        case "Slice":
            steps = node.input(4)
            return x.shape == y.shape and (
                steps is None or (steps.is_constant and min(steps.ints()) > 0)
            )
    return node.op in _IDLE_AT_SAME_SHAPE and x.shape == y.shape


def _without_neutral(node: Node) -> Tensor | None:
    (a, b), (neutral, commutes) = node.inputs, _NEUTRAL[node.op]
    if _is_scalar(b, neutral) and a.shape == node.output.shape:
        return a
    if commutes and _is_scalar(a, neutral) and b.known_shape == node.output.shape:
        return b
    return None


def _transposed_once(node: Node) -> Tensor | None:
    x, perm = node.inputs[0], permutation(node)
    if inner := x.made_by("Transpose"):
        return inner.inputs[0].transpose(*(permutation(inner)[axis] for axis in perm))
    return x if perm == tuple(range(x.rank)) else None


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(transpose.inputs[0].rank)))
