"""Depthwise convolution with the channels last. For pixel `p` and channel `c`:

    y[p, c] = sum over t of x[pixels[p] + taps[t] + c] * w[t, c]

Several pixels share each vector of weights, and their sums hide each other's latency.

Bytes go in pieces of 16 channels. Four taps of a piece are interleaved, which makes four times four
words of `dots.py`, each of one channel. Narrowing their sums to bytes puts those in order again.

Plain AVX2 has only the instruction that sums two products in int16. It gets two taps at a time, and
each weight as two digits of base 16, which are too small to saturate it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from legato.ir.dtypes import FLOAT32, INT32
from legato.runtime.codegen import Data, Integer, Kernel, Offsets, Pointer, Value, cpu, fma, minimum
from legato.runtime.kernels import dots, finish
from legato.runtime.kernels.microkernel import IS_NARROW
from legato.runtime.kernels.requantize import PIECE, TOGETHER, Columns, Levels, joined

_PIXELS = 6 if IS_NARROW else 7  # as many pointers, and pairs of sums, as stay in registers
_TAPS = 2 if dots.is_plain_avx2() else 4  # of bytes, that four vectors of weights serve
_BASE = 16  # of the digits, which lie within ±8
_TAPS_IN_INT16 = np.iinfo(np.int16).max // (255 * _BASE // 2)  # that cannot overflow it


class Arguments(NamedTuple):
    """A tile's bands, times `scale`, range over the pixels."""

    scale: Integer
    channels: Integer
    tap_count: Integer
    x: Data
    pixels: Offsets
    taps: Offsets
    w: Data
    y: Data
    places: Offsets  # of the pixels in `y`
    finish: Data  # the table of `finish.py` or `requantize.py`, or null


def depthwise(k: Kernel) -> None:
    args, lanes = k.record(Arguments, FLOAT32), cpu.lanes(FLOAT32)
    stop = k.band_stop * args.scale

    def block(first: Value, channel: Value, vectors: int, mask: Value | None) -> None:
        pixels = [minimum(first + i, stop - 1) for i in range(_PIXELS)]  # the last is repeated
        sources = [args.x + (args.pixels[pixel] + channel) for pixel in pixels]
        sums = k.sums(_PIXELS, vectors, FLOAT32)
        for tap in k.range(args.tap_count):
            offset, weights = args.taps[tap], args.w + (tap * args.channels + channel)
            for v in range(vectors):
                right = (weights + v * lanes).load(lanes, mask)
                for source, row in zip(sources, sums):
                    left = (source + offset + v * lanes).load(lanes, mask)
                    row[v].value = fma(left, right, row[v].value)
        finish.apply(k, args.finish, sums, channel)
        for pixel, row in zip(pixels, sums):
            for v, total in enumerate(row):
                (args.y + (args.places[pixel] + channel + v * lanes)).store(total.value, mask)

    whole = args.channels // (2 * lanes) * (2 * lanes)
    for first in k.range(k.band_start * args.scale, stop, _PIXELS):
        for channel in k.range(0, whole, 2 * lanes):
            block(first, channel, 2, None)
        for channel in k.range(whole, args.channels, lanes):
            rest = args.channels - channel
            for mask in k.masks(rest, lanes) if IS_NARROW else [k.first(rest, lanes)]:
                block(first, channel, 1, mask)


