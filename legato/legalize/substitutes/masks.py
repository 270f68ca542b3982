"""Comparisons and Where as arithmetic, for a target that has no such ops or no bools."""

import ml_dtypes
import numpy as np

from legato.ir import Builder, Tensor, dtypes, shapes
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.rules.arithmetic import clamp, widened

_NOT_FINITE = "at NaN, and takes an infinity for the largest float"


def _is_finite(x: Tensor) -> bool:
    return x.value is not None and bool(np.isfinite(widened(x).numpy()).all())


@substitute("Cast")
def nonzero_mask(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """A mask of 0 and 1 that passes for a bool: whatever reads it gets the mask."""
    if dtypes.from_onnx(to) != dtypes.BOOL or dtypes.BOOL not in g.target.deny_dtypes:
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


def _comparable(g: Builder, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands whose difference has the sign of their order, and is not inf - inf."""
    if a.dtype == dtypes.BOOL:
        return a.astype(dtypes.FLOAT32), b.astype(dtypes.FLOAT32)
    if not a.is_float or _is_finite(a) or _is_finite(b):
        return widened(a), widened(b)
    most = float(np.finfo(dtypes.accumulator(a.dtype)).max)
    return clamp(g, widened(a), -most, most), clamp(g, widened(b), -most, most)


def _less(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    a, b = _comparable(g, a, b)
    return (g.op("Relu", b - a) if a.is_float else g.maximum(a, b) - a).astype(dtypes.BOOL)


def _equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    a, b = _comparable(g, a, b)
    return ~(a - b).astype(dtypes.BOOL)


substitute("Less")(lambda g, a, b: None if a.is_float else _less(g, a, b))
substitute("Equal")(lambda g, a, b: None if a.is_float else _equal(g, a, b))
substitute("Less", inexact=_NOT_FINITE)(_less)
substitute("Equal", inexact=_NOT_FINITE)(_equal)


@substitute("Equal")
def equal_to_a_number(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    return _equal(g, a, b) if a.is_float and (_is_finite(a) or _is_finite(b)) else None


@substitute("IsNaN")
def nan_by_product(g: Builder, x: Tensor) -> Tensor:
    return (clamp(g, widened(x), -1, 1) * 0).astype(dtypes.BOOL)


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


@substitute("Where", inexact="where the side that is not taken is NaN")
def where_by_bounds(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """The side that is not taken is capped at minus infinity, and loses the maximum."""
    if not a.is_float:
        return None
    cap = (condition.astype(a.dtype) - 0.5) * np.inf
    return g.maximum(g.minimum(a, cap), g.minimum(b, -cap))


@substitute("Where", inexact="where either side is infinite or NaN")
def where_by_products(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if not a.is_float or any(x.value is not None and not _is_finite(x) for x in (a, b)):
        return None
    mask = condition.astype(a.dtype)
    return mask * a + (1 - mask) * b


@substitute("Where")
def where_of_finite_constants(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return where_by_products(g, condition, a, b) if _is_finite(a) and _is_finite(b) else None


@substitute("Where")
def where_of_constants(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    has_no_nan = all(x.value is not None and (x.value == x.value).all() for x in (a, b))
    return where_by_bounds(g, condition, a, b) if has_no_nan else None
