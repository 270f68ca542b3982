"""Gradients of elementwise math."""

import math
from collections.abc import Callable

from legato.autodiff.driver import Differentiator
from legato.autodiff.poles import has_corner
from legato.autodiff.registry import gradient
from legato.ir import Builder, Node, Tensor
from legato.lowerings.rules.activations import TIE_TO_FIRST, TIE_TO_SECOND
from legato.lowerings.rules.arithmetic import widened

Pair = tuple[Tensor, Tensor]


@gradient("Identity", "Cast", "Expand", "legato::Watch")
def identity(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """The driver casts it back, and sums what was broadcast."""
    return dy


@gradient("Floor", "Ceil", "Round", "Sign", "Hardmax")
def flat(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.zeros_like(dy)


@gradient("legato::StopGradient", "Shape", "Size", "ArgMax", "ArgMin", "NonZero", "IsNaN", "IsInf")
@gradient("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")
@gradient("RandomUniformLike", "RandomNormalLike", "Bernoulli", "Multinomial")
def constant(g: Builder, node: Node, *dy: Tensor) -> None:
    return None


@gradient("Add")
def add(g: Builder, node: Node, dy: Tensor) -> Pair:
    return dy, dy


@gradient("Sub")
def sub(g: Builder, node: Node, dy: Tensor) -> Pair:
    return dy, -dy


@gradient("Mul")
def mul(g: Builder, node: Node, dy: Tensor) -> Pair:
    a, b = node.inputs
    return dy * b, dy * a


@gradient("Div")
def div(g: Builder, node: Node, dy: Tensor) -> Pair:
    da = dy / node.inputs[1]
    return da, -(da * node.output)


@gradient("Sum")
def total(g: Builder, node: Node, dy: Tensor) -> list[Tensor]:
    return [dy] * len(node.inputs)


@gradient("Mod")
def mod(g: Builder, node: Node, dy: Tensor) -> Pair:
    a, b, y = map(widened, (*node.inputs, node.output))
    return dy, -(widened(dy) * g.round((a - y) / b))


@gradient("Sqrt")
def sqrt(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """A norm or a deviation has a corner at 0, where its slope is taken to be 0."""
    y = node.output
    if not has_corner(node):
        return dy / (2 * y)
    is_zero = g.equal(y, 0)
    return g.where(is_zero, 0, dy / (2 * y + is_zero.astype(y.dtype)))


@gradient("Pow")
def power(g: Builder, node: Node, dy: Tensor) -> Pair:
    a, b, y, dy = map(widened, (*node.inputs, node.output, dy))
    b, is_zero = b.astype(a.dtype), g.equal(a, 0)
    db = dy * y * g.log(g.where(is_zero, 1, a))
    if has_corner(node):
        return g.where(is_zero, 0, dy * b * (a + is_zero.astype(a.dtype)) ** (b - 1)), db
    if b.is_constant and b.size == 1 and b.item() in (2, 3):
        lowered = a if b.item() == 2 else a * a
    else:  # with an exponent of -1, the slope of 0 ** 0 would be 0 * inf
        lowered = a ** g.where(g.equal(b, 0), 0, b - 1)
    return dy * b * lowered, db


@gradient("Max", "Min")
def extreme(g: Differentiator, node: Node, dy: Tensor) -> list[Tensor]:
    marks = (node.name or node.origin).split("/")
    if len(node.inputs) == 2 and (TIE_TO_FIRST in marks or TIE_TO_SECOND in marks):
        a, b = node.inputs if node.op == "Max" else node.inputs[::-1]
        is_first = ~(a < b) if TIE_TO_FIRST in marks else b < a
        return [g.gated(dy, is_first), g.gated(dy, ~is_first)]
    wins = [g.equal(x, node.output) for x in node.inputs]
    first, *others = (won.astype(dy.dtype) for won in wins)
    winners = sum(others, first)
    return [g.gated(dy, won) / winners for won in wins]


@gradient("Where")
def where(g: Builder, node: Node, dy: Tensor) -> tuple[None, Tensor, Tensor]:
    condition = node.inputs[0]
    return None, g.where(condition, dy, 0), g.where(condition, 0, dy)


def erf_slope(g: Builder, x: Tensor) -> Tensor:
    return g.exp(math.log(2 / math.sqrt(math.pi)) - x * x)


def _unary(op: str, pull_back: Callable[[Builder, Tensor, Tensor, Tensor], Tensor]) -> None:
    """Register `dx = pull_back(g, x, y, dy)` for `y = op(x)`."""
    gradient(op)(lambda g, node, dy: pull_back(g, node.inputs[0], node.output, dy))


_unary("Neg", lambda g, x, y, dy: -dy)
_unary("Abs", lambda g, x, y, dy: dy * ((x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)))
_unary("Reciprocal", lambda g, x, y, dy: -(dy * y * y))
_unary("Exp", lambda g, x, y, dy: dy * y)
_unary("Expm1", lambda g, x, y, dy: dy * g.exp(x))
_unary("Log", lambda g, x, y, dy: dy / x)
_unary("Log1p", lambda g, x, y, dy: dy / (1 + x))
_unary("Erf", lambda g, x, y, dy: dy * erf_slope(g, x))
_unary("Sigmoid", lambda g, x, y, dy: dy * (y * (1 - y)))

_unary("Sin", lambda g, x, y, dy: dy * g.cos(x))
_unary("Cos", lambda g, x, y, dy: -(dy * g.sin(x)))
_unary("Tan", lambda g, x, y, dy: widened(dy) * (1 + widened(y) * widened(y)))
_unary("Asin", lambda g, x, y, dy: dy / g.sqrt((1 - x) * (1 + x)))
_unary("Acos", lambda g, x, y, dy: -dy / g.sqrt((1 - x) * (1 + x)))
_unary("Atan", lambda g, x, y, dy: dy / (1 + x * x))

_unary("Sinh", lambda g, x, y, dy: dy * g.op("Cosh", x))
_unary("Cosh", lambda g, x, y, dy: dy * g.op("Sinh", x))
_unary("Tanh", lambda g, x, y, dy: dy * (1 - y * y))
_unary("Asinh", lambda g, x, y, dy: widened(dy) / g.sqrt(widened(x) * widened(x) + 1))
_unary("Acosh", lambda g, x, y, dy: dy / (g.sqrt(x - 1) * g.sqrt(x + 1)))
_unary("Atanh", lambda g, x, y, dy: dy / ((1 - x) * (1 + x)))
