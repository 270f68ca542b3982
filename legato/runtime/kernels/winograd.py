"""3x3 convolution of stride 1 by Winograd's minimal filtering, in float32 and channels-last.

The output is cut into squares of side 2 or 4. The patch of input under each square, and each
filter, is transformed into 16 or 36 planes; each plane is one matrix product over the channels;
and the products are transformed back. That takes 4 or 2.25 multiplications an output instead of 9.

    x ─▶ V[square][plane][channel] ─┐
                                    ├─▶ M[square][plane][output] ─▶ y
    w ─▶ U[plane], a packed B ──────┘

The transforms mix all pixels of a patch, and rely on their cancelling. A NaN, or a fill value such
as 1e20, would so reach outputs whose windows do not hold it. Such squares are computed again,
directly.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from legato.ir import DType, dims
from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import (
    Call,
    Data,
    Integer,
    Kernel,
    Nest,
    Pointer,
    Value,
    cpu,
    fma,
    kernel,
    maximum,
    minimum,
    where,
)
from legato.runtime.kernels import gemm
from legato.runtime.kernels.transpose import copy_block
from legato.runtime.sizes import Size

SIDES = (2, 4)
LINE = cpu.CACHE_LINE // FLOAT32.itemsize
_LARGEST = 6  # side of a patch
# A pixel drowns a window if it is so many times as large as all in there, and as 1.
DROWNING = 2.0**10

# Costs, in multiply-adds for each element.
_READ_COST = 2  # to read a weight from the cache
_STREAM_COST = 9  # to bring one from memory, with only a few squares to hide the wait
_TRANSFORM_COST = 14  # of V or M, while they fit in the cache
_SPILL_COST = 4  # more, when they do not
_WEIGHT_COST = 30  # of U
_CACHE_BYTES = 640 << 10


class Images(NamedTuple):
    """Channels-last. The first window begins `top` rows and `left` columns before them."""

    data: Data
    height: Integer
    width: Integer
    image_stride: Integer
    y_stride: Integer
    x_stride: Integer
    top: Integer = 0
    left: Integer = 0


class Filters(NamedTuple):
    data: Data
    output_stride: Integer
    channel_stride: Integer
    y_stride: Integer
    x_stride: Integer


class Winograd(NamedTuple):
    """A convolution whose output is `(batch, height, width, outputs)`, by squares of one `side`.

    The input, product, output and mending calls go in one step, over tiles whose bands, times
    `scale`, are the squares in the order (image, down, across) and whose columns are outputs. A
    tile touches only its own squares of V and M, so each worker can have its own, for just one
    tile. Strides count elements.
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
        """The elements of V for each square. Its last line sums the squares of the patch."""
        return odd_lines(self.planes * whole_lines(self.channels) + LINE)

    @property
    def m_stride(self) -> int:
        """The elements of M for each square. Its last line is 0 if the outputs are finite."""
        return odd_lines(self.planes * whole_lines(self.outputs) + LINE)

    @property
    def u_stride(self) -> int:
        """The elements of U for each plane."""
        return odd_lines(gemm.packed_size(self.channels, self.outputs, FLOAT32))

    def weight_call(self, w: Filters, u: Any) -> Call:
        """Fill U, over tiles of channels by whole panels."""
        output_stride, channel_stride, y_stride, x_stride = map(int, w[1:])
        taps = np.add.outer(np.arange(3) * y_stride, np.arange(3) * x_stride).ravel()
        order = np.argsort(taps)  # taps that are read in the order of memory need no gathering
        outputs = np.arange(self.outputs) * output_stride
        tables = taps[order], order * gemm.panel_width(FLOAT32), outputs
        sizes = self.side, self.channels, self.outputs, channel_stride, self.u_stride
        return Call(kernel(winograd_weights), [*sizes, w.data, u, *tables])

    def input_call(self, x: Images, v: Any, scale: Size) -> Call:
        """Fill V. Everything outside the images counts as zero."""
        layout = self.v_stride, whole_lines(self.channels), self.channels
        sizes = scale, self.side, self.down, self.across, *layout
        return Call(kernel(winograd_input), [*sizes, x, v, Nest(((self.channels, 0),))])

    def product_call(self, v: Any, u: Any, m: Any, scale: Size, element: DType = FLOAT32) -> Call:
        v_rows, m_rows = (Nest(((self.squares, step),)) for step in (self.v_stride, self.m_stride))
        a = gemm.Matrix(v, Nest(), whole_lines(self.channels), v_rows, Nest(((self.channels, 1),)))
        b = gemm.PackedMatrix(u, Nest(), self.u_stride, self.outputs)
        c = gemm.Destination(m, Nest(), whole_lines(self.outputs), m_rows)
        return gemm.call(element, a, b, c, scratch=0, planes=self.planes, scale=scale)

    def output_call(self, m: Any, y: Images, scale: Size) -> Call:
        layout = self.m_stride, whole_lines(self.outputs), self.outputs
        sizes = scale, self.side, self.down, self.across, *layout
        return Call(kernel(winograd_output), [*sizes, m, y])

    def mending_call(self, x: Images, w: Filters, y: Images, v: Any, m: Any, scale: Size) -> Call:
        """Compute directly those squares of y in which the transforms may have spread a value."""
        sizes = self.side, self.down, self.across, self.channels, self.outputs
        scratch = v, self.v_stride, m, self.m_stride, Nest(((self.channels, 0),))
        return Call(kernel(winograd_mending), [scale, *sizes, x, w, y, *scratch])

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
        squares, columns = tile[0], min(tile[1], whole_lines(self.outputs))
        weights = self.planes * self.channels * columns
        transformed = self.planes * squares * (whole_lines(self.channels) + columns)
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
    direct = 9 * channels * whole_lines(outputs) * (batch * height * width + reading) / threads
    candidates = [Winograd(side, batch, height, width, channels, outputs) for side in SIDES]
    best = min(candidates, key=lambda candidate: candidate.cost(threads, constant))
    return best if best.cost(threads, constant) < 0.9 * direct else None


