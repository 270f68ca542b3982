"""Rows for onnxruntime's own ops."""

import functools
import itertools

import numpy as np

from legato.table.row import SIZES, Row, floats, given, ints

fused = functools.partial(Row, domain="com.microsoft")
X, VECTOR = floats("n", "m", 8), floats(8)
TWO = [sizes | {"n": 2} for sizes in SIZES]  # for inputs that give a length for each sample
BYTES = np.random.default_rng(0).integers(0, 256, 96, np.uint8)


def ids(*shape, high=3):
    return ints(*shape, high=high, dtype=np.int32)


def counts(values):
    return given(values, np.int32)


def each_sequence(qkv, key, value, bias, offsets, bounds):
    """Packed attention, for which onnxruntime has no CPU kernel."""
    q, k, v = qkv.transpose(2, 1, 0, 3) + bias.reshape(3, 2, 1, 4)
    results = []
    for own in itertools.starmap(slice, itertools.pairwise(bounds)):
        weights = np.exp(q[:, own] @ k[:, own].mT / 2)
        results.append(weights / weights.sum(-1, keepdims=True) @ v[:, own])
    return np.concatenate(results, 1).transpose(1, 0, 2).reshape(-1, 8)


ROWS = [
    fused("Gelu", X, tag="microsoft"),
    fused("BiasGelu", X, VECTOR),
    fused("FastGelu", X, VECTOR),
    fused("QuickGelu", X, alpha=1.5),
    Row("SimplifiedLayerNormalization", X, VECTOR, opset=13, outputs=2, float64=False),
    fused("SkipLayerNormalization", X, floats("m", 8), *[VECTOR] * 3, outputs=4, float64=False),
    fused("SkipSimplifiedLayerNormalization", X, X, VECTOR, VECTOR, epsilon=0.1),
    fused("EmbedLayerNormalization", ids("n", "m"), ids("n", "m"), floats(3, 8), floats(5, 8),
          floats(3, 8), VECTOR, VECTOR, ids("n", "m", high=2), outputs=3),
    fused("FusedMatMul", floats("k", "n", "m"), floats("n", "d", "k"), alpha=0.5, transA=1,
          transBatchA=1, transB=1),
    fused("FusedGemm", floats("n", "k"), floats(8, "k"), VECTOR, transB=1, beta=0.5,
          activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4),
    fused("FusedConv", floats("n", 2, "h", "w"), floats(3, 2, 3, 3), floats(3),
          floats("n", 3, "h", "w"), pads=[1] * 4, activation="Clip", activation_params=[0.0, 6.0]),
    fused("MatMulNBits", floats("n", 40), BYTES.reshape(4, 3, 8), floats(4, 3),
          BYTES[:8].reshape(4, 2), None, floats(4), K=40, N=4, block_size=16),
    fused("MatMulNBits", floats("n", 32), BYTES[:32].reshape(4, 2, 4), floats(4, 2), tag="2-bit",
          K=32, N=4, block_size=16, bits=2),
    fused("RotaryEmbedding", X, given([2], np.int64), floats(9, 2), floats(9, 2), tag="offset"),
    fused("RotaryEmbedding", X, ints("n", "m"), floats(9, 4), floats(9, 4), tag="wide-cache",
          num_heads=1, rotary_embedding_dim=4),
    fused("Attention", X, floats(8, 14), floats(14), counts([3, 2, 1, 0]), None,
          floats(1, 2, "m", "m"), tag="projected", num_heads=2, qkv_hidden_sizes=[4, 4, 6],
          sizes=TWO),
    fused("Attention", X, floats(8, 12), floats(12), None, floats(2, "n", 2, "k", 2),
          tag="projected-past", num_heads=2, unidirectional=1, scale=0.2, outputs=2),
    fused("MultiHeadAttention", X, floats("n", "k", 8), floats("n", "k", 4), floats(20),
          ids("n", "k", high=2), num_heads=2, mask_filter_value=-3.0),
    fused("MultiHeadAttention", X, X, X, None, None, None, *[floats("n", 2, "k", 4)] * 2,
          tag="past", num_heads=2, unidirectional=1, outputs=3),
    fused("PackedMultiHeadAttention", floats(4, 2, 3, 4), None, None, floats(24),
          counts([[0, 6, 7], [8, 1, 2], [3, 4, 5]]), counts([0, 1, 1, 4]), num_heads=2,
          reference=each_sequence),
    fused("GroupQueryAttention", floats(2, 3, 64), None, None, None, None, counts([2, 2]),
          counts(3), floats(9, 8), floats(9, 8), tag="prompt", num_heads=2, kv_num_heads=1,
          do_rotary=1, softcap=2.0, local_window_size=2, outputs=3),
    fused("GroupQueryAttention", floats(2, 1, 32), *[floats(2, 1, 16)] * 2,
          *[floats(2, 2, 4, 8)] * 2, counts([4, 2]), counts(5), None, None, None,
          floats(2, 1, 1, 5), floats(4), tag="decoding", num_heads=4, kv_num_heads=2, outputs=3),
    fused("GroupQueryAttention", floats(1, 3, 32), *[floats(1, 3, 16)] * 2,
          *[floats(1, 1, 4, 16)] * 2, counts([9]),
          counts(10), None, None, None, floats(1, 2, 3, 10), tag="windowed", num_heads=2,
          kv_num_heads=1, sliding_window_cache=1, local_window_size=3, outputs=3),
    fused("GroupQueryAttention", floats(1, 1, 32), *[floats(1, 1, 16, differentiable=False)] * 2,
          *[ints(1, 1, 3, 8, high=256, dtype=np.uint8)] * 2, counts([3]), counts(4), *[None] * 5,
          *[np.float32([0.2])] * 2, tag="quantized", num_heads=2, kv_num_heads=1, outputs=3,
          k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=4),
]  # fmt: skip
