"""Copies any layout into rows: `dst[dst_row[i] + j] = src[src_row[i] + src_column[j]]`.

The offset tables say which way is quickest, piece by piece: plain copies where the source's
columns are adjacent, transposition in registers where its rows are, and gathers elsewhere.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from legato.runtime.codegen import Call, Kernel, Nest, Pointer, Value, cpu, kernel, minimum

ITEMSIZES = (4, 8)
_ROWS_AHEAD = 12  # how far to prefetch, since the CPU does not follow long strides
_BLOCK = 64  # rows and columns that are transposed together, to use up whole cache lines


def offsets(table: ArrayLike | Nest) -> NDArray[np.int64] | Nest:
    """An offset table in the form that kernels read."""
    if isinstance(table, Nest):
        return table
    return np.ascontiguousarray(table, np.int64).reshape(-1)


def call(
    itemsize: int,
    dst: Any,
    dst_row: ArrayLike | Nest,
    src: Any,
    src_row: ArrayLike | Nest,
    src_column: ArrayLike | Nest,
) -> Call:
    """A copy of elements of one of the `ITEMSIZES`, whose tiles range over `i` and `j`."""
    args = [dst, offsets(dst_row), src, offsets(src_row), offsets(src_column)]
    return Call(kernel(transpose, f"int{8 * itemsize}"), args)


def transpose(k: Kernel, dtype: str) -> None:
    dst, dst_row = k.pointer(dtype), k.table()
    src, src_row, src_column = k.pointer(dtype), k.table(), k.table()
    columns = k.column_stop - k.column_start
    dst, src_column = dst + k.column_start, src_column + k.column_start
    for i in k.range(k.band_start, k.band_stop, _BLOCK):
        rows = minimum(k.band_stop - i, _BLOCK)
        copy_block(k, dst, dst_row + i, src, src_row + i, src_column, rows, columns, False)


def copy_block(
    k: Kernel,
    dst: Pointer,
    dst_row: Pointer,
    src: Pointer,
    src_row: Pointer,
    src_column: Pointer,
    rows: Value,
    columns: Value,
    padded: bool,
) -> None:
    """Write the copy of one block. If `padded`, each row is filled up to a whole vector."""
    lanes = cpu.lanes(dst.dtype)

    def store(i: Value, j: Value, vector: Value) -> None:
        if padded:
            (dst + dst_row[i] + j).store(vector)
            return
        for mask in k.masks(columns - j, lanes):
            (dst + dst_row[i] + j).store(vector, mask)

    def copy_rows(start: Value, stop: Value) -> None:
        origin = src + (src_column[start] - start)
        for i in k.range(rows):
            row, ahead = origin + src_row[i], origin + src_row[minimum(i + _ROWS_AHEAD, rows - 1)]
            for j in k.range(start, stop, lanes):
                (ahead + j).prefetch()
                for mask in k.masks(stop - j, lanes):
                    store(i, j, (row + j).load(lanes, mask))

    def transpose_square(i: Value, j: Value, height: Value, width: Value) -> None:
        origin = src + src_row[i]
        starts = [origin + src_column[j + minimum(width - 1, n)] for n in range(lanes)]
        for start in starts:
            (start + 4 * lanes).prefetch()
        for mask in k.masks(height, lanes):
            square = transposed([start.load(lanes, mask) for start in starts])
            # Rows past the edge land on the last real one, which is written after them.
            for n in reversed(range(lanes)):
                store(i + minimum(height - 1, n), j, square[n])

    def gather_rows(start: Value, j: Value, height: Value, width: Value) -> None:
        mask = k.first(width, lanes)
        picks = (src_column + j).load(lanes, mask)
        for i in k.range(start, start + height):
            store(i, j, (src + src_row[i]).gather(picks, mask))

    column = k.variable(0)
    with k.loop(lambda: column.value < columns):
        j = column.value
        run = _adjacent(k, src_column + j, columns - j, lanes)
        with k.when(run > 0):
            copy_rows(j, j + run)
            column.value += run
        with k.otherwise():
            width = minimum(columns - j, lanes)
            for i in k.range(0, rows, lanes):
                height = minimum(rows - i, lanes)
                with k.when(_adjacent(k, src_row + i, height, lanes) > 0):
                    transpose_square(i, j, height, width)
                with k.otherwise():
                    gather_rows(i, j, height, width)
            column.value += lanes


def _adjacent(k: Kernel, table: Pointer, count: Value, lanes: int) -> Value:
    """How many of the first `count` offsets go up by one: all, or a multiple of `lanes`."""
    length, limit = k.variable(0), k.variable(count)
    with k.loop(lambda: length.value < limit.value):
        expected = table[0] + length.value + k.iota(lanes)
        found = (table + length.value).load(lanes, k.first(count - length.value, lanes), expected)
        with k.when((found == expected).all()):
            length.value += lanes
        with k.otherwise():
            limit.value = 0
    return minimum(length.value, count)


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by interleaving its halves once for each bit of an index."""
    size, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        rows = [
            rows[i].shuffle(picks, rows[i + half]) for i in range(half) for picks in (low, high)
        ]
    return rows
