"""Lowered math is accurate element by element: near 0, far out, and at infinity and NaN."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, given
from tests import oracles
from tests.interpreter import Interpreter

MAGNITUDES = [0, 1e-30, 1e-9, 1e-4, 0.3, 0.9999, 1, 1.0001, 3, 25, 80, 1e4, 1e30, np.inf]
POINTS = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan])
TRUTHS = {
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Abs": np.abs,
    "Sign": np.sign,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.where(x > 0, x, 0.01 * x),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


def run(row, engine="onnxruntime"):
    feeds = row.feeds({})
    if engine == "runtime":
        return legato.Session(row.model()).run(None, feeds)[0]
    lowered = legato.load(row.model()).legalize(opset=oracles.NEWEST_STOCK_OPSET).to_onnx()
    if engine == "numpy":
        return Interpreter(lowered)(feeds)[0]
    return oracles.on_onnxruntime(lowered, feeds)[0]


@pytest.mark.parametrize("op", TRUTHS)
@pytest.mark.parametrize(
    ("engine", "dtype"), [("onnxruntime", "float32"), ("runtime", "float32"), ("numpy", "float64")]
)
def test_relative_error_is_a_few_units_in_the_last_place(op, engine, dtype):
    with np.errstate(all="ignore"):
        expected = TRUTHS[op](np.float64(POINTS.astype(dtype))).astype(dtype)
    got = run(Row(op, given(POINTS, dtype)), engine)
    np.testing.assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("op", "negative"), [("Abs", False), ("Log1p", True), ("Expm1", True)])
def test_the_sign_of_zero(op, negative):
    assert np.signbit(run(Row(op, given([0.0, -0.0])), "numpy")).tolist() == [False, negative]


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 3), (2, -1), (np.inf, np.inf)])
def test_clip_takes_infinite_and_crossed_bounds(bounds):
    got = run(Row("Clip", given(POINTS), *map(given, bounds)))
    np.testing.assert_array_equal(got, np.clip(np.float32(POINTS), *bounds))


def test_log_sum_exp_keeps_what_lies_far_below_the_maximum():
    x = np.float32([[-np.inf, -np.inf, -900, 0, 900], [1, np.inf, 2, np.nan, 3], [-np.inf] * 5])
    with np.errstate(all="ignore"):
        expected = np.logaddexp.accumulate(x, 1)
    np.testing.assert_allclose(run(Row("LogCumSumExp", given(x), axis=1)), expected)
    np.testing.assert_allclose(run(Row("ReduceLogSumExp", given(x), [1])), expected[:, -1:])


def test_a_large_integer_exponent_keeps_its_parity():
    assert run(Row("Pow", given([-1.0]), given([2**24 + 1], np.int64))) == -1


def test_half_precision_gemm_scales_before_it_rounds():
    a = given([[300, 300]], np.float16)
    assert run(Row("Gemm", a, a, transB=1, alpha=1 / 128)) == np.float16(180000 / 128)
