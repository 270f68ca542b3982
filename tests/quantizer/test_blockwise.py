"""`quantize --weights int4`. Errors are those of onnxruntime, against the float model's results."""

import ml_dtypes
import numpy as np
import pytest

import legato
from legato.errors import LegatoError
from tests.classifier import model_of, normal, run_by_name, stored

WORDS, WIDTH, WIDE = 100, 64, 80  # the last is no multiple of a block
IDS = np.random.default_rng(0).integers(0, WORDS, (80, 12))
SAMPLES, UNSEEN = {"input_ids": IDS[:64]}, {"input_ids": IDS[64:]}
TIES = {
    "transposed head": "e = Gather (table, input_ids)  head = Transpose (table)",
    "transposed lookup": "t = Transpose (head)  e = Gather (t, input_ids)",
    "copy": "e = Gather (table, input_ids)",
}


def decoder(tie="transposed head", width=WIDTH, opset=18):
    """Two residual blocks. As in real ones, activations lie near a subspace and have outliers."""
    blocks = "".join(
        f"""["up{i}"] u{i} = MatMul ({x}, up_{i})  a{i} = Tanh (u{i})
        ["down{i}"] d{i} = MatMul (a{i}, down_{i})  h{i} = Add ({x}, d{i}) """
        for i, x in enumerate(["e", "h0"])
    )
    text = f"""g (int64[n, t] input_ids) => (float[n, t, {WORDS}] logits) {{
        {TIES[tie]}  {blocks}  ["head"] logits = MatMul (h1, head) }}"""
    table = normal(WORDS, 8) @ normal(8, width) / 6 + normal(WORDS, width) / 20
    table[:, 3] *= 8
    weights = {} if tie == "transposed lookup" else {"table": table}
    weights |= {} if tie == "transposed head" else {"head": table.T.copy()}
    for i in range(2):
        weights[f"up_{i}"] = normal(width, WIDE, seed=i) / 10
        weights[f"down_{i}"] = normal(WIDE, width, seed=i) / 8
    return model_of(text, opset, **weights)


def quantized(source, data=None, **flags):
    return legato.load(source).quantize(data, weights="int4", **flags)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def error(result, source, feeds=UNSEEN):
    (got,), (expected,) = (run_by_name(m, feeds).values() for m in (result.to_onnx(), source))
    return distance(got, expected)


def ops(result):
    return [node.op_type for node in result.to_onnx().graph.node]


def tables(result):
    return [a for a in stored(result.to_onnx()).values() if WORDS in a.shape and a.size > 1000]


@pytest.fixture(scope="module")
def calibrated():
    return quantized(decoder(), SAMPLES)


def test_samples_more_than_halve_the_error_of_plain_rounding(calibrated):
    plain = error(quantized(decoder()), decoder())
    assert error(calibrated, decoder()) < plain / 2 < 0.05
    assert calibrated.quantization.error == pytest.approx(error(calibrated, decoder()), rel=0.25)
    assert ops(calibrated).count("MatMulNBits") == 5 and "MatMul" not in ops(calibrated)


def test_the_same_command_gives_the_same_file(calibrated):
    again = quantized(decoder(), SAMPLES)
    assert again.to_onnx().SerializeToString() == calibrated.to_onnx().SerializeToString()


@pytest.mark.parametrize("shape", ["n, 32", "n, 1, 32"])  # as a Gemm, and as MatMul and Add
def test_a_layer_makes_up_for_the_error_of_the_residual_that_it_is_added_to(shape):
    """The second layer reads the first one's input, and could not know of its error otherwise."""
    text = f"""g (float[{shape}] x) => (float[{shape}] y) {{
        first = MatMul (x, large)  hidden = Mul (first, zero)  both = Add (x, hidden)
        second = MatMul (both, small)  y = Add (first, second) }}"""
    weights = {"large": normal(32, 32), "small": normal(32, 32, seed=1) / 100}
    source = model_of(text, **weights, zero=normal(32) / 1e6)
    x = normal(550, 1, 32) if "1" in shape else normal(550, 32)
    fitted, plain = quantized(source, {"x": x[50:]}), quantized(source)
    assert error(fitted, source, {"x": x[:50]}) < error(plain, source, {"x": x[:50]}) / 2


def test_searched_ranges_beat_those_of_the_extremes():
    w, feeds = normal(64, 48), {"x": np.eye(64, dtype=np.float32)}
    source = model_of("g (float[n, 64] x) => (float[n, 48] y) { y = MatMul (x, w) }", w=w)
    blocks = w.reshape(2, 32, 48)
    step = np.ptp(blocks, axis=1, keepdims=True) / 15
    plain = distance(np.rint(blocks / step) * step, blocks)
    assert error(quantized(source), source, feeds) < 0.97 * plain


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
@pytest.mark.parametrize(("tie", "width"), list(zip(TIES, [64, 64, 40])))
def test_a_tied_table_is_stored_once(tie, width, target):
    source = decoder(tie, width)
    result = quantized(source, target=target)
    assert [table.itemsize for table in tables(result)] == [1]
    assert error(result, source) < 0.1


