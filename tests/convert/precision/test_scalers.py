"""`--dtype` of models whose constants show the range of their data."""

import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import legato
from tests.textual import noise, parsed

FEATURES = {  # means and deviations
    "coordinates": ([37.77, -122.42], [0.03, 0.03]),
    "income": ([5e4, 40], [3e4, 12]),
    "year": ([2015, 3], [4, 1]),
    "bytes": ([0, 0], [1e9, 1]),
}
SPELLINGS = [
    "c = Sub(x, mean)  y = Div(c, deviation)",
    "c = Add(negated, x)  y = Mul(scale, c)",
    "s = Mul(x, scale)  y = Add(s, shift)",
    "s = Div(x, deviation)  y = Add(s, shift)",
    "a, b = Split<axis = 1, num_outputs = 2>(x)  j = Concat<axis = 1>(a, b)"
    "  c = Sub(j, mean)  y = Div(c, deviation)",
    "i = Identity(x)  y = BatchNormalization<epsilon = 0.0>(i, ones, zeros, mean, variance)",
    "y = Gemm(x, folded, shift)",
    "p = MatMul(x, folded)  y = Add(p, shift)",
]


def run(model, x):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


def built(body, mean, deviation, dtype=np.float32):
    mean, deviation = np.array(mean), np.array(deviation)
    constants = {
        "mean": mean, "deviation": deviation, "negated": -mean, "scale": 1 / deviation,
        "shift": -mean / deviation, "variance": deviation**2, "folded": np.diag(1 / deviation),
        "ones": np.ones(2), "zeros": np.zeros(2), "w": np.eye(2),
    }  # fmt: skip
    used = {k: x.astype(dtype) for k, x in constants.items() if re.search(rf"\b{k}[,)]", body)}
    kind = "float" if dtype == np.float32 else "double"
    return parsed(f"({kind}[n,2] x) => ({kind}[n,2] y) {{ {body} }}", **used)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("body", SPELLINGS)
def test_standardized_features_survive_in_half(body, features):
    (mean, deviation), z = FEATURES[features], noise(20, 2)
    half = legato.load(built(body, mean, deviation)).convert(dtype="float16").to_onnx()
    np.testing.assert_allclose(run(half, np.float32(mean + z * deviation)), z, atol=1e-2)


@pytest.mark.parametrize("features", FEATURES)
def test_a_prediction_that_is_scaled_back_survives_in_half(features):
    (mean, deviation), z = FEATURES[features], noise(20, 2)
    model = built("r = MatMul(x, w)  s = Mul(r, deviation)  y = Add(s, mean)", mean, deviation)
    half = legato.load(model).convert(dtype="float16").to_onnx()
    np.testing.assert_allclose((run(half, z) - mean) / deviation, z, atol=1e-2)


@pytest.mark.parametrize("statistics", [([0.485, 0.456], [0.229, 0.224]), ([124, 116], [58, 57])])
def test_the_scaler_of_a_picture_is_converted(statistics):
    model = legato.load(built(SPELLINGS[0], *statistics))
    assert not model.convert(dtype="float16", io_dtype=True).kept


@pytest.mark.parametrize("small", [[1e-9, 1e-9], [1e-9, 0.5]])
@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, deviation)  y = Log(a)",
        "a = Max(x, deviation)  r = Sqrt(a)  y = Log(r)",
        "a = Add(x, deviation)  y = Div(x, a)",
        "y = Div(x, deviation)",
        "y = BatchNormalization<epsilon = 1e-12>(x, ones, zeros, zeros, deviation)",
    ],
)
def test_an_epsilon_or_a_variance_of_one_channel_does_not_vanish(body, small):
    model, x = built(body, [0, 0], small), np.float32([[0, 1]])
    half = legato.load(model).convert(dtype="float16").to_onnx()
    np.testing.assert_allclose(run(half, x), run(model, x), 1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("body", [SPELLINGS[0], SPELLINGS[1], SPELLINGS[4]])
def test_timestamps_stay_in_float64_until_their_start_is_subtracted(body, dtype):
    mean, z = [1_700_000_003, 0], noise(20, 2)
    model = legato.load(built(body, mean, [10, 1], np.float64))
    result = model.convert(dtype=dtype)
    assert any("stays in float64" in reason for reason in result.kept)
    np.testing.assert_allclose(run(result.to_onnx(), mean + z * [10, 1]), z, atol=1e-2)
    with pytest.raises(legato.LegatoError, match=f"'x' cannot be {dtype}: .*1700000003"):
        model.convert(dtype=dtype, io_dtype=True)


@pytest.mark.parametrize(
    "rest",
    [
        "y = MatMul(c, folded)",
        "i = Identity(c)  y = Div(i, deviation)",
        "q = Mul(c, c)  y = Div(q, variance)",
    ],
)
def test_a_mean_keeps_its_digits_wherever_the_deviation_comes(rest):
    model = built(f"c = Sub(x, mean)  {rest}", *FEATURES["coordinates"])
    half, x = legato.load(model).convert(dtype="float16").to_onnx(), np.float32([[37.79, -122.41]])
    np.testing.assert_allclose(run(half, x), run(model, x), 1e-2)


def test_a_scaler_in_a_function_is_kept_and_the_rest_of_it_converted():
    text = """(float[n, 2] x) => (float[n, 2] y) { y = my.Scale(x, m, d) }
        <domain: "my", opset_import: ["": 18]>
        Scale (a, b, c) => (r) { s = Sub(a, b)  t = Div(s, c)  r = Tanh(t) }"""
    mean, deviation = map(np.float32, FEATURES["coordinates"])
    model, x = parsed(text, domains=["my"], m=mean, d=deviation), np.float32([[37.79, -122.41]])
    half = legato.load(model).convert(dtype="float16").to_onnx()
    np.testing.assert_allclose(run(half, x), np.tanh((x - mean) / deviation), 1e-2)
