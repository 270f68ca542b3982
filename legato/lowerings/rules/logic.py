"""Comparisons, and boolean and bitwise ops."""

import numpy as np

from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import formulas, lowering

formulas(
    Greater=lambda g, a, b: b < a,
    GreaterOrEqual=lambda g, a, b: b <= a,
    # A comparison with NaN is false, so that of floats cannot be negated.
    LessOrEqual=lambda g, a, b: (a < b) | g.equal(a, b) if a.is_float else ~(b < a),
    Or=lambda g, a, b: ~(~a & ~b),
    Xor=lambda g, a, b: ~g.equal(a, b),
    BitwiseNot=lambda g, x: g.const(~np.zeros((), x.dtype)) - x,  # all ones, so nothing borrows
)


def _comparable(x: Tensor) -> Tensor:
    """float32 holds every narrower float, and every runtime compares it."""
    return x if x.dtype == dtypes.FLOAT64 else x.astype(dtypes.FLOAT32)


@lowering("IsNaN")
def is_nan(g: Builder, x: Tensor) -> Tensor:
    x = _comparable(x)
    return ~g.equal(x, x)


@lowering("IsInf")
def is_inf(g: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = _comparable(x)
    if detect_negative and detect_positive:
        return g.equal(abs(x), np.inf)
    if detect_negative or detect_positive:
        return g.equal(x, np.inf if detect_positive else -np.inf)
    return g.full(x.shape, False, dtypes.BOOL)


@lowering("BitwiseOr")
def bitwise_or(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.op("BitwiseXor", g.op("BitwiseXor", a, b), g.op("BitwiseAnd", a, b))
