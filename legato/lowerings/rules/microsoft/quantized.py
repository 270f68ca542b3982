"""onnxruntime's ops on 8-bit tensors, as ONNX's own quantization ops around a float op or as an
integer product."""

from collections.abc import Callable
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.ir.traits import PRODUCTS
from legato.lowerings.registry import Rule, lowering
from legato.lowerings.rules.control.recurrent import Products, lstm_layer
from legato.lowerings.rules.microsoft.attention import attention_of_packed
from legato.lowerings.rules.microsoft.fused import MICROSOFT, mask_lengths, plus
from legato.lowerings.rules.microsoft.images import on_channels_first
from legato.lowerings.rules.quantization import requantized
from legato.lowerings.validity import check_structure
from legato.quantized.formats import FORMATS, computing
from legato.quantized.operands import quantized_operands


@lowering("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT, first=True)
def as_standard(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int | None = None,
    op_type: str,
) -> Tensor:
    return g.op(op_type.removeprefix(f"{MICROSOFT}::"), x, scale, zero, axis=axis)


def _real(g: Builder, x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    return g.op("DequantizeLinear", x, scale, zero)


def _softmax(g: Builder, x: Tensor, *, opset: int = 13, axis: int | None = None) -> Tensor:
    """Before opset 13, all axes from `axis` on count as one."""
    if opset >= 13:
        return g.op("Softmax", x, axis=-1 if axis is None else axis)
    first = dims.axis_index(1 if axis is None else axis, x.rank)
    flat = x.reshape(*x.shape[:first], dims.product(x.shape[first:]))
    return g.reshape(g.op("Softmax", flat, axis=-1), x.shape)


def _float_op(op: str) -> Callable[..., Tensor]:
    def formula(g: Builder, *xs: Tensor, channels_last: int = 0, **attrs: Any) -> Tensor:
        check_structure(g.draft(op, 1, *xs, **attrs))  # the quantized op has no schema of its own
        return on_channels_first(g, op, channels_last, *xs, **attrs)

    return formula


# What stands between the quantizers, where that is not the float op with the same attributes.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Concat": lambda g, *parts, axis: g.concat(parts, axis),
    "ReduceMean": lambda g, x, axes=(), keepdims=1: g.mean(x, axes or None, keepdims),
    "Softmax": _softmax,
    "Where": Builder.where,
}


@lowering(*{op for op, entry in FORMATS.items() if entry.result} - computing("Identity", *PRODUCTS))
def between_quantizers(g: Builder, *inputs: Tensor, op_type: str, **attrs: Any) -> Tensor:
    """An op from codes to codes that is no product: dequantize, compute in floats, quantize."""
    entry, node = FORMATS[op_type], g.draft(op_type, 1, *inputs)
    operands, (scale, zero) = quantized_operands(node), map(node.input, entry.result)
    if len(operands) < len(entry.operands) or None in (scale, *(q.scale for q in operands)):
        raise ModelError(f"it is not a valid {op_type}: an operand or a scale is missing")
    condition = inputs[:1] if entry.computes == "Where" else ()
    floats = [_real(g, q.codes, q.scale, q.zero) for q in operands]
    # As a rule, it refuses the attributes that its signature does not take.
    formula = Rule(_FORMULAS.get(entry.computes) or _float_op(entry.computes), 0)
    y: Any = formula(g, g.draft(op_type, 1, *condition, *floats, **attrs))
    zero = g.const(0, operands[0].codes.dtype) if zero is None else zero
    return g.op("QuantizeLinear", y[0], scale, zero)


@lowering("QLinearConv", domain=MICROSOFT)
def conv(g: Builder, x: Tensor, *others: Tensor, channels_last: int = 0, **attrs: Any) -> Tensor:
    if len(others) not in (7, 8) or None in others[:7]:
        raise ModelError("QLinearConv takes 8 inputs, and then perhaps a bias")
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
