"""Convolution, as a product or a fold over a view of all windows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import Window
from legato.runtime.kernels import dots
from legato.runtime.ops import depthwise, planes, winograd, winograd_1d
from legato.runtime.ops.products import multiply
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import Axis, Level, View, coalesced, joined
from legato.runtime.planning.worklist import Worklist, is_by_planes
from legato.runtime.sizes import Size, is_fixed, typical

_MOST_TAPS = 128  # of a kernel that is taken for a weight
_FEW_CHANNELS = 8
_LONG_ROW = 32  # elements, from which vectors along a row are mostly full
_FEW_FILTERS = 4  # in a group: with fewer, vectors run across the groups instead


def positions_and_taps(x: View, window: Any, counts: Any) -> tuple[list[Axis], list[Axis]]:
    """For each spatial axis of a padded input, the windows' starts and the taps within one."""
    steps = [x.stride(axis) for axis in range(len(x.axes) - window.rank, len(x.axes))]
    starts = zip(counts, window.strides, steps)
    taps = zip(window.kernel, window.dilations, steps)
    return (
        [coalesced([(count, stride * step)]) for count, stride, step in starts],
        [coalesced([(count, dilation * step)]) for count, dilation, step in taps],
    )


def border_after(window: Window, sizes: Sequence[Size]) -> list[Size]:
    """What the windows reach of it. Where that varies with the size, all of it."""
    pairs = zip(window.overhang(sizes), window.after)
    return [max(reached, 0) if is_fixed(reached) else max(pad, 0) for reached, pad in pairs]


def grouped(work: Worklist, x: Formula, axis: int, groups: int) -> Formula:
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return work.move(x, lambda view: view.reshape(shape))


def with_border(
    work: Worklist, x: Formula, before: Any, after: Any, is_gradient: bool = False
) -> View:
    """`x`, which is (batch, group, channel, ...), in memory with zeros around it.

    Channels go last, unless they are few. In a weight gradient, the batch and the channels have
    changed places.
    """
    spatial = range(3, len(x.shape))
    if all(n == 0 for n in (*before, *after)):
        return work.plain(x, spatial)
    if is_gradient:
        swap = (2, 1, 0, *spatial)
        swapped = x.moved(lambda view: view.transpose(swap))
        return with_border(work, swapped, before, after).transpose(swap)
    key = (x.view if x.op == "Load" else x, *before, *after)  # a gradient finds the forward pass's
    if key not in work.copies:
        zero = formulas.constant(0, x.dtype, ())
        is_image = typical(x.shape[1] * x.shape[2]) < _FEW_CHANNELS  # not worth turning
        order = None if is_image else (0, *spatial, 1, 2)
        work.copies[key] = work.pad(x, before, after, zero, order)
    return work.copies[key]


def conv(work: Worklist, x: Formula, w: Formula, attrs: dict[str, Any]) -> Formula:
    window, groups = Window.for_conv(x.shape[2:], w.shape[2:], **attrs), attrs.get("group", 1)
    filters = work.store(grouped(work, w, 0, groups))
    return convolve(work, grouped(work, x, 1, groups), filters, window)


def convolve(work: Worklist, x: Formula, w: View, window: Window) -> Formula:
    """`x` is (batch, group, channel, ...) and `w` is (group, filter, channel, ...)."""
    counts: Any = window.output(x.shape[3:])
    if result := winograd.convolve(work, x, w, window) or winograd_1d.convolve(work, x, w, window):
        return result
    # A weight gradient has a whole image for its kernel. Only the speed depends on this guess.
    fewest = max(typical(math.prod(counts)), 0 if w.buffer.is_computed else _MOST_TAPS)
    is_gradient = w.buffer.array is None and typical(math.prod(w.shape[3:])) > fewest
    zero = View.of(np.zeros((), x.dtype))
    if is_gradient and (result := _gradient_by_planes(work, x, w, window, zero)):
        return result
    keeps_planes = keeps_its_planes(x, w.shape)
    if keeps_planes and planes.fits(x, window):
        return by_planes(work, x, w, window, zero)
    before, after = window.before, border_after(window, x.shape[3:])
    is_fold = keeps_planes and w.is_weight and window.strides[-1] == 1
    if is_fold and any(n != 0 for n in (*before, *after)):
        padded = work.pad(x, before, after, formulas.load(zero), in_one_step=True)
    else:
        padded = with_border(work, x, before, after, is_gradient)
    y = correlate(work, padded, w, window, counts, None, is_gradient)
    # A few channels, such as class scores, would fill no vector.
    return formulas.load(work.copy(y)) if 1 < typical(y.shape[1]) < _FEW_CHANNELS else y


