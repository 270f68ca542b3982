"""The matrix product behind MatMul and every convolution. For batch `b` and plane `p`:

    C[b, p, i, j] = sum over k of A[b, p, i, k] * B[b, p, k, j]

Operands are addressed through offset tables, so any layout costs the same, and so does im2col over
a buffer with a border of zeros. Narrow operands are addressed as the words of `dots.py`.

A packed B is its panels one after another, each of them row by row; only the last may be narrower.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from legato.runtime.alignment import lasting_empty
from legato.runtime.codegen import (
    Call,
    Data,
    Integer,
    Kernel,
    Nest,
    Offsets,
    Pointer,
    Value,
    cpu,
    kernel,
)
from legato.runtime.codegen.vector import maximum, minimum, where
from legato.runtime.kernels import amx, dots
from legato.runtime.kernels.amx import Amx
from legato.runtime.kernels.microkernel import (
    HEIGHT,
    IS_NARROW,
    SPREADS,
    CornerOfC,
    Left,
    Panel,
    multiply_panel,
    multiply_spread,
    panel_width,
)
from legato.runtime.kernels.transpose import copy_block
from legato.runtime.sizes import Size, typical

_DEPTH = 512  # of a pass over C
_COPY_DEPTH = 256  # of a pass for which B is packed on the way
_STRIDED_DEPTH = 128  # of a pass in which each step reads another cache line of A
_NEAR_STRIDE = 16  # elements
# In bytes. Lines so far apart evict each other or miss the TLB, so A is copied first. A narrow
# panel gives the cache less time for each.
_FAR_STRIDE = 512 if IS_NARROW else 8192
_COPY_ROWS = 384  # of A in scratch at a time
_STRIP = 48  # A is copied in strips of this many rows: whole blocks and whole vectors

_TILE_ROWS = 528
TILE_BYTES = 384 << 10  # of C, so that it is still in L2 for whatever comes next
# Costs, in multiply-adds: to read an element from beyond L2, to pack one, and to start a tile.
_READ_COST, _PACK_COST, _TILE_COST = 4, 16, 20_000
_ROW_COST = 60_000  # to start on a piece of a row of a large C, which no prefetcher foresees
_STRAGGLING = 0.1  # the share of a tile by which the last thread is expected to be late


class Matrix(NamedTuple):
    """Element `[b, p, i, j]` is `data[batches[b] + p * plane + rows[i] + columns[j]]`."""

    data: Data
    batches: Offsets
    plane: Integer
    rows: Offsets
    columns: Offsets


class PackedMatrix(NamedTuple):
    """A B of `n` columns, whose matrix `[b, p]` is packed at `data[batches[b] + p * plane]`."""

    data: Any
    batches: Nest
    plane: Size
    n: Size
    has_outliers: bool = False  # whether those follow each matrix, as `outliers.py` says


class Destination(NamedTuple):
    """A C, whose element `[b, p, i, j]` is `data[batches[b] + p * plane + rows[i] + j]`."""

    data: Data
    batches: Offsets
    plane: Integer
    rows: Offsets
    finish: Data = 0  # the table of `finish.py` or `requantize.py`, if its sums go through one


class _Scratch(NamedTuple):
    data: Data
    panel_depth: Offsets  # where each row of B's panel is
    strip_rows: Offsets  # and each row and each step in depth of A's strips
    strip_depth: Offsets
    amx_rows: Offsets  # and each row of A's copy for AMX, which has the strips' place


class _Arguments(NamedTuple):
    batches: Integer
    planes: Integer
    m: Integer
    n: Integer
    depth: Integer
    scale: Integer
    pass_depth: Integer  # the most steps in depth for which C stays in registers
    along_depth: Integer
    packed: Integer
    copies_a: Integer
    a: Matrix
    b: Matrix
    c: Destination
    scratch: _Scratch


class _Pass(NamedTuple):
    """The `rows` from row `i` of one product, over the `deep` steps in depth from step `d`."""

    a: Pointer
    b: Pointer
    c: Pointer
    plane: Value
    i: Value
    rows: Value
    d: Value
    deep: Value


def call(
    dtype: DTypeLike,
    a: Matrix,
    b: Matrix | PackedMatrix,
    c: Destination,
    scratch: Any,
    *,
    planes: Size = 1,
    scale: Size = 1,
    along_depth: bool = False,
    unit: Amx | None = None,
    requantizes: bool = False,
) -> Call:
    """The product. `scratch` is `scratch_bytes` for each worker, best aligned to a cache line.

    A tile's bands, times `scale`, range over the flattened `(b, i)`. With `along_depth` they range
    over the flattened `(b, k)` instead, and the tile's share of the sum is added to C. Its columns
    range over `j`, from a multiple of `panel_width`. Ranges that go past the end are cut short.
    A `unit` multiplies narrow operands, unless they are small. If it `requantizes`, C holds bytes,
    B is packed, and the depth is within `single_pass`.
    """
    element, dtype = np.dtype(dtype), dots.word(dtype)
    packed = isinstance(b, PackedMatrix)
    a_stride = 0 if requantizes else _depth_stride(a) * dtype.itemsize
    n = b.n if isinstance(b, PackedMatrix) else b.columns.size
    has_outliers = isinstance(b, PackedMatrix) and b.has_outliers
    if isinstance(b, PackedMatrix):
        b = Matrix(b.data, b.batches, b.plane, Nest(), Nest())
    arguments = _Arguments(
        batches=c.batches.size, planes=planes, m=a.rows.size, n=n, depth=a.columns.size,
        scale=scale, pass_depth=_STRIDED_DEPTH if a_stride else _DEPTH if packed else _COPY_DEPTH,
        along_depth=along_depth, packed=packed, copies_a=a_stride >= _FAR_STRIDE,
        a=a, b=b, c=c, scratch=_Scratch(scratch, *_scratch_tables(dtype)),
    )  # fmt: skip
    return Call(kernel(gemm, element.name, has_outliers, unit, requantizes), [arguments])


def single_pass(unit: Amx | None) -> int:
    """The depth up to which the sums for a packed B leave the registers only once."""
    return amx.DEPTH if unit else _DEPTH


def _depth_stride(a: Matrix) -> int:
    """A's stride in depth, if it is long and the rows lie side by side. Otherwise 0."""
    if typical(a.rows.size) <= HEIGHT or a.columns.size == 1 or typical(a.rows.factors[-1][1]) != 1:
        return 0
    stride = abs(typical(a.columns.factors[-1][1]))
    return stride if stride > _NEAR_STRIDE else 0


