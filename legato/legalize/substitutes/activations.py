"""Activations from Relu, Clip or Max. Unlike the formulas, they need no comparison."""

import math

from legato.ir import Builder, Tensor
from legato.legalize.infinities import INFINITY, NAN
from legato.legalize.substitutes.registry import NEAR_ZERO, substitute
from legato.lowerings.registry import in_float32
from legato.lowerings.rules.activations import SELU_ALPHA, SELU_GAMMA, spoils_zeros, stored_slope

substitute("Relu")(lambda g, x: g.op("Clip", x, g.const(0, x.dtype)))
substitute("Abs")(lambda g, x: None if x.dtype.kind == "u" else g.maximum(x, -x))
substitute("Abs")(lambda g, x: _relu(x) + _relu(-x) if x.is_float else None)
substitute("LeakyRelu")(lambda g, x, alpha=0.01: _relu(x) - alpha * _relu(-x))


@substitute("PRelu")
def parametric_by_relus(g: Builder, x: Tensor, slope: Tensor) -> Tensor | None:
    return _relu(x) - slope * _relu(-x) if x.is_float and not spoils_zeros(slope) else None


@substitute("PRelu", inexact="where the slope is infinite or NaN", spreads=[INFINITY, NAN])
def computed_slope_by_relus(g: Builder, x: Tensor, slope: Tensor) -> Tensor | None:
    is_open = x.is_float and stored_slope(slope) is None
    return _relu(x) - slope * _relu(-x) if is_open else None


def _relu(x: Tensor) -> Tensor:
    return x.g.op("Relu", x)


@substitute("Max", "Min")
def extreme_by_clip(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    if len(inputs) != 2 or inputs[1].rank or inputs[1].value is None or not inputs[0].is_float:
        return None
    x, bound = inputs
    # A bound that is left out would be the largest float, and clip an infinity.
    far = g.const(math.inf if op_type == "Max" else -math.inf, x.dtype)
    return g.op("Clip", x, *((bound, far) if op_type == "Max" else (far, bound)))


@substitute(
    "Max",
    "Min",
    inexact="at infinities, and where one operand dwarfs the other",
    spreads=[INFINITY],
)
def extreme_by_relu(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    if len(inputs) != 2 or not inputs[0].is_float:
        return None
    a, b = inputs
    if b.value is not None and not (abs(b.value.astype(float)) < 1e6).all():
        return None  # such a bound would swallow the other operand
    return b + _relu(a - b) if op_type == "Max" else b - _relu(b - a)


@substitute("HardSigmoid")
def hard_sigmoid(g: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return g.op("Clip", x * alpha + beta, g.const(0, x.dtype), g.const(1, x.dtype))


@substitute("HardSwish")
def hard_swish(g: Builder, x: Tensor) -> Tensor:
    return x * g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@substitute("Selu")
def selu(g: Builder, x: Tensor, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return gamma * g.op("Elu", x, alpha=alpha)


@substitute("Elu", inexact=NEAR_ZERO)
@in_float32
def elu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _relu(x) + alpha * (g.exp(-_relu(-x)) - 1)


@substitute("Softplus", inexact=NEAR_ZERO)
@in_float32
def softplus(g: Builder, x: Tensor) -> Tensor:
    return _relu(x) + g.log(1 + g.exp(-abs(x)))


@substitute("LogSoftmax", inexact=NEAR_ZERO)
@in_float32
def log_softmax(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - g.max(x, axis, keepdims=True)
    return shifted - g.log(g.sum(g.exp(shifted), axis, keepdims=True))
