"""What a convolution or a matrix product can take over from its neighbours."""

from dataclasses import replace
from typing import Any

import numpy as np

from legato.convert.fuse.fuser import FLOAT, Fuser, fusion
from legato.ir import DType, Node, Tensor, lineage, traits
from legato.ir.match import ANY, KNOWN, Match, op, var

_CONV = op(traits.CONVOLUTIONS, ANY, KNOWN).named("conv")
_SHIFTS = ("Add", "Sub")
_C = KNOWN.named("c")
_MATRIX = FLOAT.where(lambda x: len(x.known_shape or ()) == 2)


@fusion((_MATRIX @ _MATRIX).named("product") + var("bias"), absorbs="product")
def gemm(g: Fuser, found: Match) -> Tensor | None:
    product, bias = found.node("product"), found["bias"]
    sizes = zip(bias.shape[::-1], product.output.shape[::-1])
    if bias.rank > 2 or any(n not in (1, m) for n, m in sizes):  # Gemm broadcasts only the bias
        return None
    return g.again(replace(product, op="Gemm"), *product.inputs, bias)


@fusion(op("BatchNormalization", _CONV, KNOWN, KNOWN, KNOWN, KNOWN), absorbs="conv")
def batch_norm_after(g: Fuser, found: Match) -> Tensor | None:
    norm = found.node("y")
    if norm.attrs.get("training_mode"):
        return None
    scale, bias, mean, variance = (x.numpy().astype(float) for x in norm.inputs[1:])
    gain = scale / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return _rescaled(g, found.node("conv"), gain, bias - mean * gain, norm.inputs[2])


@fusion(_CONV * _C | _CONV / _C | _CONV + _C | _CONV - _C, absorbs="conv")
def scale_or_shift_after(g: Fuser, found: Match) -> Tensor | None:
    if (c := _by_channel(found["c"], found["conv"])) is None:
        return None
    with np.errstate(all="ignore"):
        gain_and_shift = {"Mul": (c, 0), "Div": (1 / c, 0), "Add": (1, c), "Sub": (1, -c)}
    gain, shift = gain_and_shift[name := found.node("y").op]
    return _rescaled(g, found.node("conv"), gain, shift, found["c"] if name in _SHIFTS else None)


@fusion(op("Conv", (var("x") * _C | var("x") / _C).named("scaled"), KNOWN), absorbs="scaled")
def scale_before(g: Fuser, found: Match) -> Tensor | None:
    conv, x = found.node("y"), found["x"]
    _, w, *bias = conv.inputs
    if x.known_shape != found["scaled"].shape or (c := _by_channel(found["c"], x)) is None:
        return None
    if c.size > 1 and conv.attrs.get("group", 1) > 1:
        return None
    apply = np.multiply if found.node("scaled").op == "Mul" else np.divide
    with np.errstate(all="ignore"):
        weights = _finite(apply(w.numpy(), c.reshape(1, -1, *[1] * (w.rank - 2))), w.dtype)
    return None if weights is None else g.again(conv, x, _in_place_of(g, w, weights), *bias)


@fusion(op("Conv", op("Pad", var("x"), KNOWN.named("pads")).named("padded")), absorbs="padded")
def zero_padding_before(g: Fuser, found: Match) -> Tensor | None:
    conv, pad = found.node("y"), found.node("padded")
    if not _adds_zeros(pad) or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    widths = found["pads"].numpy().reshape(2, -1)
    if widths[:, :2].any() or (widths < 0).any():  # the batch or the channels, or a crop
        return None
    pads = widths[:, 2:].ravel() + conv.attrs.get("pads", 0)
    return g.again(conv, found["x"], *conv.inputs[1:], pads=pads.tolist(), auto_pad=None)


def _adds_zeros(pad: Node) -> bool:
    """And has a width for each axis."""
    value, axes = pad.input(2), pad.input(3)
    is_zero = value is None or (value.value is not None and not value.value.any())
    return is_zero and axes is None and pad.attrs.get("mode", "constant") == "constant"


def _by_channel(c: Tensor, x: Tensor) -> np.ndarray | None:
    """A constant as a vector, if it has one number for all of `x` or one for each channel."""
    shape = (1,) * (x.rank - c.rank) + c.shape
    fits = c.rank <= x.rank and c.size == shape[1] and c.size in (1, x.shape[1])
    return c.numpy().astype(float).ravel() if fits else None


def _rescaled(g: Fuser, conv: Node, gain: Any, shift: Any, added: Tensor | None) -> Tensor | None:
    """`conv * gain + shift`, each by output channel, as one convolution. It shifts by `added`."""
    x, w, b = conv.inputs[0], conv.inputs[1], conv.input(2)
    if b is not None and b.value is None:
        return None
    gain, kernel = np.broadcast_to(gain, int(conv.output.shape[1])), (1,) * (w.rank - 2)
    if conv.op == "Conv":
        factors = gain.reshape(-1, 1, *kernel)
    else:  # its weights are laid out as (input channels, output channels of a group, ...)
        groups = conv.attrs.get("group", 1)
        factors = gain.reshape(groups, -1, *kernel).repeat(len(w.numpy()) // groups, 0)
    with np.errstate(all="ignore"):
        weights = _finite(w.numpy().astype(float) * factors, w.dtype)
        bias = _finite((0 if b is None else b.numpy().astype(float)) * gain + shift, w.dtype)
    if weights is None or bias is None:
        return None
    if (gain != 1).any():
        w = _in_place_of(g, w, weights)
    learned = added is not None and bool(lineage.sources(added.value))
    if b is not None:
        b = _in_place_of(g, b, bias, added)
    elif bias.any() or learned:
        b = g.initializer(None, lineage.derived(bias, None if added is None else added.value))
    return g.again(conv, x, w, b)


def _in_place_of(g: Fuser, x: Tensor, array: np.ndarray, added: Tensor | None = None) -> Tensor:
    return g.initializer(
        x.name, lineage.derived(array, x.value, None if added is None else added.value)
    )


def _finite(values: np.ndarray, dtype: DType) -> np.ndarray | None:
    """In the type of the weights, unless that overflows."""
    rounded = values.astype(dtype)
    return rounded if np.isfinite(rounded).all() else None
