"""Trigonometric and hyperbolic functions, Log1p and Expm1.

Each is an exact identity, arranged so that nothing cancels near 0 or overflows before the result
does. So one formula serves float32 and float64.
"""

from legato.ir import Builder, Tensor
from legato.lowerings.registry import formulas, in_float32, lowering
from legato.lowerings.rules.arithmetic import blend, clamp

_FAR = 2.0**28  # from here on, asinh(x) and acosh(x) are log(2x) to double precision
_FAR_IN_HALVES = 2.0**7

formulas(
    in_float32,
    Expm1=lambda g, x: g.tanh(x * 0.5) * (g.exp(x) + 1),
    Tan=lambda g, x: g.sin(x) / g.cos(x),
    Asin=lambda g, x: g.atan(x / g.sqrt((1 - x) * (1 + x))),
    Acos=lambda g, x: 2 * g.atan(g.sqrt(1 - x) / g.sqrt(1 + x)),
    Sinh=lambda g, x: g.tanh(x) * g.op("Cosh", x),
    Atanh=lambda g, x: 0.5 * (g.op("Log1p", x) - g.op("Log1p", -x)),
)


def log1p_residue(x: Tensor) -> Tensor:
    """What `log(1 + x)` lacks because the sum was rounded, for a finite `x` above -1."""
    rounded = 1 + x
    return (x - (rounded - 1)) / rounded


@lowering("Log1p")
@in_float32
def log1p(g: Builder, x: Tensor) -> Tensor:
    y = g.log(1 + x) + log1p_residue(clamp(g, x, -0.5, 1))
    return g.where(g.equal(x, 0), x, y)  # keeps the sign of zero


@lowering("Cosh")
@in_float32
def cosh(g: Builder, x: Tensor) -> Tensor:
    root = g.exp(x * 0.5)
    return 0.5 * root * root + 0.5 / root / root


def _near_and_far(g: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """A factor of `x` that can be squared, and the logarithm of the other factor."""
    far = _FAR_IN_HALVES if g.in_halves else _FAR
    return g.minimum(x, far), g.log(g.maximum(x / far, 1))


@lowering("Asinh")
@in_float32
def asinh(g: Builder, x: Tensor) -> Tensor:
    sign = blend(x < 0, -1, 1, x.dtype)  # not Sign and Abs, which have no slope at 0
    near, far = _near_and_far(g, x * sign)
    square = near * near
    return sign * (g.op("Log1p", near + square / (1 + g.sqrt(1 + square))) + far)


@lowering("Acosh")
@in_float32
def acosh(g: Builder, x: Tensor) -> Tensor:
    near, far = _near_and_far(g, x)
    return g.op("Log1p", (near - 1) + g.sqrt(near - 1) * g.sqrt(near + 1)) + far
