"""3x3 convolution of stride 1 by Winograd's minimal filtering, in float32 and channels-last.

The output is cut into squares of side 2 or 4. The patch of input under each square, and each
filter, is transformed into 16 or 36 planes; each plane is one matrix product over the channels;
and the products are transformed back. That takes 4 or 2.25 multiplications an output instead of 9.

    x ─▶ V[square][plane][channel] ─┐
                                    ├─▶ M[square][plane][output] ─▶ y
    w ─▶ U[plane], a packed B ──────┘
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from legato.ir import Shape, dims
from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import (
    Call,
    Kernel,
    Nest,
    Pointer,
    Value,
    cpu,
    fma,
    kernel,
    minimum,
    where,
)
from legato.runtime.kernels import gemm
from legato.runtime.kernels.transpose import copy_block
from legato.runtime.sizes import Size

SIDES = (2, 4)
_LINE = cpu.CACHE_LINE // FLOAT32.itemsize

# Costs, in multiply-adds for each element.
_READ_COST = 2  # to read a weight from the cache
_STREAM_COST = 9  # to bring one from memory, with only a few squares to hide the wait
_TRANSFORM_COST = 14  # of V or M, while they fit in the cache
_SPILL_COST = 4  # more, when they do not
_WEIGHT_COST = 30  # of U
_CACHE_BYTES = 640 << 10


class Winograd(NamedTuple):
    """A convolution whose output is `(batch, height, width, outputs)`, by squares of one `side`.

    The input, product and output calls go in one step, over tiles whose bands, times `scale`, are
    the squares in the order (image, down, across) and whose columns are outputs. A tile touches
    only its own squares of V and M, so each worker can have its own, for just one tile. Strides
    count elements.
    """

    side: int
    batch: Size
    height: Size
    width: Size
    channels: int
    outputs: int

    @property
    def planes(self) -> int:
        return (self.side + 2) ** 2

    @property
    def down(self) -> Size:
        return dims.ceil_div(self.height, self.side)

    @property
    def across(self) -> Size:
        return dims.ceil_div(self.width, self.side)

    @property
    def squares(self) -> Size:
        return self.batch * self.down * self.across

    @property
    def v_stride(self) -> int:
        """The elements of V for each square."""
        return _odd_lines(self.planes * _whole_lines(self.channels))

    @property
    def m_stride(self) -> int:
        """The elements of M for each square."""
        return _odd_lines(self.planes * _whole_lines(self.outputs))

    @property
    def u_stride(self) -> int:
        """The elements of U for each plane."""
        return _odd_lines(gemm.packed_size(self.channels, self.outputs, FLOAT32))

    def weight_call(self, w: Any, strides: Sequence[int], u: Any) -> Call:
        """Fill U from `w[output, channel, y, x]`, over tiles of channels by whole panels."""
        output_stride, channel_stride, y_stride, x_stride = map(int, strides)
        taps = np.add.outer(np.arange(3) * y_stride, np.arange(3) * x_stride).ravel()
        order = np.argsort(taps)  # taps that are read in the order of memory need no gathering
        outputs = np.arange(self.outputs) * output_stride
        tables = taps[order], order * gemm.panel_width(FLOAT32), outputs
        sizes = self.side, self.channels, self.outputs, channel_stride, self.u_stride
        return Call(kernel(winograd_weights), [*sizes, w, u, *tables])

    def input_call(
        self, x: Any, size: Shape, strides: Sequence[Size], pads: Shape, v: Any, scale: Size
    ) -> Call:
        """Fill V from images of `size` (height, width), with `strides` (image, y, x) and `pads`
        (top, left). Everything outside the images counts as zero."""
        layout = self.v_stride, _whole_lines(self.channels), self.channels
        sizes = scale, self.side, self.down, self.across, *size, *strides, *layout, *pads
        return Call(kernel(winograd_input), [*sizes, x, v, Nest(((self.channels, 0),))])

    def product_call(self, v: Any, u: Any, m: Any, scale: Size) -> Call:
        v_rows, m_rows = (Nest(((self.squares, step),)) for step in (self.v_stride, self.m_stride))
        a = gemm.Matrix(v, Nest(), _whole_lines(self.channels), v_rows, Nest(((self.channels, 1),)))
        b = gemm.PackedMatrix(u, Nest(), self.u_stride, self.outputs)
        c = gemm.Destination(m, Nest(), _whole_lines(self.outputs), m_rows)
        return gemm.call(FLOAT32, a, b, c, scratch=0, planes=self.planes, scale=scale)

    def output_call(self, m: Any, y: Any, strides: Sequence[int], scale: Size) -> Call:
        """Fill y, with `strides` (image, y, x), and raise the flag if any of it is not finite:
        the transforms spread an infinity or a NaN to outputs that it does not belong to."""
        layout = self.m_stride, _whole_lines(self.outputs), self.outputs
        sizes = self.side, self.down, self.across, self.height, self.width, *strides, *layout
        return Call(kernel(winograd_output), [scale, *sizes, m, y])

    def blocking(self, threads: int) -> tuple[int, int]:
        """The squares, in whole rows, and the outputs of a tile."""
        return min(self._tilings(threads), key=lambda tile: self._time(tile, threads))

    def cost(self, threads: int, constant: bool) -> float:
        """The time taken, in multiply-adds."""
        weights = 0 if constant else _WEIGHT_COST * self.planes * self.channels * self.outputs
        return self._time(self.blocking(threads), threads) + weights / threads

    def _tilings(self, threads: int) -> Iterator[tuple[int, int]]:
        panel = gemm.panel_width(FLOAT32)
        widths = {
            math.ceil(self.outputs / (panel * cuts)) * panel for cuts in range(1, threads + 1)
        }
        for rows in range(1, min(self.batch * self.down, math.ceil(128 / self.across)) + 1):
            yield from ((rows * self.across, columns) for columns in sorted(widths))

    def _time(self, tile: tuple[int, int], threads: int) -> float:
        squares, columns = tile[0], min(tile[1], _whole_lines(self.outputs))
        weights = self.planes * self.channels * columns
        transformed = self.planes * squares * (_whole_lines(self.channels) + columns)
        spills = transformed * FLOAT32.itemsize > _CACHE_BYTES
        streams = weights * FLOAT32.itemsize > _CACHE_BYTES
        product = weights * (squares + (_STREAM_COST if streams else _READ_COST))
        work = product + transformed * (_TRANSFORM_COST + _SPILL_COST * spills)
        tiles = math.ceil(self.squares / squares) * math.ceil(self.outputs / columns)
        return work * math.ceil(tiles / threads)


@functools.lru_cache(maxsize=1024)
def choose(
    batch: int, height: int, width: int, channels: int, outputs: int, threads: int, constant: bool
) -> Winograd | None:
    """The quickest way to an output of this size, or None if that is direct convolution.

    Weights that are not `constant` have to be transformed on every run.
    """
    if 0 in (batch, height, width, channels, outputs):
        return None
    reading = _READ_COST if constant else _WEIGHT_COST
    direct = 9 * channels * _whole_lines(outputs) * (batch * height * width + reading) / threads
    candidates = [Winograd(side, batch, height, width, channels, outputs) for side in SIDES]
    best = min(candidates, key=lambda candidate: candidate.cost(threads, constant))
    return best if best.cost(threads, constant) < 0.9 * direct else None


def _whole_lines(size: int) -> int:
    return math.ceil(size / _LINE) * _LINE


def _odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines visits all of a cache's sets."""
    return _whole_lines(size) | _LINE


