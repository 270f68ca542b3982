"""ConvTranspose by output phase: one Conv computes all phases as channels, to be interleaved."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, Window, dims, traits
from legato.ir.phases import Phases
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.convolution import convolve


class _Axis(Phases):
    @property
    def taps(self) -> Dim:
        return dims.ceil_div(self.kernel, self.period)

    @property
    def is_in_order(self) -> bool:
        """Whether the phases follow each other in the output."""
        return self.dilation == 1 or self.phases == 1

    @property
    def pads(self) -> tuple[Dim, Dim]:
        """Of the phases' Conv. Where they are in order, it skips the steps that are cropped."""
        halo = (self.taps - 1) * self.spacing
        if not self.is_in_order:
            return halo, halo
        end = dims.ceil_div(self.before + self.outputs, self.stride)
        return halo - self.before // self.stride, end - self.inputs

    def place(self, g: Builder, y: Tensor, axis: int) -> Tensor:
        """Turn an axis of interleaved phases into the output's."""
        if self.is_in_order:
            return g.narrow(y, axis, self.before % self.stride, self.outputs)
        # Each position belongs to one phase at most; the others read an added 0.
        position = g.arange(self.outputs) + self.before
        divisor = self.stride // self.period
        phase = position / divisor * pow(self.spacing, -1, self.period) % self.period
        offset = position - phase * self.dilation
        source, count = offset / self.stride * self.phases + phase, y.shape[axis]
        valid = g.equal(offset % self.stride, 0) & (phase < self.phases) & (offset > -1)
        none = (0,) * y.rank
        y = g.pad(y, none, dims.replaced(none, axis, 1))
        return g.gather(y, g.where(valid & (source < count), source, count), axis)


def _phase_filters(g: Builder, w: Tensor, axes: Sequence[_Axis], group: int) -> Tensor:
    """From (channels, filters of a group, *kernel) to (filters * phases, channels, *taps)."""
    rank, channels, filters = len(axes), w.shape[0] // group, w.shape[1]
    w = g.pad(w, [0] * rank, [a.taps * a.phases - a.kernel for a in axes])
    w = w.reshape(group, channels, filters, *(n for a in axes for n in (a.taps, a.phases)))
    w = w.transpose(0, 2, *range(4, w.rank, 2), 1, *range(3, w.rank, 2))
    count = group * filters * math.prod(a.phases for a in axes)
    w = w.reshape(count, channels, *(a.taps for a in axes))
    return g.flip(w, [axis for axis, a in enumerate(axes, 2) if a.taps != 1])


def _without_zero_taps(
    g: Builder, x: Tensor, w: Tensor, window: Window, group: int, axes: Sequence[_Axis]
) -> Tensor:
    """The phases that have a tap less get a Conv of their own, as 0 times infinity is NaN.

    `w` is (filters, *phases, channels, *taps), and the result (batch, filters, *phases, *steps).
    """
    rank = window.rank
    for axis, a in enumerate(axes):
        full = a.kernel % a.phases if isinstance(a.kernel, int) else 0
        if full and w.shape[1 + axis] == a.phases:
            rest = g.narrow(w, 1 + axis, full, a.phases - full)
            rest = g.narrow(rest, 2 + rank + axis, 1, a.taps - 1)
            shorter = replace(
                window,
                kernel=rest.shape[-rank:],
                before=dims.replaced(window.before, axis, window.before[axis] - a.spacing),
            )
            parts = ((g.narrow(w, 1 + axis, 0, full), window), (rest, shorter))
            return g.concat([_without_zero_taps(g, x, *p, group, axes) for p in parts], 2 + axis)
    rows = w.shape[: 1 + rank]
    y = convolve(g, x, w.reshape(dims.product(rows), *w.shape[1 + rank :]), window, group)
    return y.reshape(x.shape[0], *rows, *y.shape[2:])


