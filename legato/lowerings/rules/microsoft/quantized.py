"""onnxruntime's ops on 8-bit tensors, as ONNX's own quantization ops around a float op or as an
integer product."""

from collections.abc import Callable
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.control.recurrent import Products, lstm_layer
from legato.lowerings.rules.microsoft.attention import attention_of_packed
from legato.lowerings.rules.microsoft.fused import MICROSOFT, mask_lengths, plus
from legato.lowerings.rules.microsoft.images import on_channels_first
from legato.lowerings.rules.quantization import requantized


@lowering("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None = None
) -> Tensor:
    return g.op("QuantizeLinear", x, scale, zero, axis=axis)


@lowering("DequantizeLinear", domain=MICROSOFT, first=True)
def dequantize_linear(
    g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None = None
) -> Tensor:
    """As the standard op, which a target may keep."""
    return g.op("DequantizeLinear", x, scale, zero, axis=axis)


def _real(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return g.op("DequantizeLinear", x, scale, zero)


def _quantized(g: Builder, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return g.op("QuantizeLinear", y, scale, g.const(0, like.dtype) if zero is None else zero)


def _unary(name: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register `formula(g, x, **attributes)` of floats as the op that has this name."""

    def register(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @lowering(name, domain=MICROSOFT)
        def rule(
            g: Builder,
            x: Tensor,
            x_scale: Tensor,
            x_zero: Tensor | None,
            y_scale: Tensor,
            y_zero: Tensor | None = None,
            **attrs: Any,
        ) -> Tensor:
            y = formula(g, _real(g, x, x_scale, x_zero), **attrs)
            return _quantized(g, y, y_scale, y_zero, like=x)

        return formula

    return register


@_unary("QLinearSigmoid")
def sigmoid(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    return g.op("Sigmoid", x, **attrs)


@_unary("QLinearLeakyRelu")
def leaky_relu(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    return g.op("LeakyRelu", x, **attrs)


@_unary("QLinearSoftmax")
def softmax(g: Builder, x: Tensor, *, opset: int = 13, axis: int | None = None) -> Tensor:
    """Before opset 13, all axes from `axis` on count as one."""
    if opset >= 13:
        return g.op("Softmax", x, axis=-1 if axis is None else axis)
    first = dims.axis_index(1 if axis is None else axis, x.rank)
    flat = x.reshape(*x.shape[:first], dims.product(x.shape[first:]))
    return g.reshape(g.op("Softmax", flat, axis=-1), x.shape)


@_unary("QLinearAveragePool")
def average_pool(g: Builder, x: Tensor, *, channels_last: int = 0, **attrs: Any) -> Tensor:
    return on_channels_first(g, "AveragePool", channels_last, x, **attrs)


@_unary("QLinearGlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor, *, channels_last: int = 0) -> Tensor:
    return on_channels_first(g, "GlobalAveragePool", channels_last, x)


@_unary("QLinearReduceMean")
def reduce_mean(g: Builder, x: Tensor, *, axes: tuple[int, ...] = (), keepdims: int = 1) -> Tensor:
    return g.mean(x, axes or None, keepdims)


def _binary(op: str) -> None:
    @lowering(f"QLinear{op}", domain=MICROSOFT)
    def rule(
        g: Builder,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = g.op(op, _real(g, a, a_scale, a_zero), _real(g, b, b_scale, b_zero))
        return _quantized(g, y, y_scale, y_zero, like=a)


_binary("Add")
_binary("Mul")


def _all_real(g: Builder, operands: tuple[Tensor, ...]) -> list[Tensor]:
    """From tensors that are each followed by a scale and a zero point."""
    if not operands or len(operands) % 3:
        raise ModelError("each of its operands needs a scale and a zero point")
    return [_real(g, *operands[i : i + 3]) for i in range(0, len(operands), 3)]


@lowering("QLinearConcat", domain=MICROSOFT)
def concat(g: Builder, y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    return g.op("QuantizeLinear", g.concat(_all_real(g, operands), axis), y_scale, y_zero)


@lowering("QLinearWhere", domain=MICROSOFT)
def where(
    g: Builder,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = g.where(condition, _real(g, a, a_scale, a_zero), _real(g, b, b_scale, b_zero))
    return g.op("QuantizeLinear", y, y_scale, y_zero)


@lowering("QLinearConv", domain=MICROSOFT)
def conv(g: Builder, x: Tensor, *others: Tensor, channels_last: int = 0, **attrs: Any) -> Tensor:
    if len(others) not in (7, 8):
        raise ModelError(f"QLinearConv takes 8 or 9 inputs, not {1 + len(others)}")
    return on_channels_first(g, "QLinearConv", channels_last, x, *others, **attrs)


@lowering("QGemm", domain=MICROSOFT)
def gemm(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The result is a float unless it has a scale."""
    total = g.op("MatMulInteger", a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    total, factor = plus(total, c), a_scale * alpha * b_scale
    if y_scale is None:
        return total.astype(dtypes.FLOAT32) * factor
    if y_zero is None:
        raise ModelError("y_scale and y_zero_point must be given together")
    return requantized(g, total, factor / y_scale, y_zero)


@lowering("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(
    g: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = g.op("MatMulInteger", a, b, a_zero, b_zero).astype(dtypes.FLOAT32)
    factor = a_scale.astype(dtypes.FLOAT32) * b_scale.astype(dtypes.FLOAT32)
    return plus((total * factor).astype(a_scale.dtype), bias)


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    g: Builder,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = g.ops("DynamicQuantizeLinear", 3, x)
    return matmul_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowering("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    **attrs: Any,
) -> list[Tensor]:
    """The input is quantized once, and the state at each step. The weights are transposed."""

    def product_with(*parts: Tensor) -> Callable[[Tensor, int], Tensor]:
        return lambda rows, d: dynamic_matmul(g, rows, *(g.gather(part, d) for part in parts))

    products = Products(product_with(w, w_scale, w_zero), product_with(r, r_scale, r_zero))
    operands = (x, w.mT, r.mT, b, lengths)
    return lstm_layer(g, operands, [initial_h, initial_c], peepholes, products=products, **attrs)


@lowering("QAttention", domain=MICROSOFT)
def attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    **attrs: Any,
) -> list[Tensor]:
    qkv = matmul_to_float(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention_of_packed(g, qkv, mask, past, None, num_heads, outputs, **attrs)


@lowering("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: Builder, ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """The inputs are three tables, gamma and beta; a mask; five scales; and five zero points."""
    if len(inputs) != 16:
        raise ModelError(f"QEmbedLayerNormalization takes 18 inputs, not {2 + len(inputs)}")
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, segments, gamma, beta = zip(stored, scales, zeros)

    def rows(table: tuple[Tensor, Tensor, Tensor], indices: Tensor) -> Tensor:
        values, scale, zero = table
        return _real(g, g.gather(values, indices), scale, zero)

    total = plus(rows(words, ids), rows(positions, g.arange(ids.shape_of_rank(2)[1])))
    if segment_ids is not None:
        total = plus(total, rows(segments, segment_ids))
    y = g.op("LayerNormalization", total, _real(g, *gamma), _real(g, *beta), epsilon=epsilon)
    return [y, mask_lengths(g, mask, ids)]