def scratch_bytes(dtype: DTypeLike) -> int:
    assert amx.ROWS * amx.ROW_STRIDE <= _COPY_ROWS * _COPY_DEPTH and amx.DEPTH <= _COPY_DEPTH
    return (panel_width(dtype) + _COPY_ROWS) * _COPY_DEPTH * np.dtype(dtype).itemsize


@functools.cache
def _scratch_tables(dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Where the rows of B's panel are in scratch, and the rows and the depth of A's strips."""
    depth, (strip, row) = np.arange(_COPY_DEPTH), np.divmod(np.arange(_COPY_ROWS), _STRIP)
    width = panel_width(dtype)
    strips = (width + strip * _STRIP) * _COPY_DEPTH + row, depth * _STRIP
    return depth * width, *strips, np.arange(amx.ROWS) * amx.ROW_STRIDE


def packed_size(depth: Any, n: Any, dtype: DTypeLike) -> Any:
    """The elements in one packed matrix, with room to read its last row as whole vectors."""
    overhang = _round_up(n, cpu.lanes(dtype)) - n
    return _whole_lines(depth * n + overhang, dtype)


def _whole_lines(size: Any, dtype: DTypeLike) -> Any:
    return _round_up(size, cpu.CACHE_LINE // np.dtype(dtype).itemsize)


def pack(b: NDArray[Any], appendix: NDArray[Any] | None = None) -> NDArray[Any]:
    """Pack matrices `(..., k, n)` of any strides into an array `(..., packed_size)`.

    The rows of an `appendix` follow the matrices, and make that longer.
    """
    *stack, depth, n = b.shape
    width = panel_width(b.dtype)
    size, more = packed_size(depth, n, b.dtype), 0 if appendix is None else appendix.shape[-1]
    packed = lasting_empty((*stack, size + _whole_lines(more, b.dtype)), b.dtype)
    for j in range(0, n, width):
        panel = b[..., j : j + width]
        if abs(b.strides[-1]) > abs(b.strides[-2]):
            # Columns that lie a power of two apart evict each other; bring them closer first.
            staging = np.empty((*stack, panel.shape[-1], (depth + 15) // 16 * 16 | 16), b.dtype)
            staged = staging[..., :depth].swapaxes(-1, -2)
            staged[...] = panel
            panel = staged
        packed[..., j * depth : min(j + width, n) * depth].reshape(panel.shape)[...] = panel
    packed[..., depth * n :] = 0
    if appendix is not None:
        packed[..., size : size + more] = appendix
    return packed


def packing_call(dtype: DTypeLike, b: Matrix, target: Any) -> Call:
    """As `pack`, for one matrix of whole panels. Its tiles range over the rows and the columns."""
    in_panel = Nest(((b.rows.size, panel_width(dtype)),))
    arguments = [b.rows.size, b.data, b.rows, b.columns, target, in_panel]
    return Call(kernel(pack_panels, np.dtype(dtype).name), arguments)


def pack_panels(k: Kernel, dtype: str) -> None:
    depth, b, rows, columns = k.integer(), k.pointer(dtype), k.table(), k.table()
    target, in_panel, width = k.pointer(dtype), k.table(), panel_width(dtype)
    first, count = k.band_start, k.band_stop - k.band_start
    for j in k.range(k.column_start, k.column_stop, width):
        source = b, rows + first, columns + j
        copy_block(k, target + j * depth, in_panel + first, *source, count, k.constant(width), True)


@functools.lru_cache(maxsize=1024)
def blocking(
    batches: int, m: int, n: int, k: int, packed: bool, threads: int, dtype: DTypeLike
) -> tuple[int, int]:
    """The rows, of the flattened `(b, i)`, and the columns of a tile, for a `Grid`.

    Large tiles read their operands less often; small ones stay in the cache and share out evenly.
    """
    width, capacity = panel_width(dtype), TILE_BYTES // np.dtype(dtype).itemsize
    batches, m, n = max(batches, 1), max(m, 1), max(n, 1)
    width *= SPREADS.get(m, 1)
    heights = {min(size, m) for size in _cuts(m, _TILE_ROWS, HEIGHT, threads)}
    if m <= _TILE_ROWS:
        heights |= {m * size for size in _cuts(batches, _TILE_ROWS // m, 1, threads)}
    widths = _cuts(n, capacity // min(m, _TILE_ROWS // 4), width, threads)

    def cost(tile: tuple[int, int]) -> float:
        rows, columns = tile[0], min(tile[1], n)
        reading_b = (_READ_COST if packed else _PACK_COST) * math.ceil(rows / m) * columns
        work = k * (rows * columns + reading_b + _READ_COST * rows) + _TILE_COST
        work += _ROW_COST * rows * (columns < n and batches * m * n > 2 * threads * capacity)
        tiles = math.ceil(batches * m / rows) * math.ceil(n / columns)
        if threads == 1:
            return work * batches * m * n / (rows * columns)
        return work * (math.ceil(tiles / threads) + _STRAGGLING)

    tiles = [(rows, columns) for rows in sorted(heights) for columns in sorted(widths)]
    return min((tile for tile in tiles if tile[0] * min(tile[1], n) <= capacity), key=cost)


def tallest(columns: int, dtype: DTypeLike) -> int:
    """The most rows that a tile of so many columns should have."""
    return max(min(_TILE_ROWS, TILE_BYTES // (columns * np.dtype(dtype).itemsize)), HEIGHT)


def _cuts(size: int, limit: int, multiple: int, threads: int) -> set[int]:
    """Some steps that cut `size` evenly, into pieces of at most about `limit`."""
    fewest = math.ceil(size / limit)
    counts = [fewest, *(_round_up(fewest, threads) * factor for factor in (1, 2, 3, 4, 8))]
    counts += [fewest * factor for factor in (2, 3, 4, 6, 8, 16)]
    return {_round_up(math.ceil(size / count), multiple) for count in counts}


def _round_up(size: Any, multiple: Any) -> Any:
    return (size + multiple - 1) // multiple * multiple


def _even_step(size: Value, limit: int | Value) -> Value:
    """The step that cuts `size` into the fewest pieces of at most `limit`, all about equal."""
    pieces = (size + limit - 1) // limit
    return (size + pieces - 1) // pieces


def gemm(
    k: Kernel, element: str, has_outliers: bool, unit: Amx | None, requantizes: bool = False
) -> None:
    dtype = dots.word(element)
    args = k.record(_Arguments, dtype)
    if requantizes:
        args = args._replace(c=args.c._replace(data=args.c.data.view(element)))
    planes, m, n, depth, scratch = args.planes, args.m, args.n, args.depth, args.scratch
    along_depth, packed, copies_a = args.along_depth != 0, args.packed != 0, args.copies_a != 0
    copy, multiply = k.function(copy_block), k.function(multiply_panel)
    width, column_stop = panel_width(dtype), minimum(k.column_stop, n)

    def upcoming(at: _Pass, j: Value) -> tuple[Pointer, Value]:
        """The memory that is best fetched while this panel is in use, and its length."""
        a, b, _, plane, i, rows, d, deep = at
        is_last_panel, is_last_pass = j + width >= column_stop, d + deep >= depth
        has_next_plane = plane + 1 < planes
        start = where(has_next_plane, args.b.plane + k.column_start * depth, (j + width) * depth)
        start = where(is_last_pass, start, k.column_start * depth + (d + deep) * width)
        start = where(is_last_panel, start, (j + width) * depth + d * width)
        start = where(packed, start, args.b.rows[where(packed, 0, minimum(d + deep, depth - 1))])
        # A B of one panel stays in the cache, and then it is A that comes from memory.
        follows_a = (n <= width) & (planes == 1) & (deep == depth) & ~copies_a
        span = args.a.rows[i + rows - 1] - args.a.rows[i]
        lead = a + (args.a.rows[i] + args.a.columns[depth - 1] + span * 2 * HEIGHT // rows)
        return _either(follows_a, lead, b + start), where(follows_a, span, deep * width)

    def operands(at: _Pass, j: Value, columns: Value) -> tuple[Panel, CornerOfC]:
        stride = where(packed, minimum(n - j, width), width)
        data = _either(packed, at.b + (j * depth + at.d * stride), scratch.data)
        finish = Pointer.at(where(at.d + at.deep >= depth, args.c.finish.address, 0), dtype)
        target = CornerOfC(at.c + j, args.c.rows + at.i, along_depth | (at.d > 0), finish, j)
        panel = Panel(data, stride, columns, at.deep)
        if has_outliers:  # the first pass takes those of the whole depth
            slot = at.b + (packed_size(depth, n, dtype) + j // cpu.lanes(dtype))
            panel = panel._replace(outliers=Pointer.at(where(at.d == 0, slot.address, 0), dtype))
        return panel, target

    def panels_from(at: _Pass, start: Value) -> Iterator[tuple[Panel, CornerOfC]]:
        for j in k.range(start, column_stop, width):
            columns = minimum(column_stop - j, width)
            with k.when(~packed):
                source = at.b, args.b.rows + at.d, args.b.columns + j
                copy(k, scratch.data, scratch.panel_depth, *source, at.deep, columns, True)
            yield operands(at, j, columns)

    def by_vectors(at: _Pass) -> None:
        left, rows = Left(at.a, args.a.rows + at.i, args.a.columns + at.d), at.rows
        strips = Left(scratch.data, scratch.strip_rows, scratch.strip_depth)
        with k.when(copies_a):
            for s in k.range(0, rows, _STRIP):
                strip, count = strips.data + strips.rows[s], minimum(rows - s, _STRIP)
                copy(k, strip, strips.depth, at.a, left.depth, left.rows + s, at.deep, count, True)
        left = Left(*(_either(copies_a, *pair) for pair in zip(strips, left)))
        rest = k.variable(k.column_start)
        for height, spread in SPREADS.items():
            with k.when(packed & (rows == height)):
                gap = (column_stop - k.column_start) // (spread * width) * width
                for j in k.range(k.column_start, k.column_start + gap, width):
                    panels = [operands(at, j + x * gap, k.constant(width)) for x in range(spread)]
                    panels = [(x._replace(stride=k.constant(width)), y) for x, y in panels]
                    multiply_spread(k, element, height, left, panels)
                rest.value += spread * gap
        for right, target in panels_from(at, rest.value):
            multiply(k, element, left, right, target, rows, *upcoming(at, target.column))

    def by_amx(unit: Amx, at: _Pass) -> None:
        copied = scratch.data + width * _COPY_DEPTH
        left = Left(at.a, args.a.rows + at.i, args.a.columns + at.d)
        amx.copy_left(k, copied, scratch.amx_rows, left, at.rows, at.deep)
        for right, target in panels_from(at, k.column_start):
            amx.multiply_panel(k, unit, element, copied, right, target, at.rows)

    if unit:
        with k.when((m >= amx.FEWEST_ROWS) & (depth >= amx.LEAST_DEPTH)):
            amx.configure(k, unit)
            for at in _passes(k, args, amx.ROWS, amx.BLOCK, amx.DEPTH):
                by_amx(unit, at)
            amx.release(k, unit)
            k.leave()
    for at in _passes(k, args, where(copies_a, _COPY_ROWS, m), HEIGHT, args.pass_depth):
        by_vectors(at)


def _passes(
    k: Kernel, args: _Arguments, most_rows: int | Value, height: int, most_depth: int | Value
) -> Iterator[_Pass]:
    """The loops over a tile. All but the last rows of a matrix come in multiples of `height`."""
    m, depth, along_depth = args.m, args.depth, args.along_depth != 0
    extent = where(along_depth, depth, m)
    start = k.band_start * args.scale
    stop = minimum(k.band_stop * args.scale, args.batches * extent)
    with k.when((start < stop) & (m != 0)):
        for batch in k.range(start // extent, (stop - 1) // extent + 1):
            low, high = maximum(start - batch * extent, 0), minimum(stop - batch * extent, extent)
            i_start, i_stop = where(along_depth, 0, low), where(along_depth, m, high)
            d_start, d_stop = where(along_depth, low, 0), where(along_depth, high, depth)
            i_step = _round_up(_even_step(i_stop - i_start, most_rows), height)
            d_step = minimum(_round_up(_even_step(d_stop - d_start, most_depth), 16), most_depth)
            for plane in k.range(args.planes):
                matrices = args.a, args.b, args.c
                a, b, c = (x.data + (x.batches[batch] + plane * x.plane) for x in matrices)
                for i in k.range(i_start, i_stop, i_step):
                    for d in k.range(d_start, d_stop, d_step):
                        rows, deep = minimum(i_stop - i, i_step), minimum(d_stop - d, d_step)
                        yield _Pass(a, b, c, plane, i, rows, d, deep)


def _either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer.at(where(condition, yes.address, no.address), yes.dtype)
