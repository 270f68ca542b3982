"""Reductions as pools and as elementwise ops, and ArgMax as reductions."""

from typing import Any

from legato.ir import Builder, Tensor, dims, dtypes, traits
from legato.legalize.substitutes.axes import by_runs, viewed
from legato.legalize.substitutes.order import nans
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.operands import is_dequantized
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.rules.reductions import reduced_axes


def _has_fixed_axes(x: Tensor, axes: Tensor | None, **attrs: int) -> bool:
    chosen = reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
    return all(isinstance(x.shape[axis], int) and x.shape[axis] != 0 for axis in chosen)


@substitute(*traits.FOLDS, "ReduceMean")
def reduce_keeping_axes(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, op_type: str, **attrs: int
) -> Tensor:
    """The plainest spelling: the axes are listed, are not negative, and are kept."""
    chosen = reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
    y = g.op(op_type, x, g.const(chosen)) if chosen else x
    return y if attrs.get("keepdims", 1) else g.squeeze(y, chosen)


@substitute(*traits.FOLDS)
def reduce_by_halves(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, op_type: str, **attrs: int
) -> Tensor | None:
    """Each step combines one half of an axis with the other."""
    op = traits.FOLDS[op_type]
    may_overlap = op in ("Max", "Min")

    def halve(y: Tensor) -> Tensor:
        while (n := int(y.shape[1])) > 1:
            half = (n + 1) // 2 if may_overlap else n // 2
            both = g.op(op, g.narrow(y, 1, 0, half), g.narrow(y, 1, n - half, half))
            y = g.concat([both, g.narrow(y, 1, half, 1)], 1) if 2 * half < n else both
        return y

    is_possible = x.dtype != dtypes.BOOL and _has_fixed_axes(x, axes, **attrs)
    return by_runs(x, axes, halve, **attrs) if is_possible else None


def _by_pool(g: Lowerer, op: str, x: Tensor, axes: Tensor | None, **attrs: int) -> Tensor | None:
    def pool(part: Tensor) -> Tensor:
        image = viewed(part, 1, *part.shape)
        if part.shape[2] == 1 and g.accepts(f"Global{op}", image):
            return g.op(f"Global{op}", image)
        return g.op(op, image, kernel_shape=(part.shape[1], 1))

    is_possible = x.is_float and _has_fixed_axes(x, axes, **attrs)
    return by_runs(x, axes, pool, **attrs) if is_possible else None


@substitute("ReduceMean")
def mean_by_pool(g: Lowerer, x: Tensor, axes: Tensor | None = None, **attrs: int) -> Tensor | None:
    return _by_pool(g, "AveragePool", x, axes, **attrs)


@substitute("ReduceMax", inexact="at NaN, and where all elements are minus infinity")
def max_by_pool(g: Lowerer, x: Tensor, axes: Tensor | None = None, **attrs: int) -> Tensor | None:
    return _by_pool(g, "MaxPool", x, axes, **attrs)


@substitute("ReduceSum")
def sum_by_mean(g: Builder, x: Tensor, axes: Tensor | None = None, **attrs: int) -> Tensor | None:
    """A mean of codes may be rounded to a step, which the product would magnify."""
    if not x.is_float or is_dequantized(x) or not _has_fixed_axes(x, axes, **attrs):
        return None
    return by_runs(x, axes, lambda part: g.mean(part, 1, keepdims=True) * part.shape[1], **attrs)


@substitute("GlobalMaxPool")
def global_max(g: Builder, x: Tensor) -> Tensor:
    return g.max(x, range(2, x.rank), keepdims=True)


@substitute("ArgMax")
def arg_max_by_max(
    g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, **attrs: Any
) -> Tensor | None:
    """The first maximum is the furthest from the end. float32 holds positions up to 2^24.

    float16 holds them up to 2^11.
    """
    size = x.shape[axis]
    if attrs.get("select_last_index") or dims.at_least(size, 2**11 if g.in_halves else 2**24):
        return None
    is_top = g.equal(x, g.max(x, axis, keepdims=True)).astype(dtypes.FLOAT32)
    if x.is_float:  # NaN wins, whatever the target's ReduceMax makes of it
        is_top = is_top * (1 - g.max(nans(g, x), axis, keepdims=True)) + nans(g, x)
    last = g.tensor(size - 1, dtypes.FLOAT32)
    from_end = g.max(is_top * (last - g.iota(x.shape, axis, dtypes.FLOAT32)), axis, keepdims)
    return (last - from_end).astype(dtypes.INT64)
