"""A target with a `trusted` table keeps only what there is evidence for, unless that is dear."""

import numpy as np
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, parsed

TABLE = """
[trusted]
Softmax = ["rank=2", "axis:last"]
Relu = []
"""


def legalized(source, tmp_path):
    (file := tmp_path / "target.toml").write_text(TABLE)
    return legato.load(source).legalize_with_report(file)


@pytest.mark.parametrize(
    ("node", "stays"),
    [
        ("Softmax<axis = 1>(x)", True),
        ("Relu(x)", True),
        ("Exp(x)", True),  # a primitive
        ("Softmax<axis = 0>(x)", False),
        ("Softsign(x)", False),
    ],
)
def test_a_node_without_evidence_is_rewritten(node, stays, tmp_path):
    source = parsed(f"(float[n, 4] x) => (float[n, 4] y) {{ y = {node} }}")
    result, report = legalized(source, tmp_path)
    assert_alike(result.to_onnx(), source, x=noise(3, 4))
    assert (op_types(source) == op_types(result.to_onnx())) == stays
    assert ["evidence" in rewrite.reason for rewrite in report.rewritten] == [True] * (not stays)


def test_a_node_stays_if_its_rewrite_needs_a_loop(tmp_path):
    text = "(float[n, 2, 4] x) => (float[n, 1, 2, 5] y) { y = RNN<hidden_size = 5>(x, w, r) }"
    result, report = legalized(parsed(text, w=noise(1, 5, 4), r=noise(1, 5, 5)), tmp_path)
    assert op_types(result.to_onnx()) == {"RNN"} and not report.rewritten


@pytest.mark.parametrize("target", ["onnxruntime-1.16", "onnxruntime-web", "opencv", "openvino"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = LeakyRelu<alpha = 0.2>(x)",
        "y = ReduceMean<axes = [-1]>(x)",
        "y, z = Split<axis = 1>(x)",
        "y = BatchNormalization<momentum = 0.97>(x, v, v, v, v)",
        'y = Resize<mode = "linear", nearest_mode = "floor">(x, , twice)',
    ],
)
def test_what_exporters_write_most_is_left_alone(target, nodes):
    stored = {"v": abs(noise(4)), "twice": np.float32([1, 1, 2, 2])}
    source = parsed(f"(float[n, 4, 5, 5] x) => (y) {{ {nodes} }}", 17, **stored)
    result, report = legato.load(source).legalize_with_report(target)
    assert not report.rewritten
    assert_alike(result.to_onnx(), source, x=noise(3, 4, 5, 5))
