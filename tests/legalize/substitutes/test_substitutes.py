"""A target without one of the primitives, or without one dtype of it."""

import math
import warnings

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import legato
from tests import oracles
from tests.textual import assert_alike, noise, op_types, parsed

EDGES = [-np.inf, -30, -2.5, -1.5, -0.5, -1e-4, 0, 1e-20, 0.24, 0.5, 1, 2.5, 9, np.inf, np.nan]
X = np.float32(EDGES).reshape(5, 3)
CONSTANTS = {
    "one": [1], "axis": 1, "first": 0, "pads": [1, -1, 2, 1], "wide": [2, 1, 3],
    "zero": np.float32(0), "cube": np.float32(3), "root": np.float32(-1.5),
    "odd": np.float32(0.3), "w": noise(3, 2),
}  # fmt: skip


@pytest.mark.parametrize(
    ("denied", "body"),
    [
        ("Neg", "y = Neg(x)"),
        ("Neg Mul", "y = Neg(x)"),
        ("Sub Neg", "y = Sub(z, x)"),
        ("Add", "y = Add(z, x)"),
        ("Div", "y = Div(z, x)"),
        ("Sqrt", "y = Sqrt(z)"),
        ("Cos", "y = Cos(x)"),
        ("Exp", "y = Exp(x)"),
        ("Sigmoid", "y = Sigmoid(x)"),
        ("Sigmoid Exp Pow", "y = Sigmoid(x)"),
        ("Tanh Sigmoid", "y = Tanh(x)"),
        ("Erf", "y = Erf(x)"),
        ("Pow", "y = Pow(x, cube)"),
        ("Pow", "y = Pow(z, root)"),
        ("Pow", "y = Pow(z, odd)"),
        ("Max Min", "y = Max(x, z)"),
        ("Min", "y = Min(z, x)"),
        ("Max Min Where Gather", "y = Max(z, zero)"),
        ("Round", "y = Round(x)"),
        ("Floor", "y = Floor(x)"),
        ("Floor Ceil", "y = Floor(x)"),
        (
            "Less Not And",
            "a = Less(x, z)  b = Not(a)  c = Less(z, x)  d = And(b, c)  y = Cast<to=1>(d)",
        ),
        ("Equal", "a = Equal(x, zero)  y = Cast<to=1>(a)"),
        ("Equal Cast", "a = Equal(x, x)  y = Where(a, cube, zero)"),
        ("Equal Cast LessOrEqual", "n = Abs(x)  a = Equal(x, n)  y = Where(a, cube, zero)"),
        ("IsNaN Equal Cast", "a = IsNaN(x)  y = Where(a, cube, zero)"),
        ("Where", "a = Less(z, zero)  y = Where(a, x, z)"),
        ("Expand", "y = Expand(x, wide)"),
        ("Expand Tile", "y = Expand(x, wide)"),
        ("Expand Tile ConstantOfShape", "y = Expand(x, wide)"),
        ("Squeeze Unsqueeze", "a = Unsqueeze(x, one)  b = Neg(a)  y = Squeeze(b, one)"),
        ("Pad", "y = Pad(x, pads, cube)"),
        ("CumSum", "y = CumSum<reverse=1>(x, axis)"),
        ("CumSum", "y = CumSum<exclusive=1>(z, first)"),
        ("Range", "s = Size(x)  y = Range(axis, s, axis)"),
        ("ReduceSum", "y = ReduceSum<keepdims=0>(z)"),
        ("ReduceMax", "y = ReduceMax(z, one)"),
        ("MatMul", "y = MatMul(z, w)"),
        ("MatMul Gemm", "y = MatMul(z, w)"),
    ],
)
def test_a_denied_primitive_is_said_by_others(tmp_path, denied, body):
    (tmp_path / "t.toml").write_text(f"deny = {denied.split()}")
    model = parsed(f"(float[n,3] x, float[n,3] z) => (y) {{ {body} }}", **CONSTANTS)
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    assert op_types(result).isdisjoint(denied.split())
    feeds = {"x": X, "z": noise(5, 3)}
    (got,), (expected,) = (oracles.on_onnxruntime(m, feeds) for m in (result, model))
    np.testing.assert_allclose(got, expected, rtol=3e-6, atol=5e-7, strict=True)


@pytest.mark.parametrize(("kind", "tolerance"), [("float", 1e-6), ("double", 1e-13)])
@pytest.mark.parametrize(("op", "truth"), [("Erf", math.erf), ("Tanh", math.tanh)])
def test_approximations_have_a_small_relative_error(tmp_path, op, truth, kind, tolerance):
    (tmp_path / "t.toml").write_text(f'deny = ["{op}", "Sigmoid"]')
    model = parsed(f"({kind}[n] x) => ({kind}[n] y) {{ y = {op}(x) }}")
    x = np.geomspace(1e-12, 50, 3000).astype("f4" if kind == "float" else "f8")
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    (y,) = oracles.on_onnxruntime(result, {"x": -x})
    np.testing.assert_allclose(y, [truth(-v) for v in x.tolist()], rtol=tolerance)


