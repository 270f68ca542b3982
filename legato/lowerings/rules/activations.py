"""Activations. At its corners, each formula has the slope that PyTorch gives the op."""

import math

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Operand, Tensor, traits
from legato.lowerings.registry import formulas, in_float32, lowering
from legato.lowerings.rules.arithmetic import blend
from legato.lowerings.rules.transcendental import log1p_residue

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
# Gelu's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# Max and Min share the slope at a tie. One of these in a node's name gives it all to one operand,
# which costs nothing in a file that is only run.
TIE_TO_FIRST, TIE_TO_SECOND = "tie_to_first", "tie_to_second"


def _bounded(g: Builder, op: str, x: Tensor, bound: Operand, tie: str) -> Tensor:
    start = len(g.nodes)
    y = g.binary(op, x, bound)
    for node in g.nodes[start:] if x.is_float else ():
        if node.op == op:
            node.name = f"{g.origin}/{tie}/{op}".removeprefix("/")
    return y


@lowering("Relu")
def relu(g: Builder, x: Tensor) -> Tensor:
    return _bounded(g, "Max", x, 0, TIE_TO_SECOND)


@lowering("Clip")
def clip(g: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for op, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            x = _bounded(g, op, x, bound.reshape(), TIE_TO_FIRST)
    return x


def leaky_slope(x: Tensor, slope: Operand) -> Tensor:
    return blend(x > 0, 1, slope, x.dtype)


def stored_slope(slope: Tensor) -> np.ndarray | None:
    return slope.behind(traits.VIEWS | traits.CASTS | {"DequantizeLinear"}).stored


def spoils_zeros(slope: Tensor) -> bool:
    """Whether it may hold an infinity or NaN, which no mask takes out again."""
    stored = stored_slope(slope)
    return slope.is_float and (stored is None or not np.isfinite(stored).all())


@lowering("PRelu")
def parametric_relu(g: Builder, x: Tensor, slope: Tensor) -> Tensor:
    if not spoils_zeros(slope):
        factor = leaky_slope(x, slope)
    elif stored_slope(slope) is None:  # at 0 it keeps the left side's slope
        factor = g.where(x > 0, 1, slope)
    else:
        factor = g.where(x < 0, slope, 1)
    return g.assume(x * factor, x.shape)


@lowering("Shrink")
def shrink(g: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.is_float else x.astype(float)
    y = g.where(real < -lambd, real + bias, g.where(real > lambd, real - bias, 0))
    return y.astype(x.dtype)


def _exponential_unit(g: Builder, x: Tensor, slope: float, depth: float, width: float) -> Tensor:
    below = g.op("Clip", x, None, g.const(0, x.dtype))  # keeps exp in range
    return slope * g.op("Relu", x) + depth * g.op("Expm1", below / width)


@lowering("Selu")
@in_float32
def selu(g: Builder, x: Tensor, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return _exponential_unit(g, x, gamma, gamma * alpha, 1)


@lowering("Celu")
@in_float32
def celu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        raise ModelError("Celu's alpha is 0")
    return _exponential_unit(g, x, 1, alpha, alpha)


def gelu_gate(g: Builder, x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return g.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * (x * x)))
    if approximate != "none":
        raise ModelError(f"approximate is '{approximate}', not 'none' or 'tanh'")
    return (g.erf(x * math.sqrt(0.5)) + 1) * 0.5


@lowering("Swish")
@in_float32
def swish(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * g.sigmoid(x * alpha)


def _ramp(g: Builder, x: Tensor) -> Tensor:
    """`x` within [0, 1], with no slope at either end."""
    return blend(x < 1, g.minimum(g.op("Relu", x), 1), 1, x.dtype)


@lowering("Softplus")
@in_float32
def softplus(g: Builder, x: Tensor) -> Tensor:
    small = g.exp(x * blend(x > 0, -1, 1, x.dtype))  # exp(-|x|), with the left side's slope at 0
    return g.op("Relu", x) + (g.log(1 + small) + log1p_residue(small))


def mish_gate(g: Builder, x: Tensor) -> Tensor:
    """`tanh(softplus(x))`, which is a ratio of polynomials in `exp(x)`, and 1 beyond 20."""
    if g.in_halves:  # where those overflow from 5.6 on
        return g.tanh(g.op("Softplus", x))
    power = g.exp(g.minimum(x, 20))
    numerator = power * (power + 2)
    return numerator / (numerator + 2)


@lowering("Softmax")
@in_float32
def softmax(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    powers = g.exp(x - g.stop_gradient(g.max(x, axis, keepdims=True)))  # keeps exp in range
    return powers / g.sum(powers, axis, keepdims=True)


@lowering("LogSoftmax")
@in_float32
def log_softmax(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - g.stop_gradient(g.max(x, axis, keepdims=True))
    # The maximum's term of 1 is kept out of the sum, where it would swamp a tiny remainder.
    is_top = g.equal(shifted, 0).astype(x.dtype)
    ties = g.sum(is_top, axis, keepdims=True) - 1
    rest = g.sum(g.exp(shifted) - is_top, axis, keepdims=True) + ties
    return shifted - (g.log(1 + rest) + log1p_residue(rest))


@lowering("Hardmax")
@in_float32
def hardmax(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    if x.size == 0:
        return x
    return g.equal(g.iota(x.shape, axis), g.op("ArgMax", x, axis=axis)).astype(x.dtype)


formulas(
    LeakyRelu=lambda g, x, *, alpha=0.01: x * leaky_slope(x, alpha),
    ThresholdedRelu=lambda g, x, *, alpha=1.0: g.where(x > alpha, x, 0),
)
formulas(
    in_float32,
    Elu=lambda g, x, *, alpha=1.0: _exponential_unit(g, x, 1, alpha, 1),
    Gelu=lambda g, x, *, approximate="none": x * gelu_gate(g, x, approximate),
    GeGLU=lambda g, gate, x, **attrs: g.assume(g.op("Gelu", gate, **attrs) * x, gate.shape),
    SwiGLU=lambda g, gate, x, **attrs: g.assume(swish(g, gate, **attrs) * x, gate.shape),
    HardSigmoid=lambda g, x, *, alpha=0.2, beta=0.5: _ramp(g, x * alpha + beta),
    HardSwish=lambda g, x: x * _ramp(g, (x + 3) / 6),
    Mish=lambda g, x: x * mish_gate(g, x),
    Softsign=lambda g, x: x / (1 + abs(x)),
)
