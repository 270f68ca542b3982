"""A rewrite keeps an infinity or NaN to the results that the op itself gives it to."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import legato
from legato.errors import UnsupportedError
from tests import oracles
from tests.textual import noise, op_types, parsed

pytestmark = pytest.mark.filterwarnings("ignore")
ARITHMETIC = ["Add", "Sub", "Mul", "Div", "Cast", "Reshape", "Transpose", "MatMul", "Relu"]
ENDS = np.float32([np.inf, -np.inf, np.nan, 0, -0.0, 1e-44, -1, 3, np.finfo(np.float32).max])


def assert_same(written, model, **feeds):
    onnx.checker.check_model(written)
    for got, truth in zip(*(oracles.on_onnxruntime(each, feeds) for each in (written, model))):
        np.testing.assert_allclose(got.astype(float), truth.astype(float), 1e-4, 1e-5)


@pytest.mark.parametrize("sizes", ["7,8", "h,v"])
@pytest.mark.parametrize(
    "node, weights, limit",
    [
        ("Conv<dilations=[2,3], pads=[1,2,0,3]>", (3, 4, 3, 2), "limits.Conv.dilations = [1]"),
        ("Conv<dilations=[1,2], strides=[2,3]>", (3, 4, 2, 3), "limits.Conv.dilations = [1]"),
        (
            "Conv<group=2, dilations=[2,2]>",
            (6, 2, 2, 2),
            "limits.Conv = {group=[1], dilations=[1]}",
        ),
        ("Conv<group=40, strides=[2,1], pads=[1,1,1,1]>", (40, 1, 3, 3), "limits.Conv.group = [1]"),
        ("ConvTranspose<group=2, strides=[2,2]>", (4, 2, 3, 3), "limits.ConvTranspose.group = [1]"),
        ("ConvTranspose<dilations=[2,2]>", (4, 4, 3, 2), "limits.ConvTranspose.dilations = [1]"),
        ("ConvTranspose<strides=[2,3], pads=[1,4,2,0]>", (4, 4, 3, 5), 'deny = ["ConvTranspose"]'),
        (
            "ConvTranspose<strides=[2,4], dilations=[3,2], group=2>",
            (4, 2, 5, 3),
            'deny = ["ConvTranspose"]',
        ),
    ],
)
def test_convolutions_get_no_zero_weights(legalize_for, node, weights, limit, sizes):
    channels = 40 if 40 in weights else 4
    text = f"(float[2,{channels},{sizes}] x) => (float[?,?,?,?] y) {{ y = {node}(x, w, b) }}"
    model = parsed(text, w=abs(noise(*weights)), b=noise(weights[0]))
    x = noise(2, channels, 7, 8)
    x[0, 0, 3, 4], x[1, 3, 6, 0] = -np.inf, np.nan
    assert_same(legalize_for(limit, model), model, x=x)


def test_a_sum_of_scattered_rows_at_an_old_opset(legalize_for):
    text = """(float[4,3] x, int64[3,1] i, float[3,3] u) => (float[4,3] y) {
        y = ScatterND<reduction="add">(x, i, u) }"""
    model, feeds = parsed(text), {"x": noise(4, 3), "i": np.array([[1], [3], [1]])}
    u = np.float32([[np.inf, -np.inf, 1], [np.nan, 2, np.inf], [-np.inf, 5, 4]])
    assert_same(legalize_for("", model, opset=13), model, u=u, **feeds)


def test_a_pixel_that_is_resized_onto_itself(legalize_for):
    text = """(float[1,2,2,2] x, float[4] s) => (float[?,?,?,?] y) {
        y = Resize<mode="linear">(x, , s) }"""
    model, x = parsed(text), noise(1, 2, 2, 2)
    x[0, 1] = -np.inf
    written = legalize_for('deny = ["Resize"]', model)
    (y,) = oracles.on_onnxruntime(written, {"x": x, "s": np.float32([1, 1, 2, 2])})
    assert np.isfinite(y[0, 0]).all() and np.isneginf(y[0, 1]).all()


@pytest.mark.parametrize(
    "result, body",
    [
        ("float", "y = Log(x)"),
        ("bool", "y = Less(x, z)"),
        ("bool", "y = GreaterOrEqual(x, z)"),
        ("bool", "y = Equal(x, z)"),
    ],
)
def test_arithmetic_stands_in_at_the_ends_of_the_range(legalize_for, result, body):
    model = parsed(f"(float[9,1] x, float[9] z) => ({result}[9,?] y) {{ {body} }}")
    written = legalize_for(f"allow = {[*ARITHMETIC, 'Max', 'Sqrt', 'Exp']}", model)
    assert_same(written, model, x=ENDS[:, None], z=ENDS)


def test_a_gather_by_products_picks_beside_infinities(legalize_for):
    model = parsed("(float[4] x, int64[3] i) => (float[3] y) { y = Gather(x, i) }")
    written = legalize_for(f"allow = {[*ARITHMETIC, 'Max', 'Equal', 'Less']}", model)
    assert "MatMul" in op_types(written)
    assert_same(written, model, x=np.float32([np.inf, 2, -np.inf, 1]), i=np.array([1, 2, 0]))


@pytest.mark.parametrize(
    "extra, body, cause",
    [
        (["Max"], "r = Sqrt(x) y = Where(c, r, x)", "NaN: the Sqrt"),
        (["Max"], "n = IsNaN(x) y = Where(n, one, x)", "NaN: .* tests"),
        ([], "a = Add(x, mask) y = Where(c, a, one)", "infinity: the constant 'mask'"),
        (["Log"], "a = Log(x) y = Max(a, x)", "infinity: the Log"),
    ],
)
def test_a_rewrite_that_would_spread_what_the_model_makes_is_refused(
    legalize_for, extra, body, cause
):
    text = f"(float[2] x, bool[2] c) => (float[2] y) {{ {body} }}"
    model = parsed(text, one=np.float32(1), mask=np.float32([0, -np.inf]))
    with pytest.raises(UnsupportedError, match=cause):
        legalize_for(f"allow = {[*ARITHMETIC, 'Sqrt', *extra]}", model)


def test_a_quotient_of_small_halves_does_not_overflow(legalize_for):
    model = parsed("(float16[1] x, float16[1] z) => (float16[1] y) { y = Div(x, z) }")
    written, small = legalize_for('deny = ["Div"]', model), np.float16([1e-5])
    assert ReferenceEvaluator(written).run(None, {"x": small, "z": small})[0] == 1


@pytest.mark.parametrize(
    "x", [[[np.inf, 0], [0, 2]], [[1, np.inf], [np.inf, 1]], [[1, 2], [3, np.nan]]]
)
def test_a_determinant_that_is_not_finite(legalize_for, x):
    model = parsed("(float[2,2] x) => (float y) { y = Det(x) }")
    assert_same(legalize_for('deny = ["Det"]', model), model, x=np.float32(x))


def test_a_fed_slope_that_is_not_finite(legalize_for):
    model = parsed("(float[4] x, float[4] s) => (float[4] y) { y = PRelu(x, s) }")
    feeds = {"x": np.float32([1, -1, 2, -3]), "s": np.float32([np.inf, np.inf, np.nan, 0.5])}
    assert_same(legalize_for('deny = ["PRelu"]', model), model, **feeds)
    with pytest.warns(legato.LegatoWarning, match="PRelu is inexact"):
        legalize_for('allow = ["Relu", "Neg", "Mul", "Sub"]', model)


@pytest.mark.parametrize(
    "settings", ["strides=[1,1]", "strides=[2,3], group=2, pads=[1,0,2,1], output_padding=[1,2]"]
)
def test_an_infinite_tap_of_a_transposed_convolution_spares_the_border(legalize_for, settings):
    w, x = noise(4, 2, 3, 3), noise(2, 4, 3, 4)
    w[0, 0, 0, 0] = np.inf
    text = f"(float[n,4,h,v] x) => (float[n,?,?,?] y) {{ y = ConvTranspose<{settings}>(x, w) }}"
    model = parsed(text, w=w)
    assert_same(legalize_for('deny = ["ConvTranspose"]', model), model, x=x)
    got, expected = (
        legato.Session(model).run(None, {"x": x}),
        oracles.on_onnxruntime(model, {"x": x}),
    )
    np.testing.assert_allclose(got[0], expected[0], 1e-4, 1e-5)
