"""A Gelu that an exporter has spelled out is differentiated as one function."""

import math

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import parsed

NUMBERS = {"one": 1, "half": 0.5, "root": 2**0.5, "inverse": 0.5**0.5, "three": 3, "zero": 0}
GATE = "u = Div(x, root) e = Erf(u) t = Add(e, one)"
# The nodes of `factor * x * (1 + erf(slope * x))`, and those two numbers.
SPELLINGS = {
    "halved last": (f"{GATE} p = Mul(x, t) y = Mul(p, half)", 0.5, 0.5**0.5),
    "halved first": (f"{GATE} p = Mul(x, half) y = Mul(p, t)", 0.5, 0.5**0.5),
    "halved gate": (f"{GATE} p = Mul(half, t) y = Mul(p, x)", 0.5, 0.5**0.5),
    "other numbers": ("u = Mul(three, x) e = Erf(u) t = Add(one, e) y = Mul(t, x)", 1, 3),
    "one node": ("y = Gelu(x)", 0.5, 0.5**0.5),
}
POINTS = np.float32([-3e38, -1e20, -9, -2, -0.7, -1e-30, 0, 1e-3, 0.7, 2, 9, 1e20])


def step_of(nodes, source="x", result="y", wrt="x"):
    numbers = {name: np.float32(n) for name, n in NUMBERS.items()}
    model = parsed(f"(float[n] {source}) => ({result}) {{ {nodes} }}", opset=20, **numbers)
    return legato.load(model).grad(wrt, loss="sum").to_onnx()


def slope_of(x, factor=0.5, slope=0.5**0.5):
    u = slope * float(x)
    return factor * (math.erfc(-u) + u * math.exp(-u * u) * 2 / math.sqrt(math.pi))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_slope_is_one_product(spelling):
    nodes, factor, slope = SPELLINGS[spelling]
    step, x = step_of(nodes), POINTS[slope > 1 :]
    expected = np.float32([slope_of(each, factor, slope) for each in x])
    oracles.assert_close(oracles.on_onnxruntime(step, {"x": x})[-1:], [expected], 3e-7)
    oracles.assert_close(legato.Session(step, 1).run("x_grad", {"x": x}), [expected], 3e-7)
    exp = next(node.output[0] for node in step.graph.node if node.op_type == "Exp")
    (reader,) = (node for node in step.graph.node if exp in node.input)
    erf = next(node for node in step.graph.node if node.op_type == "Erf")
    assert erf.input[0] in reader.input


def test_a_trained_number_keeps_its_gradient():
    x = POINTS[2:-1]
    step = step_of(SPELLINGS["halved first"][0], wrt=["x", "half"])
    names = [y.name for y in step.graph.output]
    found = dict(zip(names, oracles.on_onnxruntime(step, {"x": x})))
    expected = sum(each * math.erfc(-each * 0.5**0.5) for each in x.tolist())
    np.testing.assert_allclose(found["half_grad"], expected, rtol=1e-6)


def test_a_dead_relu_before_it_stops_a_pole_after_it():
    step = step_of(f"x = Relu(a) {SPELLINGS['halved last'][0]} z = Log(y)", "a", "z", "a")
    found = oracles.on_onnxruntime(step, {"a": np.float32([-1, 9])})[-1]
    np.testing.assert_allclose(found, [0, 1 / 9], rtol=1e-6)


def test_what_a_where_discards_after_it_stays_zero():
    choice = "c = Greater(a, zero) z = Where(c, y, zero)"
    nodes = f"l = Log(a) x = Add(l, three) {GATE} y = Mul(x, t) {choice}"
    found = oracles.on_onnxruntime(step_of(nodes, "a", "z", "three"), {"a": np.float32([0, 1])})
    np.testing.assert_allclose(found[-1], slope_of(3, factor=1), rtol=1e-6)
