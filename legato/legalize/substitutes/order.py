"""Equality by order, for an engine whose Equal takes NaN for a number."""

from legato.ir import Builder, Tensor, dtypes
from legato.legalize.substitutes.registry import substitute


@substitute("IsNaN")
def nan_by_order(g: Builder, x: Tensor) -> Tensor:
    return ~(g.op("Less", x, g.const(1, x.dtype)) | g.op("Greater", x, g.const(0, x.dtype)))


@substitute("Equal")
def equal_by_bounds(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    return g.op("LessOrEqual", a, b) & g.op("GreaterOrEqual", a, b) if a.is_float else None


@substitute("Equal")
def equal_by_strict_order(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    if not a.is_float:
        return None
    differ = g.op("Less", a, b) | g.op("Greater", a, b)
    return ~(differ | nan_by_order(g, a) | nan_by_order(g, b))


def nans(g: Builder, x: Tensor) -> Tensor:
    """By order, since some engines take NaN to equal itself."""
    return nan_by_order(g, x).astype(dtypes.FLOAT32)
