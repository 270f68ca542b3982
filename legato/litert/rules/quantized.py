"""QuantizeLinear and DequantizeLinear. `integers/` then gives their scales to tensors."""

import numpy as np

from legato.ir import Node, Tensor, dims
from legato.ir.dtypes import FLOAT32, INT32, INT64
from legato.legalize.targets.operands import is_derived
from legato.litert.integers import kernels
from legato.litert.integers.codes import INT8, UINT8
from legato.litert.table import translates
from legato.litert.translator import Translator, made_by
from legato.quantized.codes import limits

_ON_CODES = kernels.SELECTING - {"PAD", "SELECT_V2"}


def _has_builtin(node: Node) -> bool:
    """Activations have one scale, and weights may have one for each channel."""
    x, scale, zero = node.inputs[0], node.inputs[1], node.input(2)
    real, codes = (x, node.output) if node.op == "QuantizeLinear" else (node.output, x)
    if scale.value is None or (zero is not None and zero.value is None) or x.known_shape is None:
        return False
    is_stored_bias = codes.dtype == INT32 and x.value is not None
    is_linear = not node.attrs.get("block_size") and not node.attrs.get("precision")
    return (
        is_linear
        and (codes.dtype in (INT8, UINT8) or is_stored_bias)
        and real.dtype == scale.dtype == FLOAT32
        and (scale.size == 1 or (scale.rank == 1 and is_derived(x)))
        and _are_steps(scale.value)
    )


def _are_steps(scales: np.ndarray) -> bool:
    return bool(((scales >= np.finfo(FLOAT32).tiny) & (scales < np.inf)).all())


def _has_small_blocks(node: Node) -> bool:
    """Whether it decodes a stored weight of 4 bits, with a stored scale for each block."""
    x, *parameters = node.reads()
    axis, block_size = node.attrs.get("axis", 1), node.attrs.get("block_size")
    if not block_size or any(each.value is None for each in node.reads()):
        return False
    if x.dtype.name not in ("int4", "uint4") or not -x.rank <= axis < x.rank or x.size == 0:
        return False
    blocks = dims.replaced(x.shape, axis, -(-x.shape[axis] // block_size))
    return (
        all(each.shape == blocks for each in parameters)
        and node.output.dtype == parameters[0].dtype == FLOAT32
        and _are_steps(parameters[0].numpy())
    )


def _by_channel(parameter: Tensor, x: Tensor, axis: int) -> np.ndarray:
    shape = [-1 if each == axis % max(x.rank, 1) else 1 for each in range(x.rank)]
    return parameter.numpy().reshape(shape)


@translates("QuantizeLinear", fits=_has_builtin)
def quantize(
    g: Translator, x: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: int
) -> Tensor | None:
    node = g.typed("QuantizeLinear", x, scale, zero, **attrs)
    if not _has_builtin(node):
        return None
    dtype = node.output.dtype
    zero = g.const(0, dtype) if zero is None else zero
    if x.value is not None:
        step, offset = (_by_channel(p, x, attrs.get("axis", 1)) for p in (scale, zero))
        levels = np.rint(x.value / step) + offset
        return g.const(np.clip(levels, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
    if scale.size != 1:
        return None
    return g.builtin("QUANTIZE", x, scale.reshape(), zero.reshape(), dtype=dtype)


@translates("DequantizeLinear", fits=lambda node: _has_builtin(node) or _has_small_blocks(node))
def dequantize(
    g: Translator, x: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: int
) -> Tensor | None:
    node = g.typed("DequantizeLinear", x, scale, zero, **attrs)
    if _has_small_blocks(node):
        return _by_blocks(g, x, scale, zero, attrs.get("axis", 1), attrs["block_size"])
    if not _has_builtin(node):
        return None
    zero, axis = g.const(0, x.dtype) if zero is None else zero, attrs.get("axis", 1)
    if x.dtype == INT32:  # a bias, which its layer rounds again
        step, offset = (_by_channel(p, x, axis) for p in (scale, zero))
        return g.const((x.numpy() - offset).astype(FLOAT32) * step)
    if scale.size == 1:
        return _decoded(g, x, scale.reshape(), zero.reshape())
    if x.value is None:
        return None
    return g.builtin("DEQUANTIZE", x, scale, zero, dtype=FLOAT32, axis=axis % x.rank)


def _by_blocks(
    g: Translator, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """Each block is stored as a row of bytes, which is a channel with a scale of its own."""
    codes, steps = (np.moveaxis(each.numpy(), axis, -1) for each in (x, scale))
    length = codes.shape[-1]
    block_size = min(block_size, length)
    padded = steps.shape[-1] * block_size
    widths = [(0, 0)] * (x.rank - 1) + [(0, padded - length)]
    rows = np.pad(codes.astype(INT8), widths).reshape(-1, block_size)
    if zero is not None:
        rows = rows - np.moveaxis(zero.numpy(), axis, -1).astype(INT8).reshape(-1, 1)
    operands = g.const(rows), g.const(steps.ravel()), g.const(0, INT8)
    y = g.builtin("DEQUANTIZE", *operands, dtype=FLOAT32, axis=0).reshape(*codes.shape[:-1], padded)
    return g.moveaxis(y if padded == length else g.narrow(y, -1, 0, length), -1, axis)


def _decoded(g: Translator, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """What moves or selects codes does so on their values, where `integers/` finds it."""
    if x.dtype != zero.dtype and x.value is not None:  # the fill of a widened node
        codes = x.value.astype(FLOAT32).clip(*limits(zero.dtype))  # a pool pads with the lowest
        return g.const((codes - zero.item()) * scale.numpy())
    if not _follows_codes(x, zero):
        return g.builtin("DEQUANTIZE", x, scale, zero, dtype=FLOAT32, axis=0)
    node = x.node
    assert node is not None
    data = _data(node)
    inputs = [_decoded(g, each, scale, zero) if each in data else each for each in node.inputs]
    if node.op_type == "CAST":
        return inputs[0]
    types = [Tensor(FLOAT32, y.shape) for y in node.outputs]
    with g.on_behalf_of(node.origin):
        return g.builtins(node.op_type, inputs, types, **node.attrs)[node.outputs.index(x)]


def _data(node: Node) -> tuple[Tensor, ...]:
    if node.op_type in ("CONCATENATION", "MAXIMUM", "MINIMUM"):
        return node.inputs
    return {"PADV2": node.inputs[::2], "SPLIT": node.inputs[1:]}.get(node.op_type, node.inputs[:1])


def _follows_codes(x: Tensor, zero: Tensor) -> bool:
    """Whether it is selected from other codes, be it by way of a wider type."""
    node = made_by(x, "CAST", *_ON_CODES)
    if node is None or x.dtype not in (zero.dtype, INT32, INT64, FLOAT32):
        return False
    return all(
        each.dtype == zero.dtype or _is_lowest(each, node) or _follows_codes(each, zero)
        for each in _data(node)
    )


def _is_lowest(x: Tensor, reader: Node) -> bool:
    """Whether it is the padding of a MaxPool."""
    return reader.op_type == "PADV2" and x.value is not None and bool((x.value == -np.inf).all())


def with_scale(g: Translator, y: Tensor) -> Tensor:
    """An output that only moves codes, as the result of a QUANTIZE, whose scale it then has."""
    x = y
    while node := made_by(x, *kernels.MOVING - {"CONCATENATION"}):
        (x,) = _data(node)
    if x is y or not (node := made_by(x, "QUANTIZE")):
        return y
    return g.builtin("QUANTIZE", _decoded(g, y, *node.inputs[1:]), *node.inputs[1:], dtype=y.dtype)
