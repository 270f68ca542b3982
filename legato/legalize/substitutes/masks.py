"""Comparisons and Where as arithmetic, for a target that has no such ops or no bools."""

import ml_dtypes
import numpy as np

from legato.ir import Builder, Tensor, dtypes, shapes
from legato.legalize.infinities import INFINITY, NAN
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.rules.arithmetic import blend, clamp, widened


def _has_bools(g: TargetBuilder) -> bool:
    return dtypes.BOOL not in g.target.deny_dtypes


def _is_finite(x: Tensor) -> bool:
    return x.value is not None and bool(np.isfinite(widened(x).numpy()).all())


@substitute("Cast")
def nonzero_mask(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """A mask of 0 and 1 that passes for a bool: whatever reads it gets the mask."""
    if dtypes.from_onnx(to) != dtypes.BOOL or _has_bools(g):
        return None
    size = abs(x if x.dtype == dtypes.FLOAT64 else x.astype(dtypes.FLOAT32))
    if x.is_float:
        huge = 2.0 ** (ml_dtypes.finfo(size.dtype).maxexp - 2)
        size = g.minimum(size * huge, 1) * huge  # twice, for the subnormal numbers
    return g.retyper.back(g.minimum(size, 1).astype(dtypes.FLOAT32), dtypes.BOOL)


@substitute("Cast")
def bool_by_comparison(g: Builder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    is_to_bool = dtypes.from_onnx(to) == dtypes.BOOL and x.dtype in dtypes.ORDINARY
    return ~g.equal(x, 0) if is_to_bool else None


@substitute("Cast")
def number_by_where(g: Builder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    dtype = dtypes.from_onnx(to)
    is_mask = x.dtype == dtypes.BOOL and dtype in dtypes.ORDINARY
    return g.where(x, g.const(1, dtype), 0) if is_mask else None


@substitute("Cast")
def bool_through_floats(g: Builder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    ends = {x.dtype, dtypes.from_onnx(to)}
    if dtypes.BOOL not in ends or not ends & dtypes.INTEGERS:
        return None
    return g.op("Cast", x.astype(dtypes.FLOAT32), to=to)


def _difference(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """It has the sign of `a - b`, and is 0 for equal infinities."""
    if a.dtype == dtypes.BOOL:
        return a.astype(dtypes.FLOAT32) - b.astype(dtypes.FLOAT32)
    if not a.is_float or _is_finite(a) or _is_finite(b):
        return widened(a) - widened(b)
    most = float(np.finfo(dtypes.accumulator(a.dtype)).max)
    a, b = widened(a), widened(b)
    whole, half = (clamp(g, a * k, -most, most) - clamp(g, b * k, -most, most) for k in (1, 0.5))
    return whole + half  # the halves tell an infinity from the largest float


def _less(g: TargetBuilder, a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float:
        return (g.maximum(a, b) - a).astype(dtypes.BOOL)
    gap = _difference(g, b, a)
    is_less = g.op("Relu", gap).astype(dtypes.BOOL)
    if _has_bools(g):  # NaN is true on both sides
        return is_less & ~g.op("Relu", -gap).astype(dtypes.BOOL)
    return is_less


def _equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return ~_difference(g, a, b).astype(dtypes.BOOL)


substitute("Less")(lambda g, a, b: _less(g, a, b) if _has_bools(g) or not a.is_float else None)
substitute("Equal")(lambda g, a, b: _equal(g, a, b) if _has_bools(g) or not a.is_float else None)
substitute("Less", inexact="at NaN", spreads=[NAN])(_less)
substitute("Equal", inexact="at NaN", spreads=[NAN])(_equal)


@substitute("IsNaN")
def nan_by_product(g: TargetBuilder, x: Tensor) -> Tensor | None:
    return (clamp(g, widened(x), -1, 1) * 0).astype(dtypes.BOOL) if _has_bools(g) else None


@substitute("IsInf")
def inf_by_nan(
    g: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor | None:
    """An infinity is what is not NaN until it is multiplied by 0."""
    if x.dtype not in dtypes.ORDINARY:
        return None
    watched = x if detect_negative else g.maximum(x, 0)
    watched = watched if detect_positive else g.minimum(watched, 0)
    return g.op("IsNaN", watched * 0) & ~g.op("IsNaN", x)


@substitute("Or")
def or_by_sum(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return (a.astype(dtypes.FLOAT32) + b.astype(dtypes.FLOAT32)).astype(dtypes.BOOL)


@substitute("Where")
def where_at_full_size(g: TargetBuilder, *operands: Tensor) -> Tensor | None:
    """For an engine that broadcasts wrongly."""
    shape = shapes.elementwise(*operands)
    if "Where" not in g.target.faults or all(x.shape == shape for x in operands):
        return None
    return g.op("Where", *(g.expand(x, shape) for x in operands))


@substitute("Where", inexact="where the side that is not taken is NaN", spreads=[NAN])
def where_by_bounds(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """The side that is not taken is capped at minus infinity, and loses the maximum."""
    if not a.is_float:
        return None
    cap = (condition.astype(a.dtype) - 0.5) * np.inf
    return g.maximum(g.minimum(a, cap), g.minimum(b, -cap))


@substitute("Where", inexact="where either side is infinite or NaN", spreads=[INFINITY, NAN])
def where_by_products(g: TargetBuilder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Only for a target that cannot take bounds, which are right at infinities."""
    is_finite = all(x.value is None or _is_finite(x) for x in (a, b))
    if not a.is_float or not is_finite or g.target.has("Max") or g.target.has("Min"):
        return None
    return blend(condition, a, b, a.dtype)


@substitute("Where")
def where_of_finite_constants(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return (
        blend(condition, a, b, a.dtype) if a.is_float and _is_finite(a) and _is_finite(b) else None
    )


@substitute("Where")
def where_of_constants(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    has_no_nan = all(x.value is not None and (x.value == x.value).all() for x in (a, b))
    return where_by_bounds(g, condition, a, b) if has_no_nan else None