def pack_bytes(w: np.ndarray) -> np.ndarray:
    """Signed `(tap, channel)` as words `(group of taps, one of four vectors, piece, 4)`.

    The last piece overlaps the one before it, if the channels do not fill it.
    """
    taps, channels = w.shape
    starts = np.minimum(np.arange(0, channels, PIECE), channels - PIECE)
    pieces = np.pad(w, [(0, -taps % _TAPS), (0, 0)])[:, starts[:, None] + np.arange(PIECE)]
    split = pieces.reshape(-1, _TAPS, len(starts), _TAPS, PIECE // _TAPS).transpose(0, 3, 2, 4, 1)
    if dots.is_plain_avx2():
        high, low = np.divmod(split.astype(int) + _BASE // 2, _BASE)
        split = np.stack([low - _BASE // 2, high], 2).astype(np.int8)
    return np.ascontiguousarray(split).reshape(-1, PIECE).view(INT32)


def depthwise_bytes(k: Kernel, tap_count: int, result: str) -> None:
    """It takes a `PIECE` of channels or more. A `result` of bytes is requantized."""
    args = k.record(Arguments, INT32)
    args = args._replace(x=args.x.view(dots.LEFT_BYTES), y=args.y.view(result))
    pieces, done = (args.channels + PIECE - 1) // PIECE, k.variable(0)
    for count in (n for n in (4, 2, 1) if n * PIECE <= cpu.vector_bytes()):
        available = pieces if count == 1 else args.channels // PIECE
        for piece in k.range(done.value, available - count + 1, count):
            _sweep_pieces(k, args, tap_count, piece, count)
            done.value = piece + count


def _sweep_pieces(k: Kernel, args: Arguments, tap_count: int, piece: Value, count: int) -> None:
    """`count` pieces of all pixels. If they do not fill a vector, several pixels share one."""
    lanes, width = cpu.lanes(INT32), count * PIECE
    stacked, stop = cpu.vector_bytes() // width, k.band_stop * args.scale
    channel = minimum(piece * PIECE, args.channels - width)
    quarter = (args.channels + PIECE - 1) // PIECE * TOGETHER  # words of weights
    if is_requantized := args.y.dtype != INT32:
        rows = (_by_quarters(x, stacked) for x in Columns.at(args.finish, channel, width))
        columns, levels = list(map(Columns, *rows)), Levels.at(args.finish)
    offsets = [args.taps[tap] for tap in range(tap_count)]
    weights = [
        joined([(args.w + (i * quarter + piece * TOGETHER)).load(lanes // stacked)] * stacked)
        for i in range(math.ceil(tap_count / _TAPS) * TOGETHER)
    ]
    for first in k.range(k.band_start * args.scale, stop, stacked):
        pixels = [minimum(first + i, stop - 1) if i else first for i in range(stacked)]
        sources = [args.x + (args.pixels[pixel] + channel) for pixel in pixels]
        taps = (joined([(x + offset).load(width) for x in sources]) for offset in offsets)
        sums = (_sums_by_digits if dots.is_plain_avx2() else _sums)(k, list(taps), weights)
        if is_requantized:
            y = levels.interleaved([each.scaled(total) for each, total in zip(columns, sums)])
        else:
            y = joined(sums).shuffle(np.argsort(_quartered(TOGETHER * lanes)).tolist())
        for i, pixel in enumerate(pixels):
            target: Pointer = args.y + (args.places[pixel] + channel)
            target.store(y.shuffle(range(i * width, (i + 1) * width)))


def _sums(k: Kernel, taps: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    """For each quarter of the pieces."""
    sums = [k.constant(0, INT32, cpu.lanes(INT32))] * TOGETHER
    for first in range(0, len(taps), TOGETHER):
        a, b, c, d = itertools.islice(itertools.cycle(taps[first:]), TOGETHER)
        pairs = zip(_zipped(a, b, np.int16), _zipped(c, d, np.int16))
        words = [word for low, high in pairs for word in _zipped(low, high, np.int32)]
        for each, i in itertools.product(dots.passes(dots.LEFT_BYTES.name), range(TOGETHER)):
            sums[i] = each.add(each.left(words[i]), each.right(weights[first + i]), sums[i])
    return sums


def _sums_by_digits(k: Kernel, taps: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    lanes = cpu.lanes(INT32)
    sums = [k.constant(0, INT32, lanes)] * TOGETHER
    places = k.constant([1, _BASE] * lanes, np.int16)  # what the two digits are worth
    for start in range(0, len(taps), _TAPS_IN_INT16):
        digits = [places.like(0)] * TOGETHER  # the low and the high, for each half of the pieces
        for first in range(start, min(start + _TAPS_IN_INT16, len(taps)), 2):
            halves = _zipped(taps[first], taps[min(first + 1, len(taps) - 1)], np.int16)
            for i in range(TOGETHER):
                digits[i] += dots.saturating_pairs(halves[i // 2], weights[2 * first + i])
        quarters = (
            *_zipped(digits[0], digits[1], np.int16),
            *_zipped(digits[2], digits[3], np.int16),
        )
        sums = [dots.add_pairs(each, places, total) for each, total in zip(quarters, sums)]
    return sums


def _zipped(first: Value, second: Value, dtype: type) -> list[Value]:
    """The lanes of both in turn, read as `dtype`: for each half of the pieces."""
    halves = np.arange(first.lanes).reshape(cpu.vector_bytes() // PIECE, 2, -1, 1)
    picks = np.concatenate([halves, halves + first.lanes], -1).swapaxes(0, 1)
    return [first.shuffle(each.ravel().tolist(), second).bitcast(dtype) for each in picks]


def _quartered(count: int) -> np.ndarray:
    """The channels by quarter and piece."""
    return np.arange(count).reshape(-1, TOGETHER, PIECE // TOGETHER).swapaxes(0, 1).ravel()


def _by_quarters(by_channel: Value, stacked: int) -> list[Value]:
    picks = np.tile(_quartered(by_channel.lanes).reshape(TOGETHER, -1), stacked)
    return [by_channel.shuffle(each) for each in picks.tolist()]
