"""Transposed convolution, as one convolution for each phase of the output."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from legato.ir import Window, dims
from legato.ir.phases import Phases
from legato.runtime.kernels import dots
from legato.runtime.ops.convolution import convolve, correlate, grouped, with_border
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size


class _Phase(NamedTuple):
    """Along one axis."""

    start: Size  # its first output
    outputs: Size
    taps: range
    first_input: Size  # that the first of those reads for the first output
    last_input: Size


def _phases(axis: Any) -> Iterator[_Phase]:
    """Those that have an output."""
    for phase in range(axis.phases):
        skipped, start = divmod(phase * axis.dilation - int(axis.before), axis.stride)
        taps = range(phase, axis.kernel, axis.period)[::-1]
        if (count := dims.ceil_div(axis.outputs - start, axis.stride)) > 0:
            first = -skipped - (len(taps) - 1) * axis.spacing
            yield _Phase(start, count, taps, first, count - 1 - skipped)


def _beyond(phases: Sequence[_Phase], size: Size) -> Size:
    """How far past the input's end they read."""
    return functools.reduce(dims.maximum, (phase.last_input for phase in phases)) + 1 - size


def conv_transpose(work: Worklist, x: Formula, w: Formula, attrs: dict[str, Any]) -> Formula:
    sizes, groups = x.shape[2:], attrs.get("group", 1)
    window, output = Window.for_transposed(sizes, w.shape[2:], **attrs)
    spatial = range(3, 3 + window.rank)
    x = grouped(work, x, 1, groups)
    filters = work.plain(grouped(work, w, 0, groups), spatial).transpose((0, 2, 1, *spatial))
    shape: Any = (x.shape[0], groups * filters.shape[1], *output)
    kernel = map(int, window.kernel)
    columns = sizes, output, kernel, window.strides, window.dilations, window.before
    axes = [Phases(*fields) for fields in zip(*columns)]
    phases = [list(_phases(axis)) for axis in axes]
    if not all(phases):
        return formulas.constant(0, dots.word(x.dtype), shape)
    before = tuple(max(-phase.first_input for phase in each) for each in phases)
    after = tuple(_beyond(each, n) for each, n in zip(phases, sizes))

    def taken(chosen: Sequence[_Phase]) -> tuple[View, Window]:
        view = filters
        for axis, phase in zip(spatial, chosen):
            view = view.narrow(axis, phase.taps.start, len(phase.taps), phase.taps.step)
        return view, Window.of(view.shape[3:], dilations=[axis.spacing for axis in axes])

    if set(window.strides) == {1}:
        view, plain = taken([each[0] for each in phases])
        return convolve(work, x, view, replace(plain, before=before, after=after))

    before, after = (tuple(max(n, 0) for n in side) for side in (before, after))
    padded = with_border(work, x, before, after)
    result = View.new(dots.word(x.dtype), shape, (0, *range(2, len(shape)), 1))
    if any(len(each) < min(s, n) for each, s, n in zip(phases, window.strides, shape[2:])):
        result.buffer.fill = 0
    for chosen in itertools.product(*phases):
        source, target = padded, result
        for axis, phase, pad, stride in zip(spatial, chosen, before, window.strides):
            first = phase.first_input + pad
            source = source.narrow(axis, first, source.shape[axis] - first)
            target = target.narrow(axis - 1, phase.start, phase.outputs, stride)
        correlate(work, source, *taken(chosen), target.shape[2:], target)
    return formulas.load(result)
