"""Buffers, and strided views of them. Movement ops change a view and touch no element.

An axis of a view is a list of factors, each a size and a stride, outermost first. So a channels-
last tensor can be flattened, or attention's heads merged, without a copy.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from legato.errors import ModelError
from legato.ir import DType, dims
from legato.runtime.codegen import Nest, Words
from legato.runtime.sizes import Size, divides, is_fixed, quotient, typical

Factor = tuple[Size, Size]
Axis = tuple[Factor, ...]

_serials = itertools.count()
# For what follows from sizes and strides alone, which is the same in each block of a model.
# Each plan has symbols of its own, and so records its own guards.
remembered = functools.lru_cache(maxsize=2**12)


class NoView(Exception):
    """No strides describe the result, so the operand must be copied first."""


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. Unless it is a constant or has a slot, the arena holds it."""

    dtype: DType
    size: Size
    array: np.ndarray | None = None  # a constant
    listing: Nest | Words | None = None  # integers that follow from the run's sizes
    slot: int | None = None  # an input or output, whose address is given at each run
    fill: float | None = None  # what it must hold before the first write
    is_input: bool = False
    source: Buffer | None = None  # whose memory it reads as another type
    narrow: DType | None = None  # the type of the elements that share each of its words
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def element(self) -> DType:
        return self.dtype if self.narrow is None else self.narrow

    @property
    def owner(self) -> Buffer:
        return self.source.owner if self.source else self

    @property
    def is_computed(self) -> bool:
        return self.array is None and self.listing is None and not self.is_input


class Place(NamedTuple):
    """A pointer, before its buffer has an address."""

    buffer: Buffer
    offset: Size = 0
    per_part: Size = 0  # where each part of a step has a partial result of its own


def coalesced(factors: Iterable[Factor]) -> Axis:
    merged: list[Factor] = []
    for size, stride in factors:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def joined(*axes: Axis) -> Axis:
    return coalesced(itertools.chain(*axes))


def length(axis: Iterable[Factor]) -> Size:
    return math.prod(size for size, _ in axis)


def offsets(axis: Iterable[Factor]) -> Nest:
    """The offset of each position."""
    return Nest(coalesced(axis))


@remembered
def span(factors: Axis) -> tuple[Size, Size]:
    """The least offset and the greatest."""
    low = high = 0
    for size, stride in factors:
        if size < 0:
            raise ModelError("its result would have a negative size")
        if stride > 0:
            high += (size - 1) * stride
        else:
            low += (size - 1) * stride
    return low, high


def require_within(place: Place, factors: Iterable[Factor], dtype: DType) -> None:
    """Kernels check no bounds but those of indices, so every nest is checked as it is planned.

    Where sizes are symbolic, these comparisons become guards, and so are made again for each run.
    """
    buffer, (low, high) = place.buffer, span(tuple(factors))
    first, last = 0, buffer.size - 1
    if buffer.array is not None and buffer.size and not buffer.array.flags.c_contiguous:
        first, last = span(tuple(itertools.chain(*View.of(buffer.array).axes)))
    is_inside = _is_within(place.offset, low, high, first, last)
    if not is_inside or dtype.itemsize != buffer.dtype.itemsize:
        raise ModelError("the shapes or types of its operands do not fit each other")


@remembered
def _is_within(offset: Size, low: Size, high: Size, first: Size, last: Size) -> bool:
    return first <= offset + low and offset + high <= last


def _take(factors: list[Factor], count: Size) -> Axis:
    """Remove the innermost factors that span `count` positions."""
    taken: list[Factor] = []
    while count not in (0, 1):
        if not factors:
            raise NoView
        size, stride = factors.pop()
        if size != count and (outer := quotient(size, count)) is not None:
            factors.append((outer, stride * count))
            size = count
        if (count := quotient(count, size)) is None:
            raise NoView
        taken.append((size, stride))
    return tuple(taken[::-1])


def _respelled(axis: Axis, size: Size) -> Axis:
    """An axis with its length written as `size`, though only a guard says that they are equal."""
    if length(axis) == size:
        return axis
    dims.same(length(axis), size, "the sizes of its operands")
    if len(axis) > 1:
        raise NoView
    return coalesced([(size, axis[0][1] if axis else 0)])


@remembered
def _shape(axes: tuple[Axis, ...]) -> tuple[Size, ...]:
    return tuple(map(length, axes))


