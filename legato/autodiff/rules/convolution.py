"""Gradients of Conv and ConvTranspose. Each is the other's input gradient."""

from collections.abc import Sequence
from dataclasses import replace

from legato.autodiff.registry import gradient
from legato.ir import Builder, Dim, Node, Tensor, Window, dims
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.convolution import convolve
from legato.lowerings.rules.windows.transposed_convolution import by_phase


def input_gradient(
    g: Builder, dy: Tensor, w: Tensor, window: Window, group: int, sizes: Sequence[Dim]
) -> Tensor:
    if max(window.strides) == 1:  # a Conv with the kernel flipped, which runtimes do faster
        return by_phase(g, dy, w, window, group, sizes)
    inner = window.with_plain_pads()
    after, extra = [], []
    for over, pad, stride in zip(window.overhang(sizes), inner.after, window.strides):
        # What no window reached gets zeros: where its size is not known, as many as it may take.
        is_known = isinstance(over, int) and inner == window
        after.append(dims.maximum(over, 0) if is_known else pad)
        extra.append(dims.maximum(-over, 0) if is_known else stride - 1)
    form = replace(inner, after=tuple(after)).attributes
    form["output_padding"] = extra if any(extra) else None
    dx = g.op("ConvTranspose", dy, w, group=group, **form)
    for axis, (start, size) in enumerate(zip(window.pads_beyond(inner)[0], sizes), 2):
        dx = g.narrow(dx, axis, start, size)
    return dx


def weight_gradient(g: Builder, x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    """A Conv of `x` by `dy` that sums over the batch, with strides and dilations swapped."""
    batch, channels, *sizes = x.shape
    if group == 1 and all(k == 1 for k in window.kernel):  # a plain product is faster
        pixels = (g.moveaxis(t, 1, 0) for t in (dy, taps.patches(g, x, window)))
        rows, columns = (taps.flattened(t, t.rank - 1) for t in pixels)
        dw = rows @ columns.mT
        return dw.reshape(*dw.shape, *window.kernel)
    if group == 1:
        x = g.moveaxis(x, 0, 1)
    else:
        x = x.reshape(batch, group, channels // group, *sizes)
        x = x.transpose(2, 1, 0, *range(3, x.rank))
        x = x.reshape(channels // group, group * batch, *sizes)
    after = list(window.after)
    for axis, over in enumerate(window.overhang(sizes)):
        if isinstance(over, int):  # drop what no window reached, and no surplus tap is computed
            after[axis] = max(over, 0)
            x = g.narrow(x, 2 + axis, 0, dims.maximum(sizes[axis] + min(over, 0), 0))
    swapped = Window(dy.shape[2:], window.dilations, window.strides, window.before, tuple(after))
    dw = convolve(g, x, g.moveaxis(dy, 0, 1), swapped, group)
    for axis, size in enumerate(window.kernel, 2):
        dw = g.narrow(dw, axis, 0, size)
    return g.moveaxis(dw, 0, 1)


def _bias_gradient(g: Builder, dy: Tensor) -> Tensor:
    return g.sum(g.sum(dy, range(2, dy.rank)), 0)


@gradient("Conv")
def conv(g: Builder, node: Node, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (x, w, *_), group = node.inputs, node.attrs.get("group", 1)
    window = Window.for_conv(x.shape[2:], w.shape[2:], **node.attrs)
    dx = g.assume(input_gradient(g, dy, w, window, group, x.shape[2:]), x.shape)
    return dx, g.assume(weight_gradient(g, x, dy, window, group), w.shape), _bias_gradient(g, dy)


@gradient("ConvTranspose")
def conv_transpose(g: Builder, node: Node, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (x, w, *_), group = node.inputs, node.attrs.get("group", 1)
    window, _ = Window.for_transposed(x.shape[2:], w.shape[2:], **node.attrs)
    dx = g.assume(convolve(g, dy, w, window, group), x.shape)
    return dx, g.assume(weight_gradient(g, dy, x, window, group), w.shape), _bias_gradient(g, dy)