def by_phase(
    g: Builder,
    x: Tensor,
    w: Tensor,
    window: Window,
    group: int,
    sizes: Sequence[Dim],
    keeps_infinities: bool = False,
) -> Tensor:
    """The transposed convolution with the spatial sizes `sizes`."""
    columns = (x.shape[2:], sizes, window.kernel, window.strides, window.dilations, window.before)
    axes = [_Axis(*fields) for fields in zip(*columns, strict=True)]
    before, after = zip(*(a.pads for a in axes))
    inner = Window.of([a.taps for a in axes], None, [a.spacing for a in axes], before + after)
    rank, planes = window.rank, (x.shape[0], w.shape[1] * group)
    w, phases = _phase_filters(g, w, axes, group), [a.phases for a in axes]
    if keeps_infinities and any(isinstance(a.kernel, int) and a.kernel % a.phases for a in axes):
        y = _without_zero_taps(
            g, x, w.reshape(planes[1], *phases, *w.shape[1:]), inner, group, axes
        )
    else:
        y = convolve(g, x, w, inner, group)
    if max(window.strides) == 1:
        return y
    steps = y.shape[-rank:]
    widths = [a.stride if a.is_in_order else a.phases for a in axes]
    y = y.reshape(*planes, *phases, *steps)
    y = g.pad(y, [0] * 2 * rank, [n - a.phases for n, a in zip(widths, axes)] + [0] * rank)
    y = y.transpose(0, 1, *(i for axis in range(2, 2 + rank) for i in (axis + rank, axis)))
    y = y.reshape(*planes, *(n * width for n, width in zip(steps, widths)))
    for axis, a in enumerate(axes, 2):
        y = a.place(g, y, axis)
    return y


def spoils_padding(w: Tensor) -> bool:
    """Whether the file gives the weights an infinity or NaN, whose product with a 0 is NaN."""
    stored = w.behind(traits.VIEWS | traits.CASTS).stored
    return stored is not None and not np.isfinite(stored).all()


def _by_scattering(
    g: Builder, x: Tensor, w: Tensor, window: Window, group: int, sizes: Sequence[Dim]
) -> Tensor:
    """Slower than `by_phase`, but no tap meets a padding."""
    batch, channels, count = x.shape[0], w.shape[0] // group, dims.product(x.shape[2:])
    filters = w.reshape(group, channels, dims.product(w.shape[1:])).mT
    products = filters @ x.reshape(batch, group, channels, count)
    columns = products.reshape(batch, group * filters.shape[1], count)
    whole = [(n - 1) * s + e for n, s, e in zip(x.shape[2:], window.strides, window.extents)]
    spacing = {"strides": window.strides, "dilations": window.dilations}
    y = g.op("Col2Im", columns, g.sizes(whole), g.sizes(window.kernel), **spacing)
    after = [n + before - full for n, before, full in zip(sizes, window.before, whole)]
    return g.pad(y, [-n for n in window.before], after)


def check_operands(x: Tensor, w: Tensor, bias: Tensor | None, group: int) -> None:
    channels = dims.same(x.shape[1], w.shape[0], "the input's and the weights' channel counts")
    if group < 1 or (isinstance(channels, int) and channels % group):
        raise ModelError(f"group {group} does not divide {channels} input channels")
    if bias is not None:
        dims.same(bias.size, w.shape[1] * group, "the bias's and the weights' channel counts")


@lowering("ConvTranspose")
@in_float32
def conv_transpose(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    window, sizes = Window.for_transposed(x.shape[2:], w.shape[2:], **attrs)
    check_operands(x, w, bias, group)
    if 0 in window.kernel:
        raise ModelError(f"the kernel {dims.show(window.kernel)} is empty")
    if spoils_padding(w):
        y = _by_scattering(g, x, w, window, group, sizes)
    else:
        y = by_phase(g, x, w, window, group, sizes, keeps_infinities=True)
    return y if bias is None else y + taps.per_channel(bias, window.rank)