@remembered
def _footprint(axes: tuple[Axis, ...]) -> Size:
    return math.prod(size for axis in axes for size, stride in axis if stride != 0)


@remembered
def _reshaped(axes: tuple[Axis, ...], shape: tuple[Size, ...]) -> tuple[Axis, ...]:
    factors = list(_respelled(joined(*axes), math.prod(shape)))
    return tuple([_take(factors, size) for size in shape[::-1]][::-1])


@remembered
def _expanded(axes: tuple[Axis, ...], shape: tuple[Size, ...]) -> tuple[Axis, ...]:
    own = ((),) * (len(shape) - len(axes)) + axes
    return tuple(_respelled(x, n) if x else coalesced([(n, 0)]) for x, n in zip(own, shape))


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: Size
    axes: tuple[Axis, ...]

    @classmethod
    def dense(
        cls, buffer: Buffer, shape: Sequence[Size], order: Sequence[int] | None = None
    ) -> View:
        """All of a buffer, with its axes laid out in `order`, outermost first."""
        axes: list[Axis] = [()] * len(shape)
        stride = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            axes[axis] = coalesced([(shape[axis], stride)])
            stride *= shape[axis]
        return cls(buffer, 0, tuple(axes))

    @classmethod
    def new(cls, dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None) -> View:
        return cls.dense(Buffer(dtype, math.prod(shape)), shape, order)

    @classmethod
    def of(cls, array: np.ndarray) -> View:
        strides = (stride // array.itemsize for stride in array.strides)
        axes = tuple(coalesced([factor]) for factor in zip(array.shape, strides))
        return cls(Buffer(array.dtype, array.size, array), 0, axes)

    @classmethod
    def within(cls, array: np.ndarray, offset: int, axes: tuple[Axis, ...]) -> View:
        """For a recipe of a shared weight, which is given a view as its parts."""
        return cls(cls.of(array).buffer, offset, axes)

    @classmethod
    def listing(cls, integers: Nest | Words, shape: Sequence[Size]) -> View:
        return cls.dense(Buffer(np.dtype(np.int64), math.prod(shape), listing=integers), shape)

    @classmethod
    def counting(cls, shape: Sequence[Size]) -> View:
        """0, 1, 2 and so on, in row-major order."""
        return cls.listing(Nest(((math.prod(shape), 1),)), shape)

    @property
    def shape(self) -> tuple[Size, ...]:
        return _shape(self.axes)

    @property
    def place(self) -> Place:
        return Place(self.buffer, self.offset)

    @property
    def footprint(self) -> Size:
        """How many elements it spans, leaving out what is only broadcast."""
        return _footprint(self.axes)

    @property
    def is_weight(self) -> bool:
        """Whether it is the same elements of a constant in every run, broadcasting aside."""
        read = (n for factor in itertools.chain(*self.axes) if factor[1] != 0 for n in factor)
        return self.buffer.array is not None and is_fixed(self.offset, *read)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in row-major order."""
        return self.offset == 0 and joined(*self.axes) == coalesced([(self.buffer.size, 1)])

    def numpy(self) -> np.ndarray:
        """A constant's elements. Only an axis of two strides makes a copy."""
        assert self.buffer.array is not None
        itemsize, address = self.buffer.dtype.itemsize, self.buffer.array.ctypes.data
        first: Any = (ctypes.c_char * itemsize).from_address(address + self.offset * itemsize)
        factors = list(itertools.chain(*self.axes))
        sizes, strides = [n for n, _ in factors], [stride * itemsize for _, stride in factors]
        words = as_strided(np.frombuffer(first, f"u{itemsize}"), sizes, strides)
        return words.view(self.buffer.dtype).reshape(self.shape)

    def stride(self, axis: int) -> Size:
        if len(self.axes[axis]) > 1:
            raise NoView
        return self.axes[axis][0][1] if self.axes[axis] else 0

    def transpose(self, perm: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    def reshape(self, shape: Sequence[Size]) -> View:
        return View(self.buffer, self.offset, _reshaped(self.axes, tuple(shape)))

    def expand(self, shape: Sequence[Size]) -> View:
        return View(self.buffer, self.offset, _expanded(self.axes, tuple(shape)))

    def narrow(self, axis: int, start: Size, count: Size, step: int = 1) -> View:
        if (start, count, step) == (0, length(self.axes[axis]), 1):
            return self
        (_, stride), *inner = self.axes[axis] or [(1, 0)]
        block, factors = length(inner), []
        if count != 1:
            if inner and not (step == 1 and divides(block, start) and divides(block, count)):
                raise NoView
            factors = [(count // block, stride * step), *inner]
        offset = self.offset
        for size, inner_stride in reversed(inner):
            start, offset = start // size, offset + start % size * inner_stride
        axes = (*self.axes[:axis], coalesced(factors), *self.axes[axis + 1 :])
        return View(self.buffer, offset + start * stride, axes)

    def crop(self, starts: Sequence[Size], counts: Sequence[Size]) -> View:
        """Narrow the last `len(starts)` axes."""
        view = self
        for axis, (start, count) in enumerate(zip(starts, counts), len(self.axes) - len(starts)):
            view = view.narrow(axis, start, count)
        return view


class Level(NamedTuple):
    """One loop of a nest over several views."""

    size: Size
    strides: tuple[Size, ...]
    axis: int = 0
    within: int = 0  # how many loops of that axis lie inside it


def levels(axes: Sequence[Axis], axis: int = 0) -> list[Level]:
    """Split one axis of several views until each has a single stride for every part."""
    rests = [list(each) for each in axes]
    found: list[Level] = []
    while rests[0]:
        sizes = [rest[-1][0] for rest in rests if rest]
        size = next((x for x in sizes if all(divides(x, other) for other in sizes)), None)
        if size is None:
            raise NoView
        strides = tuple(_take(rest, size)[0][1] for rest in rests)
        found.append(Level(size, strides, axis, len(found)))
    return found[::-1]


def axis_of(loops: Iterable[Level], operand: int) -> Axis:
    """How one operand moves through the loops."""
    return coalesced((level.size, level.strides[operand]) for level in loops)


def nest(views: Sequence[View]) -> list[Level]:
    """The loops that go through views of one shape, in row-major order."""
    return list(_nest(*[view.axes for view in views]))


@remembered
def _nest(*operands: tuple[Axis, ...]) -> tuple[Level, ...]:
    by_axis = enumerate(zip(*operands))
    return tuple(level for axis, axes in by_axis for level in levels(axes, axis))


def in_memory_order(loops: Sequence[Level], operand: int) -> list[Level]:
    """Sorted by one operand's strides. A loop that it ignores stays behind its predecessor."""
    return list(_in_memory_order(tuple(loops), operand))


@remembered
def _in_memory_order(loops: tuple[Level, ...], operand: int) -> tuple[Level, ...]:
    keys, key = [], math.inf
    for level in loops:
        key = abs(typical(level.strides[operand])) or key
        keys.append(-key)
    return tuple(loops[index] for index in sorted(range(len(loops)), key=keys.__getitem__))


def dense_bands(buffer: Buffer, factors: Iterable[Factor]) -> Size:
    """Into how many equal bands a nest can be cut, each within its own band of the buffer."""
    bands = 1
    for size, stride in factors:
        if size != 1 and stride * size * bands != buffer.size:
            break
        bands *= size
    return bands


def laid_out(dtype: DType, rank: int, loops: Sequence[Level]) -> tuple[View, list[Size]]:
    """A new buffer that the loops fill from start to end, and its stride for each of them."""
    size, axes, strides = _laid_out(rank, tuple(loops))
    return View(Buffer(dtype, size), 0, axes), list(strides)


@remembered
def _laid_out(
    rank: int, loops: tuple[Level, ...]
) -> tuple[Size, tuple[Axis, ...], tuple[Size, ...]]:
    sizes = [level.size for level in loops]
    strides = tuple(math.prod(sizes[index + 1 :]) for index in range(len(sizes)))
    return math.prod(sizes), _axes(rank, loops, strides), strides


def through(buffer: Buffer, rank: int, loops: Sequence[Level], strides: Sequence[Size]) -> View:
    """The view that has the given stride for each loop."""
    return View(buffer, 0, _axes(rank, loops, strides))


def _axes(rank: int, loops: Sequence[Level], strides: Sequence[Size]) -> tuple[Axis, ...]:
    ordered = sorted(zip(loops, strides), key=lambda pair: -pair[0].within)
    axes = (coalesced((x.size, s) for x, s in ordered if x.axis == axis) for axis in range(rank))
    return tuple(axes)
