"""Unique, by sorting and comparing neighbours. All NaNs are one value, which sorts last."""

import numpy as np

from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.indexing import true_positions


def _ascending(g: Builder, keys: Tensor) -> Tensor:
    """The positions of a vector's elements in sorted order. Equal ones keep their order."""
    return g.ops("TopK", 2, keys, g.sizes(keys.shape), largest=0)[1]


def _keys(g: Builder, rows: Tensor) -> Tensor:
    """Rows that sort as the given ones should, without NaN and in a type that TopK takes."""
    if not rows.is_float:
        keys = rows.astype(dtypes.INT64)
        return keys + dtypes.lowest(dtypes.INT64) if rows.dtype == np.uint64 else keys
    rows = g.stop_gradient(rows).astype(dtypes.accumulator(rows.dtype))
    is_number = g.equal(rows, rows)
    pairs = g.stack([g.where(is_number, rows, np.inf), (~is_number).astype(rows.dtype)], 2)
    return pairs.reshape(rows.shape[0], 2 * rows.shape[1])


def _lexical_order(g: Builder, keys: Tensor) -> Tensor:
    columns = g.flip(keys.mT, 0)

    def refine(column: Tensor | int, order: Tensor) -> list[Tensor]:
        return [g.gather(order, _ascending(g, g.gather(g.gather(columns, column), order)))]

    order = g.arange(keys.shape[0])
    if keys.shape[1] not in (1, 2):
        return g.loop(keys.shape[1], [order], refine)[0]
    for column in range(keys.shape[1]):  # single elements need no Loop
        (order,) = refine(column, order)
    return order


@lowering("Unique")
def unique(g: Builder, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    front = g.moveaxis(x, axis, 0)
    n = front.shape[0]
    keys = _keys(g, front.reshape(n, dims.product(front.shape[1:])))
    order, ranks = _lexical_order(g, keys), g.arange(n)
    same = g.equal(g.gather(keys, order), g.gather(keys, g.gather(order, ranks - 1)))
    is_new = (g.sum((~same).astype(dtypes.INT64), 1) > 0) | (ranks < 1)

    starts = true_positions(g, is_new)
    first = g.gather(order, starts)
    counts = g.narrow(g.concat([starts, g.sizes([n])], 0), 0, 1, starts.size) - starts
    inverse = g.op("ScatterElements", ranks, order, g.cumsum(is_new.astype(dtypes.INT64), 0) - 1)
    if not sorted:
        arrival = _ascending(g, first)
        first, counts = g.gather(first, arrival), g.gather(counts, arrival)
        inverse = g.gather(_ascending(g, arrival), inverse)
    return [g.gather(x, first, axis), first, inverse, counts]
