"""The product's innermost loops. A block of C stays in registers while the depth advances:

                    B: a panel, packed
                   +------------------+
                 k | 4 vectors a row  |
        k          +------------------+
    +--------+     +------------------+
    | 6 rows |     | 6 x 4 registers  |
    +--------+     +------------------+
    A: in place     C

Offsets, strides and the depth count words, which `dots.py` describes.
Nothing needs to be aligned, and C must not overlap A or B.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import DTypeLike

from legato.runtime.codegen import Kernel, Pointer, Value, Variable, cpu, minimum, where
from legato.runtime.kernels import dots, finish, outliers, requantize

HEIGHT = 6  # rows in a block of registers
# With so few registers a panel is two vectors wide. The sums of one or two rows are then too few to
# hide the latency of a multiply-add, so such blocks are avoided, or take several panels.
IS_NARROW = cpu.registers() == 16
_HEIGHTS = (HEIGHT, 4, 3, 2, 1) if IS_NARROW else (HEIGHT, 4, 2, 1)  # the lower take the remainder
SPREADS = {1: 4, 2: 2, 3: 1, 4: 1} if IS_NARROW else {}  # the panels that few rows take at once

Sums = list[list[Variable]]  # by row and vector


class Left(NamedTuple):
    """`A[i, d]` is `data[rows[i] + depth[d]]`."""

    data: Pointer
    rows: Pointer
    depth: Pointer


class Panel(NamedTuple):
    """`B[d, j]` is `data[d * stride + j]`. Rows are read as whole vectors, past `columns` too."""

    data: Pointer
    stride: Value
    columns: Value  # from 1 to `panel_width`
    depth: Value
    outliers: Pointer | None = None  # if it lacks them: its place in their directory, or null


class CornerOfC(NamedTuple):
    """`C[i, j]` is `data[rows[i] + j]`. Nothing past the panel's columns is read or written.

    If it holds bytes, they are the requantized sums of the whole depth.
    """

    data: Pointer
    rows: Pointer
    adds: Value  # whether the product is added to what C holds
    finish: Pointer  # the table of `finish.py` or `requantize.py`, or null
    column: Value  # the panel's first, for that


class Block(NamedTuple):
    """What is compiled in: the type of A's elements, and the registers that hold C."""

    element: str
    height: int
    vectors: int


def panel_width(dtype: DTypeLike) -> int:
    """As many columns as leave registers for a row of B and an element of A."""
    return (cpu.registers() - 2) // (HEIGHT + 1) * cpu.lanes(dtype)


