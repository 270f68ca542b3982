"""Primitives that a low opset cannot say. These are slow, so they serve only a fixed opset."""

import math
import operator

from legato.errors import warn
from legato.ir import Builder, Tensor, dims, dtypes, shapes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.indexing import checked

_SCATTER_OPSETS = {"add": 16, "mul": 16, "max": 18, "min": 18}


def _is_held_below(g: Builder, opset: int) -> bool:
    return getattr(g, "opset_is_fixed", False) and getattr(g, "opset", opset) < opset


@lowering("Reshape")
def reshape_to_zero(g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor | None:
    """The first 0 is spelled -1. Any other is spelled 1, and then expanded to 0."""
    if not allowzero or not _is_held_below(g, 14):
        return None
    wanted = shapes.reshape(x, shape, allowzero=1)
    certain = [n if isinstance(n, int) and n > 0 else -1 for n in wanted]
    if certain.count(-1) <= 1:
        return g.assume(g.op("Reshape", x, g.const(certain)), wanted)
    is_zero = g.equal(shape, 0)
    stand_ins = g.where(g.cumsum(is_zero.astype(dtypes.INT64), 0) < 2, -1, 1)
    y = g.op("Reshape", x, g.where(is_zero, stand_ins, shape))
    return g.assume(g.op("Expand", y, (~is_zero).astype(dtypes.INT64)), wanted)


@lowering("ScatterElements")
def scatter_by_comparison(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = ""
) -> Tensor | None:
    opset = _SCATTER_OPSETS.get(reduction, 0)
    if not _is_held_below(g, opset):
        return None
    warn(
        f"node '{g.origin}': below opset {opset}, a scatter by '{reduction}' compares every index "
        f"with all {x.shape[axis]} positions of its axis, which costs time and memory"
    )
    dtype = dtypes.accumulator(x.dtype) if x.is_float or x.dtype.itemsize > 2 else dtypes.INT32
    axis, updates = dims.axis_index(axis, x.rank), updates.astype(dtype)
    reduce, combine, neutral = {
        "add": (g.sum, operator.add, 0),
        "mul": (g.prod, operator.mul, 1),
        "max": (g.max, g.maximum, dtypes.lowest(dtype)),
        "min": (g.min, g.minimum, dtypes.highest(dtype)),
    }[reduction]
    size, line = x.shape[axis], _one_line(g, indices, axis)
    if reduction == "add" and line is not None and x.is_float:
        one_hot = g.equal(g.unsqueeze(checked(g, line, size), 1), g.arange(size))
        reduced = g.moveaxis(
            _sums(g, g.moveaxis(updates, axis, -1), one_hot.astype(dtype)), -1, axis
        )
    else:
        places = g.unsqueeze(checked(g, indices, size), axis)
        hits = g.equal(places, g.iota(dims.replaced(places.shape, axis, size), axis))
        reduced = reduce(g.where(hits, g.unsqueeze(updates, axis), neutral), axis + 1)
    untouched = [n - m for n, m in zip(x.shape, reduced.shape)]
    y = combine(x.astype(dtype), g.pad(reduced, [0] * x.rank, untouched, neutral))
    return y.astype(x.dtype)


def _sums(g: Builder, rows: Tensor, one_hot: Tensor) -> Tensor:
    """Their product. An infinity times 0 is NaN, so infinities are counted apart, NaN as both."""
    finite = [rows < math.inf, rows > -math.inf]
    total = g.where(finite[0] & finite[1], rows, 0) @ one_hot
    for is_finite, end in zip(finite, (math.inf, -math.inf)):
        is_hit = (~is_finite).astype(rows.dtype) @ one_hot > 0
        total = total + g.where(is_hit, g.const(end, rows.dtype), 0)
    return total


def _one_line(g: Builder, indices: Tensor, axis: int) -> Tensor | None:
    """The indices as a vector, if they are the same along every other axis."""
    source = node.inputs[0] if (node := indices.made_by("Expand")) else indices
    line = dims.replaced((1,) * indices.rank, axis, indices.shape[axis])
    sizes = (1,) * (indices.rank - source.rank) + source.shape
    if any(n != 1 for i, n in enumerate(sizes) if i != axis):
        return None
    return g.expand(source, line).reshape(indices.shape[axis])