def test_substitutes_that_need_each_other_end_in_a_refusal(tmp_path):
    (tmp_path / "t.toml").write_text('deny = ["Neg", "Sub", "Mul"]')
    model = parsed("(float[3] x) => (float[3] y) { y = Neg(x) }")
    with pytest.raises(legato.LegatoError, match="node 'n0': the target has no Neg"):
        legato.load(model).legalize(tmp_path / "t.toml")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_wrapping_arithmetic_survives_an_opset_without_the_dtype(dtype):
    text = f"({dtype}[n] x) => ({dtype}[n] y) {{ a = Mul(x, x)  b = Sub(a, x)  y = Max(b, x) }}"
    model, limits = parsed(text), np.iinfo(dtype)
    x = np.array([limits.min, limits.max, 0, 100, 17], dtype)
    assert_alike(legato.load(model).legalize("onnx", opset=11).to_onnx(), model, x=x)


def test_what_rules_emit_runs_on_onnxruntime_and_the_users_nodes_stay():
    relu = parsed("(int16[n] x) => (int16[n] y) { y = Relu(x) }")
    (y,) = oracles.on_onnxruntime(legato.load(relu).legalize().to_onnx(), {"x": np.int16([-3, 4])})
    assert y.tolist() == [0, 4] and y.dtype == np.int16
    own = parsed("(int16[n] x) => (int16[n] y) { y = Max(x, x) }")
    assert legato.load(own).legalize().to_onnx().graph.node == own.graph.node


def test_a_wider_maximum_of_nothing_is_the_narrow_types_lowest():
    model = parsed("(bool[n] x) => (bool[1] y) { y = ReduceMax(x) }", opset=20)
    result = legato.load(model).legalize("onnx", opset=18).to_onnx()
    assert not oracles.on_onnxruntime(result, {"x": np.zeros(0, bool)})[0].item()


@pytest.mark.parametrize("kind", ["float", "int64"])
@pytest.mark.parametrize("reduction", ["max", "min", "mul"])
def test_a_scatter_that_reduces_needs_no_scatter(tmp_path, reduction, kind):
    (tmp_path / "t.toml").write_text('deny = ["ScatterElements", "ScatterND"]')
    model = parsed(
        f"({kind}[n,3] x, int64[m,2] i, {kind}[m,2] u) => (y)"
        f' {{ y = ScatterElements<reduction="{reduction}">(x, i, u) }}'
    )
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    assert op_types(result).isdisjoint(["ScatterElements", "ScatterND"])
    x, u = (
        (9 * noise(*shape)).astype("f4" if kind == "float" else "i8") for shape in ((5, 3), (4, 2))
    )
    feeds = {"x": x, "i": np.array([[0, -1], [2, 4], [0, 1], [-3, 4]]), "u": u}
    (got,), (expected,) = (oracles.on_onnxruntime(m, feeds) for m in (result, model))
    np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("kind", ["float", "int64"])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("axis", [0, -2])
def test_top_k_by_ranks_keeps_equals_in_order(tmp_path, kind, largest, axis):
    (tmp_path / "t.toml").write_text('deny = ["TopK"]')
    text = (
        f"({kind}[9,9,n] x, int64[1] k) => (y, i)"
        f" {{ y, i = TopK<axis={axis}, largest={largest}>(x, k) }}"
    )
    result = legato.load(parsed(text)).legalize(tmp_path / "t.toml").to_onnx()
    assert "TopK" not in op_types(result)
    x = (2 * noise(9, 9, 3)).round().astype("f4" if kind == "float" else "i8")
    y, indices = oracles.on_onnxruntime(result, {"x": x, "k": np.array([4])})
    expected = np.argsort(-x if largest else x, axis, kind="stable").take(range(4), axis)
    np.testing.assert_array_equal(indices, expected, strict=True)
    np.testing.assert_array_equal(y, np.take_along_axis(x, expected, axis), strict=True)


WITH_NANS = np.float32([
    [1, np.nan, 3, 2], [np.nan, 1, 3, 3], [1, np.inf, np.nan, np.nan], [np.nan] * 4,
    [-np.inf, np.nan, -np.inf, 0], [2, 5, 5, 1],
])  # fmt: skip


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_by_ranks_takes_nan_for_the_largest(tmp_path, largest):
    (tmp_path / "t.toml").write_text('deny = ["TopK"]')
    model = parsed(f"(float[6,4] x) => (y, i) {{ y, i = TopK<largest={largest}>(x, k) }}", k=[4])
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    _, indices = oracles.on_onnxruntime(result, {"x": WITH_NANS})
    keys = np.nan_to_num(WITH_NANS.astype(float), nan=2e9, posinf=1e9, neginf=-1e9)
    np.testing.assert_array_equal(indices, np.argsort(-keys if largest else keys, kind="stable"))