def whole_lines(size: int) -> int:
    return math.ceil(size / LINE) * LINE


def odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines visits all of a cache's sets."""
    return whole_lines(size) | LINE


# The transforms along one axis, for the points 0, 1, -1, (2, -2) and infinity.


def from_input(d: Sequence[Value]) -> list[Value]:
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


def to_output(m: Sequence[Value]) -> list[Value]:
    even_1, odd_1 = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even_1, odd_1 - m[3]]
    even_2, odd_2 = m[3] + m[4], m[3] - m[4]
    first, last = m[0] + even_1 + even_2, fma(8, odd_2, odd_1) + m[5]
    return [first, fma(2, odd_2, odd_1), fma(4, even_2, even_1), last]


def both_axes(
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


Corner = tuple[Value, Value, Value]


def corner_of(square: Value, side: int | Value, down: Value, across: Value) -> Corner:
    """The image, y and x of a square's first output."""
    row = square // across
    return row // down, row % down * side, square % across * side


def patch(k: Kernel, source: Images, corner: Corner, size: int, zeros: Pointer) -> Pointer:
    """The addresses of the pixels under a square, row by row."""
    (image, first_y, first_x), pixels = corner, k.array(np.int64, size * size)
    x = first_x - source.left + k.iota(size)
    for i in k.range(size):
        y = first_y - source.top + i
        row = (source.data + image * source.image_stride + y * source.y_stride).address
        inside = (y >= 0) & (y < source.height) & (x >= 0) & (x < source.width)
        addresses = row + x * source.x_stride * source.data.dtype.itemsize
        (pixels + i * size).store(where(inside, addresses, zeros.address))
    return pixels


def winograd_input(k: Kernel) -> None:
    scale, chosen, down, across, square_stride, plane_stride, channels = k.integers(7)
    source, target, zeros = k.record(Images, FLOAT32), k.pointer(FLOAT32), k.pointer(FLOAT32)
    lanes = cpu.lanes(FLOAT32)

    def transform(size: int, pixels: Pointer, at: Pointer, c: Value, mask: Value | None) -> Value:
        """Returns the sum of the squares of what it read."""
        energies = [k.constant(0, FLOAT32, lanes)] * 2  # two, so that neither waits for itself

        def read(i: int) -> Value:
            pixel = (Pointer.at(pixels[i], FLOAT32) + c).load(lanes, mask)
            energies[:] = energies[1], fma(pixel, pixel, energies[0])
            return pixel

        for vector in both_axes(from_input, size, read):
            at.store(vector)
            at += plane_stride
        return energies[0] + energies[1]

    for side in _each_side(k, chosen):
        for square in k.range(k.band_start * scale, k.band_stop * scale):
            pixels = patch(k, source, corner_of(square, side, down, across), side + 2, zeros)
            planes, energy = target + square * square_stride, k.variable(0, FLOAT32, lanes)
            for c in k.range(0, channels, lanes):
                for mask in k.masks(channels - c, lanes):
                    energy.value += transform(side + 2, pixels, planes + c, c, mask)
            (planes + (square_stride - LINE)).store(energy.value)


def winograd_output(k: Kernel) -> None:
    scale, chosen, down, across, square_stride, plane_stride, outputs = k.integers(7)
    source, target = k.pointer(FLOAT32), k.record(Images, FLOAT32)
    lanes, stop = cpu.lanes(FLOAT32), minimum(k.column_stop, outputs)

    def transform(size: int, at: Pointer, pixels: list[Pointer], j: Value) -> Value:
        """Returns NaN where a result is not finite, and else 0."""
        planes = both_axes(to_output, size, lambda i: (at + i * plane_stride + j).load(lanes))
        results = list(planes)
        probe = where(k.first(stop - j, lanes), sum(results[1:], results[0]) * 0, 0)
        for mask in k.masks(stop - j, lanes):
            # Pixels past the edge land on real ones, which are written after them.
            for pixel, result in zip(pixels[::-1], results[::-1]):
                (pixel + j).store(result, mask)
        return probe

    for side in _each_side(k, chosen):
        for square in k.range(k.band_start * scale, k.band_stop * scale):
            image, y, x = corner_of(square, side, down, across)
            rows = [minimum(y + i, target.height - 1) * target.y_stride for i in range(side)]
            columns = [minimum(x + i, target.width - 1) * target.x_stride for i in range(side)]
            origin = target.data + image * target.image_stride
            pixels = [origin + row + column for row in rows for column in columns]
            planes, probe = source + square * square_stride, k.variable(0, FLOAT32, lanes)
            for j in k.range(k.column_start, stop, lanes):
                probe.value += transform(side + 2, planes, pixels, j)
            (planes + (square_stride - LINE)).store(probe.value)


def winograd_mending(k: Kernel) -> None:
    scale, side, down, across, channels, outputs = k.integers(6)
    source, filters = k.record(Images, FLOAT32), k.record(Filters, FLOAT32)
    target = k.record(Images, FLOAT32)
    v, v_stride, m, m_stride = k.pointer(FLOAT32), k.integer(), k.pointer(FLOAT32), k.integer()
    zeros, lanes = k.pointer(FLOAT32), cpu.lanes(FLOAT32)
    for square in k.range(k.band_start * scale, k.band_stop * scale):
        energy = (v + (square + 1) * v_stride + -LINE).load(lanes)
        is_spoiled = ((m + (square + 1) * m_stride + -LINE).load(lanes) != 0).any()
        with k.when(is_spoiled | (energy > DROWNING**2).any()):
            corner = image, y, x = corner_of(square, side, down, across)
            pixels = patch(k, source, corner, _LARGEST, zeros)
            rows, columns = minimum(target.height - y, side), minimum(target.width - x, side)
            with k.when(is_spoiled | _drowns(k, pixels, channels, side + 2, rows, columns)):
                first = target.data + image * target.image_stride
                for output in k.range(k.column_start, minimum(k.column_stop, outputs)):
                    sums = _direct_sums(k, pixels, filters, output, channels)
                    for i in k.range(rows):
                        for j in k.range(columns):
                            at = (y + i) * target.y_stride + (x + j) * target.x_stride
                            first[at + output] = sums[i * max(SIDES) + j]


def _drowns(
    k: Kernel, pixels: Pointer, channels: Value, size: Value, rows: Value, columns: Value
) -> Value:
    """Whether a pixel of a patch drowns one of its first `rows` by `columns` windows."""
    lanes, magnitudes = cpu.lanes(FLOAT32), k.array(FLOAT32, _LARGEST**2)
    loudest, quietest = k.variable(0, FLOAT32), k.variable(math.inf, FLOAT32)
    for i in k.range(size):
        for at in k.range(i * _LARGEST, i * _LARGEST + size):
            pixel, largest = Pointer.at(pixels[at], FLOAT32), k.variable(1, FLOAT32, lanes)
            for c in k.range(0, channels, lanes):
                part = (pixel + c).load(lanes, k.first(channels - c, lanes))
                largest.value = maximum(largest.value, abs(part))
            magnitudes[at] = largest.value.reduce(maximum)
            loudest.value = maximum(loudest.value, magnitudes[at])
    for i in k.range(rows):
        for at in k.range(i * _LARGEST, i * _LARGEST + columns):
            window = (magnitudes[at + y * _LARGEST + x] for y in range(3) for x in range(3))
            quietest.value = minimum(quietest.value, functools.reduce(maximum, window))
    return loudest.value > DROWNING * quietest.value


def _direct_sums(k: Kernel, pixels: Pointer, w: Filters, output: Value, channels: Value) -> Pointer:
    """One output channel of a square of the largest side, row by row."""
    lanes, side = cpu.lanes(FLOAT32), max(SIDES)
    sums, results = k.sums(side, side, FLOAT32), k.array(FLOAT32, side * side)
    places = list(itertools.product(range(side), repeat=2))
    for tap in k.range(9):
        y, x = tap // 3, tap % 3
        weights = w.data + output * w.output_stride + y * w.y_stride + x * w.x_stride
        for c in k.range(0, channels, lanes):
            mask = k.first(channels - c, lanes)
            weight = weights.gather((c + k.iota(lanes)) * w.channel_stride, mask)
            for i, j in places:
                pixel = Pointer.at(pixels[(y + i) * _LARGEST + x + j], FLOAT32) + c
                sums[i][j].value = fma(pixel.load(lanes, mask), weight, sums[i][j].value)
    for i, j in places:
        results[i * side + j] = sums[i][j].value.reduce(operator.add)
    return results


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
        for vector in both_axes(along_axis, 3, lambda i: (filters + i * width).load(lanes)):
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
    for write in (winograd_input, winograd_output, winograd_mending, winograd_weights):
        kernel(write)
