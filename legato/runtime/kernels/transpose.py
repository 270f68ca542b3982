"""Copies any layout into rows: `dst[dst_row[i] + j] = src[src_row[i] + src_column[j]]`.

The offset tables say which way is quickest, piece by piece: plain copies where the source's
columns are adjacent, transposition in registers where its rows are, and gathers elsewhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from legato.runtime.codegen import Call, Kernel, Nest, Pointer, Value, cpu, kernel, minimum

ITEMSIZES = (4, 8)
_ROWS_AHEAD = 12  # how far to prefetch, since the CPU does not follow long strides
_BLOCK = 64  # rows and columns that are transposed together, to use up whole cache lines


def call(itemsize: int, dst: Any, dst_row: Nest, src: Any, src_row: Nest, src_column: Nest) -> Call:
    """A copy of elements of one of the `ITEMSIZES`, whose tiles range over `i` and `j`."""
    return Call(kernel(transpose, f"int{8 * itemsize}"), [dst, dst_row, src, src_row, src_column])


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
        for mask in [None] if padded else k.masks(columns - j, lanes):
            (dst + dst_row[i] + j).store(vector, mask)

    block = _CopiedBlock(k, src, src_row, src_column, lanes, store)
    column = k.variable(0)
    with k.loop(lambda: column.value < columns):
        j = column.value
        run = _adjacent(k, src_column + j, columns - j, lanes)
        with k.when(run > 0):
            block.copy_rows(rows, j, j + run)
            column.value += run
        with k.otherwise():
            width = minimum(columns - j, lanes)
            for i in k.range(0, rows, lanes):
                height = minimum(rows - i, lanes)
                with k.when(_adjacent(k, src_row + i, height, lanes) > 0):
                    block.transpose_square(i, j, height, width)
                with k.otherwise():
                    block.gather_rows(i, j, height, width)
            column.value += lanes


class _CopiedBlock(NamedTuple):
    """The three ways to read a piece of the source, and to `store` it as vectors along rows."""

    k: Kernel
    data: Pointer
    rows: Pointer
    columns: Pointer
    lanes: int
    store: Callable[[Value, Value, Value], None]

    def copy_rows(self, height: Value, start: Value, stop: Value) -> None:
        k, data, rows, columns, lanes, store = self
        origin = data + (columns[start] - start)
        for i in k.range(height):
            row, ahead = origin + rows[i], origin + rows[minimum(i + _ROWS_AHEAD, height - 1)]
            for j in k.range(start, stop, lanes):
                (ahead + j).prefetch()
                for mask in k.masks(stop - j, lanes):
                    store(i, j, (row + j).load(lanes, mask))

    def transpose_square(self, i: Value, j: Value, height: Value, width: Value) -> None:
        k, data, rows, columns, lanes, store = self
        origin = data + rows[i]
        starts = [origin + columns[j + minimum(width - 1, n)] for n in range(lanes)]
        for start in starts:
            (start + 4 * lanes).prefetch()
        for mask in k.masks(height, lanes):
            square = _transposed([start.load(lanes, mask) for start in starts])
            # Rows past the edge land on the last real one, which is written after them.
            for n in reversed(range(lanes)):
                store(i + minimum(height - 1, n), j, square[n])

    def gather_rows(self, start: Value, j: Value, height: Value, width: Value) -> None:
        k, data, rows, columns, lanes, store = self
        mask = k.first(width, lanes)
        picks = (columns + j).load(lanes, mask)
        for i in k.range(start, start + height):
            store(i, j, (data + rows[i]).gather(picks, mask))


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


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by interleaving its halves once for each bit of an index."""
    size, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        rows = [
            rows[i].shuffle(picks, rows[i + half]) for i in range(half) for picks in (low, high)
        ]
    return rows
