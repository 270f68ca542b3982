"""The microkernel for Intel's AMX, which has eight registers of 16 rows by 16 words:

              +---+---+
              | 6 | 7 |  B: a panel, as the vector microkernel has it
              +---+---+
        +---+ +---+---+
        | 4 | | 0 | 1 |
        +---+ +---+---+  C
        | 5 | | 2 | 3 |
        +---+ +---+---+
    A: copied, since its rows must be evenly spaced and its words adjacent

Registers are always loaded whole. Rows and columns past the end spoil only sums that are not
stored. Steps past the depth are zeros in both operands, as 0 times a stray NaN would count.
"""

import itertools
import struct
from typing import NamedTuple

import numpy as np

from legato.ir.dtypes import BFLOAT16
from legato.runtime.codegen import Kernel, Pointer, Value, minimum, where
from legato.runtime.kernels import microkernel
from legato.runtime.kernels.microkernel import CornerOfC, Left, Panel
from legato.runtime.kernels.transpose import copy_block

SIDE = 16
BLOCK = 2 * SIDE
DEPTH, ROWS = 256, 352  # the most words and rows of A's copy
ROW_STRIDE = DEPTH + SIDE  # an odd number of cache lines, so that rows do not evict each other
FEWEST_ROWS, LEAST_DEPTH = 8, 8  # with less, the registers would be mostly empty
DOTS = {BFLOAT16.name: "tdpbf16ps", "uint8": "tdpbusd"}  # by the type of A's elements

_WORD = 4  # bytes
_FIRST_OF_A, _FIRST_OF_B = 4, 6
# Palette 1, and then the bytes in a row and the rows of each register.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[SIDE * _WORD] * 8, *[SIDE] * 8)


class Amx(NamedTuple):
    """Its instructions are functions. Tests give another prefix, for a stand-in's."""

    prefix: str = "llvm.x86."

    def do(self, k: Kernel, name: str, *operands: int | Value | Pointer) -> None:
        """An int names a register."""
        typed = (k.constant(x, np.int8) if isinstance(x, int) else x for x in operands)
        k.code.call_external("void", self.prefix + name, *typed)


def configure(k: Kernel, amx: Amx) -> None:
    """In each call of a kernel, since another library may have used the thread's registers."""
    words = k.array(np.int64, len(_CONFIGURATION) // 8)
    words.store(k.constant(np.frombuffer(_CONFIGURATION, np.int64).tolist()))
    amx.do(k, "ldtilecfg", words)


def release(k: Kernel, amx: Amx) -> None:
    """So that the system need not save them."""
    amx.do(k, "tilerelease")


def copy_left(k: Kernel, copy: Pointer, places: Pointer, a: Left, rows: Value, deep: Value) -> None:
    """`places` are the multiples of `ROW_STRIDE`."""
    k.function(copy_block)(k, copy, places, a.data, a.rows, a.depth, rows, deep, True)
    whole = deep - deep % SIDE
    with k.when(whole < deep):
        beyond = ~k.first(deep - whole, SIDE)
        for i in k.range(rows):
            (copy + (i * ROW_STRIDE + whole)).store(0, beyond)


def multiply_panel(
    k: Kernel, amx: Amx, element: str, a: Pointer, b: Panel, c: CornerOfC, rows: Value
) -> None:
    """Multiply `rows` of A's copy by one panel."""
    tail, whole = k.array(a.dtype, SIDE * BLOCK), b.depth - b.depth % SIDE
    for j in k.range(0, b.columns, BLOCK):
        half = b._replace(data=b.data + j, columns=minimum(b.columns - j, BLOCK))
        with k.when(whole < b.depth):
            for d in k.range(SIDE):
                count = where(whole + d < b.depth, half.columns, 0)
                words = (half.data + (whole + d) * b.stride).load(BLOCK, k.first(count, BLOCK))
                (tail + d * BLOCK).store(words)
        for i in k.range(0, rows, BLOCK):
            height = minimum(rows - i, BLOCK)
            target = c._replace(data=c.data + j, rows=c.rows + i, column=c.column + j)
            left = a + i * ROW_STRIDE
            for down, across in itertools.product((1, 2), repeat=2):
                with k.when((_registers(height) == down) & (_registers(half.columns) == across)):
                    sums = _multiply_block(k, amx, element, (down, across), left, half, tail)
                    _store(k, sums, target, height, half.columns, across)


def _registers(count: Value) -> Value:
    return (count + SIDE - 1) // SIDE


def _multiply_block(
    k: Kernel, amx: Amx, element: str, shape: tuple[int, int], a: Pointer, b: Panel, tail: Pointer
) -> Pointer:
    """The sums, in rows of `BLOCK`. `tail` is as wide, and stands for B's last, partial step."""
    (down, across), sums = shape, k.array(a.dtype, BLOCK * BLOCK)
    corners = {2 * i + j: (i, j) for i in range(down) for j in range(across)}
    a_stride, block_stride = (k.constant(words * _WORD) for words in (ROW_STRIDE, BLOCK))

    def add_step(left: Pointer, right: Pointer, stride: Value) -> None:
        for j in range(across):
            amx.do(k, "tileloadd64", _FIRST_OF_B + j, right + j * SIDE, stride)
        for i in range(down):
            amx.do(k, "tileloadd64", _FIRST_OF_A + i, left + i * SIDE * ROW_STRIDE, a_stride)
            for j in range(across):
                amx.do(k, DOTS[element], 2 * i + j, _FIRST_OF_A + i, _FIRST_OF_B + j)

    for register in corners:
        amx.do(k, "tilezero", register)
    whole = b.depth - b.depth % SIDE
    for d in k.range(0, whole, SIDE):
        add_step(a + d, b.data + d * b.stride, b.stride * _WORD)
    with k.when(whole < b.depth):
        add_step(a + whole, tail, block_stride)
    for register, (i, j) in corners.items():
        amx.do(k, "tilestored64", register, sums + SIDE * (i * BLOCK + j), block_stride)
    return sums


def _store(
    k: Kernel, sums: Pointer, c: CornerOfC, rows: Value, columns: Value, vectors: int
) -> None:
    edge = k.first(columns - (vectors - 1) * SIDE, SIDE)
    for i in k.range(rows):
        row = [k.variable((sums + (i * BLOCK + v * SIDE)).load(SIDE)) for v in range(vectors)]
        microkernel.store(k, [row], [c.data + c.rows[i]], c, edge)
