"""Gathers, scatters, reductions, and the search for positions."""

from typing import Any

from legato.ir import Dim, Node, Tensor, dims, dtypes, shapes
from legato.ir.dtypes import BOOL, INT32, INT64
from legato.legalize.substitutes.axes import fitted
from legato.legalize.substitutes.indexing import flat_places
from legato.litert.rules.movement import narrowed
from legato.litert.signs import is_natural
from legato.litert.table import translates
from legato.litert.translator import Translator, made_by

_REDUCTIONS = {
    "ReduceMax": "REDUCE_MAX", "ReduceMean": "MEAN", "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD", "ReduceSum": "SUM",
}  # fmt: skip
_SEGMENTS = {"max": ("MAX", "Max"), "min": ("MIN", "Min"), "mul": ("PROD", "Mul")}


def _from_the_front(g: Translator, indices: Tensor, size: Dim) -> Tensor:
    """LiteRT takes no negative index."""
    if is_natural(indices, g.counters):
        return indices
    return g.where(indices < 0, indices + g.length(size).astype(indices.dtype), indices)


@translates("Gather")
def gather(g: Translator, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    shape, axis = shapes.gather(x, indices, axis=axis), axis % x.rank
    size, places = x.shape[axis], indices.value
    is_one_row = places is not None and places.size == 1 and isinstance(size, int)
    if is_one_row and x.is_float and -size <= indices.item() < size:  # which XNNPACK can slice
        return g.narrow(x, axis, indices.item() % size, 1).reshape(*shape)
    return g.builtin("GATHER", x, _from_the_front(g, indices, size), shape=shape, axis=axis)


@translates("GatherElements")
def gather_elements(g: Translator, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.rank
    x, places = fitted(g, x, indices, axis), _from_the_front(g, indices, x.shape[axis])
    x, places = g.moveaxis(x, axis, -1), g.moveaxis(places, axis, -1)
    y = g.builtin("GATHER", x, places, shape=places.shape, axis=x.rank - 1, batchDims=x.rank - 1)
    return g.moveaxis(y, -1, axis)


def _has_builtin_reduction(scatter: Node) -> bool:
    reduction, dtype = scatter.attrs.get("reduction", "none"), scatter.inputs[0].dtype
    if reduction == "add":
        return dtype != BOOL
    return reduction == "none" or (reduction in _SEGMENTS and dtype not in (BOOL, INT64))


@translates("ScatterElements", fits=_has_builtin_reduction)
def scatter_elements(
    g: Translator,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    """By whole rows where the indices only repeat along the other axes, as in a gradient."""
    axis, spread = axis % x.rank, made_by(indices, "BROADCAST_TO")
    source = spread.inputs[0] if spread else indices
    one_row = dims.replaced((1,) * x.rank, axis, updates.shape[axis])
    is_whole = dims.replaced(x.shape, axis) == dims.replaced(updates.shape, axis)
    if is_whole and (1,) * (x.rank - source.rank) + source.shape == one_row:
        places = _from_the_front(g, source.ravel(), x.shape[axis])
        x, updates = g.moveaxis(x, axis, 0), g.moveaxis(updates, axis, 0)
        return g.moveaxis(_scattered_rows(g, places, x, updates, reduction), 0, axis)
    places = flat_places(g, x, indices, axis)
    return _scattered_rows(g, places, x.ravel(), updates.ravel(), reduction).reshape(*x.shape)


def _scattered_rows(
    g: Translator, places: Tensor, x: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    places, size = places.astype(INT32), x.shape[0]
    if reduction == "add":
        operands = g.unsqueeze(places, 1), updates, g.lengths(x.shape)
        return x + g.builtin("SCATTER_ND", *operands, dtype=x.dtype, shape=x.shape)

    def segments(name: str, values: Tensor) -> Tensor:
        shape = (size, *values.shape[1:])
        return g.builtin(f"UNSORTED_SEGMENT_{name}", values, places, g.length(size), shape=shape)

    last = segments("MAX", g.arange(updates.shape[0], INT32))  # negative where no update goes
    is_kept = last < 0
    if reduction == "none":
        sources = g.where(is_kept, g.arange(size, INT32), last + g.length(size))
        return g.builtin("GATHER", g.concat([x, updates]), sources, shape=x.shape, axis=0)
    builtin, op = _SEGMENTS[reduction]
    combined = g.op(op, x, segments(builtin, updates))
    return g.where(g.unsqueeze(is_kept, range(1, x.rank)), x, combined)


@translates(*_REDUCTIONS, fits=lambda node: node.input(1) is None or node.inputs[1].is_static)
def reduction(
    g: Translator, x: Tensor, axes: Tensor | None = None, *, op_type: str, **attrs: int
) -> Tensor:
    if axes is None or axes.value is not None or axes.size == 0:
        given = None if axes is None or axes.size == 0 else axes.ints()
        chosen = shapes.reduced_axes(x.rank, given, attrs.get("noop_with_empty_axes", 0))
        if not chosen:
            return x
        axes = g.const(chosen)
    keepdims = attrs.get("keepdims", 1)
    shape = shapes.reduce(x, axes, keepdims=keepdims)
    operands = x, axes.astype(INT32)
    return g.builtin(_REDUCTIONS[op_type], *operands, shape=shape, keepDims=bool(keepdims))


@translates("ArgMax", "ArgMin")
def arg_extreme(
    g: Translator, x: Tensor, *, op_type: str, axis: int = 0, keepdims: int = 1, **_: int
) -> Tensor:
    name, shape = f"ARG_{op_type[3:].upper()}", shapes.arg_max(x, axis=axis, keepdims=0)
    y = g.builtin(name, x, g.int32(axis % x.rank), shape=shape, dtype=INT64, outputType="INT64")
    return g.unsqueeze(y, axis) if keepdims else y


@translates("CumSum")
def cumulative_sum(
    g: Translator, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = axis.reshape().astype(INT32)
    return g.builtin("CUMSUM", x, along, exclusive=bool(exclusive), reverse=bool(reverse))


@translates("TopK")
def top_k(
    g: Translator, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, **_: Any
) -> list[Tensor]:
    def turned(y: Tensor) -> Tensor:
        return y if largest else -y if y.is_float else -1 - y

    x = turned(g.moveaxis(x, axis, -1))
    shape = shapes.top_k(x, k)
    types = [Tensor(x.dtype, shape), Tensor(INT32, shape)]
    values, places = g.builtins("TOPK_V2", [x, narrowed(g, k.reshape())], types)
    return [g.moveaxis(y, -1, axis) for y in (turned(values), places.astype(INT64))]


@translates("NonZero")
def non_zero(g: Translator, x: Tensor) -> Tensor:
    mask = g.unsqueeze(x, [] if x.rank else [0]).astype(dtypes.BOOL)
    places = g.builtin("WHERE", mask, shape=(dims.unknown(), mask.rank), dtype=INT64).T
    return g.narrow(places, 0, 0, x.rank)
