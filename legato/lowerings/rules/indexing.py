"""Ops that read or write at indices, as Gather and ScatterElements."""

from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Dim, Shape, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.arithmetic import widened
from legato.lowerings.rules.guards import required
from legato.lowerings.rules.windows.taps import within


def checked(g: Builder, indices: Tensor, size: Dim) -> Tensor:
    """Indices counted from the front. Looking them up makes one that is out of range an error."""
    return g.gather(g.arange(size), indices)


def _offsets(g: Builder, indices: Tensor, sizes: Shape, batch_dims: int = 0) -> Tensor:
    """Where tuples of indices point in axes of these sizes, once they are merged into one."""
    tuples = indices.shape[:-1]
    if len(sizes) == 1 and not batch_dims:
        return g.squeeze(indices, -1)
    offsets = g.size(0)
    for axis, size in enumerate(sizes):
        if axis < batch_dims:
            index = g.iota(tuples, axis)
        else:
            index = checked(g, g.gather(indices, axis - batch_dims, -1), size)
        offsets = offsets * size + index if axis else index
    return g.expand(offsets, tuples)


@lowering("GatherND")
def gather_nd(g: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = batch_dims + int(indices.shape[-1])
    if depth > x.rank or not 0 <= batch_dims < indices.rank:
        raise ModelError(f"indices {dims.show(indices.shape)} do not fit data {dims.show(x.shape)}")
    for n, m in zip(x.shape[:batch_dims], indices.shape):
        dims.same(n, m, "the batch sizes of data and indices")
    rows = x.reshape(dims.product(x.shape[:depth]), *x.shape[depth:])
    return g.gather(rows, _offsets(g, indices, x.shape[:depth], batch_dims))


@lowering("ScatterND")
def scatter_nd(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str | None = None
) -> Tensor:
    depth = x.rank - (updates.rank - (indices.rank - 1))
    dims.same(indices.shape[-1], depth, "the length of an index and the axes that updates lack")
    for n, m in zip(updates.shape, (*indices.shape[:-1], *x.shape[depth:])):
        dims.same(n, m, "the sizes of the updates and of what they replace")
    count, row = dims.product(indices.shape[:-1]), x.shape[depth:]
    offsets = _offsets(g, indices, x.shape[:depth]).reshape(count, *[1] * len(row))
    dtype = x.dtype
    if reduction not in (None, "none"):
        dtype = dtypes.INT32 if dtype == dtypes.BOOL else dtypes.accumulator(dtype)
    y = g.op(
        "ScatterElements",
        x.astype(dtype).reshape(dims.product(x.shape[:depth]), *row),
        g.expand(offsets, (count, *row)),
        updates.astype(dtype).reshape(count, *row),
        reduction=reduction,
    )
    return g.reshape(y, x.shape).astype(x.dtype)


@lowering("Scatter")
def scatter(g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0) -> Tensor:
    return g.op("ScatterElements", x, indices, updates, axis=axis)


def group_sizes(g: Builder, shape: Shape, indices: Tensor, axis: int, dtype: Any) -> Tensor:
    """How many values meet in each element of a scatter, with the one that was there."""
    return g.scatter_add(g.full(shape, 1, dtype), indices, g.full(indices.shape, 1, dtype), axis)


@lowering("ScatterElements")
def scatter_mean(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = ""
) -> Tensor | None:
    if reduction != "mean":
        return None
    if not x.is_float:
        return _integer_mean(g, x, indices, updates, axis)
    total = g.scatter_add(widened(x), indices, widened(updates), axis)
    return (total / group_sizes(g, x.shape, indices, axis, total.dtype)).astype(x.dtype)


def _integer_mean(g: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Rounds down. Quotients and remainders are summed apart, so that nothing overflows."""
    dtype = x.dtype if x.dtype.itemsize == 8 else dtypes.INT64
    a, b = x.astype(dtype), updates.astype(dtype)
    n = group_sizes(g, x.shape, indices, axis, dtype)
    m = g.op("GatherElements", n, indices, axis=axis)
    whole = g.scatter_add(a / n, indices, b / m, axis)
    rest = g.scatter_add(a - a / n * n, indices, b - b / m * m, axis)
    return (whole + (rest - rest % n) / n).astype(x.dtype)


@lowering("TensorScatter")
def tensor_scatter(
    g: Builder,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise ModelError(f"mode must be linear or circular, not '{mode}'")
    if dims.axis_index(axis, cache.rank) == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    places = g.iota(update.shape, axis)
    if starts is not None:
        places = places + g.unsqueeze(starts, range(1, cache.rank))
    if mode == "circular":
        places = places % dims.maximum(cache.shape[axis], 1)
    return g.op("ScatterElements", cache, g.expand(places, update.shape), update, axis=axis)


def true_positions(g: Builder, flags: Tensor) -> Tensor:
    return g.squeeze(g.op("NonZero", flags), 0)


@lowering("Compress")
def compress(g: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return g.gather(x.reshape(-1) if axis is None else x, true_positions(g, condition), axis or 0)


def within_steps(g: Builder, lengths: Tensor, steps: Dim) -> Tensor:
    """The lengths of sequences, in int64, which must not pass the end of their axis."""
    lengths = lengths.astype(dtypes.INT64)
    holds = within(lengths, steps + 1)
    return required(g, lengths, holds, "sequence_lens must lie between 0 and the number of steps")


@lowering("ReverseSequence")
def reverse_sequence(
    g: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("of batch_axis and time_axis, one must be 0 and the other 1")
    lengths = within_steps(g, lengths, x.shape[time_axis])
    grid, ends = x.shape[:2], g.unsqueeze(lengths, time_axis)
    time = g.iota(grid, time_axis)
    source = {
        time_axis: g.where(time < ends, ends - 1 - time, time),
        batch_axis: g.iota(grid, batch_axis),
    }
    return gather_nd(g, x, g.stack([g.expand(source[axis], grid) for axis in (0, 1)], 2))