def keeps_its_planes(x: Formula, filters: Sequence[Size]) -> bool:
    """A depthwise convolution can run along the rows of a row-major input, and turn nothing."""
    is_depthwise = filters[0] != 1 and filters[1] == filters[2] == 1
    return is_depthwise and _has_long_rows(x) and is_by_planes(x, 3)


def _has_long_rows(x: Formula) -> bool:
    """If their length were free, some sizes would need other kernels."""
    return is_fixed(x.shape[-1]) and x.shape[-1] >= _LONG_ROW


def by_planes(work: Worklist, x: Formula, w: View, window: Window, fill: View) -> Formula:
    weights = replace(w, axes=((), *w.axes[:2], *w.axes[3:])).expand((*x.shape[:3], *w.shape[3:]))
    y = planes.folded(work, "Mul", x, window, fill, weights)
    return y.moved(lambda view: replace(view, axes=(*view.axes[:2], *view.axes[3:])))


def _gradient_by_planes(
    work: Worklist, x: Formula, w: View, window: Window, zero: View
) -> Formula | None:
    """That of a depthwise convolution's weights, for which the images are the channels of `x`."""
    counts, spatial = window.output(x.shape[3:]), range(3, len(x.shape))
    forward = replace(window, kernel=counts, strides=window.dilations, dilations=window.strides)
    if not (x.shape[0] == w.shape[1] == 1 and w.shape[0] != 1 and _has_long_rows(x)):
        return None
    if not (planes.fits(x, forward) and planes.is_row_major(formulas.load(w))):
        return None
    images = x.moved(lambda view: view.transpose((0, 2, 1, *spatial)))
    slopes = formulas.load(w.transpose((1, 2, 0, *spatial)))
    total = work.reduce("Add", planes.weight_gradients(work, images, slopes, forward, zero), [1])
    return work.move(total, lambda view: view.reshape((1, w.shape[0], *counts)))


def is_folded(groups: Size, filters: Size) -> bool:
    """Whether vectors run across the groups, as each has too few filters for a product."""
    return groups != 1 and typical(filters) < _FEW_FILTERS


def correlate(
    work: Worklist,
    x: View,
    w: View,
    window: Window,
    counts: tuple[Size, ...],
    target: View | None,
    is_gradient: bool = False,
) -> Formula:
    """Without padding. A `target` must have its channels adjacent."""
    starts, taps = positions_and_taps(x, window, counts)
    batch, group, channel = x.axes[:3]
    groups, filters = w.shape[:2]
    if is_folded(groups, filters):
        reads = replace(x, axes=(batch, group, (), *starts, channel, *taps))
        if is_gradient and (w.axes[0] != ((groups, filters),) or max(map(len, w.axes)) > 1):
            w = work.copy(formulas.load(w), (2, *range(3, len(w.axes)), 0, 1))
        result = (depthwise.by_rows if is_gradient else depthwise.by_taps)(work, reads, w)
        shape = (x.shape[0], groups * filters, *counts)
        result = work.move(result, lambda view: view.reshape(shape))
        if target:
            work.write(result, target)
        return result
    if target:
        rows, result_rows = joined(batch, *starts), joined(target.axes[0], *target.axes[2:])
    else:  # laid out as the input is, with the channels last
        loops = views.in_memory_order(views.nest([replace(x, axes=(batch, (), *starts))]), 0)
        channels = Level(groups * filters, (1,), 1)
        target, strides = views.laid_out(
            dots.word(x.buffer.dtype), 2 + len(counts), [*loops, channels]
        )
        rows = views.axis_of(loops, 0)
        result_rows = coalesced((level.size, stride) for level, stride in zip(loops, strides))
    by_group, columns = coalesced([(groups, filters)]), coalesced([(filters, 1)])
    multiply(
        work,
        replace(x, axes=((), group, rows, joined(channel, *taps))),
        replace(w, axes=((), w.axes[0], joined(*w.axes[2:]), w.axes[1])),
        replace(target, axes=((), by_group, result_rows, columns)),
    )
    return formulas.load(target)
