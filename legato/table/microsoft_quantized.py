"""Rows for what onnxruntime's quantizer writes, and for its mixtures of experts."""

import ml_dtypes
import numpy as np

from legato.table.microsoft import BYTES, TWO, VECTOR, X, counts, fused, ids
from legato.table.quantization import SEVEN_BITS, scales, signed, unsigned
from legato.table.row import bools, floats, given, ints

IMAGE = ("n", 3, "h", "w")
LAST = ("n", "h", "w", 3)
FIXED = floats("n", "m", 8, differentiable=False)


def quantized(*shape, draw=unsigned):
    """A tensor, its scale and its zero point."""
    return draw(*shape), scales(), draw()


def stored(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def small_signed(*shape):
    return ints(*shape, low=-SEVEN_BITS // 2, high=SEVEN_BITS // 2, dtype=np.int8)


RESULT = given(0.0213), given(120, np.uint8)
SIGNED_RESULT = given(0.0213), given(-7, np.int8)
SHARES = given(1 / 256), given(0, np.uint8)
STEPS = np.float32([0.02, 0.01])
BIAS = ints(4, high=999, dtype=np.int32)
TOKENS = floats(6, 32, low=-0.5, high=0.5), floats(6, 4, differentiable=False)


def mean_of_levels(x, x_scale, x_zero, y_scale, y_zero):
    mean = ((np.float32(x) - x_zero) * x_scale).mean(1)
    return np.clip(np.round(mean / y_scale) + y_zero, 0, 255).astype(np.uint8)


def sum_of_levels(a, a_scale, _, b, b_scale, __, y_scale):
    return np.clip(np.round((a * a_scale + b * b_scale) / y_scale), 0, 255).astype(np.uint8)


def gated_experts(x, logits, w1, b1, w2, b2, w3):
    """Every expert is computed, and all but the best two get no share."""
    gate, value = (np.einsum("tk,enk->ten", x, w) for w in (w1, w3))
    each = np.einsum("tek,enk->ten", gate / (1 + np.exp(-gate)) * value, w2)
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -2:-1])
    return np.einsum("ten,te->tn", each, shares / shares.sum(1, keepdims=True))


