"""Where Legato differs from onnxruntime or from ONNX's tests on purpose, and the evidence."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from legato.ir import Arrays, Node, dtypes


class Known(NamedTuple):
    ops: tuple[str, ...]
    applies: Callable[[Node, Arrays], bool]  # to a node that differs on these inputs
    what: str
    evidence: str
    tests: tuple[str, ...] = ()  # ONNX's operator tests that Legato fails for this reason


def _holds_nan(feeds: Arrays) -> bool:
    return any(x.dtype in dtypes.FLOATS and np.isnan(x).any() for x in feeds.values())


KNOWN = [
    Known(
        ("ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"),
        lambda _, feeds: _holds_nan(feeds),
        "a NaN wins a maximum or minimum in Legato, and onnxruntime may skip it",
        "NumPy and PyTorch do as Legato does",
    ),
    Known(
        ("ReduceMean",),
        lambda _, feeds: any(not x.size for x in feeds.values()),
        "the mean of nothing is NaN in Legato, and 0 in onnxruntime",
        "onnx.reference, NumPy and PyTorch give NaN",
    ),
    Known(
        ("Attention",),
        lambda node, _: len(node.outputs) > 3,
        "masked scores in qk_matmul_output are -inf, and the lowest finite value in onnxruntime",
        "it fails ONNX's test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
    ),
    Known(
        ("AveragePool",),
        lambda *_: False,  # onnxruntime agrees
        "with ceil_mode and count_include_pad, what overhangs the padding is not counted",
        "PyTorch and onnxruntime agree, and one of ONNX's tests does not",
        ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",),
    ),
]


def explanations(nodes: Collection[Node], feeds: Arrays) -> list[str]:
    return [
        f"a known difference may be the cause: {entry.what} ({entry.evidence})"
        for entry in KNOWN
        if any(node.op in entry.ops and entry.applies(node, feeds) for node in nodes)
    ]
