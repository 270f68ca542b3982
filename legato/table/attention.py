"""Rows for ONNX's attention ops."""

import numpy as np

from legato.table.row import SIZES, Row, bools, floats, given, ints

TWO_SAMPLES = [sizes | {"n": 2} for sizes in SIZES]
Q, K, V = floats("n", 4, "m", 3), floats("n", 2, "k", 3), floats("n", 2, "k", 5)
PAST = floats("n", 2, "d", 3), floats("n", 2, "d", 5)

ROWS = [
    Row("Attention", floats("n", "m", 6), floats("n", "k", 6), floats("n", "k", 4), tag="packed",
        q_num_heads=2, kv_num_heads=2, is_causal=1, scale=0.3),
    Row("Attention", Q, K, V, floats(4, "m", "k"), tag="bias", softcap=1.5, outputs=4,
        qk_matmul_output_mode=2),
    Row("Attention", Q, K, V, bools("n", 1, "m", "k"), tag="mask", outputs=4,
        qk_matmul_output_mode=3, softmax_precision=11),
    Row("Attention", Q, K, V, None, *PAST, tag="past-window", outputs=3, left_window_size=2,
        right_window_size=1),
    Row("Attention", Q, floats("n", 1, "h", 3), floats("n", 1, "h", 3), floats("m", 6), None, None,
        given([2, 6], np.int64), tag="lengths", is_causal=1, sizes=TWO_SAMPLES),
    Row("Attention", Q, K, V, floats("n", 1, 1, "k"), tag="padding"),
    Row("RotaryEmbedding", floats("n", 2, "m", 4), floats(1, "m", 2), floats(1, "m", 2),
        tag="shared"),
    Row("RotaryEmbedding", floats("n", 2, "m", 6), floats(5, 3), floats(5, 3),
        ints("n", "m", high=5)),
    Row("RotaryEmbedding", floats("n", "m", 12), floats("n", "m", 2), floats("n", "m", 2),
        tag="partial", num_heads=2, rotary_embedding_dim=4, interleaved=1),
    Row("LinearAttention", floats("n", "m", 8), floats("n", "m", 4), floats("n", "m", 6),
        q_num_heads=4, kv_num_heads=2, update_rule="linear", outputs=2),
    Row("LinearAttention", floats("n", "m", 4), floats("n", "m", 4, low=-0.7, high=0.7),
        floats("n", "m", 12), floats("n", 4, 2, 3), floats("n", "m", 8, high=0),
        floats("n", "m", 1, low=0, high=1), tag="gated-delta", q_num_heads=2, kv_num_heads=2,
        v_num_heads=4, scale=0.5, outputs=3),
]  # fmt: skip
