"""Depthwise convolution with the channels last. For pixel `p` and channel `c`:

    y[p, c] = sum over t of x[pixels[p] + taps[t] + c] * w[t, c]

Several pixels share each vector of weights, and their sums hide each other's latency. For bytes,
`w` holds words of `dots.py` in which only the lowest byte is set.
"""

from typing import NamedTuple

import numpy as np

from legato.runtime.codegen import Data, Integer, Kernel, Offsets, Value, cpu, minimum
from legato.runtime.kernels import dots, finish
from legato.runtime.kernels.microkernel import IS_NARROW

_PIXELS = 6 if IS_NARROW else 7  # as many pointers, and pairs of sums, as stay in registers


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
    finish: Data  # the table of `finish.py`, or null


def depthwise(k: Kernel, element: str) -> None:
    word = dots.word(element)
    args, lanes = k.record(Arguments, word), cpu.lanes(word)
    x = args.x.view(np.uint8) if dots.per_word(element) > 1 else args.x
    stop = k.band_stop * args.scale

    def block(first: Value, channel: Value, vectors: int, mask: Value | None) -> None:
        pixels = [minimum(first + i, stop - 1) for i in range(_PIXELS)]  # the last is repeated
        sources = [x + (args.pixels[pixel] + channel) for pixel in pixels]
        sums = k.sums(_PIXELS, vectors, word)
        for tap in k.range(args.tap_count):
            offset, weights = args.taps[tap], args.w + (tap * args.channels + channel)
            only = dots.passes(element)[0]
            for v in range(vectors):
                right = only.right((weights + v * lanes).load(lanes, mask))
                for source, row in zip(sources, sums):
                    left = (source + offset + v * lanes).load(lanes, mask).astype(word)
                    row[v].value = only.add(only.left(left), right, row[v].value)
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
