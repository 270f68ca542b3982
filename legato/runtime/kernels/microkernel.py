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

from typing import NamedTuple

from numpy.typing import DTypeLike

from legato.runtime.codegen import Kernel, Pointer, Value, cpu, minimum, where
from legato.runtime.kernels import dots, finish

HEIGHT = 6  # rows in a block of registers
_HEIGHTS = (HEIGHT, 4, 2, 1)  # the lower ones take the remainder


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


class CornerOfC(NamedTuple):
    """`C[i, j]` is `data[rows[i] + j]`. Nothing past the panel's columns is read or written."""

    data: Pointer
    rows: Pointer
    adds: Value  # whether the product is added to what C holds
    finish: Pointer  # the table of `finish.py`, or null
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
    block = [(i, v) for i in range(height) for v in range(vectors)]
    sums = k.sums(height, vectors, a.data.dtype)
    sources = [a.data + a.rows[i] for i in range(height)]
    targets = [c.data + c.rows[i] for i in range(height)]
    for i, v in block:
        (targets[i] + v * lanes).prefetch(write=True)

    for d in k.range(b.depth):
        (ahead + d * pace).prefetch(level=2)
        offset = a.depth[d]
        row = b.data + d * b.stride
        for each in dots.passes(element):
            right = [each.right((row + v * lanes).load(lanes)) for v in range(vectors)]
            for i, source in enumerate(sources):
                left = each.left(source[offset].splat(lanes))
                for v in range(vectors):
                    sums[i][v].value = each.add(left, right[v], sums[i][v].value)

    for edge in k.masks(b.columns - (vectors - 1) * lanes, lanes):
        masks = {vectors - 1: edge}
        with k.when(c.adds):
            for i, v in block:
                sums[i][v].value += (targets[i] + v * lanes).load(lanes, masks.get(v))
        finish.apply(k, c.finish, sums, c.column)
        for i, v in block:
            (targets[i] + v * lanes).store(sums[i][v].value, masks.get(v))