# The transforms along one axis, for the points 0, 1, -1, (2, -2) and infinity.


def _from_input(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even_1, odd_1 = fma(-4, d[2], d[4]), fma(-4, d[1], d[3])
    even_2, odd_2 = d[4] - d[2], d[3] - d[1]
    first, last = fma(4, d[0] - d[2], even_2), fma(-4, odd_2, d[5] - d[3])
    at_1 = even_1 + odd_1, even_1 - odd_1
    at_2 = fma(2, odd_2, even_2), fma(-2, odd_2, even_2)
    return [first, *at_1, *at_2, last]


def _from_filter(side: int, g: Sequence[Value]) -> list[Value]:
    ends = g[0] + g[2]
    if side == 2:
        return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]
    at_1 = (ends + g[1]) * (-1 / 6), (ends - g[1]) * (-1 / 6)
    even = fma(4, g[2], g[0]) * (1 / 24)
    return [g[0] * 0.25, *at_1, fma(1 / 12, g[1], even), fma(-1 / 12, g[1], even), g[2]]


def _to_output(m: Sequence[Value]) -> list[Value]:
    even_1, odd_1 = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even_1, odd_1 - m[3]]
    even_2, odd_2 = m[3] + m[4], m[3] - m[4]
    first, last = m[0] + even_1 + even_2, fma(8, odd_2, odd_1) + m[5]
    return [first, fma(2, odd_2, odd_1), fma(4, even_2, even_1), last]


def _both_axes(
    transform: Callable[[Sequence[Value]], list[Value]], size: int, read: Callable[[int], Value]
) -> Iterator[Value]:
    """Transform a square of `size`. Both it and the result are numbered row by row."""
    columns = [transform([read(y * size + x) for y in range(size)]) for x in range(size)]
    for row in zip(*columns):
        yield from transform(row)


def _each_side(k: Kernel, chosen: Value) -> Iterator[int]:
    """Write the body of the `for` for both sides, to run for the chosen one."""
    for side in SIDES:
        with k.when(chosen == side):
            yield side


