"""For a device that computes in float16, where tables are short and infinities unreliable."""

import numpy as np

from legato.ir import Builder, Tensor
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.forms import EXTREME

_ENDLESS = 65000  # beyond which a number stands for infinity
_ERF = (1.12814338, 0.1040812, -0.00178648)  # of x, x^3 and x^5; a fit to within 4e-5


def _clipped(g: Builder, x: Tensor, end: float) -> Tensor:
    return g.op("Clip", x, g.const(-end, x.dtype), g.const(end, x.dtype))


@substitute("Erf", "Exp", "Sigmoid", "Tanh")
def of_bounded_operand(g: Builder, x: Tensor, *, op_type: str) -> Tensor | None:
    """Well within these bounds, each result is constant in float16."""
    return g.op(op_type, _clipped(g, x, EXTREME - 1)) if g.in_halves else None


@substitute("Erf")
def erf_by_tanh(g: Builder, x: Tensor) -> Tensor | None:
    if not g.in_halves:
        return None
    x = _clipped(g, x, 4)
    square = x * x
    return g.tanh(x * ((square * _ERF[2] + _ERF[1]) * square + _ERF[0]))


@substitute("Equal")
def equal_to_infinity(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    for x, end in ((a, b), (b, a)) if g.in_halves and a.is_float else ():
        if end.value is not None and np.isinf(end.value).all():
            signs = g.const(np.sign(end.value), x.dtype)
            return x * signs > _ENDLESS
    return None
