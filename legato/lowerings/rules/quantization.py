"""Quantizing, dequantizing, and the products of quantized tensors."""

from typing import Any

import numpy as np

from legato.ir import Builder, Dim, DType, Tensor, dims, dtypes
from legato.ir.dtypes import FLOAT32, FLOAT64, INT32
from legato.lowerings.registry import lowering
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.windows.convolution import conv
from legato.quantized.codes import is_integer, limits
from legato.quantized.formats import DEQUANTIZERS, FORMATS
from legato.quantized.linear import along, levels, spread, steps

_UINT8 = np.dtype(np.uint8)

# An op that only decodes needs no rule of its own.
for _op in DEQUANTIZERS:
    lowering(_op)(FORMATS[_op].operands[0].scheme.decode)


def _stored(g: Builder, values: Tensor, dtype: DType, saturate: int = 1) -> Tensor:
    if is_integer(dtype):
        return clamp(g, values, *limits(dtype)).astype(dtype)
    return g.op("Cast", values, to=dtypes.to_onnx(dtype), saturate=saturate)


@lowering("QuantizeLinear")
def quantize_linear(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    default = _UINT8 if zero_point is None else zero_point.dtype
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else default
    count = steps(g, x, scale, precision, axis=axis, block_size=block_size)
    values = levels(g, count, spread(g, zero_point, x, axis, block_size), dtype)
    return _stored(g, g.assume(values, x.shape), dtype, saturate)


@lowering("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = g.minimum(g.min(x), 0), g.maximum(g.max(x), 0)
    scale = g.where(g.equal(low, high), 1, (high - low) / 255)
    zero_point = _stored(g, g.round(-low / scale), _UINT8)
    return g.op("QuantizeLinear", x, scale, zero_point), scale, zero_point


def _exact_type(depth: Dim, *operands: tuple[Tensor, Tensor | None]) -> DType:
    """The float in which `depth` products of operands less their zero points add up exactly.

    Runtimes multiply matrices of floats many times as fast as matrices of int32.
    """
    if not all(is_integer(x.dtype) for x, _ in operands):
        return FLOAT32
    largest = depth
    for x, zero_point in operands:
        low, high = map(int, limits(x.dtype))
        zeros: tuple[int, ...] = (0,)
        if zero_point is not None:
            zeros = (low, high) if zero_point.value is None else zero_point.ints()
        largest *= max(high - min(zeros, default=0), max(zeros, default=0) - low)
    return FLOAT32 if dims.at_least(2**24, largest) else FLOAT64


def _product(
    g: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Tensor:
    depth = dims.same(a.shape[-1], b.shape[-2:][0], "the inner sizes")
    dtype = _exact_type(depth, (a, a_zero), (b, b_zero))
    left = a.astype(dtype) - along(g, a_zero, dtype, 1)
    return left @ (b.astype(dtype) - along(g, b_zero, dtype, 0))


def _convolution(
    g: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **attrs: Any
) -> Tensor:
    """As a MatMul, since a runtime's Conv may lack float64 or round in Winograd's transform."""
    dtype = _exact_type(dims.product(w.shape[1:]), (x, x_zero), (w, w_zero))
    filters = w.astype(dtype) - along(g, w_zero, dtype, w.rank - 1)
    return conv(g, x.astype(dtype) - along(g, x_zero, dtype, x.rank - 2), filters, **attrs)


def _is_one_integer(zero_point: Tensor) -> bool:
    return zero_point.size == 1 and is_integer(zero_point.dtype)


def _merged(g: Builder, zero_point: Tensor) -> Tensor:
    """One number in place of stored ones that are all equal, as for symmetric weights."""
    values = zero_point.value
    if values is None or values.size < 2 or (values != values.flat[0]).any():
        return zero_point
    return g.const(values.flat[0], values.dtype)


def requantized(g: Builder, total: Tensor, factor: Tensor, zero_point: Tensor) -> Tensor:
    """An integer product, quantized. `factor` is its operands' scales over the result's scale."""
    count, dtype = total.astype(FLOAT32) * factor, zero_point.dtype
    if _is_one_integer(zero_point):
        return g.op("QuantizeLinear", count, g.const(1.0), zero_point.reshape())
    return _stored(g, levels(g, count, along(g, zero_point, FLOAT32, 1), dtype), dtype)


@lowering("MatMulInteger")
def matmul_integer(
    g: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _product(g, a, b, a_zero, b_zero).astype(INT32)


@lowering("ConvInteger")
def conv_integer(
    g: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    return _convolution(g, x, w, x_zero, w_zero, **attrs).astype(INT32)


@lowering("QLinearMatMul")
def qlinear_matmul(g: Builder, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    factor = along(g, a_scale, FLOAT32, 1) * along(g, b_scale, FLOAT32, 0)
    if _is_one_integer(a_zero) and is_integer(b.dtype):  # all that runtimes' MatMulInteger takes
        total = g.op("MatMulInteger", a, b, a_zero, b_zero)
    else:
        total = _product(g, a, b, a_zero, b_zero)
    return requantized(g, total, factor / along(g, y_scale, FLOAT32, 1), y_zero)


@lowering("QLinearConv")
def qlinear_conv(g: Builder, *inputs: Tensor, **attrs: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    w_zero = _merged(g, w_zero)
    if _is_one_integer(w_zero):  # all that runtimes' ConvInteger takes
        total = g.op("ConvInteger", x, w, x_zero, w_zero, **attrs)
    else:
        total = conv_integer(g, x, w, x_zero, w_zero, **attrs)
    total += along(g, bias[0] if bias else None, INT32, x.rank - 2)
    factor = x_scale.reshape() * along(g, w_scale, FLOAT32, x.rank - 2) / y_scale.reshape()
    return requantized(g, total, factor, y_zero)
