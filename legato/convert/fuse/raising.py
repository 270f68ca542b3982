"""Finding LayerNormalization, RMSNormalization and Gelu where an exporter has spelled them out."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from legato.ir import Builder, Node, Tensor, dims, dtypes, schemas

_GELU_ARGUMENTS = {
    "Erf": ("none", [0, math.sqrt(0.5)]),
    "Tanh": ("tanh", [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)]),
}
_CLOSE = 1e-4  # exporters write these constants with as few as five digits
_DEEPEST = 6
_GATE = 20


def raised(g: Builder, node: Node, opset: int) -> Tensor | None:
    """The one node that equals a pattern which ends in this one, if the opset has its op."""
    if node.op not in ("Mul", "Div") or not node.inputs[0].is_float:
        return None
    y = _normalization(g, node, opset)
    return _gelu(g, node) if y is None and schemas.schema("Gelu", opset) else y


def _number(x: Tensor) -> float | None:
    return float(x.item()) if x.value is not None and x.value.size == 1 else None


def _beside_number(x: Tensor, op: str) -> tuple[Tensor, float] | None:
    node = x.made_by(op)
    for a, b in [node.inputs, node.inputs[::-1]][: 1 + (op != "Pow")] if node else ():
        if (number := _number(b)) is not None and b.rank <= len(a.known_shape or ()):
            return a, number
    return None


def _under_root(node: Node) -> tuple[Tensor, Tensor] | None:
    """`a` and `b` of `a / sqrt(b)`."""
    if node.op == "Div":
        root = node.inputs[1].made_by("Sqrt")
        return None if root is None else (node.inputs[0], root.inputs[0])
    for a, factor in (node.inputs, node.inputs[::-1]):
        if (power := _beside_number(factor, "Pow")) and power[1] == -0.5:
            return a, power[0]
        inverse = factor.made_by("Reciprocal") or factor.made_by("Div")
        is_inverse = inverse and (inverse.op != "Div" or _number(inverse.inputs[0]) == 1)
        if inverse and is_inverse and (root := inverse.inputs[-1].made_by("Sqrt")):
            return a, root.inputs[0]
    return None


def _averaged(mean: Tensor) -> tuple[Tensor, int] | None:
    """The operand of a mean over the last axes, and the first of them, counted from the end."""
    node = mean.made_by("ReduceMean")
    if not node or (axes := node.input(1)) is None or axes.value is None:
        return None
    x = node.inputs[0]
    if x.known_shape is None or not node.attrs.get("keepdims", 1) or not axes.size:
        return None
    chosen = sorted(axis % x.rank - x.rank for axis in axes.ints())
    return (x, chosen[0]) if chosen == list(range(-len(chosen), 0)) else None


def _same(a: Tensor, b: Tensor) -> bool:
    """Exporters compute `x - mean` twice, and cast to the type that a tensor has."""
    a, b = _uncast(a), _uncast(b)
    first, second = a.made_by("Sub"), b.made_by("Sub")
    return a is b or bool(first and second and first.inputs == second.inputs)


def _uncast(x: Tensor) -> Tensor:
    cast = x.made_by("Cast")
    return _uncast(cast.inputs[0]) if cast and cast.inputs[0].known_dtype == x.known_dtype else x


def _is_square_of(square: Tensor, x: Tensor) -> bool:
    if product := square.made_by("Mul"):
        return all(_same(factor, x) for factor in product.inputs)
    power = _beside_number(square, "Pow")
    return power is not None and power[1] == 2 and _same(power[0], x)


def _normalization(g: Builder, node: Node, opset: int) -> Tensor | None:
    if not (quotient := _under_root(node)) or not (shifted := _beside_number(quotient[1], "Add")):
        return None
    x, (variance, epsilon) = quotient[0], shifted
    if not (squares := _averaged(variance)) or not _is_square_of(squares[0], x):
        return None
    axis, op = squares[1], "RMSNormalization"
    centered = x.made_by("Sub")
    if centered and _averaged(centered.inputs[1]) == (centered.inputs[0], axis):
        x, op = centered.inputs[0], "LayerNormalization"
    # These ops take their statistics in float32.
    if x.dtype == dtypes.FLOAT64 or not dims.is_static(x.shape[axis:]):
        return None
    if not schemas.schema(op, opset):
        return None
    ones = g.const(np.ones(tuple(map(int, x.shape[axis:])), x.dtype))
    return g.op(op, x, ones, axis=axis, epsilon=epsilon)


def _factors(x: Tensor, depth: int = 2) -> list[Tensor]:
    node = x.made_by("Mul") if depth else None
    return [x] if node is None else [f for a in node.inputs for f in _factors(a, depth - 1)]


def _gelu(g: Builder, node: Node) -> Tensor | None:
    """`x * (1 + f(p(x))) / 2` with its factors in any order, where `x` may be a product itself."""
    gate = next((x for a in node.inputs for x in _factors(a) if _gate(x)), None)
    if gate is None or not (inner := _gate(gate)):
        return None
    mode, wanted = _GELU_ARGUMENTS[inner.op]
    for x in dict.fromkeys(
        f for depth in range(3) for a in node.inputs for f in _factors(a, depth)
    ):
        if x.value is not None or not _is_close(_polynomial(inner.inputs[0], {x: 1}), wanted):
            continue
        # With the gate standing for a high power of x, the whole is half of the next power.
        if _is_close(_of_node(node, {x: 1, gate: _GATE}, _DEEPEST), [0] * (_GATE + 1) + [0.5]):
            return g.op("Gelu", x, approximate=mode)
    return None


def _gate(x: Tensor) -> Node | None:
    """The Erf or Tanh to which 1 is added."""
    found = _beside_number(x, "Add")
    node = found[0].node if found and found[1] == 1 else None
    return node if node and node.op in _GELU_ARGUMENTS else None


def _is_close(found: Polynomial | None, wanted: list[float]) -> bool:
    if found is None or len(found.coef) != len(wanted):
        return False
    return bool(np.allclose(found.coef, wanted, rtol=_CLOSE, atol=0))


def _polynomial(y: Tensor, powers: dict[Tensor, int], depth: int = _DEEPEST) -> Polynomial | None:
    """A tensor as a polynomial in one variable, of which some tensors are the given powers."""
    if y in powers:
        return Polynomial.basis(powers[y])
    if (number := _number(y)) is not None:
        return Polynomial([number]) if all(y.rank <= x.rank for x in powers) else None
    return _of_node(y.node, powers, depth - 1) if y.node and depth else None


def _of_node(node: Node, powers: dict[Tensor, int], depth: int) -> Polynomial | None:
    if node.op not in ("Add", "Mul", "Div", "Pow"):
        return None
    a, b = (_polynomial(x, powers, depth) for x in node.inputs)
    if a is None or b is None:
        return None
    if node.op in ("Add", "Mul"):
        return a + b if node.op == "Add" else a * b
    number = float(b.coef[0])
    if len(b.coef) > 1 or not number:
        return None
    return a / number if node.op == "Div" else a ** int(number) if number in (2, 3) else None
