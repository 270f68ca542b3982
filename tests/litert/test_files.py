"""A `.tflite` file has the model's interface, and is not written unless LiteRT loads it."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.litert import flatbuffer
from tests import oracles
from tests.commandline import legato_command
from tests.litert.running import File, assert_right, written
from tests.textual import noise, parsed

SAMPLES = Path(__file__).parents[2] / "samples"


def layer(**weights):
    text = "(float[n, 32] x) => (float[n, 32] y) { h = MatMul(x, a) t = Tanh(h) y = MatMul(t, b) }"
    return parsed(text, **({"a": noise(32, 32), "b": noise(32, 32, seed=1)} | weights))


def test_the_signature_has_the_names_layouts_and_symbolic_sizes(tmp_path):
    text = """(float[n, 3, h, 8] "input:0", int64[2] unused) => (float[n, 4, h, 8] "a/b é") {
        "a/b é" = Conv<pads = [1, 1, 1, 1]>("input:0", w) }"""
    source = parsed(text, w=noise(4, 3, 3, 3))
    file = written(source, tmp_path)
    shapes = {name: list(x["shape_signature"]) for name, x in (file.inputs | file.outputs).items()}
    assert shapes == {"input:0": [-1, 3, -1, 8], "unused": [2], "a/b é": [-1, 4, -1, 8]}
    sizes = [(2, 3, 5, 8), (1, 3, 1, 8), (3, 3, 9, 8)]
    assert_right(file, source, *({"input:0": noise(*n), "unused": np.int64([1, 2])} for n in sizes))


def test_an_output_may_be_an_input_a_repetition_or_a_constant(tmp_path):
    text = """(float[n] x) => (float[n] x, float[n] y, float[n] z, float[2] k, float[0] none) {
        y = Neg(x) z = Identity(y) k = Identity(w) none = Identity(empty) }"""
    source = parsed(text, w=noise(2), empty=noise(0))
    assert_right(written(source, tmp_path), source, {"x": noise(3)}, {"x": noise(5)})


def test_an_input_with_a_default_becomes_a_weight(tmp_path):
    source = parsed("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=noise(2))
    file = written(source, tmp_path)
    assert list(file.inputs) == ["x"]
    assert_right(file, source, {"x": noise(2, seed=1)})
    assert [path.name for path in tmp_path.iterdir()] == ["model.tflite"]


def test_a_cache_may_start_empty(tmp_path):
    text = """(float[b, p, 4] past, float[b, s, 4] x) => (float[b, t, 4] k, float[b, s, t] y) {
        k = Concat<axis = 1>(past, x) t = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(x, t) y = Softmax(scores) }"""
    source, sizes = parsed(text), [(1, 0, 3), (1, 3, 1), (2, 0, 1), (2, 4, 2)]
    trials = ({"past": noise(b, p, 4), "x": noise(b, s, 4, seed=1)} for b, p, s in sizes)
    assert_right(written(source, tmp_path), source, *trials)


def test_a_model_that_takes_no_size_of_1_is_stored_at_another(tmp_path):
    text = "(float[n, 2, h, w] x) => (float[n, 2, a, b] y) { y = Conv(x, k) }"
    source = parsed(text, k=noise(2, 2, 5, 5))
    assert_right(written(source, tmp_path), source, {"x": noise(1, 2, 5, 9)})


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>", "Mul", "Max", "BitwiseOr"])
def test_int64_is_exact(op, tmp_path):
    source = parsed(f"(int64[n, 1] a, int64[m] b) => (int64[n, m] y) {{ y = {op}(a, b) }}")
    a = np.int64([2**53 + 1, -(2**62), 2**63 - 1, 1 - 2**63, 7, -7, 0, 2**24 + 1])[:, None]
    feeds = {"a": a, "b": np.int64([1, -3, 7, 2**40 + 1, -(2**62), 2**63 - 1])}
    assert_right(written(source, tmp_path), source, feeds)


def test_a_difference_of_bytes_and_large_integers_is_multiplied_exactly(tmp_path):
    text = """(uint8[1, 4] a, int32[1, 4] b) => (int32[1, 1] y) {
        c = Cast<to = 6>(a) d = Sub(c, b) y = MatMul(d, w) }"""
    source = parsed(text, w=np.full((4, 1), 3, np.int32))
    feeds = {"a": np.uint8([[1, 2, 3, 5]]), "b": np.full((1, 4), 2**25 + 1, np.int32)}
    assert_right(written(source, tmp_path), source, feeds)


def test_an_integer_power_takes_any_exponent_that_does_not_overflow(tmp_path):
    source = parsed("(int64[n] a, int64[n] b) => (int64[n] y) { y = Pow(a, b) }")
    feeds = {"a": [0, 0, 1, -1, -1, 2, 3], "b": [0, 64, 128, 129, 64, 62, 39]}
    assert written(source, tmp_path)(feeds)["y"].tolist() == list(map(pow, *feeds.values()))


@pytest.mark.parametrize(("size", "start", "stop"), [("n", 0, 0), ("n", -2, 0), (3, 1, 1)])
def test_an_empty_slice_is_empty(size, start, stop, tmp_path):
    text = f"""(float[{size}, 2] x) => (float[2] y) {{
        s = Slice(x, a, b) y = ReduceSum<keepdims = 0>(s, c) }}"""
    source = parsed(text, a=np.int64([start]), b=np.int64([stop]), c=np.int64([0]))
    assert written(source, tmp_path)({"x": noise(3, 2)})["y"].tolist() == [0, 0]


def test_a_sigmoid_takes_masked_logits(tmp_path):
    text = "(float[n] x, float[n] m) => (float[n] y) { p = Mul(m, k) s = Add(x, p) y = Sigmoid(s) }"
    source = parsed(text, k=np.float32(-1e30))
    assert_right(written(source, tmp_path), source, {"x": noise(3), "m": np.float32([0, 1, -1])})


def test_a_tensor_is_not_overwritten_through_a_reshape_of_it(tmp_path):
    """In int64, which XNNPACK leaves to LiteRT's own memory planner."""
    text = """(int64[2, 3] x) => (int64[6] y, int64[2, 3] z) {
        n = Neg(x) t = Mul(n, six) flat = Reshape(t, six) s = Add(flat, six)
        y = Neg(s) z = Neg(t) }"""
    source = parsed(text, six=np.int64([6]))
    assert_right(written(source, tmp_path), source, {"x": np.arange(6).reshape(2, 3)})


