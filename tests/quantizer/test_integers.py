"""8-bit files, judged on onnxruntime against their float models."""

import tracemalloc

import numpy as np
import onnx
import pytest

import legato
from legato.quantizer.feedback import Feedback
from legato.quantizer.integer.saturation import SafeRounding, neighbours
from legato.quantizer.moments import Moments
from tests.classifier import model_of, normal, stored
from tests.quantizer import networks
from tests.quantizer.networks import error_of, ops_run

PICTURES = {"x": normal(64, 3, 12, 12)}
UNSEEN = {"x": normal(32, 3, 12, 12, seed=1)}


@pytest.fixture(scope="module")
def residual():
    return legato.load(networks.residual_network()).quantize(PICTURES, validate=UNSEEN)


def test_a_residual_network_runs_in_integers(residual, tmp_path):
    onnx.checker.check_model(residual.to_onnx(), full_check=True)
    ops = ops_run(residual.to_onnx(), tmp_path)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"]) == (3, 1, 1)
    assert ops["QuantizeLinear"] == 2  # at the input, and after the HardSwish


def test_narrow_channels_keep_their_precision(residual):
    assert error_of(residual.to_onnx(), networks.residual_network(), UNSEEN) < 0.04


def test_the_printed_error_is_what_onnxruntime_shows(residual):
    error = error_of(residual.to_onnx(), networks.residual_network(), UNSEEN)
    assert residual.quantization.error == pytest.approx(error, rel=0.05)


def test_no_two_neighbouring_weights_can_saturate(residual):
    weights = stored(residual.to_onnx())
    for name in ("w1", "w2", "w4"):
        rows = np.moveaxis(weights[name], 1, -1).reshape(len(weights[name]), -1).astype(int)
        assert np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() <= 128
        assert np.abs(rows).max() > 64


def test_rounding_clips_the_later_of_two_neighbours():
    rounding = SafeRounding(np.ones(1, np.float32), neighbours(4, 4))
    for k, wanted in [(1, 100), (0, 100), (2, 100), (3, -200)]:
        rounding(k, np.float32([wanted]))
    assert rounding.codes.tolist() == [[28, 100, 100, -127]]


def test_the_same_call_gives_the_same_file(residual):
    again = legato.load(networks.residual_network()).quantize(PICTURES, validate=UNSEEN)
    assert again.to_onnx().SerializeToString() == residual.to_onnx().SerializeToString()


def test_a_tied_table_is_stored_once(tmp_path):
    source = networks.tied_network()
    result = legato.load(source).quantize(networks.tokens(64)).to_onnx()
    large = [array for array in stored(result).values() if array.size >= 160 * 32]
    assert [array.dtype for array in large] == [np.int8]
    assert ops_run(result, tmp_path)["MatMulIntegerToFloat"] == 2
    assert error_of(result, source, networks.tokens(16, seed=1)) < 0.04


