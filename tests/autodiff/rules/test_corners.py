"""Slopes where finite differences cannot tell: at corners, ties, zeros and rounding."""

import numpy as np
import onnx
import pytest

import legato
from legato.errors import ModelError
from tests import oracles


def parsed(body, shape="n"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 22]>
        corner (float[{shape}] x) => (float total)
        <float zero = {{0}}, float two = {{2}}, float six = {{6}}, int8 offset = {{120}}> {{
            {body}
            total = ReduceSum <keepdims = 0> (y)
        }}""")


def slope(model, x, wrt="x"):
    step = legato.load(model).grad(wrt=[wrt]).to_onnx()
    return oracles.on_onnxruntime(step, {"x": np.float32(x)})[-1]


@pytest.mark.parametrize("lowered_first", [False, True])
@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Relu(x)", [-1, 0, 1], [0, 0, 1]),
        ("y = Abs(x)", [-1, 0, 1], [-1, 0, 1]),
        ("y = LeakyRelu <alpha = 0.25> (x)", [0], [0.25]),
        ("y = PRelu(x, two)", [0], [2]),
        ("y = Elu <alpha = 0.5> (x)", [0, 1e4], [0.5, 1]),
        ("y = Clip(x, zero, six)", [-1, 0, 6, 7], [0, 1, 1, 0]),
        ("y = HardSigmoid <alpha = 0.25> (x)", [-2, 0, 2], [0, 0.25, 0]),
        ("y = HardSwish(x)", [-3, 0, 3], [0, 0.5, 1]),
        ("y = Softplus(x)", [-1e4, -30, 0, 1e4], [0, np.exp(-30), 0.5, 1]),
        ("y = Mish(x)", [-1e4, 0, 1e4], [0, 0.6, 1]),
        ("y = Asinh(x)", [0], [1]),
        ("y = Max(x, two)", [1, 2, 3], [0, 0.5, 1]),
        ("y = ReduceMin(x)", [1, 2, 1], [0.5, 0, 0.5]),
        ("y = ReduceL2(x)", [0, 0], [0, 0]),
        ("y = ReduceProd(x)", [2, 0, 3], [0, 6, 0]),
        ("y = ReduceProd(x)", [2, 0, 0], [0, 0, 0]),
        ("y = Pow(x, two)", [0, -3], [0, -6]),
        ("y = Pow(x, zero)", [0, np.inf], [0, 0]),
        ("y = Sign(x)", [0, 1], [0, 0]),
    ],
)
def test_the_slope_is_pytorchs(body, x, expected, lowered_first):
    model = legato.load(parsed(body)).legalize() if lowered_first else parsed(body)
    np.testing.assert_allclose(slope(model, x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "ops", "expected"),
    [
        ("y = Relu(x)", ["Max"], [0, 0, 1, 1]),
        ("y = Clip(x, zero, six)", ["Max", "Min"], [0, 1, 1, 0]),
    ],
)
def test_a_bound_is_one_primitive_that_keeps_its_slope_in_a_file(body, ops, expected):
    written = legato.load(parsed(body)).legalize().to_onnx()
    assert [n.op_type for n in written.graph.node if n.op_type != "Constant"] == [*ops, "ReduceSum"]
    simplified = legato.load(written).convert(simplify=True, opset=13).to_onnx()
    assert slope(written, [-1, 0, 6, 7]).tolist() == expected
    assert slope(simplified, [-1, 0, 6, 7]).tolist() == expected


@pytest.mark.parametrize("floor", ["Relu(x)", "Clip(x, zero)", "Max(x, zero)"])
@pytest.mark.parametrize("root", ["Sqrt(r)", "Pow(r, half)"])
def test_a_closed_gate_stops_an_infinite_cotangent(floor, root):
    model = parsed(f"half = Reciprocal(two) r = {floor} y = {root}")
    np.testing.assert_allclose(slope(model, [-1, 4]), [0, 0.25])


def test_the_second_derivative_of_a_product_is_exact_at_zeros():
    step = legato.load(parsed("y = ReduceProd(x)")).grad(wrt=["x"])
    second = step.grad(wrt=["x"], of=["x_grad"], suffix="_2").to_onnx()
    feeds = {"x": np.float32([5, 0, 0]), "x_grad_2": np.float32([1, 2, 3])}
    assert oracles.on_onnxruntime(second, feeds)[-1].tolist() == [0, 15, 10]


def test_the_gradient_of_a_singular_determinant_is_the_cofactors():
    got = slope(parsed("y = Det(x)", "3, 3"), [[0, 1, 2], [0, 3, 4], [0, 5, 7]])
    np.testing.assert_allclose(got, [[1, 0, 0], [3, 0, 0], [-2, 0, 0]], atol=1e-5)


def test_quantization_is_passed_straight_through_inside_its_range():
    model = parsed("q = QuantizeLinear(x, two, offset) y = DequantizeLinear(q, two, offset)")
    x = [-500, -496, 0.6, 14.8, 15.2]  # the range is [-496, 14], and 14.8 rounds into it
    assert slope(model, x).tolist() == [0, 1, 1, 1, 0]
    learned_step = -248 + 0 + (0 - 0.3) + (7 - 7.4) + 7
    assert slope(model, x, "two") == pytest.approx(learned_step)
    kept = [node.op_type for node in legato.load(model).grad(wrt=["x"]).to_onnx().graph.node]
    assert kept.count("QuantizeLinear") == kept.count("DequantizeLinear") == 1


def test_a_straight_through_mark_with_two_outputs_is_blamed_on_the_model():
    model = parsed("y, other = legato.StraightThrough(x, x)")
    model.opset_import.add(domain="legato", version=1)
    with pytest.raises(ModelError, match="does not give 2 outputs"):
        slope(model, [1])


@pytest.mark.parametrize(
    "op", ["Relu", "Elu", "Exp", "Sigmoid", "Sqrt", "Tanh", "Reciprocal", "Softmax", "LogSoftmax"]
)
def test_the_input_is_not_held_where_the_output_tells_the_slope(op):
    step = legato.load(parsed(f"y = {op}(x)", "3")).grad(wrt=["x"]).to_onnx()
    assert [node.op_type for node in step.graph.node if "x" in node.input] == [op]


def test_the_gradient_of_a_transposed_weight_is_not_transposed():
    body = "a = RandomUniform <shape = [7, 5]> () y = Gemm <transB = 1> (a, x)"
    step = legato.load(parsed(body, "3, 5")).grad(wrt=["x"])
    gradient = step.module.graph.outputs[-1].tensor
    assert gradient.node.op == "MatMul"