def _corner(square: Value, side: int, down: Value, across: Value) -> tuple[Value, Value, Value]:
    """The image, y and x of a square's first output."""
    row = square // across
    return row // down, row % down * side, square % across * side


def winograd_input(k: Kernel) -> None:
    scale, chosen, down, across, height, width, image_stride, y_stride, x_stride = k.integers(9)
    square_stride, plane_stride, channels, top, left = k.integers(5)
    source, target, zeros = k.pointer(FLOAT32), k.pointer(FLOAT32), k.pointer(FLOAT32)
    lanes, pixels = cpu.lanes(FLOAT32), k.array(np.int64, 36)

    def transform(size: int, square: Value, c: Value, mask: Value | None) -> None:
        def read(i: int) -> Value:
            return (Pointer.at(pixels[i], FLOAT32) + c).load(lanes, mask)

        at = target + square * square_stride + c
        for vector in _both_axes(_from_input, size, read):
            at.store(vector)
            at += plane_stride

    for side in _each_side(k, chosen):
        size = side + 2
        for square in k.range(k.band_start * scale, k.band_stop * scale):
            image, first_y, first_x = _corner(square, side, down, across)
            x = first_x - left + k.iota(size)
            for i in k.range(size):
                y = first_y - top + i
                row = (source + image * image_stride + y * y_stride).address
                inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                addresses = row + x * x_stride * FLOAT32.itemsize
                (pixels + i * size).store(where(inside, addresses, zeros.address))
            for c in k.range(0, channels, lanes):
                for mask in k.masks(channels - c, lanes):
                    transform(size, square, c, mask)


def winograd_output(k: Kernel) -> None:
    scale, chosen, down, across, height, width, image_stride, y_stride, x_stride = k.integers(9)
    square_stride, plane_stride, outputs = k.integers(3)
    source, target = k.pointer(FLOAT32), k.pointer(FLOAT32)
    lanes, stop = cpu.lanes(FLOAT32), minimum(k.column_stop, outputs)
    probe = k.variable(0, FLOAT32, lanes)  # stays 0 until it meets a value that is not finite

    def transform(size: int, at: Pointer, pixels: list[Pointer], j: Value) -> None:
        planes = _both_axes(_to_output, size, lambda i: (at + i * plane_stride + j).load(lanes))
        results = list(planes)
        probe.value += where(k.first(stop - j, lanes), sum(results[1:], results[0]) * 0, 0)
        for mask in k.masks(stop - j, lanes):
            # Pixels past the edge land on real ones, which are written after them.
            for pixel, result in zip(pixels[::-1], results[::-1]):
                (pixel + j).store(result, mask)

    for side in _each_side(k, chosen):
        for square in k.range(k.band_start * scale, k.band_stop * scale):
            image, y, x = _corner(square, side, down, across)
            rows = [minimum(y + i, height - 1) * y_stride for i in range(side)]
            columns = [minimum(x + i, width - 1) * x_stride for i in range(side)]
            origin = target + image * image_stride
            pixels = [origin + row + column for row in rows for column in columns]
            for j in k.range(k.column_start, stop, lanes):
                transform(side + 2, source + square * square_stride, pixels, j)
    with k.when((probe.value != 0).any()):
        k.flag_not_finite()


def winograd_weights(k: Kernel) -> None:
    chosen, channels, outputs, channel_stride, plane_stride = k.integers(5)
    source, target = k.pointer(FLOAT32), k.pointer(FLOAT32)
    source_tap, tap_row, source_output = k.table(), k.table(), k.table()
    lanes, width = cpu.lanes(FLOAT32), gemm.panel_width(FLOAT32)
    taps, nine, copy = k.array(FLOAT32, 9 * width), k.constant(9), k.function(copy_block)

    @k.function  # inside the loops, its many addresses take LLVM ten times as long to compile
    def transform(
        side: int, filters: Pointer, at: Pointer, step: Value, mask: Value | None
    ) -> None:
        along_axis = functools.partial(_from_filter, side)
        for vector in _both_axes(along_axis, 3, lambda i: (filters + i * width).load(lanes)):
            (at + 2 * width).prefetch(level=2, write=True)
            at.store(vector, mask)
            at += step

    for panel in k.range(k.column_start, minimum(k.column_stop, outputs), width):
        columns = minimum(outputs - panel, width)
        for c in k.range(k.band_start, k.band_stop):
            filters, row = source + c * channel_stride, target + panel * channels + c * columns
            copy(k, taps, tap_row, filters, source_tap, source_output + panel, nine, columns, True)
            for side in _each_side(k, chosen):
                for j in k.range(0, columns, lanes):
                    for mask in k.masks(columns - j, lanes):
                        transform(side, taps + j, row + j, plane_stride, mask)


def compile_kernels() -> None:
    for write in (winograd_input, winograd_output, winograd_weights):
        kernel(write)