ROWS = [
    fused("QuantizeLinear", FIXED, scales("m"), ints("m", dtype=np.int16), tag="microsoft", axis=1),
    fused("DequantizeLinear", ints("n", 3, high=60000, dtype=np.uint16),
          scales(differentiable=True), ints(dtype=np.uint16), tag="microsoft", float64=False),
    fused("QLinearAdd", *quantized("n", "m"), *quantized("m"), *RESULT),
    fused("QLinearAdd", unsigned("n"), scales(), None, unsigned("n"), scales(), None, given(0.2),
          tag="no-zero-points", reference=sum_of_levels),
    fused("QLinearMul", *quantized("n", 1, draw=signed), *quantized("m", draw=signed),
          *SIGNED_RESULT),
    fused("QLinearSigmoid", *quantized("n", "m"), *SHARES),
    fused("QLinearLeakyRelu", *quantized("n", "m"), *RESULT, alpha=0.2),
    fused("QLinearSoftmax", *quantized("n", "m", "k"), *SHARES, axis=1, opset_=13),
    fused("QLinearSoftmax", *quantized("n", "m", "k"), *SHARES, axis=1, opset_=11, tag="flat"),
    fused("QLinearAveragePool", *quantized(*IMAGE), *RESULT, kernel_shape=[3, 2], strides=[2, 1],
          pads=[1, 0, 1, 1]),
    fused("QLinearAveragePool", *quantized(*LAST), *RESULT, kernel_shape=[3, 3], channels_last=1,
          pads=[1] * 4, count_include_pad=1, tag="channels-last"),
    fused("QLinearGlobalAveragePool", *quantized(*LAST), *RESULT, channels_last=1),
    fused("QLinearReduceMean", *quantized("n", "m"), *RESULT, axes=[1], keepdims=0,
          reference=mean_of_levels),
    fused("QLinearConcat", *RESULT, *quantized("n", "m"), *quantized("n", "k"), axis=-1),
    fused("QLinearWhere", bools("n", 1), *quantized("n", "m"), *quantized("m"), *RESULT),
    fused("QLinearConv", *quantized(*LAST), stored(4, 3, 3, 3), scales(4), np.uint8([128] * 4),
          given(0.2), given(120, np.uint8), BIAS, channels_last=1, pads=[1] * 4, tag="microsoft"),
    fused("NhwcMaxPool", unsigned(*LAST), kernel_shape=[2, 3], strides=[2, 2], pads=[1] * 4),
    fused("QGemm", *quantized("k", "n"), unsigned(4, "k"), scales(4), unsigned(4), BIAS,
          given(0.2), given(120, np.uint8), transA=1, transB=1),
    fused("QGemm", *quantized("n", "k"), *quantized("k", 4), BIAS, alpha=0.5, tag="to-float"),
    fused("MatMulIntegerToFloat", unsigned("n", "m", "k"), small_signed("k", 8), scales(),
          scales(8), unsigned(), None, VECTOR, float64=False),
    fused("DynamicQuantizeMatMul", FIXED, unsigned(8, 8), scales(8), unsigned(8), VECTOR,
          float64=False),
    fused("DynamicQuantizeLSTM", FIXED, stored(2, 8, 12), stored(2, 3, 12),
          floats(2, 24, differentiable=False), None, floats(2, "m", 3, differentiable=False), None,
          None, STEPS, np.uint8([120, 130]), STEPS, np.uint8([128, 110]), hidden_size=3,
          direction="bidirectional", outputs=3),
    fused("QAttention", unsigned("n", "m", 8), unsigned(8, 12), floats(12), given(0.002),
          scales(12), counts([3, 2]), unsigned(), unsigned(12), num_heads=2, sizes=TWO,
          float64=False),
    fused("QAttention", unsigned("n", "m", 8), small_signed(8, 12), floats(12), given(0.002),
          scales(), None, unsigned(), None, floats(2, "n", 2, "k", 2), num_heads=2,
          unidirectional=1, outputs=2, tag="past", float64=False),
    fused("QEmbedLayerNormalization", ids("n", "m"), ids("n", "m"), unsigned(3, 8), unsigned(5, 8),
          unsigned(3, 8), unsigned(8), unsigned(8), ids("n", "m", high=2), *[scales()] * 5,
          *[unsigned()] * 5, outputs=2),
    fused("MatMulBnb4", floats("n", 7), BYTES[:18], floats(3), K=7, N=5, block_size=16,
          quant_type=1, tag="nf4", float64=False),
    fused("MatMulBnb4", floats("n", 8), BYTES[:32], floats(2), K=8, N=8, block_size=32,
          quant_type=0, tag="fp4", float64=False),
    fused("MatMulBnb4", floats("n", 2), np.uint8([0x35, 0x0B, 0x7D, 0x33]), floats(1), K=4, N=2,
          block_size=16, quant_type=0, transB=0, tag="untransposed", float64=False,
          reference=lambda x, _, s: x @ np.float32([[1, 0.5, 0, -1], [0.25, -0.5, 1, 1]]) * s),
    fused("GatherBlockQuantized", stored(3, 24), ints("n", "m", low=-4, high=4), floats(3, 3),
          stored(3, 2), block_size=16, tag="packed", float64=False),
    fused("GatherBlockQuantized", stored(3, 20), ints("n"), floats(3, 2), bits=8, block_size=16,
          tag="bytes", float64=False),
    fused("GatherBlockQuantized", stored(20, 3, dtype=ml_dtypes.int4, low=-8, high=8),
          ints("n", "m", high=20), floats(2, 3), stored(2, 3, dtype=ml_dtypes.int4, high=3),
          block_size=16, quantize_axis=0, tag="along-blocks", opset=21, lowest_opset=21,
          float64=False),
    fused("MoE", X, floats(6, 4), floats(4, 5, 8), floats(4, 5), floats(4, 8, 5), floats(4, 8), k=2,
          activation_type="gelu", sizes=[{"n": 2, "m": 3}, {"n": 1, "m": 6}]),
    fused("MoE", floats("m", 8), floats("m", 4), floats(4, 6, 8), None, floats(4, 8, 3), k=2,
          activation_type="swiglu", swiglu_fusion=1, swiglu_limit=2.0, activation_alpha=1.7,
          activation_beta=1.0, normalize_routing_weights=1, tag="swiglu"),
    fused("MoE", floats("m", 8), floats("m", 4), floats(4, 5, 8), None, floats(4, 8, 5), None,
          floats(4, 5, 8), k=2, activation_type="silu", normalize_routing_weights=1, tag="gated",
          reference=gated_experts),
    fused("QMoE", *TOKENS, stored(4, 64, 16), scales(4, 64), floats(4, 64), stored(4, 32, 16),
          scales(4, 32), floats(4, 32), k=2, activation_type="swiglu", swiglu_fusion=1,
          float64=False),
    fused("QMoE", *TOKENS, stored(4, 64, 16), scales(4, 64, 2), None, stored(4, 32, 16),
          scales(4, 32, 2), None, None, None, None, stored(4, 64, 1), stored(4, 32, 1), None,
          floats(6, 4, low=0.1), k=2, activation_type="swiglu", swiglu_fusion=1, block_size=16,
          normalize_routing_weights=1, tag="blocks", float64=False),
    fused("QMoE", *TOKENS, stored(4, 64, 32), scales(4, 64), None, stored(4, 32, 32),
          scales(4, 32), None, None, None, None, stored(4, 64), stored(4, 32), k=1,
          activation_type="swiglu", swiglu_fusion=1, expert_weight_bits=8, tag="bytes",
          float64=False),
]  # fmt: skip
