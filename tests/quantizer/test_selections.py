"""Models that pick rows by their scores, and hand them to further layers."""

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import model_of, normal
from tests.quantizer.networks import session_of

BEST = "top, rows = TopK (scores, count)"
ABOVE = "passes = Greater (scores, bar) places = NonZero (passes) rows = Squeeze (places, first)"


def two_stages(picking, bar=1.7):
    text = f"""g (float[1, 200, 16] x) => (float[k, 16] y, int64[k] rows) {{
        alone = Squeeze (x, first)
        features = MatMul (alone, w1)
        scores = ReduceMax <keepdims = 0> (features, last)
        {picking}
        picked = Gather (features, rows)
        [second] y = MatMul (picked, w2)
    }}"""
    weights = {"w1": normal(16, 16) / 4, "w2": normal(16, 16, seed=1), "bar": np.float32(bar)}
    return model_of(text, **weights, first=np.array([0]), last=np.array([1]), count=np.array([50]))


def quantized(model, folder, **flags):
    result = legato.load(model).quantize({"x": normal(16, 200, 16)}, **flags)
    result.save(folder / "out.onnx")
    return onnx.load(folder / "out.onnx"), result.quantization


@pytest.mark.parametrize(
    ("picking", "weights", "bound"),
    [(BEST, "int8", 0.03), (ABOVE, "int8", 0.03), (ABOVE, "int4", 0.15)],
    ids=["TopK", "NonZero", "4 bits"],
)
def test_rows_that_both_models_pick_have_the_printed_error(tmp_path, picking, weights, bound):
    source, feeds = two_stages(picking), {"x": normal(1, 200, 16, seed=1)}
    result, summary = quantized(source, tmp_path, weights=weights)
    (got, ours), (expected, theirs) = (session_of(m).run(None, feeds) for m in (result, source))
    common, here, there = np.intersect1d(ours, theirs, return_indices=True)
    error = np.linalg.norm(got[here] - expected[there]) / np.linalg.norm(expected[there])
    assert len(common) > 0.8 * len(theirs) and error < bound
    assert summary.errors["y"] == pytest.approx(error, 0.3) and "scores" in summary.errors


def test_a_layer_that_gets_no_rows_is_rounded_without_them(tmp_path):
    _, summary = quantized(two_stages(ABOVE, bar=100), tmp_path, weights="int4")
    assert any("no finite rows: second" in note for note in summary.notes)
