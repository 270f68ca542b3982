"""Tasks for Winograd's convolution along one axis, where it is the quicker one."""

import math
from typing import Any

import numpy as np

from legato.ir import Window
from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels import winograd_1d
from legato.runtime.kernels.winograd import whole_lines
from legato.runtime.kernels.winograd_1d import SIDE, Filters, Result, Signals, Winograd1d
from legato.runtime.ops import products, tiling
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Access, Sharing, Task, Tiles
from legato.runtime.planning.views import Axis, Buffer, Place, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, is_fixed, round_up, typical

_LARGEST_WEIGHT = 2.0**32  # with which nothing overflows, unless an input's square does
_ENDLESS = 2**30  # positions: what does not pay for so many never does, and is not compiled
# Costs, in multiply-adds for each element.
_STREAM_COST = 32  # to bring a weight from memory
_TRANSFORM_COST = 5  # of V or M
_WORTHWHILE = 0.8  # of the direct convolution's cost
_SPEEDUP = 2  # over that, roughly


def convolve(work: Worklist, x: Formula, w: View, window: Window) -> Formula | None:
    """`x` is (batch, 1, channel, ...) and `w` is (1, filter, channel, ...), if it applies.

    The axes before that of the taps make more signals, and those after it a wider dilation.
    """
    is_supported = w.is_weight and w.shape[0] == 1 and x.dtype == FLOAT32 and is_fixed(*w.shape)
    if not is_supported or (axis := _only_axis(window)) is None:
        return None
    (batch, _, channels, *sizes), outputs = x.shape, w.shape[1]
    counts: Any = window.output(sizes)
    signals, inner = batch * math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    chosen = Winograd1d(w.shape[3 + axis], w.shape[2], outputs)
    filters = w.reshape((outputs, chosen.channels, chosen.taps))
    if not _pays(chosen, 1, _ENDLESS, 1) or not _can_take(work, filters):
        return None
    kernel(winograd_1d.winograd_1d)  # whether or not these sizes need it
    dilation = window.dilations[axis] * inner
    if not _pays(chosen, *map(typical, (signals, counts[axis] * inner, dilation))):
        return None

    last = (0, 1, *range(3, len(x.shape)), 2)
    shape = signals, sizes[axis] * inner, channels
    source = work.plain(work.move(x, lambda view: view.transpose(last).reshape(shape)), range(3))
    if source.stride(2) != 1:
        source = work.copy(formulas.load(source))
    steps = source.stride(0), source.stride(1)
    given = Signals(source.place, *steps, shape[1], window.before[axis] * inner, dilation)
    y = View.new(FLOAT32, (batch, outputs, *counts), (0, *range(2, 2 + len(counts)), 1))
    work.add(_task(work, chosen, given, filters, Result(y.place, counts[axis] * inner), signals))
    return formulas.load(y)


def _only_axis(window: Window) -> int | None:
    """The one along which the window has taps, if it leaves the others as they are."""
    axes = zip(window.kernel, window.before, window.after)
    changed = [axis for axis, fields in enumerate(axes) if fields != (1, 0, 0)]
    return changed[0] if len(changed) == 1 and set(window.strides) == {1} else None


def _pays(chosen: Winograd1d, signals: int, length: int, dilation: int) -> bool:
    whole, rest = divmod(length, SIDE * dilation)
    segments = signals * (whole * dilation + min(rest, dilation))
    weights = chosen.channels * whole_lines(chosen.outputs)
    direct = chosen.taps * weights * (signals * length + _STREAM_COST)
    products = chosen.pieces * weights * (segments + _STREAM_COST)
    transformed = chosen.pieces * whole_lines(chosen.channels) + whole_lines(chosen.outputs)
    each_plane = products + _TRANSFORM_COST * segments * transformed
    return chosen.planes * each_plane < _WORTHWHILE * direct


def _can_take(work: Worklist, filters: View) -> bool:
    has_strides = all(len(axis) <= 1 for axis in filters.axes)
    return has_strides and bool(work.shared(_is_moderate, filters.buffer.array))


def _is_moderate(array: np.ndarray) -> np.ndarray:
    return np.array(np.abs(array).max() < _LARGEST_WEIGHT)


def _transform(chosen: Winograd1d, array: np.ndarray, offset: int, axes: tuple[Axis, ...]) -> Any:
    return chosen.transformed(View.within(array, offset, axes).numpy())


def _task(
    work: Worklist, chosen: Winograd1d, x: Signals, w: View, y: Result, signals: Size
) -> Task:
    """Its bands are the rows of `y`, as in the product that it stands for."""
    u = View.of(work.shared(_transform, chosen, w.buffer.array, w.offset, w.axes))
    filters = Filters(w.place, *map(w.stride, range(3)))
    scratch = Buffer(FLOAT32, chosen.scratch_size)
    rows, depth, n = signals * y.length, chosen.taps * chosen.channels, chosen.outputs
    height, width, _ = tiling.tiles(work, (1, 1, rows, depth), n, True, FLOAT32)

    def calls(bands: Size) -> list[Call]:
        return [chosen.call(x, filters, u.place, y, Place(scratch), rows // bands)]

    return Task(
        kind="Winograd along one axis", origin=work.origin, bands=rows, calls=calls,
        reads=[Access(x.data.buffer.owner), Access(u.buffer), Access(w.buffer)],
        write=Access(y.data.buffer, rows), work=products.work_of(rows, depth, n) // _SPEEDUP,
        flops=2 * rows * depth * n, tiles=Tiles(round_up(height, SIDE * x.dilation), width, n),
        sharing=Sharing(follows=False), scratch=scratch,
    )  # fmt: skip
