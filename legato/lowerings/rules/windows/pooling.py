"""Pooling over sliding, adaptive and global windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, Window, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.aten import ATEN
from legato.lowerings.rules.reductions import norm_root, unit_of
from legato.lowerings.rules.windows import taps


def _tables(g: Builder, window: Window, sizes: Sequence[Dim]) -> list[Tensor]:
    """Positions in the input itself, so that those of the padding lie outside it."""
    tables = taps.window_tables(g, window, window.output(sizes))
    return [table - before for table, before in zip(tables, window.before)]


def _window_sums(g: Builder, x: Tensor, window: Window) -> Tensor:
    sizes = x.shape[2:]
    window, counts = window.trimmed(sizes), window.output(sizes)
    if window.kernel == window.strides == window.extents and not window.is_padded:
        return g.sum(*_tiles(g, x, counts, window.kernel))
    tables = taps.window_tables(g, window, counts)
    return taps.reduce_taps(g, g.pad(x, window.before, window.after), tables, g.sum)


def _tiles(
    g: Builder, x: Tensor, counts: Sequence[Dim], kernel: Sequence[Dim]
) -> tuple[Tensor, range]:
    """Windows that lie side by side are a view. Returns it, and the axes of its taps."""
    first = x.rank - len(counts)
    for axis, (n, k) in enumerate(zip(counts, kernel), first):
        x = g.narrow(x, axis, 0, n * k)
    x = x.reshape(*x.shape[:first], *(n for pair in zip(counts, kernel) for n in pair))
    return x, range(first + 1, x.rank, 2)


def divisors(g: Builder, x: Tensor, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    """How many taps of each window count. What only `ceil_mode` adds never does."""
    sizes = x.shape[2:]
    window = Window.for_pooling(sizes, **attrs)
    declared = Window.for_conv(sizes, window.kernel, **attrs)
    if window == declared and (count_include_pad or not window.is_padded):
        return g.tensor(dims.product(window.kernel), x.dtype)
    counts = []
    for table, n, b in zip(_tables(g, window, sizes), sizes, declared.after):
        counted = table < n + b if count_include_pad else taps.within(table, n)
        counts.append(g.maximum(g.sum(counted.astype(x.dtype), 0), 1))
    return taps.outer_product(g, counts)


@lowering("AveragePool")
@in_float32
def average_pool(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    return _window_sums(g, x, Window.for_pooling(x.shape[2:], **attrs)) / divisors(g, x, **attrs)


def _norm(g: Builder, x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p <= 0:
        raise ModelError(f"p must be positive, not {p}")
    if p == 1:
        return add_up(abs(x))
    if g.in_halves and x.size != 0:
        scaled = x / (unit := unit_of(g, x, range(2, x.rank)))
        total = add_up(scaled * scaled if p == 2 else abs(scaled) ** p)
        return (g.sqrt(total) if p == 2 else total ** (1 / p)) * unit
    return norm_root(g, add_up(x * x if p == 2 else abs(x) ** p), p)


@lowering("LpPool")
@in_float32
def lp_pool(g: Builder, x: Tensor, *, p: float = 2, **attrs: Any) -> Tensor:
    window = Window.for_pooling(x.shape[2:], **attrs)
    return _norm(g, x, p, lambda powers: _window_sums(g, powers, window))


def _first_maxima(g: Builder, x: Tensor, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each window's first maximum, and its position among the pooled axes in row-major order."""
    rank = len(tables)
    shape = (*x.shape[:-rank], *(table.shape[1] for table in tables))
    table = taps.flat_table(g, tables, taps.row_major(x.shape[-rank:]))
    x, windows = taps.flattened(x, rank), table.shape[1]
    read = g.gather(g.stop_gradient(x), table, x.rank - 1)
    tap = g.op("ArgMax", read, axis=x.rank - 1, keepdims=0)
    places = g.gather(table.reshape(table.size), tap * windows + g.arange(windows))
    y = g.op("GatherElements", x, places, axis=x.rank - 1)
    return g.reshape(y, shape), g.reshape(places, shape)


def _without_padding(g: Builder, table: Tensor, size: Dim, dilation: int) -> Tensor:
    """Taps in the padding repeat the window's first real one, so that padding never wins."""
    if dilation > 1:
        start = g.narrow(table, 0, 0, 1)
        first = g.where(start < 0, start % dilation, start)
        table = g.where(taps.within(table, size), table, first)
    return taps.clamped(g, table, size)


def _may_miss_the_input(window: Window) -> bool:
    return any(
        pad != 0 and (dilation > 1 or (isinstance(pad, int) and pad >= k))
        for pad, k, dilation in zip(window.pads, window.kernel * 2, window.dilations * 2)
    )