def multiply_panel(
    k: Kernel, element: str, a: Left, b: Panel, c: CornerOfC, rows: Value, ahead: Pointer,
    length: Value,
) -> None:  # fmt: skip
    """Multiply `rows` of A by one panel, and prefetch `length` elements from `ahead` meanwhile."""
    dtype = a.data.dtype
    lanes, steps = cpu.lanes(dtype), (rows + HEIGHT - 1) // HEIGHT * b.depth
    pace = minimum((length + steps - 1) // steps, cpu.CACHE_LINE // dtype.itemsize)
    row, fetched = k.variable(0), k.variable(0)
    tall = where(rows % HEIGHT == 2, rows - 8, rows)  # two blocks of 4 are quicker than 6 and 2
    if IS_NARROW:  # and so are 4 and 3 than 6 and 1
        tall = where(rows % HEIGHT == 1, rows - 7, where(rows % HEIGHT == 5, rows - 11, tall))
    multiply = k.function(_multiply_block)
    for vectors in range(1, panel_width(dtype) // lanes + 1):
        with k.when((b.columns + lanes - 1) // lanes == vectors):
            for height in _HEIGHTS:
                stop = tall if height == HEIGHT else rows
                for i in k.range(row.value, stop - height + 1, height):
                    left, target = a._replace(rows=a.rows + i), c._replace(rows=c.rows + i)
                    block = Block(element, height, vectors)
                    multiply(k, block, left, b, target, ahead + fetched.value, pace)
                    fetched.value += pace * b.depth
                    row.value = i + height


def _multiply_block(
    k: Kernel, shape: Block, a: Left, b: Panel, c: CornerOfC, ahead: Pointer, pace: Value
) -> None:
    """The first `height` rows of C, of which each is `vectors` registers wide.

    The panel's columns must end within the last of those, which is stored under a mask. Each sum
    is taken in the order of the depth. Step `d` prefetches `ahead[d * pace]`, which need not exist.
    """
    (element, height, vectors), lanes = shape, cpu.lanes(a.data.dtype)
    sums = k.sums(height, vectors, a.data.dtype)
    sources = [a.data + a.rows[i] for i in range(height)]
    targets = [c.data + c.rows[i] for i in range(height)]
    columns = range(0, vectors * lanes, cpu.lanes(c.data.dtype))
    for target, column in itertools.product(targets, columns):
        (target + column).prefetch(write=True)

    _add_outliers(k, sums, sources, a.depth, b)
    for d in k.range(b.depth):
        (ahead + d * pace).prefetch(level=2)
        _add_step(element, sums, sources, a.depth[d], b, d)
    for edge in k.masks(b.columns - (vectors - 1) * lanes, lanes):
        store(k, sums, targets, c, edge)


def multiply_spread(
    k: Kernel, element: str, height: int, a: Left, panels: Sequence[tuple[Panel, CornerOfC]]
) -> None:
    """A few rows by whole panels of one depth, with the results of `multiply_panel`.

    Reading B is most of the work. The CPU does it best unaided, and from several streams.
    """
    dtype, depth = a.data.dtype, panels[0][0].depth
    blocks = [k.sums(height, panel_width(dtype) // cpu.lanes(dtype), dtype) for _ in panels]
    sources = [a.data + a.rows[i] for i in range(height)]
    for sums, (b, _) in zip(blocks, panels):
        _add_outliers(k, sums, sources, a.depth, b)
    for d in k.range(depth):
        for sums, (b, _) in zip(blocks, panels):
            _add_step(element, sums, sources, a.depth[d], b, d)
    for sums, (_, c) in zip(blocks, panels):
        store(k, sums, [c.data + c.rows[i] for i in range(height)], c, None)


def _add_outliers(k: Kernel, sums: Sums, sources: list[Pointer], depth: Pointer, b: Panel) -> None:
    if b.outliers is not None:
        with k.when(b.outliers.address != 0):
            for v, column in enumerate(zip(*sums)):
                outliers.add_patches(k, b.outliers + v, sources, depth, column)


def _add_step(
    element: str, sums: Sums, sources: list[Pointer], offset: Value, b: Panel, d: Value
) -> None:
    row, lanes = b.data + d * b.stride, cpu.lanes(b.data.dtype)
    for each in dots.passes(element) if b.outliers is None else [dots.Pass(outliers.add_words)]:
        right = [each.right((row + v * lanes).load(lanes)) for v in range(len(sums[0]))]
        for source, totals in zip(sources, sums):
            left = each.left(source[offset].splat(lanes))
            if b.outliers is not None and len(sums) == HEIGHT:  # else a register is lacking
                right[-1] = (row + (len(right) - 1) * lanes).reload(lanes)
            for vector, total in zip(right, totals):
                total.value = each.add(left, vector, total.value)


def store(k: Kernel, sums: Sums, targets: list[Pointer], c: CornerOfC, edge: Value | None) -> None:
    """`edge` masks the last vector of each row."""
    if c.data.dtype == dots.LEFT_BYTES:
        return _store_bytes(sums, targets, c, edge)
    lanes, vectors = cpu.lanes(c.data.dtype), len(sums[0])
    block, masks = [(i, v) for i in range(len(sums)) for v in range(vectors)], {vectors - 1: edge}
    with k.when(c.adds):
        for i, v in block:
            sums[i][v].value += (targets[i] + v * lanes).load(lanes, masks.get(v))
    finish.apply(k, c.finish, sums, c.column)
    for i, v in block:
        (targets[i] + v * lanes).store(sums[i][v].value, masks.get(v))


def _store_bytes(sums: Sums, targets: list[Pointer], c: CornerOfC, edge: Value | None) -> None:
    """Rows that do not fill a vector of bytes share one."""
    lanes, vectors = sums[0][0].value.lanes, len(sums[0])
    columns = [requantize.Columns.at(c.finish, c.column + v * lanes, lanes) for v in range(vectors)]
    levels, width, mask = requantize.Levels.at(c.finish), vectors * lanes, edge
    if edge is not None:
        mask = edge.shuffle([*[lanes] * (width - lanes), *range(lanes)], edge.like(True))
    stacked = requantize.TOGETHER // vectors
    for first in range(0, len(sums), stacked):
        rows = sums[first : first + stacked]
        scaled = [each.scaled(total.value) for row in rows for each, total in zip(columns, row)]
        codes = levels.in_order((scaled * requantize.TOGETHER)[: requantize.TOGETHER])
        for i, target in enumerate(targets[first : first + stacked]):
            target.store(codes.shuffle(range(i * width, (i + 1) * width)), mask)
