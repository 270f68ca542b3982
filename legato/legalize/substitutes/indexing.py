"""Gathers and scatters in terms of each other, of slices and of products."""

from typing import Any

import ml_dtypes
import numpy as np

from legato.ir import Builder, Dim, Tensor, dims, dtypes, shapes
from legato.legalize.infinities import INFINITY, NAN
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.axes import around, fitted, runs, slices, viewed
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.movement import from_the_front
from legato.lowerings.rules.windows.taps import row_major

_MOST_SLICES = 256


@substitute("Gather", "GatherElements", "ScatterElements")
def with_indices_from_front(
    g: Builder, x: Tensor, indices: Tensor, *updates: Tensor, op_type: str, **attrs: Any
) -> Tensor:
    axis = dims.axis_index(attrs.get("axis", 0), x.rank)
    places = from_the_front(g, indices, x.shape[axis])
    return g.op(op_type, x, places, *updates, **attrs | {"axis": axis})


@substitute("Gather")
def gather_by_slices(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    """One Slice for evenly spaced constant indices, or else one for each consecutive run."""
    along = dims.axis_index(axis, x.rank)
    size, places = x.shape[along], indices.numpy().ravel().astype(np.int64)
    if isinstance(size, int):
        if not ((-size <= places) & (places < size)).all():
            return None
        places = np.where(places < 0, places + size, places)
    steps = np.diff(places)
    if not places.size or (places.min() < 0 <= places.max()):
        return None
    is_even = steps.size > 0 and steps[0] > 0 and bool((steps == steps[0]).all())
    if not is_even and np.count_nonzero(steps != 1) >= _MOST_SLICES:
        return None
    step = int(steps[0]) if is_even else 1
    parts = [
        g.narrow(x, along, run[0] + (size if run[0] < 0 else 0), len(run), step)
        for run in ([places.tolist()] if is_even else runs(places.tolist()))
    ]
    return viewed(g.concat(parts, along), *shapes.gather(x, indices, axis=axis))


@substitute("Gather")
def gather_by_gather_nd(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = dims.axis_index(axis, x.rank)
    places = viewed(indices.astype(dtypes.INT64), indices.size, 1)
    rows = g.op("GatherND", around(x, along).transpose(1, 0, 2) if along else x, places)
    y = rows.transpose(1, 0, 2) if along else rows
    return y.reshape(*shapes.gather(x, indices, axis=axis))


def _hits(g: Builder, indices: Tensor, size: Dim) -> Tensor:
    """The indices one-hot, as bools along a new last axis."""
    return g.equal(g.unsqueeze(from_the_front(g, indices, size), -1), g.arange(size))


def _picked(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    along = dims.axis_index(axis, x.rank)
    picks = _hits(g, viewed(indices, indices.size), x.shape[along]).astype(x.dtype)
    y = g.moveaxis(around(x, along), 1, 2) @ picks.mT
    return g.moveaxis(y, 2, 1).reshape(*shapes.gather(x, indices, axis=axis))


@substitute("Gather", inexact="where the data holds an infinity or NaN", spreads=[INFINITY, NAN])
def gather_by_product(
    g: TargetBuilder, x: Tensor, indices: Tensor, *, axis: int = 0
) -> Tensor | None:
    """For a table, whose values are known, and for a target that cannot take bounds."""
    may_serve = x.value is not None or not (g.target.has("Max") or g.target.has("Min"))
    return _picked(g, x, indices, axis) if x.is_float and may_serve else None


@substitute("Gather", inexact="where the data holds NaN", spreads=[NAN])
def gather_by_bounded_products(
    g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0
) -> Tensor | None:
    """An infinity is picked as the largest float and a sign, whose sum overflows again."""
    if not x.is_float:
        return None
    most = float(ml_dtypes.finfo(x.dtype).max)
    finite = clamp(g, x, -most, most)
    parts = (finite, clamp(g, x - finite, -1, 1))
    y, sign = (_picked(g, part, indices, axis) for part in parts)
    return y + sign * most


def flat_places(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where the elements' indices point in the flattened data."""
    along, steps = dims.axis_index(axis, x.rank), row_major(x.shape)
    others = g.size(0)
    for other, step in enumerate(steps):
        if other != along:
            others = others + g.iota(indices.shape, other) * step
    places = from_the_front(g, indices, x.shape[along]) * steps[along] + others
    return viewed(places, indices.size)


@substitute("GatherElements")
def elements_by_gather(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return g.gather(viewed(x, x.size), flat_places(g, x, indices, axis)).reshape(*indices.shape)


@substitute("GatherElements")
def elements_of_what_fits(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = dims.axis_index(axis, x.rank)
    return g.op("GatherElements", fitted(g, x, indices, along), indices, axis=along)


@substitute("ScatterElements")
def scatter_on_one_axis(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, **attrs: str
) -> Tensor | None:
    if x.rank == 1:
        return None
    operands = (viewed(x, x.size), flat_places(g, x, indices, axis), viewed(updates, indices.size))
    return g.op("ScatterElements", *operands, axis=0, **attrs).reshape(*x.shape)


@substitute("ScatterElements")
def scatter_by_scatter_nd(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, **attrs: str
) -> Tensor:
    places = g.unsqueeze(flat_places(g, x, indices, axis), 1)
    y = g.op("ScatterND", viewed(x, x.size), places, viewed(updates, indices.size), **attrs)
    return y.reshape(*x.shape)


@substitute("ScatterElements")
def scatter_by_reducing(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = ""
) -> Tensor | None:
    """Each position reduces the updates that name it. Without a reduction, the last one counts."""
    if reduction == "mean" or x.dtype == dtypes.BOOL:
        return None
    reduce, combine, neutral = {
        "max": (g.max, g.maximum, dtypes.lowest(x.dtype)),
        "min": (g.min, g.minimum, dtypes.highest(x.dtype)),
        "mul": (g.prod, Tensor.__mul__, 1),
    }.get(reduction, (g.sum, Tensor.__add__, 0))
    along = dims.axis_index(axis, x.rank)
    if g.in_halves and reduction in ("", "none") and dims.at_least(indices.shape[along], 2**10):
        return None  # the turns would be rounded
    hits = _hits(g, indices, x.shape[along])
    if replaces := reduction in ("", "none"):
        turns = hits.astype(dtypes.FLOAT32) * (g.iota(hits.shape, along, dtypes.FLOAT32) + 1)
        hits = hits & (turns + 0.5 > g.max(turns, along, keepdims=True))

    def collected(values: Tensor) -> Tensor:
        y = g.moveaxis(reduce(g.where(hits, values, neutral), along), -1, along)
        untouched = [n - m for n, m in zip(x.shape, y.shape)]
        return g.assume(g.pad(y, [0] * x.rank, untouched, neutral), x.shape)

    y = collected(g.unsqueeze(updates, -1))
    if replaces:
        return g.where(collected(g.const(1.0)) > 0, y, x)
    return combine(x, y)


@substitute("Slice")
def slice_by_gather(g: Builder, x: Tensor, *operands: Tensor | None) -> Tensor | None:
    shape = shapes.slice_(x, *operands)  # type: ignore[arg-type]
    for axis, start, _, step in slices(x, *operands):
        first = shapes.slice_bound(start, x.shape[axis])
        if first is None:
            return None
        first = dims.minimum(first, x.shape[axis] - 1) if step < 0 else first
        x = g.gather(x, g.arange(shape[axis]) * step + first, axis)
    return x
