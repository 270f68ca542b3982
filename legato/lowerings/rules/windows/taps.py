"""Windows as tables of positions, so that one Gather reads every tap of every window."""

import functools
import operator
from collections.abc import Callable, Sequence

from legato.ir import Builder, Dim, Tensor, Window, dims


def window_tables(g: Builder, window: Window, counts: Sequence[Dim]) -> list[Tensor]:
    """For each axis, the (taps, windows) table of positions in the padded input."""
    axes = zip(window.kernel, counts, window.strides, window.dilations, strict=True)
    return [g.iota((k, n), 0) * d + g.iota((k, n), 1) * s for k, n, s, d in axes]


def within(positions: Tensor, size: Tensor | Dim) -> Tensor:
    return (positions > -1) & (positions < size)


def clamped(g: Builder, positions: Tensor, size: Dim) -> Tensor:
    """The nearest positions on an axis. Max and Min take integers only from opset 12."""
    return g.where(positions < 0, 0, g.where(positions < size, positions, size - 1))


def row_major(sizes: Sequence[Dim]) -> list[Dim]:
    """The distance between neighbours along each axis."""
    return [dims.product(sizes[axis + 1 :]) for axis in range(len(sizes))]


def flat_table(g: Builder, tables: Sequence[Tensor], steps: Sequence[Dim]) -> Tensor:
    """One (taps, windows) table for all axes, of positions in the flattened input."""
    rank = len(tables)
    parts = (
        g.unsqueeze(table * step, [i for i in range(2 * rank) if i % rank != axis])
        for axis, (table, step) in enumerate(zip(tables, steps, strict=True))
    )
    shape = [dims.product(table.shape[side] for table in tables) for side in (0, 1)]
    return g.reshape(functools.reduce(operator.add, parts), shape)


def flattened(x: Tensor, rank: int) -> Tensor:
    """With the last `rank` axes as one."""
    return x.reshape(*x.shape[:-rank], dims.product(x.shape[-rank:]))


def patches(g: Builder, x: Tensor, window: Window) -> Tensor:
    """What each tap of each window reads, as (batch, channels, taps, windows)."""
    counts = window.output(x.shape[2:])
    x = g.pad(x, window.before, window.after)
    if all(k == 1 for k in window.kernel):
        for axis, (count, stride) in enumerate(zip(counts, window.strides), 2):
            x = g.narrow(x, axis, 0, count, stride)
        return x.reshape(*x.shape[:2], 1, dims.product(counts))
    table = flat_table(g, window_tables(g, window, counts), row_major(x.shape[2:]))
    return g.gather(flattened(x, window.rank), table, 2)


def reduce_taps(
    g: Builder, x: Tensor, tables: Sequence[Tensor], reduce: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Reduce the windows of the last `len(tables)` axes, one axis at a time."""
    *others, last = tables
    for axis, table in enumerate(others, x.rank - len(tables)):
        x = reduce(g.gather(x, table, axis), axis)
    # Gathering whole rows is several times as fast as gathering single elements.
    return reduce(g.gather(x.mT, last, x.rank - 2), x.rank - 2).mT


def sum_taps(g: Builder, x: Tensor, tables: Sequence[Tensor], valid: Sequence[Tensor]) -> Tensor:
    """The windows' sums. A tap that is not valid reads an added 0, as 0 times infinity is NaN."""
    sizes = x.shape[-len(tables) :]
    extra = [0 if mask.is_constant and mask.numpy().all() else 1 for mask in valid]
    tables = [g.where(mask, table, n) for mask, table, n in zip(valid, tables, sizes)]
    return reduce_taps(g, g.pad(x, [0] * len(extra), extra), tables, g.sum)


def outer_product(g: Builder, vectors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: g.unsqueeze(a, a.rank) * b, vectors)


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """Shaped to broadcast over `rank` spatial axes."""
    return vector.reshape(vector.size, *(1,) * rank)