@lowering("MaxPool")
def max_pool(
    g: Builder, x: Tensor, *, outputs: int, storage_order: int = 0, **attrs: Any
) -> list[Tensor]:
    sizes = x.shape[2:]
    window = Window.for_pooling(sizes, **attrs)
    positions = _tables(g, window, sizes)
    tables = [_without_padding(g, *axis) for axis in zip(positions, sizes, window.dilations)]
    if outputs == 1:
        results = [taps.reduce_taps(g, x, tables, g.max)]
    else:
        y, places = _first_maxima(g, x, tables)
        if storage_order:
            axes = zip(taps.row_major(sizes), sizes, taps.row_major(sizes[::-1])[::-1])
            places = functools.reduce(Tensor.__add__, (places / a % n * b for a, n, b in axes))
        plane = g.iota(y.shape, 0) * x.shape[1] + g.iota(y.shape, 1)
        results = [y, plane * dims.product(sizes) + places]
    if _may_miss_the_input(window):
        hits = [g.sum(taps.within(*axis).astype(dtypes.INT64), 0) for axis in zip(positions, sizes)]
        results[0] = g.where(taps.outer_product(g, hits) < 1, dtypes.lowest(x.dtype), results[0])
    return results


@lowering("MaxUnpool")
def max_unpool(
    g: Builder, x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **attrs: Any
) -> Tensor:
    if output_shape is None:
        _, sizes = Window.for_transposed(x.shape[2:], attrs["kernel_shape"], **attrs)
        output_shape = g.sizes((*x.shape[:2], *sizes))
    zeros = g.op("Expand", g.const(0, x.dtype), output_shape)
    flat = (t.reshape(t.size) for t in (zeros, indices, x))
    return g.reshape(g.op("ScatterElements", *flat, axis=0), zeros.shape)


@lowering("GlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor) -> Tensor:
    return g.mean(x, range(2, x.rank), keepdims=True)


@lowering("GlobalLpPool")
@in_float32
def global_lp_pool(g: Builder, x: Tensor, *, p: float = 2) -> Tensor:
    return _norm(g, x, p, lambda powers: g.sum(powers, range(2, x.rank), keepdims=True))


@lowering("GlobalMaxPool")
def global_max_pool(g: Builder, x: Tensor) -> Tensor:
    """By position, so that the gradient goes to the first maximum."""
    flat = x.reshape(*x.shape[:2], dims.product(x.shape[2:]))
    y = g.op("GatherElements", flat, g.op("ArgMax", g.stop_gradient(flat), axis=2), axis=2)
    return y.reshape(*x.shape[:2], *(1,) * (x.rank - 2))


def _adaptive_counts(x: Tensor, output_size: Tensor, op: str) -> Sequence[Dim]:
    """The output's size along each pooled axis. The op's name ends in their number, as in `2d`."""
    counts, rank = output_size.dims(), int(op[-2])
    if len(counts) not in (1, rank) or x.rank - rank not in (1, 2):
        shapes = f"{dims.show(x.shape)} to {dims.show(counts)}"
        raise ModelError(f"cannot pool {rank} axes of {shapes}")
    return counts * (rank // len(counts))


def _adaptive_table(g: Builder, size: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    """As many positions from each window's start as the widest needs, and the windows' ends."""
    if dims.at_least(0, count):
        raise ModelError(f"cannot pool to the size {count}")
    widest = dims.exact_quotient(size, count)
    shape = (dims.ceil_div(size, count) + 1 if widest is None else widest, count)
    scaled = g.iota(shape, 1) * size
    return scaled / count + g.iota(shape, 0), (scaled + (size + count - 1)) / count


@lowering("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", domain=ATEN)
@in_float32
def adaptive_average_pool(g: Builder, x: Tensor, output_size: Tensor, *, op_type: str) -> Tensor:
    counts = _adaptive_counts(x, output_size, op_type)
    sizes = x.shape[-len(counts) :]
    kernel = [k for k in map(dims.exact_quotient, sizes, counts) if k is not None]
    if len(kernel) == len(counts):
        return g.mean(*_tiles(g, x, counts, kernel))
    tables, ends = zip(*(_adaptive_table(g, *axis) for axis in zip(sizes, counts)))
    valid = [table < end for table, end in zip(tables, ends)]
    widths = [g.sum(mask.astype(x.dtype), 0) for mask in valid]
    return taps.sum_taps(g, x, tables, valid) / taps.outer_product(g, widths)


@lowering("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", domain=ATEN)
def adaptive_max_pool(
    g: Builder, x: Tensor, output_size: Tensor, *, op_type: str, outputs: int
) -> Sequence[Tensor]:
    counts = _adaptive_counts(x, output_size, op_type)
    bounded = (_adaptive_table(g, *axis) for axis in zip(x.shape[-len(counts) :], counts))
    tables = [g.where(table < end, table, end - 1) for table, end in bounded]
    return _first_maxima(g, x, tables)[:outputs]
