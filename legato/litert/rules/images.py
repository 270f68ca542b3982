"""Convolutions, pools and resizing, whose builtins have the channels last."""

import math
from collections.abc import Sequence
from typing import Any

from legato.ir import Dim, Node, Tensor, Window, dims, dtypes
from legato.litert.table import translates
from legato.litert.translator import Translator
from legato.lowerings.rules.images.resize import REPEATING
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.pooling import divisors

# The options of RESIZE_BILINEAR, by ONNX's `coordinate_transformation_mode`.
_GRIDS: dict[str, dict[str, Any]] = {
    "align_corners": {"alignCorners": True},
    "asymmetric": {},
    "half_pixel": {"halfPixelCenters": True},
    "half_pixel_symmetric": {"halfPixelCenters": True},
    "pytorch_half_pixel": {"halfPixelCenters": True},
}


def _on_image(
    g: Translator, name: str, x: Tensor, *others: Tensor, shape: Sequence[Dim], **options: Any
) -> Tensor:
    """A builtin between two Transposes. `x` and `shape` have their channels first."""
    last = (shape[0], *shape[2:], shape[1])
    return g.moveaxis(g.builtin(name, g.moveaxis(x, 1, -1), *others, shape=last, **options), -1, 1)


def _by_axis(option: str, values: Sequence[Dim]) -> dict[str, Any]:
    """As in `strideH` and `strideW`."""
    return {option.format(axis): n for axis, n in zip("DHW"[-len(values) :], values)}


def _padding(window: Window, sizes: Sequence[Dim]) -> str | None:
    """LiteRT's word for the window's pads, if it has one."""
    for word, auto_pad in (("VALID", "VALID"), ("SAME", "SAME_UPPER")):
        other = window.auto_padded(auto_pad, sizes)
        if other.before == window.before and other.output(sizes) == window.output(sizes):
            return word
    return None