def test_the_reciprocal_root_of_zero_is_infinite(tmp_path):
    source = parsed("(float[n] x) => (float[n] y) { s = Sqrt(x) y = Reciprocal(s) }")
    assert_right(written(source, tmp_path), source, {"x": np.float32([0, 4])})


def test_a_sum_that_widens_a_product_is_no_bias(tmp_path):
    text = "(float[n, 3] x) => (float[n, 5] y) { h = MatMul(x, w) y = Add(h, b) }"
    source = parsed(text, w=noise(3, 1), b=noise(5))
    assert_right(written(source, tmp_path), source, {"x": noise(2, 3)})


def test_sizes_that_cannot_be_guessed_are_asked_for(tmp_path):
    text = "(float[1, 2, n] x) => (float[1, 2] y) { f = Flatten(x) y = MatMul(f, w) }"
    source = parsed(text, w=noise(46, 2))
    with pytest.raises(legato.LegatoError, match="by --dim"):
        written(source, tmp_path)
    file = written(legato.load(source).convert(dims={"n": 23}), tmp_path)
    assert_right(file, source, {"x": noise(1, 2, 23)})


def test_float16_weights_keep_their_size(tmp_path):
    wide = layer()
    size = written(wide, tmp_path).size
    halves = legato.load(wide).convert(dtype="float16")
    file = written(halves, tmp_path)
    assert file.size < size - 0.9 * 2 * (2 * 32 * 32)
    assert_right(file, wide, {"x": noise(3, 32)}, tolerance=2e-3)


def test_equal_weights_are_stored_once(tmp_path):
    tied = written(layer(b=noise(32, 32)), tmp_path)
    assert tied.size < written(layer(), tmp_path).size - 4000


