"""Winograd's convolution of bytes, by squares of side 4, with exact sums.

It has the layouts of `winograd.py`. V and U fit in int16, two channels to a word, if U is scaled by
576 to make it whole. The sums wrap around, which leaves 576 times the result modulo 2**32. The odd
factor has an inverse there, so 26 bits of the result remain. The weights tell whether that is all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir.dtypes import INT32
from legato.runtime.codegen import Call, Kernel, Nest, Pointer, Value, cpu, kernel, minimum
from legato.runtime.kernels import dots, gemm, winograd
from legato.runtime.kernels.dots import SHORTS
from legato.runtime.kernels.requantize import Columns, Levels
from legato.runtime.kernels.winograd import Images, Winograd, whole_lines
from legato.runtime.sizes import Size, ceil_div, round_up

SIDE, _PATCH = 4, 6
CHANNELS = range(32, 1025, 2)  # they must fill a vector, and fit the border's pixel on the stack
_LOST_BITS, _ODD_INVERSE = 6, pow(9, -1, 2**32)  # 576 is 2**6 * 9
_LACKING = 4  # U's last row and column would overflow, so M is multiplied by this instead
# Costs, in multiply-adds of words: to read one of U, and to make or use one of V or M.
_READ_COST, _TRANSFORM_COST = 4, 6
_BYTES_COST = 1.5  # of a word of bytes without VNNI, which takes more instructions than int16
_WORTHWHILE = 0.85  # of the direct convolution's cost
_FEWEST_SQUARES = 30  # for a tile to be worth a pass over U


def is_exact(w: np.ndarray) -> bool:
    """Whether no bytes can take a sum by these signed filters past the bits that remain."""
    totals = (np.maximum(sign * w.astype(np.int16), 0).sum((1, 2, 3)) for sign in (1, -1))
    return 255 * max(int(each.max()) for each in totals) < 2 ** (31 - _LOST_BITS)


def transformed(w: np.ndarray) -> np.ndarray:
    """U, for filters `(output, channel, 3, 3)`."""
    by_words = dots.as_signed(w).reshape(len(w), -1, 2, 9).transpose(3, 1, 0, 2)
    taps = by_words.astype(SHORTS, order="C")
    planes: Any = list(winograd.both_axes(_from_filter, 3, lambda i: taps[i]))
    return gemm.pack(np.stack(planes).view(INT32)[..., 0])


def _from_filter(g: Sequence[Any]) -> list[Any]:
    """24 times the transform along one axis. The last element is divided by `_LACKING`."""
    ends, even = g[0] + g[2], g[0] + 4 * g[2]
    at_1, at_2 = (-4 * (ends + g[1]), -4 * (ends - g[1])), (even + 2 * g[1], even - 2 * g[1])
    return [6 * g[0], *at_1, *at_2, 6 * g[2]]


class ByteWinograd(Winograd):
    """Its `channels` count words of V. A tile's bands are squares, and it has all outputs."""

    @property
    def u_stride(self) -> int:
        return int(gemm.packed_size(self.channels, self.outputs, INT32))

    def tile_height(self, threads: int) -> Size:
        fitting = gemm.TILE_BYTES // ((self.v_stride + self.m_stride) * INT32.itemsize)
        tiles = round_up(ceil_div(self.squares, max(fitting, _FEWEST_SQUARES)), threads)
        return ceil_div(self.squares, tiles)

    def pays(self, threads: int) -> bool:
        weights = self.channels * self.outputs
        tiles = round_up(ceil_div(self.squares, self.tile_height(threads)), threads)
        transforms = _TRANSFORM_COST * (self.channels + self.outputs)
        own = self.squares * (weights + transforms) + _READ_COST * weights * tiles
        direct = 9 * weights / 2 * self.batch * self.height * self.width  # four bytes to a word
        return self.planes * own < _WORTHWHILE * direct * (1 if dots.has_vnni() else _BYTES_COST)

    def calls(
        self, x: Images, fill: Any, u: Any, v: Any, m: Any, y: Any, places: Nest, table: Any
    ) -> list[Call]:
        """`y` has its pixels at `places`. With a `table` of `requantize.py`, it holds bytes."""
        grid = self.down, self.across
        inputs = self.v_stride, whole_lines(self.channels), self.channels, x, fill, v
        outputs = self.m_stride, self.outputs, self.height, self.width, m, y, places, table or 0
        return [
            Call(kernel(bytes_to_planes), [*grid, *inputs]),
            self.product_call(v, u, m, 1, SHORTS),
            Call(kernel(planes_to_sums, table is not None), [*grid, *outputs]),
        ]

    def compile_kernels(self) -> None:
        for table in (None, 0):
            self.calls(Images(0, 0, 0, 0, 0, 0), 0, 0, 0, 0, 0, Nest(), table)