@translates(
    "Conv",
    fits=lambda node: node.inputs[0].rank == 4 or node.attrs.get("group", 1) == 1,
    transposes=True,
)
def conv(
    g: Translator, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    window = Window.for_conv(x.shape[2:], w.shape[2:], **attrs)
    shape = (x.shape[0], w.shape[0], *window.output(x.shape[2:]))
    if (padding := _padding(window, x.shape[2:])) is None:
        x = g.pad(x, window.before, window.after)
    options = _by_axis("stride{}", window.strides) | _by_axis("dilation{}Factor", window.dilations)
    if x.rank == 5:
        name, w = "CONV_3D", w.transpose(2, 3, 4, 1, 0)
    elif group > 1 and w.shape[1] == 1 and isinstance(w.shape[0], int):
        options["depthMultiplier"] = w.shape[0] // group
        name, w = "DEPTHWISE_CONV_2D", w.transpose(1, 2, 3, 0)
    else:
        name, w = "CONV_2D", w.transpose(0, 2, 3, 1)
    bias = g.full(shape[1:2], 0, x.dtype) if bias is None else bias
    return _on_image(g, name, x, w, bias, shape=shape, padding=padding or "VALID", **options)


def _is_plain_transposed(node: Node) -> bool:
    x, w = node.inputs[:2]
    window, _ = Window.for_transposed(x.shape[2:], w.shape[2:], **node.attrs)
    return w.is_static and dims.is_static(window.pads)


@translates("ConvTranspose", fits=_is_plain_transposed, transposes=True)
def conv_transpose(
    g: Translator, x: Tensor, w: Tensor, bias: Tensor | None = None, **attrs: Any
) -> Tensor:
    """Unless its pads are SAME, all that the taps reach is computed, and then cropped."""
    window, sizes = Window.for_transposed(x.shape[2:], w.shape[2:], **attrs)
    same = window.auto_padded("SAME_UPPER", sizes)
    is_same = same.before == window.before and same.output(sizes) == x.shape[2:]
    is_same = is_same and sizes == tuple(n * s for n, s in zip(x.shape[2:], window.strides))
    shape = (x.shape[0], *(sizes if is_same else window.reach(x.shape[2:])), w.shape[1])
    is_extended = not is_same and min(map(int, window.pads)) < 0
    operands = [g.sizes(shape).astype(dtypes.INT32), w.transpose(1, 2, 3, 0), g.moveaxis(x, 1, -1)]
    operands += [] if bias is None or is_extended else [bias]
    options = _by_axis("stride{}", window.strides) | {"padding": "SAME" if is_same else "VALID"}
    y = g.moveaxis(
        g.builtin("TRANSPOSE_CONV", *operands, dtype=x.dtype, shape=shape, **options), -1, 1
    )
    if not is_same:
        y = g.pad(y, [-n for n in window.before], [-n for n in window.after])
    return y + taps.per_channel(bias, 2) if bias is not None and is_extended else y


def _pooled(g: Translator, name: str, x: Tensor, window: Window, fill: float | None) -> Tensor:
    """With a `fill`, it pads first. The builtin leaves its own padding out of account."""
    shape, padding = (*x.shape[:2], *window.output(x.shape[2:])), _padding(window, x.shape[2:])
    if fill is not None:
        x, padding = g.pad(x, window.before, window.after, fill), "VALID"
    kernel = dict(zip(("filterHeight", "filterWidth"), window.kernel))
    options = _by_axis("stride{}", window.strides) | kernel
    return _on_image(g, name, x, shape=shape, padding=padding, **options)


@translates("MaxPool", fits=lambda node: len(node.results()) == 1, transposes=True)
def max_pool(g: Translator, x: Tensor, **attrs: Any) -> Tensor:
    """Zeros are the cheaper padding, and serve after a Relu."""
    window = Window.for_pooling(x.shape[2:], **attrs).trimmed(x.shape[2:])
    is_seen = all(map(dims.at_least, window.kernel * 2, (pad + 1 for pad in window.pads)))
    fill = 0 if x.made_by("Relu") and is_seen else -math.inf
    return _pooled(g, "MAX_POOL_2D", x, window, None if _padding(window, x.shape[2:]) else fill)


@translates("AveragePool", transposes=True)
def average_pool(g: Translator, x: Tensor, **attrs: Any) -> Tensor:
    window = Window.for_pooling(x.shape[2:], **attrs).trimmed(x.shape[2:])
    padding = _padding(window, x.shape[2:])
    if padding and not (
        attrs.get("count_include_pad") and any(attrs.get("pads", ()) or [padding == "SAME"])
    ):
        return _pooled(g, "AVERAGE_POOL_2D", x, window, None)
    means = _pooled(g, "AVERAGE_POOL_2D", x, window, 0)
    return means * (dims.product(window.kernel) / divisors(g, x, **attrs))


def _resizing(node: Node) -> tuple[str, dict[str, Any]] | None:
    """The builtin and its options, if it samples the points that a Resize asks for."""
    x, y, attrs, scales = node.inputs[0], node.output, node.attrs, node.input(2)
    grid = attrs.get("coordinate_transformation_mode", "half_pixel")
    is_stretched = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if y.known_shape is None or y.shape[:2] != x.shape[:2] or not is_stretched or 0 in y.shape:
        return None
    if scales is not None and scales.size != 0 and not _scales_exactly(node, scales):
        return None
    if attrs.get("mode", "nearest") == "nearest":
        factors = list(map(dims.exact_quotient, y.shape[2:], x.shape[2:]))
        is_repeated = (grid, attrs.get("nearest_mode", "round_prefer_floor")) in REPEATING
        if not is_repeated or not all(isinstance(n, int) for n in factors):
            return None
        has_ties = any(n not in (1, 2, 4, 8, 16) for n in factors)  # which rounding would decide
        return "RESIZE_NEAREST_NEIGHBOR", {"halfPixelCenters": has_ties}
    is_plain = attrs["mode"] == "linear" and grid in _GRIDS and not attrs.get("antialias")
    may_be_single = not all(
        n == m or dims.at_least(m, 2) or dims.at_least(m, 2 * n) for n, m in zip(x.shape, y.shape)
    )
    if not is_plain or (grid == "pytorch_half_pixel" and may_be_single):
        return None
    return "RESIZE_BILINEAR", _GRIDS[grid]


def _scales_exactly(node: Node, scales: Tensor) -> bool:
    """Whether the new sizes need no rounding, since LiteRT takes its scales from them."""
    if scales.value is None:
        return False
    axes = node.attrs.get("axes", range(4))
    for axis, scale in zip(axes, scales.value.tolist()):
        up, down = float(scale).as_integer_ratio()
        if node.inputs[0].shape[axis] * up != node.output.shape[axis] * down:
            return False
    return True


@translates("Resize", fits=_resizing, transposes=True)
def resize(g: Translator, x: Tensor, *operands: Tensor | None, **attrs: Any) -> Tensor | None:
    node = g.typed("Resize", x, *operands, **attrs)
    if (found := _resizing(node)) is None or not all(map(g.can_compute, node.output.shape)):
        return None
    (name, options), shape = found, node.output.shape
    return _on_image(g, name, x, g.sizes(shape[2:]).astype(dtypes.INT32), shape=shape, **options)


@translates("DepthToSpace", "SpaceToDepth", transposes=True)
def blocks(g: Translator, x: Tensor, *, op_type: str, blocksize: int, **_: str) -> Tensor:
    batch, channels, *sizes = x.shape
    if op_type == "DepthToSpace":
        name, shape = "DEPTH_TO_SPACE", (channels // blocksize**2, *(n * blocksize for n in sizes))
    else:
        name, shape = "SPACE_TO_DEPTH", (channels * blocksize**2, *(n // blocksize for n in sizes))
    return _on_image(g, name, x, shape=(batch, *shape), blockSize=blocksize)
