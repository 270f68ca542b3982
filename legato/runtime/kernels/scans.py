"""Kernels that go along an axis in order: running sums, and the search for the largest."""

import numpy as np

from legato.runtime.codegen import Kernel, Pointer, Value, cpu, where


def running_sum(k: Kernel, dtype: str, is_innermost: bool, exclusive: bool) -> None:
    """In place. A band is `count` rows of `width` adjacent elements, each `step` from the last."""
    data, (scale, count, width, step) = k.pointer(dtype), k.integers(4)
    lanes = 1 if is_innermost else cpu.lanes(dtype)
    for band in k.range(k.band_start * scale, k.band_stop * scale):
        for column in k.range(0, width, lanes):
            for mask in [None] if is_innermost else k.masks(width - column, lanes):
                start, total = data + (band * count * width + column), k.variable(0, dtype, lanes)
                for row in k.range(count):
                    before = total.value
                    total.value = before + (start + row * step).load(lanes, mask)
                    (start + row * step).store(before if exclusive else total.value, mask)


def top_indices(k: Kernel, dtype: str, largest: bool) -> None:
    """For each row of `length` values, the places of the best `count`, in order.

    They are kept in a heap with the worst on top, which is then sorted. NaN is the largest of all,
    and of equal values the first is the better.
    """
    values, places = k.pointer(dtype), k.pointer(np.int64)
    scale, length, count = k.integers(3)
    sink = k.function(_sink)
    for band in k.range(k.band_start * scale, k.band_stop * scale):
        row, heap = values + band * length, places + band * count
        for i in k.range(count - 1, -1, -1):
            sink(k, largest, row, heap, i, i, count)
        for place in k.range(count, length):
            with k.when(_beats(largest, row, place, heap[0])):
                sink(k, largest, row, heap, k.constant(0), place, count)
        for end in k.range(count - 1, 0, -1):
            last, heap[end] = heap[end], heap[0]
            sink(k, largest, row, heap, k.constant(0), last, end)


def _beats(largest: bool, row: Pointer, first: Value, second: Value) -> Value:
    a, b = (row[first], row[second]) if largest else (row[second], row[first])
    is_tie = (a == b) | ((a != a) & (b != b))
    return where(is_tie, first < second, (a > b) | (a != a))


def _sink(
    k: Kernel, largest: bool, row: Pointer, heap: Pointer, start: Value, place: Value, size: Value
) -> None:
    """Put `place` at `start`, and let it down past all that are worse."""
    hole = k.variable(start)
    with k.loop(lambda: 2 * hole.value + 1 < size):
        left = 2 * hole.value + 1
        right = where(left + 1 < size, left + 1, left)
        worse = where(_beats(largest, row, heap[left], heap[right]), right, left)
        with k.when(_beats(largest, row, heap[worse], place)):
            heap[hole.value] = place
            k.leave()
        heap[hole.value] = heap[worse]
        hole.value = worse
    heap[hole.value] = place
