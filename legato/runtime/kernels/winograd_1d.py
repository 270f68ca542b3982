"""Convolution of stride 1 along one axis by Winograd's minimal filtering, in float32.

A *segment* is 4 outputs, a dilation apart. A filter is cut into *pieces* of 3, 4 or 5 taps. Each
piece, and the positions under it, is transformed into 6, 7 or 8 planes; each plane is one matrix
product over the pieces and channels; and the products are transformed back. That takes 1.5, 1.75 or
2 multiplications an output instead of 3, 4 or 5.

    x ─▶ V[segment][plane][piece][channel] ─┐
                                            ├─▶ M[segment][plane][column of a panel] ─▶ y
    w ─▶ U[plane], a packed B ──────────────┘

As in `winograd.py`, a segment in which the transforms would spread a value is computed directly.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from legato.ir.dtypes import FLOAT32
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
    fma,
    kernel,
    maximum,
    minimum,
    where,
)
from legato.runtime.kernels import gemm
from legato.runtime.kernels.microkernel import CornerOfC, Left, Panel, multiply_panel
from legato.runtime.kernels.winograd import DROWNING, LINE, odd_lines, whole_lines

SIDE = 4  # outputs in a segment
SEGMENTS = 48  # that are transformed and multiplied together
_CACHED = 2**16  # elements of a U that stays in L2
# By the taps of a piece, the points at which it is evaluated, besides infinity. Of all multiples of
# 1/8 they round least: from 1.3 to 2 times as much as the direct sums.
_POINTS = {
    3: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    4: (1 / 4, -1 / 4, 7 / 8, -7 / 8, 7 / 4, -7 / 4),
    5: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
}


class Signals(NamedTuple):
    """Channel `c` at position `t` of signal `s` is `data[s * signal_stride + t * stride + c]`."""

    data: Data
    signal_stride: Integer
    stride: Integer
    length: Integer
    before: Integer  # the zeros with which the first window begins
    dilation: Integer


class Filters(NamedTuple):
    data: Data
    output_stride: Integer
    channel_stride: Integer
    tap_stride: Integer


class Result(NamedTuple):
    """Dense, by signal, position and output."""

    data: Data
    length: Integer


class _Arguments(NamedTuple):
    scale: Integer
    taps: Integer
    piece: Integer
    channels: Integer
    outputs: Integer
    x: Signals
    zeros: Data
    w: Filters
    u: Data
    u_stride: Integer  # of a plane
    y: Result
    v: Data
    v_rows: Offsets
    v_depth: Offsets
    m_rows: Offsets  # counted from V


class Winograd1d(NamedTuple):
    taps: int
    channels: int
    outputs: int

    @property
    def piece(self) -> int:
        """The taps of a piece that need the fewest multiplications."""
        return min(_POINTS, key=lambda piece: math.ceil(self.taps / piece) * (piece + SIDE - 1))

    @property
    def pieces(self) -> int:
        return math.ceil(self.taps / self.piece)

    @property
    def planes(self) -> int:
        return self.piece + SIDE - 1

    @property
    def scratch_size(self) -> int:
        return SEGMENTS * (self._v_stride + self._m_stride)

    @property
    def _v_stride(self) -> int:
        return odd_lines(self.planes * self.pieces * whole_lines(self.channels))

    @property
    def _m_stride(self) -> int:
        return odd_lines(self.planes * gemm.panel_width(FLOAT32))

    def transformed(self, w: np.ndarray) -> np.ndarray:
        """U, of filters that are (output, channel, tap)."""
        taps = np.zeros((self.pieces * self.piece, self.channels, self.outputs), FLOAT32)
        taps[: self.taps] = w.T
        by_tap = taps.reshape(self.pieces, self.piece, -1).swapaxes(0, 1).reshape(self.piece, -1)
        planes = np.einsum("pt,tn->pn", _of_filter(self.piece).astype(FLOAT32), by_tap)
        return gemm.pack(planes.reshape(self.planes, -1, self.outputs))

    def call(self, x: Signals, w: Filters, u: Any, y: Result, scratch: Any, scale: Any) -> Call:
        """A tile's bands, times `scale`, are rows of y, and its columns are whole panels."""
        depth = (self.pieces, whole_lines(self.channels)), (self.channels, 1)
        segments = np.arange(SEGMENTS)
        arguments = _Arguments(
            scale, self.taps, self.piece, self.channels, self.outputs, x,
            zeros=Nest(((self.channels, 0),)), w=w, u=u,
            u_stride=gemm.packed_size(self.pieces * self.channels, self.outputs, FLOAT32), y=y,
            v=scratch, v_rows=segments * self._v_stride, v_depth=Nest(depth),
            m_rows=SEGMENTS * self._v_stride + segments * self._m_stride,
        )  # fmt: skip
        return Call(kernel(winograd_1d), [arguments])


# The three transforms as matrices. Those of the input and the output are exact in float32.


def _powers(piece: int, count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS[piece], count, increasing=True), np.eye(count)[-1]])


