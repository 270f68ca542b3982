"""The float32 product of a few rows with a B that is read in place, as in one token's attention.

Packing B would take longer than multiplying it. A's depth is adjacent in memory, and so is either
B's depth, as that of keys is, or its columns, as those of values are.
"""

from collections.abc import Iterator
from typing import NamedTuple

from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import Call, Data, Integer, Kernel, Offsets, Pointer, Value, cpu, kernel
from legato.runtime.codegen.vector import fma, maximum, minimum

_LANES = cpu.lanes(FLOAT32)
_LINE = cpu.CACHE_LINE // FLOAT32.itemsize
_VECTORS = min(64 // _LANES, 8)  # of a row of C that stay in registers
_DEPTH = 128  # rows of B that stay in the cache for all rows of A
_ROWS_AHEAD = 16  # how far B is prefetched

_Masks = list[Value | None]


class Rows(NamedTuple):
    """Element `[b, i, j]` is `data[batches[b] + rows[i] + j]`."""

    data: Data
    batches: Offsets
    rows: Offsets


class Arguments(NamedTuple):
    m: Integer
    n: Integer
    depth: Integer
    scale: Integer
    a: Rows
    b: Data
    b_batches: Offsets
    b_stride: Integer  # along the axis that is not adjacent
    c: Rows


class _Product(NamedTuple):
    """Some rows of one product of the batch."""

    a: Pointer
    b: Pointer
    c: Pointer
    start: Value
    stop: Value


def call(arguments: Arguments, is_depth_adjacent: bool) -> Call:
    """Tiles are as for `gemm.call`."""
    return Call(kernel(dot_products if is_depth_adjacent else weighted_rows), [arguments])


def _products(k: Kernel, args: Arguments) -> Iterator[_Product]:
    m, start, stop = args.m, k.band_start * args.scale, k.band_stop * args.scale
    for batch in k.range(start // m, (stop + m - 1) // m):
        a, c = (x.data + x.batches[batch] for x in (args.a, args.c))
        low, high = maximum(start - batch * m, 0), minimum(stop - batch * m, m)
        yield _Product(a, args.b + args.b_batches[batch], c, low, high)


def _strips(k: Kernel, start: Value, stop: Value, width: int) -> Iterator[tuple[Value, _Masks]]:
    """Loops over whole strips and then the rest: where each starts, and its vectors' masks."""
    edge, places = stop - (stop - start) % width, range(0, width, _LANES)
    for at in k.range(start, edge, width):
        yield at, [None for _ in places]
    with k.when(edge < stop):
        yield edge, [k.first(stop - edge - v, _LANES) for v in places]


def dot_products(k: Kernel) -> None:
    """For a vector of C, each column has a register, whose lanes are added in the end."""
    args = k.record(Arguments, FLOAT32)
    stop = minimum(k.column_stop, args.n)
    for at in _products(k, args):
        for j in k.range(k.column_start, stop, _LANES):
            columns = [at.b + minimum(j + x, stop - 1) * args.b_stride for x in range(_LANES)]
            for d in k.range(0, args.depth, _LINE):
                for column in columns:
                    (column + (_ROWS_AHEAD * args.b_stride + d)).prefetch()
            for i in k.range(at.start, at.stop):
                source, (sums,) = at.a + args.a.rows[i], k.sums(1, _LANES, FLOAT32)
                for d, (mask,) in _strips(k, k.constant(0), args.depth, _LANES):
                    left = (source + d).load(_LANES, mask)
                    for column, each in zip(columns, sums):
                        each.value = fma(left, (column + d).load(_LANES, mask), each.value)
                totals = _totals([each.value for each in sums])
                for mask in k.masks(stop - j, _LANES):
                    (at.c + (args.c.rows[i] + j)).store(totals, mask)


def _totals(vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as one vector."""
    even, odd = range(0, 2 * _LANES, 2), range(1, 2 * _LANES, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [x.shuffle(even, y) + x.shuffle(odd, y) for x, y in pairs]
    return vectors[0]


def weighted_rows(k: Kernel) -> None:
    args = k.record(Arguments, FLOAT32)
    stop = minimum(k.column_stop, args.n)
    for at in _products(k, args):
        for first in k.range(0, args.depth, _DEPTH):
            for j, masks in _strips(k, k.column_start, stop, _VECTORS * _LANES):
                for i in k.range(at.start, at.stop):
                    source, (sums,) = at.a + args.a.rows[i], k.sums(1, _VECTORS, FLOAT32)
                    for d in k.range(first, minimum(first + _DEPTH, args.depth)):
                        left, row = source[d].splat(_LANES), at.b + (d * args.b_stride + j)
                        for line in range(0, _VECTORS * _LANES, _LINE):
                            (row + (_ROWS_AHEAD * args.b_stride + line)).prefetch()
                        for v, (each, mask) in enumerate(zip(sums, masks)):
                            right = (row + v * _LANES).load(_LANES, mask)
                            each.value = fma(left, right, each.value)
                    for v, (each, mask) in enumerate(zip(sums, masks)):
                        target = at.c + (args.c.rows[i] + j + v * _LANES)
                        with k.when(first > 0):
                            each.value += target.load(_LANES, mask)
                        target.store(each.value, mask)
