"""What is written for a shipped target is right on its engine, where the source is not."""

import importlib.util
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from legato.engines.process import Engine, EngineError
from legato.frontends import files
from legato.legalize.targets.target_file import find_target
from tests import oracles
from tests.textual import noise, parsed

SAMPLES = Path(__file__).parents[3] / "samples"
PACKAGES = {"openvino": "openvino", "opencv": "cv2", "tract": "tract"}
FEEDS = {"x": 40 * noise(2, 4, 5, 5)}
# A node, its stored operand, and the engines that refuse it or get it wrong as it stands.
HARD = {
    "even-lrn": ("LRN<size = 4, alpha = 1.0>(x)", None, "openvino opencv"),
    "global-lp-pool": ("GlobalLpPool<p = 3>(x)", None, "openvino opencv tract"),
    "large-logits": ("LogSoftmax(x)", None, "opencv tract"),
    "celu": ("Celu<alpha = 2.0>(x)", None, "tract"),
    "wrapping-pad": ('Pad<mode = "wrap">(x, w)', [0, 0, 1, 2, 0, 0, 2, 1], "openvino tract"),
    "cubic-resize": (
        'Resize<mode = "cubic", exclude_outside = 1>(x, , w)',
        np.float32([1, 1, 2, 2]),
        "openvino",
    ),
    "same-conv-transpose": (
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
        noise(4, 3, 3, 3),
        "openvino",
    ),
}


@pytest.fixture(scope="module", params=PACKAGES)
def engine(request):
    if importlib.util.find_spec(PACKAGES[request.param]) is None:
        pytest.skip(f"{request.param} is not installed")
    with Engine(request.param, None, 60) as running:
        yield running


def assert_right(engine, model, feeds, expected):
    oracles.assert_close(list(engine.run(model.module, feeds).values()), expected, 1e-4)


@pytest.mark.parametrize("inline_limit", [0, files.INLINE_LIMIT])
def test_the_temporary_folder_may_have_accents(engine, inline_limit, tmp_path, monkeypatch):
    """On Windows it holds the user's name."""
    (folder := tmp_path / "José").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(files, "INLINE_LIMIT", inline_limit)
    x, w = noise(2, 64), noise(64, 64)
    model = legato.load(parsed("(float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=w))
    assert_right(engine, model, {"x": x}, [x @ w])


@pytest.mark.parametrize("case", HARD)
def test_a_node_that_the_engine_fails_on_comes_out_right(engine, case):
    node, weight, failing = HARD[case]
    text = f"(float[n, 4, 5, 5] x) => (float[a, b, c, d] y) {{ y = {node} }}"
    source = parsed(text, 19, **({} if weight is None else {"w": weight}))
    oracle = oracles.on_reference if case == "even-lrn" else oracles.on_onnxruntime
    model, expected = legato.load(source), oracle(source, FEEDS)
    assert_right(engine, model.legalize(engine.name), FEEDS, expected)
    # Another release of the engine may be right.
    is_as_probed = find_target(engine.name).source.endswith(engine.title)
    if is_as_probed and engine.name in failing.split():
        with pytest.raises((EngineError, AssertionError)):
            assert_right(engine, model, FEEDS, expected)


@pytest.mark.parametrize(
    ("sample", "feeds"),
    [
        ("attention", {"x": noise(2, 7, 32)}),
        ("spotter", {"frames": noise(1, 13, 100)}),
    ],
)
def test_a_sample_comes_out_right(engine, sample, feeds):
    source = onnx.load(SAMPLES / f"{sample}.onnx")
    expected = oracles.on_reference(source, feeds)
    assert_right(engine, legato.load(source).legalize(engine.name), feeds, expected)


@pytest.mark.parametrize("op", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_a_comparison_with_nan_is_false(engine, op):
    model = legato.load(parsed(f"(float[n] a, float[n] b) => (bool[n] y) {{ y = {op}(a, b) }}"))
    feeds = {"a": np.float32([np.nan, 1, np.nan] * 8), "b": np.float32([1, np.nan, np.nan] * 8)}
    assert not engine.run(model.legalize(engine.name).module, feeds)["y"].any()


@pytest.mark.parametrize("kind", ["int4", "uint2", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_narrow_weights_are_decoded_where_the_engine_cannot(engine, kind):
    codes = (np.arange(2048).reshape(64, 32) % 7 - 3).astype(getattr(ml_dtypes, kind))
    body = "b = DequantizeLinear(w, s) y = MatMul(x, b)"
    source = parsed(
        f"(float[n, 64] x) => (float[n, 32] y) {{ {body} }}", 25, w=codes, s=np.float32(2)
    )
    x = np.sign(noise(3, 64))
    legal = legato.load(source).legalize(engine.name)
    assert_right(engine, legal, {"x": x}, [x @ codes.astype(np.float32) * 2])
