"""Convolution, and the ops that are made of its parts."""

from dataclasses import replace
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Tensor, Window, dims, shapes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.windows import taps


def convolve(
    g: Builder, x: Tensor, w: Tensor, window: Window, group: int, bias: Tensor | None = None
) -> Tensor:
    """A plain Conv. Pads that are symbolic or negative go into a Pad before it."""
    counts = window.output(x.shape[2:])
    inner = window.with_plain_pads()
    if inner.before != window.before or inner.output(x.shape[2:]) != counts:
        x = g.pad(x, *window.pads_beyond(inner))
    y = g.op("Conv", x, w, bias, group=group, **inner.attributes)
    return g.assume(y, (x.shape[0], w.shape[0], *counts))


def apply_filters(
    g: Builder, patches: Tensor, w: Tensor, bias: Tensor | None, group: int
) -> Tensor:
    """From (batch, channels, taps, windows) to (batch, filters, windows)."""
    batch, windows, filters = patches.shape[0], patches.shape[-1], w.shape[0]
    depth = dims.product(w.shape[1:])
    y = w.reshape(group, filters // group, depth) @ patches.reshape(batch, group, depth, windows)
    y = y.reshape(batch, filters, windows)
    return y if bias is None else y + taps.per_channel(bias, 1)


@lowering("Conv")
@in_float32
def conv(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    window = Window.for_conv(x.shape[2:], w.shape[2:], **attrs)
    shape = shapes.conv(x, w, bias, group=group, **window.attributes)
    return g.reshape(apply_filters(g, taps.patches(g, x, window), w, bias, group), shape)


@lowering("CausalConvWithState")
@in_float32
def causal_conv_with_state(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str = "none",
) -> tuple[Tensor, Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ModelError(f"activation '{activation}' is not valid")
    window = Window.of(w.shape[2:], dilations=[dilation])
    channels, length = dims.same(x.shape[1], w.shape[0], "the channel counts"), x.shape[2]
    history = window.extents[0] - 1
    joined = g.pad(x, [history], [0]) if past is None else g.concat([past, x], 2)
    if isinstance(channels, int):  # a Conv must have a window, so add one if there may be none
        spare = replace(window, after=(0 if dims.at_least(length, 1) else 1,))
        y = g.narrow(convolve(g, joined, w, spare, channels, bias), 2, 0, length)
    else:
        y = g.sum(taps.patches(g, joined, window) * w.reshape(channels, w.shape[2], 1), 2)
        y = y if bias is None else y + taps.per_channel(bias, 1)
    return y if activation == "none" else y * g.sigmoid(y), g.narrow(joined, 2, length, history)


@lowering("Col2Im")
@in_float32
def col2im(g: Builder, x: Tensor, image_shape: Tensor, block_shape: Tensor, **attrs: Any) -> Tensor:
    sizes = image_shape.dims()
    window = Window.for_conv(sizes, block_shape.dims(), **attrs)
    padded = [n + a + b for n, a, b in zip(sizes, window.before, window.after)]
    tables = taps.window_tables(g, window, window.output(sizes))
    table = taps.flat_table(g, tables, taps.row_major(padded))
    dims.same(x.shape[2], table.shape[1], "the input's and the image's block counts")
    planes = (x.shape[0], x.shape[1] // table.shape[0])
    canvas = g.full((*planes, dims.product(padded)), 0, x.dtype)
    y = g.scatter_add(canvas, table.reshape(table.size), x.reshape(*planes, table.size), 2)
    y = y.reshape(*planes, *padded)
    return g.pad(y, [-n for n in window.before], [-n for n in window.after])