def test_weights_past_the_limit_follow_the_flatbuffer(tmp_path, monkeypatch):
    monkeypatch.setattr(flatbuffer, "INLINE_LIMIT", 4096)
    file = written(source := layer(), tmp_path)
    outside = [buffer for buffer in file.model.buffers if buffer.offset]
    assert [(buffer.size, buffer.offset % 16) for buffer in outside] == [(4096, 0)] * 2
    assert_right(file, source, {"x": noise(3, 32)})


def test_a_file_that_litert_does_not_load_leaves_the_old_one(tmp_path, monkeypatch):
    monkeypatch.setattr(flatbuffer, "version", lambda node: 99)
    (path := tmp_path / "model.tflite").write_text("old")
    with pytest.raises(legato.LegatoError, match=r"LiteRT does not load it.*version '99'"):
        legato.load(layer()).save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "'x'.*string"),
        ("(float[] x) => (float[] y) { y = Relu(x) }", "'x' has a tensor of unknown rank"),
        ("(float[2] x) => (float[2] y) { y = own.Magic(x) }", "'n0'.*Magic"),
    ],
)
def test_what_litert_cannot_hold_is_refused_by_name(text, said, tmp_path):
    with pytest.raises(legato.LegatoError, match=said):
        written(parsed(text, domains=["own"]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "litert" in name else find(name)
    )
    outcome = legato_command("convert", SAMPLES / "spotter.onnx", "-o", tmp_path / "m.tflite")
    assert outcome.status == 2
    assert "pip install ai-edge-litert" in outcome.err


def test_a_training_step_learns_as_on_onnxruntime(tmp_path):
    step = legato.load(layer()).grad(loss="mse", optimizer="adamw")
    file, source = written(step, tmp_path), step.to_onnx()
    ours = theirs = dict(np.load(tmp_path / "model.state.npz"))
    rate = 3 * ours.pop("lr")
    np.testing.assert_array_equal(ours["a"], noise(32, 32))
    names, losses = [y.name for y in source.graph.output], []
    for _ in range(3):
        batch = {name: noise(4, 32, seed=len(name)) for name in file.inputs if name not in ours}
        batch["lr"] = np.array(rate)
        got = file(batch | ours)
        expected = dict(zip(names, oracles.on_onnxruntime(source, batch | theirs)))
        oracles.assert_close([got[name] for name in names], list(expected.values()), 1e-4)
        ours, theirs = ({name: each[f"{name}_next"] for name in ours} for each in (got, expected))
        losses.append(got["loss"])
    assert losses == sorted(losses, reverse=True)


def test_legalize_takes_litert_for_the_target_of_such_a_file(tmp_path):
    source = parsed("(float[4] x) => (float[4] y) { y = Gelu(x) }", 20)
    onnx.save(source, model := tmp_path / "m.onnx")
    outcome = legato_command("legalize", model, "-o", out := tmp_path / "m.tflite", "--check")
    assert outcome.status == 0
    assert "not run" not in outcome.out
    assert File(out).ops == ["GELU"]


@pytest.mark.parametrize("call", ["Softmax<axis = 3>(x)", "MatMul(x, w)"])
def test_a_rank_beyond_those_of_xnnpack_is_flattened(call, tmp_path):
    text = f"(float[n, 2, 1, 2, 2, 2, 3] x) => (float[n, 2, 1, 2, 2, 2, 3] y) {{ y = {call} }}"
    source = parsed(text, w=noise(3, 3))
    assert_right(written(source, tmp_path), source, {"x": noise(2, 2, 1, 2, 2, 2, 3)})


def test_check_feeds_float32_where_the_model_has_bfloat16(tmp_path):
    source = parsed("(bfloat16[n] x) => (bfloat16[n] y) { y = Mul(x, x) }")
    onnx.save(source, path := tmp_path / "short.onnx")
    outcome = legato_command("convert", path, "-o", tmp_path / "short.tflite", "--check")
    assert outcome.status == 0, outcome.out