def _of_input(piece: int) -> np.ndarray:
    """Each row holds the polynomial that is zero at the other points."""
    points = _POINTS[piece]
    rows = [[*np.poly(np.delete(points, i))[::-1], 0] for i in range(len(points))]
    return np.array([*rows, np.poly(points)[::-1]])


def _of_filter(piece: int) -> np.ndarray:
    points = _POINTS[piece]
    at_own = [np.prod(point - np.delete(points, i)) for i, point in enumerate(points)]
    return _powers(piece, piece) / np.array([*at_own, 1])[:, None]


def _to_output(piece: int) -> np.ndarray:
    return _powers(piece, SIDE).T


def _times(matrix: np.ndarray, vectors: Sequence[Value]) -> Iterator[Value]:
    for row in matrix.tolist():
        terms = [(factor, vector) for factor, vector in zip(row, vectors) if factor != 0]
        (factor, vector), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = vector * factor
        for factor, vector in rest:
            total = fma(vector, factor, total)
        yield total


class _Segment(NamedTuple):
    x: Pointer  # its signal
    start: Value  # the position of its first window's first tap
    y: Pointer  # its first output
    outputs: Value  # fewer than `SIDE` where its signal or its tile ends


class _Convolver:
    def __init__(self, k: Kernel) -> None:
        self.k, self.args = k, k.record(_Arguments, FLOAT32)
        args, self.lanes, self.width = self.args, cpu.lanes(FLOAT32), gemm.panel_width(FLOAT32)
        self.pieces = (args.taps + args.piece - 1) // args.piece
        self.piece_stride = (args.channels + LINE - 1) & -LINE
        self.planes, self.plane_stride = args.piece + SIDE - 1, self.pieces * self.piece_stride
        self.depth = self.pieces * args.channels
        self.row_stop = k.band_stop * args.scale
        self.column_stop = minimum(k.column_stop, args.outputs)
        self.gap = args.x.dilation * args.outputs  # between a segment's outputs
        self.listed = k.array(np.int64, SEGMENTS * len(_Segment._fields))
        self.energies = k.array(FLOAT32, SEGMENTS * self.lanes)  # sums of the inputs' squares

    def write(self) -> None:
        k = self.k
        for count in self._groups():
            for piece in self._each_piece():
                for index in k.range(count):
                    self._transform_input(piece, index)
            for j in k.range(k.column_start, self.column_stop, self.width):
                columns = minimum(self.column_stop - j, self.width)
                self._multiply(count, j, columns)
                for piece in self._each_piece():
                    for index in k.range(count):
                        self._transform_output(piece, index, j, columns)
            for index in k.range(count):
                self._mend(index)

    def _each_piece(self) -> Iterator[int]:
        for piece in _POINTS:
            with self.k.when(self.args.piece == piece):
                yield piece

    def _groups(self) -> Iterator[Value]:
        """Lists the tile's segments, `SEGMENTS` at a time, and gives their count."""
        k, (x, y) = self.k, (self.args.x, self.args.y)
        row, phase = k.variable(k.band_start * self.args.scale), k.variable(0)
        with k.loop(lambda: row.value < self.row_stop):
            count = k.variable(0)
            with k.loop(lambda: (row.value < self.row_stop) & (count.value < SEGMENTS)):
                first, signal = row.value + phase.value, row.value // y.length
                end = minimum((signal + 1) * y.length, self.row_stop)
                entry = self.listed + count.value * len(_Segment._fields)
                entry[0] = signal * x.signal_stride
                entry[1] = first - signal * y.length - x.before
                entry[2] = first * self.args.outputs
                entry[3] = minimum((end - first + x.dilation - 1) // x.dilation, SIDE)
                count.value += 1
                phase.value += 1
                with k.when((phase.value == x.dilation) | (first + 1 == end)):
                    row.value, phase.value = minimum(row.value + SIDE * x.dilation, end), 0
            yield count.value

    def _segment(self, index: Value) -> _Segment:
        entry = self.listed + index * len(_Segment._fields)
        return _Segment(
            self.args.x.data + entry[0], entry[1], self.args.y.data + entry[2], entry[3]
        )

    def _position(self, segment: _Segment, i: Value) -> Pointer:
        """The channels that are `i` taps into a segment, or zeros if no window reads any there."""
        x = self.args.x
        t = segment.start + i * x.dilation
        is_read = (t >= 0) & (t < x.length) & (i < self.args.taps + segment.outputs - 1)
        address = where(is_read, (segment.x + t * x.stride).address, self.args.zeros.address)
        return Pointer.at(address, FLOAT32)

    def _transform_input(self, piece: int, index: Value) -> None:
        k, args, lanes, segment = self.k, self.args, self.lanes, self._segment(index)
        matrix, energy = _of_input(piece), k.variable(0, FLOAT32, lanes)
        for number in k.range(self.pieces):
            sources = [self._position(segment, number * piece + i) for i in range(len(matrix))]
            target = args.v + (args.v_rows[index] + number * self.piece_stride)
            for c in k.range(0, args.channels, lanes):
                for mask in k.masks(args.channels - c, lanes):
                    inputs = [(source + c).load(lanes, mask) for source in sources]
                    energy.value += functools.reduce(_add_square, inputs[1:], inputs[0] * inputs[0])
                    for plane, vector in enumerate(_times(matrix, inputs)):
                        (target + (plane * self.plane_stride + c)).store(vector)
        (self.energies + index * lanes).store(energy.value)

    def _multiply(self, count: Value, j: Value, columns: Value) -> None:
        k, args = self.k, self.args
        null, adds = Pointer.at(k.constant(0), FLOAT32), k.constant(False, bool)
        for plane in k.range(self.planes):
            a = Left(args.v + plane * self.plane_stride, args.v_rows, args.v_depth)
            b = Panel(self._panel(plane, j), columns, columns, self.depth)
            c = CornerOfC(args.v + plane * self.width, args.m_rows, adds, null, j)
            ahead = self._upcoming(plane, j, columns)
            k.function(multiply_panel)(k, FLOAT32.name, a, b, c, count, *ahead)

    def _panel(self, plane: Value, j: Value) -> Pointer:
        return self.args.u + (plane * self.args.u_stride + j * self.depth)

    def _upcoming(self, plane: Value, j: Value, columns: Value) -> tuple[Pointer, Value]:
        """The memory that is best fetched during a plane's product, and its length.

        That is the next panel of U. If all of U stays in the cache, the first three planes fetch
        this group's y instead, and the others the next group's x.
        """
        args, first = self.args, self._segment(self.k.constant(0))
        next_j = where(j + self.width < self.column_stop, j + self.width, self.k.column_start)
        u = self._panel((plane + 1) % self.planes, where(plane + 1 < self.planes, j, next_j))
        rows = SIDE * SEGMENTS // 3
        y = first.y + plane * rows * args.outputs
        reach = first.start + (args.taps - 1) * args.x.dilation
        x = first.x + (reach + plane * rows) * args.x.stride
        is_cached, is_y = self.planes * args.u_stride <= _CACHED, plane < 3
        address = where(is_cached, where(is_y, y.address, x.address), u.address)
        length = rows * where(is_y, args.outputs, args.x.stride)
        return Pointer.at(address, FLOAT32), where(is_cached, length, self.depth * columns)

    def _transform_output(self, piece: int, index: Value, j: Value, columns: Value) -> None:
        k, lanes, segment, matrix = self.k, self.lanes, self._segment(index), _to_output(piece)
        source = self.args.v + self.args.m_rows[index]
        # Outputs that the segment lacks land on its last, which is written after them.
        targets = [
            segment.y + (minimum(segment.outputs - 1, i) * self.gap + j) for i in range(SIDE)
        ]
        for c in k.range(0, columns, lanes):
            planes = [(source + (i * self.width + c)).load(lanes) for i in range(matrix.shape[1])]
            results = list(_times(matrix, planes))
            for mask in k.masks(columns - c, lanes):
                for target, result in zip(targets[::-1], results[::-1]):
                    (target + c).store(result, mask)

    def _mend(self, index: Value) -> None:
        k, energy = self.k, (self.energies + index * self.lanes).load(self.lanes)
        with k.when((~(energy <= DROWNING**2)).any()):
            segment = self._segment(index)
            with k.when((~(energy < math.inf)).any() | self._drowns(segment)):
                for i in k.range(segment.outputs):
                    for j in k.range(k.column_start, self.column_stop):
                        segment.y[i * self.gap + j] = self._direct_sum(segment, i, j)

    def _drowns(self, segment: _Segment) -> Value:
        """Whether one of its windows holds far larger numbers than another."""
        k, lanes, channels = self.k, self.lanes, self.args.channels
        loudest, quietest = k.variable(0, FLOAT32), k.variable(math.inf, FLOAT32)
        for i in k.range(segment.outputs):
            largest = k.variable(1, FLOAT32, lanes)
            for tap in k.range(self.args.taps):
                source = self._position(segment, i + tap)
                for c in k.range(0, channels, lanes):
                    part = (source + c).load(lanes, k.first(channels - c, lanes))
                    largest.value = maximum(largest.value, abs(part))
            magnitude = largest.value.reduce(maximum)
            loudest.value = maximum(loudest.value, magnitude)
            quietest.value = minimum(quietest.value, magnitude)
        return loudest.value > DROWNING * quietest.value

    def _direct_sum(self, segment: _Segment, i: Value, output: Value) -> Value:
        k, lanes, w, channels = self.k, self.lanes, self.args.w, self.args.channels
        total = k.variable(0, FLOAT32, lanes)
        for tap in k.range(self.args.taps):
            source = self._position(segment, i + tap)
            weights = w.data + (output * w.output_stride + tap * w.tap_stride)
            for c in k.range(0, channels, lanes):
                mask = k.first(channels - c, lanes)
                weight = weights.gather((c + k.iota(lanes)) * w.channel_stride, mask)
                total.value = fma((source + c).load(lanes, mask), weight, total.value)
        return total.value.reduce(operator.add)


def _add_square(total: Value, x: Value) -> Value:
    return fma(x, x, total)


def winograd_1d(k: Kernel) -> None:
    _Convolver(k).write()