def test_onnxruntime_may_multiply_a_table_in_bytes_and_an_outlier_does_not_spoil_that():
    text = f"""g (int64[n, t] input_ids) => (float[n, t, {WORDS}] logits) {{
        e = Gather (table, input_ids)  u = MatMul (e, w)  h = Add (u, outlier)
        head = Transpose (table)  logits = MatMul (h, head) }}"""
    table, outlier = normal(WORDS, WIDTH), np.zeros(WIDTH, np.float32)
    table[:, 3], outlier[3] = table[:, 3] / 100, 100
    source = model_of(text, table=table, w=normal(WIDTH, WIDTH, seed=1) / 8, outlier=outlier)
    result = quantized(source, SAMPLES)
    written = result.to_onnx()
    products = [node for node in written.graph.node if node.op_type == "MatMulNBits"]
    settings = [{each.name: each.i for each in node.attribute} for node in products]
    assert {each["bits"]: each.get("accuracy_level") for each in settings} == {4: None, 8: 4}
    (unrounded,) = legato.Session(written).run(None, UNSEEN)
    assert distance(run_by_name(written, UNSEEN)["logits"], unrounded) < 0.05  # 0.2 without factors
    assert error(result, source) < 0.12


def test_a_tied_table_stays_whole_if_one_of_its_readers_is_kept():
    result = quantized(decoder(), keep=["head", "up1"])
    assert [table.dtype for table in tables(result)] == [np.float32]
    assert ops(result).count("MatMulNBits") == 3


@pytest.mark.parametrize(
    ("target", "dtype"), [("onnx", ml_dtypes.uint4), ("tensorrt", ml_dtypes.int4)]
)
def test_other_targets_get_blocks_in_dequantize_linear(target, dtype):
    result = quantized(decoder(opset=14), SAMPLES, target=target, block_size=16)
    arrays = stored(result.to_onnx())
    assert not any(node.domain for node in result.to_onnx().graph.node)
    assert arrays["up_0"].dtype == dtype and arrays["up_0_scales"].shape == (WIDTH // 16, WIDE)
    assert error(result, decoder()) < 0.05


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
def test_openvino_runs_it(target):
    openvino = pytest.importorskip("openvino")
    core, source = openvino.Core(), decoder(width=40)
    written = quantized(source, target=target).to_onnx()
    exactly = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = core.compile_model(core.read_model(written.SerializeToString()), "CPU", exactly)
    assert distance(compiled(UNSEEN)[0], legato.Session(written).run(None, UNSEEN)[0]) < 1e-3


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
def test_our_runtime_runs_it_and_train_tunes_it(target):
    result = quantized(decoder(), SAMPLES, target=target)
    source = result.to_onnx()
    (ours,) = legato.Session(source).run(None, UNSEEN)
    assert distance(ours, run_by_name(decoder(), UNSEEN)["logits"]) < 0.04
    data = UNSEEN | {"labels": (UNSEEN["input_ids"] + 1) % WORDS}
    tuned, history = legato.train(source, data, loss="cross-entropy", epochs=10, lr=0.01)
    before, after = stored(source), stored(tuned.to_onnx())
    assert history.losses[-1] < 0.7 * history.losses[0]
    for name in ("table", "up_0", "down_1"):
        assert after[name].dtype == before[name].dtype and (after[name] != before[name]).any()
    tuned, history = legato.train(source, data, loss="cross-entropy", epochs=10, lr=0.01, lora=4)
    assert history.losses[-1] < 0.7 * history.losses[0]


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
def test_gemms_shared_weights_branches_and_blocks_of_zeros(target):
    text = """g (float[n, 48] x) => (float[n, 20] y) {
        a = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (x, first, bias)
        b = MatMul (a, twice)  c = Relu (b)  d = MatMul (c, twice)
        top = ReduceMax <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()
        is_positive = Greater (top, zero)
        y = If (is_positive) <
            then_branch = g1 () => (float[n, 20] p) { p = MatMul (d, inner) },
            else_branch = g2 () => (float[n, 20] q) { r = Neg (d)  q = MatMul (r, inner) }> }"""
    first = normal(33, 48)
    first[:4], first[:, 7], first[5] = 0, 0, 1
    weights = {"twice": normal(33, 33), "inner": normal(33, 20), "bias": 3 * normal(33)}
    source, x = model_of(text, first=first, **weights), normal(200, 48)
    x[:, 2] = 0
    result = quantized(source, {"x": x}, target=target)
    assert error(result, source, {"x": normal(30, 48)}) < 0.2
    assert all(stored(result.to_onnx())[name].itemsize == 1 for name in ("first", "twice", "inner"))
    assert "rounded without the samples" in str(result.quantization)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"block_size": 24}, "one of 16, 32"),
        ({"activations": "int8"}, "activations stay float"),
        ({"target": "onnxruntime-1.16"}, "neither in MatMulNBits nor"),
        ({"weights": "int8", "block_size": 32}, "needs --weights int4"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, message):
    with pytest.raises(LegatoError, match=message):
        legato.load(decoder()).quantize(SAMPLES, **{"weights": "int4"} | flags)


def test_a_model_without_linear_layers_is_refused():
    text = "g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) { y = Conv (x, w) }"
    with pytest.raises(LegatoError, match="use --weights int8"):
        quantized(model_of(text, w=normal(4, 4, 3, 3)))
