"""Comparisons, and boolean and bitwise ops."""

import numpy as np

from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import lowering


@lowering("Greater")
def greater(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return b < a


@lowering("LessOrEqual")
def less_or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | g.equal(a, b) if a.is_float else ~(b < a)  # NaN compares false


@lowering("GreaterOrEqual")
def greater_or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return b <= a


@lowering("Or")
def or_(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return ~(~a & ~b)


@lowering("Xor")
def xor(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return ~g.equal(a, b)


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


@lowering("BitwiseNot")
def bitwise_not(g: Builder, x: Tensor) -> Tensor:
    return g.const(~np.zeros((), x.dtype)) - x  # all ones, so nothing borrows