def bytes_to_planes(k: Kernel) -> None:
    down, across, square_stride, plane_stride, words = k.integers(5)
    source, fill = k.record(Images, dots.LEFT_BYTES), k.pointer(dots.LEFT_BYTES)
    target, lanes = k.pointer(INT32), cpu.lanes(INT32)
    border = k.array(dots.LEFT_BYTES, CHANNELS[-1])
    border.store(fill[0].splat(CHANNELS[-1]))

    @k.function
    def transform(pixels: Pointer, channel: Value, at: Pointer, step: Value) -> None:
        def read(i: int) -> Value:
            return (Pointer.at(pixels[i], dots.LEFT_BYTES) + channel).load(2 * lanes).astype(SHORTS)

        for vector in winograd.both_axes(winograd.from_input, _PATCH, read):
            at.store(vector.bitcast(INT32))
            at += step

    for square in k.range(k.band_start, k.band_stop):
        corner = winograd.corner_of(square, SIDE, down, across)
        pixels = winograd.patch(k, source, corner, _PATCH, border)
        for first in k.range(0, words, lanes):
            word = minimum(first, words - lanes)  # the last vector overlaps the one before it
            transform(pixels, 2 * word, target + (square * square_stride + word), plane_stride)


def planes_to_sums(k: Kernel, requantizes: bool) -> None:
    """The outputs are a multiple of `LINE`."""
    down, across, square_stride, outputs, height, width = k.integers(6)
    source, target = k.pointer(INT32), k.pointer(dots.LEFT_BYTES if requantizes else INT32)
    places, table, lanes = k.table(), k.pointer(INT32), cpu.lanes(INT32)
    pixels = k.array(np.int64, SIDE * SIDE)

    def to_output(m: Any) -> list[Value]:
        return winograd.to_output([*m[:-1], m[-1] * _LACKING])

    @k.function
    def transform(
        at: Pointer, step: Value, j: Value, y: Pointer, pixels: Pointer, table: Pointer
    ) -> None:
        scaled = winograd.both_axes(to_output, _PATCH, lambda i: (at + i * step).load(lanes))
        results = [total * _ODD_INVERSE >> _LOST_BITS for total in scaled]
        if requantizes:
            columns, levels = Columns.at(table, j, lanes), Levels.at(table)
            steps = list(map(columns.scaled, results))
            rows = [levels.in_order(steps[i : i + SIDE]) for i in range(0, len(steps), SIDE)]
            parts = [range(i * lanes, (i + 1) * lanes) for i in range(SIDE)]
            results = [row.shuffle(part) for row in rows for part in parts]
        for i in reversed(range(len(results))):  # pixels past the edge land on real ones
            (y + (pixels[i] + j)).store(results[i])

    for square in k.range(k.band_start, k.band_stop):
        image, y, x = winograd.corner_of(square, SIDE, down, across)
        for i in range(SIDE * SIDE):
            row = image * height + minimum(y + i // SIDE, height - 1)
            pixels[i] = places[row * width + minimum(x + i % SIDE, width - 1)]
        for j in k.range(0, outputs, lanes):
            transform(source + (square * square_stride + j), outputs, j, target, pixels, table)