def test_weights_within_control_flow_are_stored_as_bytes():
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        a = MatMul (x, w1)
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        b = If (positive) <
            then_branch = t () => (float[n, 16] p) { p = MatMul (a, w2) },
            else_branch = e () => (float[n, 16] q) { q = Neg (a) }>
        y = MatMul (b, w3)
    }"""
    weights = {f"w{i}": normal(16, 16, seed=i) / 4 for i in (1, 2, 3)}
    source = model_of(text, **weights, zero=0.0)
    result = legato.load(source).quantize({"x": normal(256, 16)}).to_onnx()
    assert {stored(result)[name].dtype for name in weights} == {np.dtype(np.int8)}
    for sign in (1, -1):
        x = normal(8, 16, seed=5)
        assert error_of(result, source, {"x": x * sign}) < 0.05


@pytest.mark.parametrize(("dtype", "opset"), [("float16", 18), ("float32", 9)])
def test_old_and_half_files_need_no_preparation(dtype, opset):
    kind = dtype.removesuffix("32")
    text = f"g ({kind}[n, 16] x) => ({kind}[n, 8] y) {{ a = Gemm (x, w, b) y = Tanh (a) }}"
    source = model_of(text, opset, w=(normal(16, 8) / 4).astype(dtype), b=normal(8).astype(dtype))
    result = legato.load(source).quantize({"x": normal(256, 16).astype(dtype)}).to_onnx()
    assert stored(result)["w"].dtype == np.int8
    assert error_of(result, source, {"x": normal(32, 16, seed=1).astype(dtype)}) < 0.03


def test_training_still_tunes_the_codes(residual):
    data = PICTURES | {"labels": np.arange(64) % 5}
    tuned, history = legato.train(residual, data, loss="cross-entropy", epochs=6, lr=0.02)
    assert history.losses[-1] < 0.7 * history.losses[0]
    before, after = (stored(model.to_onnx())["w4"] for model in (residual, tuned))
    assert after.dtype == np.int8 and (before != after).any()


def test_moments_give_the_regression_of_all_their_rows():
    x, weights = normal(5000, 6) + 50, normal(3, 6)
    moments = Moments(centered=True)
    for part in np.split(x, 10):
        moments.add(part, part @ weights.T + 7)
    np.testing.assert_allclose(moments.fit(), weights, atol=0.03)
    np.testing.assert_allclose(moments.means()[0][0], x.mean(0, np.float64), rtol=1e-5)


def test_moments_of_many_groups_do_not_hoard_their_rows():
    moments, x = Moments(), normal(512, 16, 25)
    tracemalloc.start()
    for _ in range(100):
        moments.add(x.copy(), x[..., :1].copy())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * x.nbytes


def test_error_feedback_beats_rounding_to_nearest():
    x, weights = normal(400, 10) @ normal(10, 100) + normal(400, 100) / 4, normal(20, 100) * 3
    rounded = Feedback(x.T @ x).rounded(weights, lambda _, column: np.rint(column))
    assert (rounded == np.rint(rounded)).all()
    ours, nearest = (np.linalg.norm(x @ (w - weights).T) for w in (rounded, np.rint(weights)))
    assert ours < nearest / 2


def test_features_in_any_units_are_rounded_alike():
    units = np.float32([1e-3, 1, 40, 1e4])
    text = "g (float[n, 4] x) => (float[n, 8] y) { y = Gemm (x, w, b) }"
    source = model_of(text, w=normal(4, 8) / units[:, None], b=normal(8))
    result = legato.load(source).quantize({"x": normal(200, 4) * units}).to_onnx()
    assert error_of(result, source, {"x": normal(64, 4, seed=1) * units}) < 0.03


def linear(weights):
    depth, outputs = weights.shape
    text = f"g (float[n, {depth}] x) => (float[n, {outputs}] y) {{ y = MatMul (x, w) }}"
    return model_of(text, w=weights)


def test_a_channel_with_massive_values_gets_a_float_product(tmp_path):
    """As a transformer's has in its first token, which says nothing of the other tokens' error."""
    source, x, unseen = linear(normal(128, 32)), normal(1024, 128), normal(64, 128, seed=1)
    x[::16, 7] = 3000
    result = legato.load(source).quantize({"x": x}).to_onnx()
    assert error_of(result, source, {"x": unseen}) < 0.02
    ops = ops_run(result, tmp_path)
    assert (ops["MatMulIntegerToFloat"], ops["Gather"]) == (1, 1)
    unseen[:, 7] = 3000
    assert error_of(result, source, {"x": unseen}) < 0.001


def test_few_samples_leave_headroom_for_larger_values():
    source = linear(normal(64, 8))
    result = legato.load(source).quantize({"x": normal(16, 64) ** 3}).to_onnx()
    assert error_of(result, source, {"x": normal(64, 64, seed=1) ** 3}) < 0.2


@pytest.mark.parametrize(("bright", "is_clipped"), [(1, True), (2000, False)])
def test_only_rare_values_are_clipped(bright, is_clipped):
    pictures = np.abs(normal(10, 1, 512, 512))
    pictures[::2, 0].reshape(5, -1)[:, :bright] = 20
    text = "g (float[n, 1, 512, 512] x) => (float[n, 1, 512, 512] y) { y = Conv (x, w) }"
    source = model_of(text, w=np.ones((1, 1, 1, 1), np.float32))
    result = legato.load(source).quantize({"x": pictures}).to_onnx()
    (y,) = networks.session_of(result).run(None, {"x": pictures[:1]})
    assert (y.max() < 19) == is_clipped


def test_a_feature_that_is_quiet_in_the_samples_may_fire_later():
    """Its weights are as long as the others', so they say that it has a use."""
    source, x = linear(normal(64, 8)), np.abs(normal(256, 64))
    unseen = np.abs(normal(64, 64, seed=1))
    x[:, :16] /= 8
    result = legato.load(source).quantize({"x": x}).to_onnx()
    assert error_of(result, source, {"x": unseen}) < 0.1