@pytest.mark.parametrize(("op", "truth"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_first_nan_wins_an_arg_max_by_max(tmp_path, op, truth):
    (tmp_path / "t.toml").write_text('deny = ["ArgMax", "ArgMin"]')
    model = parsed(f"(float[6,n] x) => (y) {{ y = {op}<axis=1, keepdims=0>(x) }}")
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    (got,) = oracles.on_onnxruntime(result, {"x": WITH_NANS})
    np.testing.assert_array_equal(got, truth(WITH_NANS, 1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_quotient_of_magnitudes_holds_at_the_lowest_integer(tmp_path, dtype):
    (tmp_path / "t.toml").write_text('[faults]\nDiv = ["integer negative", "integer B.negative"]')
    model = parsed(f"({dtype}[n] a, {dtype}[n] b) => (y) {{ y = Div(a, b) }}")
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [low, low + 1, -7, -2, -1, 0, 1, 2, 7, high]
    pairs = [(a, b) for a in numbers for b in numbers if b and (a, b) != (low, -1)]
    expected = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    feeds = dict(zip("ab", np.array(pairs, dtype).T.copy()))
    assert "Mul" in op_types(result)
    assert ReferenceEvaluator(result).run(None, feeds)[0].tolist() == expected


def test_a_slope_that_is_not_finite_leaves_positive_values_alone(tmp_path):
    (tmp_path / "t.toml").write_text('deny = ["PRelu"]')
    slope, x = np.float32([np.inf, np.nan, 0.5]), np.float32([[1, 2, 3], [-1, -2, -3]])
    model = parsed("(float[2,3] x) => (y) { y = PRelu(x, slope) }", slope=slope)
    result = legato.load(model).legalize(tmp_path / "t.toml").to_onnx()
    (got,) = oracles.on_onnxruntime(result, {"x": x})
    np.testing.assert_array_equal(got, [[1, 2, 3], [-np.inf, np.nan, -1.5]])


@pytest.mark.parametrize("size", ["5000", "64", "n"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_a_long_axis_keeps_equals_in_order(tmp_path, size, largest):
    (tmp_path / "t.toml").write_text('deny = ["TopK"]')
    text = f"(float[{size}, 3] x) => (y, i) {{ y, i = TopK<axis=0, largest={largest}>(x, k) }}"
    with warnings.catch_warnings(action="ignore", category=legato.LegatoWarning):  # of its cost
        result = legato.load(parsed(text, k=[7])).legalize(tmp_path / "t.toml").to_onnx()
    for length in [7, 96, 3000] if size == "n" else [int(size)]:
        x = (2 * noise(length, 3)).round() * np.float32([1, 9, 0])
        x[2:, 2] = np.nan
        keys = np.nan_to_num(x, nan=1e9)
        expected = np.argsort(-keys if largest else keys, 0, kind="stable")[:7]
        np.testing.assert_array_equal(oracles.on_onnxruntime(result, {"x": x})[1], expected)


def test_a_scatter_by_comparisons_writes_a_repeated_index_once(tmp_path):
    (tmp_path / "t.toml").write_text('deny = ["ScatterElements", "ScatterND"]')
    text = "(float[4] x, int64[3] i, float[3] u) => (y) { y = ScatterElements(x, i, u) }"
    result = legato.load(parsed(text)).legalize(tmp_path / "t.toml").to_onnx()
    feeds = {"x": np.ones(4, "f4"), "i": np.array([2, 0, 2]), "u": np.float32([5, 6, 5])}
    np.testing.assert_array_equal(oracles.on_onnxruntime(result, feeds)[0], [6, 1, 5, 1])


def test_suppression_moves_a_threshold_that_an_overlap_may_equal(tmp_path):
    (tmp_path / "t.toml").write_text('faults.NonMaxSuppression = ["round-threshold"]')
    text = "(float[1,2,4] b, float[1,1,2] s) => (y) { y = NonMaxSuppression(b, s, most, t) }"
    source = legato.load(parsed(text, most=[2], t=np.float32([0.5])))
    result = source.legalize(tmp_path / "t.toml").to_onnx()
    assert "Loop" not in op_types(result)
    for height, kept in ((1, 2), (0.99, 1)):
        boxes = np.float32([[[0, 0, 1, 2], [0, height, 1, 2]]])
        [y] = oracles.on_onnxruntime(result, {"b": boxes, "s": np.float32([[[0.9, 0.8]]])})
        assert len(y) == kept


def test_a_long_top_k_is_refused_with_the_limit(tmp_path):
    (tmp_path / "t.toml").write_text('deny = ["TopK"]')
    source = legato.load(parsed("(float[5000] x) => (y, i) { y, i = TopK(x, k) }", k=[2000]))
    with pytest.raises(legato.LegatoError, match="up to 4096"):
        source.legalize(tmp_path / "t.toml")
