"""Convolutions whose groups have too few filters for a product, so that vectors run across them.

`reads` is a view of all windows: (batch, group, 1, positions..., channel, taps...). `w` is (group,
filter, channel, taps...).
"""

import itertools
from dataclasses import replace

import numpy as np

from legato.ir.dtypes import FLOAT32
from legato.runtime.alignment import aligned
from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels import depthwise, dots
from legato.runtime.kernels.requantize import PIECE
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Access, Finisher, Sharing, Task
from legato.runtime.planning.views import Axis, View, joined, offsets
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, is_fixed

_MOST_TAPS = 81  # of bytes, whose kernel is written out for each


def by_taps(work: Worklist, reads: View, w: View) -> Formula:
    depth = len(w.axes) - 2
    shape = (reads.shape[0], *w.shape[:2], *reads.shape[3:-depth])
    left, taps = replace(reads, axes=reads.axes[:-depth]), joined(*reads.axes[-depth:])
    is_channels_last = w.shape[1] == 1 and reads.axes[1] == ((w.shape[0], 1),)
    is_bytes = reads.buffer.dtype == dots.LEFT_BYTES
    if is_channels_last and is_bytes and w.shape[0] >= PIECE and views.length(taps) <= _MOST_TAPS:
        packed = work.shared(_packed_bytes, w.buffer.array, w.offset, w.axes)
        return _by_kernel(work, left, taps, View.of(packed))
    w = _with_taps_first(work, w)
    if is_channels_last and reads.buffer.dtype == FLOAT32:
        return _by_kernel(work, left, taps, w)
    right = replace(w, axes=(*w.axes[:2], *[()] * (depth - 1))).expand(shape)
    weights = formulas.tap(right, offsets(joined(*w.axes[2:])))
    return _sum_of_products(formulas.tap(left.expand(shape), offsets(taps)), weights)


def by_rows(work: Worklist, reads: View, w: View) -> Formula:
    """For a large kernel: fold each of its rows, and sum those in a single pass."""
    depth = len(w.axes) - 2
    shape = (reads.shape[0], *w.shape[:2], *reads.shape[3:-1])
    right = replace(w, axes=(*w.axes[:2], *[()] * (depth - 1), *w.axes[2:]))
    rows = [
        formulas.tap(replace(view, axes=view.axes[:-1]).expand(shape), offsets(view.axes[-1]))
        for view in (reads, right)
    ]
    return work.reduce("Add", _sum_of_products(*rows), range(len(shape) - depth + 1, len(shape)))


def _with_taps_first(work: Worklist, w: View) -> View:
    """The same weights, laid out with the groups and the filters innermost."""
    rank = len(w.axes)
    order = (*range(2, rank), 0, 1)
    if not (w.is_weight and is_fixed(*w.shape)):
        return work.copy(formulas.load(w), order)
    copy = work.shared(_copied, w.buffer.array, w.offset, w.transpose(order).axes)
    return View.of(copy).transpose((rank - 2, rank - 1, *range(rank - 2)))


def _copied(array: np.ndarray, offset: int, axes: tuple[Axis, ...]) -> np.ndarray:
    return aligned(dots.as_signed(View.within(array, offset, axes).numpy().copy()))


def _packed_bytes(array: np.ndarray, offset: int, axes: tuple[Axis, ...]) -> np.ndarray:
    weights = _copied(array, offset, axes)
    return aligned(depthwise.pack_bytes(weights.reshape(len(weights), -1).T))


def _sum_of_products(x: Formula, w: Formula) -> Formula:
    assert x.taps
    dtype = dots.word(x.dtype)
    products = formulas.apply("Mul", x.astype(dtype), w.astype(dtype))
    return formulas.fold("Add", x.taps.size, products)


def _by_kernel(work: Worklist, x: View, taps: Axis, w: View) -> Formula:
    views.require_within(x.place, itertools.chain(*x.axes, taps), x.buffer.dtype)
    y = View.new(w.buffer.dtype, x.shape, (0, *range(3, len(x.axes)), 1, 2))
    pixels, count = offsets(joined(x.axes[0], *x.axes[3:])), views.length(taps)
    channels, origin = x.shape[1], work.origin

    def task(target: View, finish: View | None = None) -> Task:
        def calls(bands: Size) -> list[Call]:
            arguments = depthwise.Arguments(
                scale=pixels.size // bands, channels=channels, tap_count=count, x=x.place,
                pixels=pixels, taps=offsets(taps), w=w.place, y=target.place,
                places=offsets(target.axes[0]), finish=finish.place if finish else 0,
            )  # fmt: skip
            if y.buffer.dtype == FLOAT32:
                return [Call(kernel(depthwise.depthwise), [arguments])]
            compiled = kernel(depthwise.depthwise_bytes, int(count), target.buffer.dtype.name)
            return [Call(compiled, [arguments])]

        can_finish = finish is None and is_fixed(channels)
        return Task(
            kind="depthwise", origin=origin, reads=[Access(x.buffer), Access(w.buffer)],
            write=Access(target.buffer, views.dense_bands(target.buffer, target.axes[0])),
            bands=pixels.size, work=y.buffer.size * count, flops=2 * y.buffer.size * count,
            calls=calls, sharing=Sharing(follows=False),
            finisher=Finisher(channels, task) if can_finish else None,
        )  # fmt: skip

    work.add(task(View.dense(y.buffer, [pixels.size, channels])))
    return formulas.load(y)
