"""Windows over planes whose rows are adjacent in memory: pooling and depthwise convolution.

Vectors run along the rows. The border is never stored: masks leave out its columns, and one row
on the stack stands for all of its rows. A row of the input is loaded once for several outputs.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from legato.runtime.codegen import (
    Data,
    Integer,
    Kernel,
    Offsets,
    Pointer,
    Value,
    cpu,
    fma,
    maximum,
    minimum,
    where,
)
from legato.runtime.kernels import dots

_AHEAD = 2048  # bytes, by which the input is prefetched
_FOLDS = {"Max": maximum, "Add": operator.add}


class Stencil(NamedTuple):
    """What is compiled in. The pairs are for down and across."""

    element: str
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def taps(self, axis: int) -> range:
        return range(0, self.kernel[axis] * self.dilations[axis], self.dilations[axis])


class Planes(NamedTuple):
    """Element `[p, i, j]` is `data[starts[p] + i * pitch + j]`."""

    data: Data
    starts: Offsets
    pitch: Integer
    height: Integer
    width: Integer


class Input(NamedTuple):
    planes: Planes
    top: Integer  # rows of the border
    left: Integer
    fill: Data


class Weights(NamedTuple):
    """That of plane `p` and tap `t` is `data[starts[p] + taps[t]]`."""

    data: Data
    starts: Offsets
    taps: Offsets


def has_quick_masks(element: np.dtype) -> bool:
    """Without them, LLVM loads the lanes one by one."""
    if element.itemsize == 1:
        return cpu.vector_bytes() == 64 and cpu.has("avx512bw")
    return cpu.vector_bytes() >= 32


class _Reader:
    def __init__(self, k: Kernel, stencil: Stencil) -> None:
        self.k, self.stencil, self.x = k, stencil, k.record(Input, stencil.element)
        self.word, self.fill = dots.word(stencil.element), self.x.fill[0]
        self.lanes, self.stride = cpu.lanes(self.word), stencil.strides[1]
        self.span = stencil.taps(1)[-1] + self.lanes * self.stride  # that a vector of windows reads
        self.border = k.array(stencil.element, self.span)
        self.border.store(self.fill.splat(self.span))

    def rows(
        self, plane: Value, row: Value, column: Value, height: int
    ) -> Iterator[tuple[int, list[Value]]]:
        """For `height` vectors of windows, each row that they reach: its number, and its taps."""
        k, stencil, x, stride = self.k, self.stencil, self.x.planes, self.stride
        top, left = row * stencil.strides[0] - self.x.top, column * stride - self.x.left
        low, high = (
            minimum(maximum(n, 0), self.span).astype(np.int32) for n in (-left, x.width - left)
        )
        masks = {}
        for start in {tap - tap % stride for tap in stencil.taps(1)}:
            places = k.iota(self.lanes * stride, np.int32) + start
            masks[start] = (places >= low) & (places < high)
        corner = x.data + (x.starts[plane] + top * x.pitch + left)
        # The next rows are fetched in the order of memory, which is not that of the loads.
        fresh = height * stencil.strides[0]
        ahead = corner + ((stencil.taps(0)[-1] + fresh) * x.pitch + column * stride * (fresh - 1))
        for at in range(0, fresh * stride * self.lanes * x.data.dtype.itemsize, cpu.CACHE_LINE):
            (ahead.view(np.uint8) + (_AHEAD + at)).prefetch()
        reached = itertools.product(range(height), stencil.taps(0))
        for i in sorted({output * stencil.strides[0] + tap for output, tap in reached}):
            inside, is_inside = corner + i * x.pitch, (top + i >= 0) & (top + i < x.height)
            source = Pointer.at(where(is_inside, inside.address, self.border.address), x.data.dtype)
            runs = {at: (source + at).load(on.lanes, on, self.fill) for at, on in masks.items()}
            taps = [self._every(runs[tap - tap % stride], tap % stride) for tap in stencil.taps(1)]
            yield i, taps

    def _every(self, run: Value, first: int) -> Value:
        """The lanes that are a stride apart."""
        return run.shuffle(range(first, run.lanes, self.stride)).astype(self.word)


def windows(k: Kernel, stencil: Stencil, op: str, height: int) -> None:
    """Fold each window by "Max" or "Add", or with "Mul" sum its products with some weights.

    A tile's bands, times a scale, range over the flattened `(p, i)` of the result.
    """
    scale, reader = k.integer(), _Reader(k, stencil)
    y, w = k.record(Planes, reader.word), k.record(Weights, reader.word)
    start, stop = k.band_start * scale, k.band_stop * scale
    (down, across), downwards = stencil.kernel, stencil.taps(0)
    for plane in k.range(start // y.height, (stop + y.height - 1) // y.height):
        first = maximum(start - plane * y.height, 0)
        end = minimum(stop - plane * y.height, y.height)
        count = down * across if op == "Mul" else 0
        weights = [w.data[w.starts[plane] + w.taps[t]].splat(reader.lanes) for t in range(count)]
        for row in k.range(first, end, height):
            for column in k.range(0, y.width, reader.lanes):
                totals = [k.constant(-np.inf if op == "Max" else 0, reader.word)] * height
                for i, taps in reader.rows(plane, row, column, height):
                    folded = None if weights else functools.reduce(_FOLDS[op], taps)
                    for output in range(height):
                        if (tap := i - output * stencil.strides[0]) not in downwards:
                            continue
                        if folded is not None:
                            totals[output] = _FOLDS[op](totals[output], folded)
                        for pair in zip(taps, weights[downwards.index(tap) * across :]):
                            totals[output] = fma(*pair, totals[output])
                corner = y.data + (y.starts[plane] + column)
                for mask in k.masks(y.width - column, reader.lanes):
                    # Rows past the end land on the last real one, which is written after them.
                    for output in reversed(range(height)):
                        target = corner + minimum(row + output, end - 1) * y.pitch
                        target.store(totals[output], mask)


def weight_gradient(k: Kernel, stencil: Stencil) -> None:
    """For each plane and tap, the sum over all windows of what it reads, times their slopes.

    A tile's bands, times a scale, range over the planes.
    """
    scale, reader = k.integer(), _Reader(k, stencil)
    slopes, result = k.record(Planes, reader.word), k.pointer(reader.word)
    (down, across), lanes = stencil.kernel, reader.lanes
    for plane in k.range(k.band_start * scale, k.band_stop * scale):
        (totals,) = k.sums(1, down * across, reader.word)
        for row in k.range(slopes.height):
            (sums,) = k.sums(1, down * across, reader.word)  # which keep the rounding error small
            for column in k.range(0, slopes.width, lanes):
                at = slopes.data + (slopes.starts[plane] + row * slopes.pitch + column)
                (at.view(np.uint8) + _AHEAD).prefetch()
                taps = [tap for _, each in reader.rows(plane, row, column, 1) for tap in each]
                for mask in k.masks(slopes.width - column, lanes):
                    slope = at.load(lanes, mask)
                    for tap, each in zip(taps, sums):
                        added = fma(tap, slope, each.value)
                        each.value = added if mask is None else where(mask, added, each.value)
            for total, each in zip(totals, sums):
                total.value += each.value
        for index, total in enumerate(totals):
            result[plane * len(totals) + index] = total.value.reduce(operator.add)
