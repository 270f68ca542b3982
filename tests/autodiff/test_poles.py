"""Zero times an infinite slope is no NaN, where the function as a whole has a finite one."""

from collections import Counter

import numpy as np
import onnx
import pytest

import legato
from legato.autodiff import registry
from tests import oracles

CONSTANTS = """float zero = {0}, float one = {1}, float two = {2}, float three = {3},
    float half = {0.5}, float third = {0.33333334}, float floor = {-100}, float tiny = {1e-5},
    int64[1] last = {1}, int64 at0 = {0}, int64 at1 = {1}, float[2, 2] mix = {1, 0, 0, -1},
    float minus = {-1}, float[2, 2] mask = {-inf, -inf, 0, 0}, bool[2, 1] is_padding = {1, 0}"""
PAIR = "a = Gather<axis = 1>(x, at0) b = Gather<axis = 1>(x, at1)"
SQUARES = "q = Mul(x, x) s = ReduceSum(q, last)"
ROWS = [[0, 0], [3, 4]]


def step_of(body):
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, m] x) => (float total) <{CONSTANTS}> {{
            {body}
            total = ReduceSum<keepdims = 0>(y)
        }}"""
    return legato.load(onnx.parser.parse_model(text)).grad(wrt="x")


def on_onnxruntime(step, x):
    return oracles.on_onnxruntime(step.to_onnx(), {"x": np.float32(x)})[-1]


def on_legato(step, x):
    return legato.Session(step, 1).run("x_grad", {"x": np.float32(x)})[0]


def ops_of(step):
    return Counter(node.op_type for node in step.to_onnx().graph.node)


CASES = {
    "norm": (f"{SQUARES} y = Sqrt(s)", ROWS, [[0, 0], [0.6, 0.8]]),
    "norm by powers": (
        "q = Pow(x, two) s = ReduceSum(q, last) y = Pow(s, half)", ROWS, [[0, 0], [0.6, 0.8]]
    ),
    "third norm": (
        "a = Abs(x) q = Pow(a, three) s = ReduceSum(q, last) y = Pow(s, third)",
        ROWS, [[0, 0], np.array([9, 16]) / 91 ** (2 / 3)],
    ),
    "deviation": (
        """mean = ReduceMean(x, last) d = Sub(x, mean) q = Mul(d, d) v = ReduceMean(q, last)
        shape = Shape(x) size = Gather(shape, at1) count = Cast<to = 1>(size)
        whole = Mul(v, count) fewer = Sub(count, one) unbiased = Div(whole, fewer)
        y = Sqrt(unbiased)""",
        [[2, 2], [1, 5]], [[0, 0], [-(0.5**0.5), 0.5**0.5]],
    ),
    "distances to itself": (
        """t = Transpose(x) gram = MatMul(x, t) q = Mul(x, x) s = ReduceSum(q, last)
        u = Transpose(s) both = Add(s, u) twice = Mul(gram, two) d = Sub(both, twice)
        clipped = Max(d, zero) y = Sqrt(clipped)""",
        ROWS, [[-1.2, -1.6], [1.2, 1.6]],
    ),
    "root of a product of dead Relus": (
        "r = Relu(x) p = MatMul(r, mix) s = ReduceSum(p, last) y = Sqrt(s)",
        [[-1, -2], [5, 1]], [[0, 0], [0.25, -0.25]],
    ),
    "logarithm of dead Relus": (
        "r = Relu(x) s = ReduceMax(r, last) y = Log(s)", [[-1, -2], [4, 1]], [[0, 0], [0.25, 0]]
    ),
    "root of one plus a clipped value": (
        "c = Clip(x, minus) s = Add(c, one) y = Sqrt(s)", [[-3, 3]], [[0, 0.25]]
    ),
    "atan2": (
        f"{PAIR} q = Div(a, b) y = Atan(q)",
        [[2, 0], [0, 0], [0, 4], [3e-20, 4e-20]], [[0, -0.5], [0, 0], [0.25, 0], [1.6e19, -1.2e19]],
    ),
    "log-sigmoid": ("s = Sigmoid(x) y = Log(s)", [[-200, 0, 200]], [[1, 0.5, 0]]),
    "its complement": (
        "s = Sigmoid(x) c = Sub(one, s) y = Log(c)", [[-200, 0, 200]], [[0, -0.5, -1]]
    ),
    "logaddexp": (
        f"{PAIR} p = Exp(a) q = Exp(b) s = Add(p, q) y = Log(s)",
        [[200, 0], [-200, -200]], [[1, 0], [0.5, 0.5]],
    ),
    "clipped logarithm": ("l = Log(x) y = Max(l, floor)", [[0, 4]], [[0, 0.25]]),
    "x log x": (
        "l = Log(x) p = Mul(x, l) c = Equal(x, zero) y = Where(c, zero, p)", [[0, 1]], [[0, 1]]
    ),
    "sinc": (
        "s = Sin(x) q = Div(s, x) c = Equal(x, zero) y = Where(c, one, q)",
        [[0, np.pi]], [[0, -1 / np.pi]],
    ),
    "softmax without NaN": (
        """s = Add(x, mask) p = Softmax(s) c = IsNaN(p) z = Where(c, zero, p)
        y = Gather<axis = 1>(z, at0)""",
        [[1, 2], [3, 3]], [[0, 0], [0.25, -0.25]],
    ),
    "softmax without some rows": (
        """s = Add(x, mask) p = Softmax(s) z = Where(is_padding, zero, p)
        y = Gather<axis = 1>(z, at0)""",
        [[1, 2], [3, 3]], [[0, 0], [0.25, -0.25]],
    ),
}  # fmt: skip


@pytest.mark.parametrize("engine", [on_onnxruntime, on_legato])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_finite(name, engine):
    body, x, expected = CASES[name]
    np.testing.assert_allclose(engine(step_of(body), x), expected, rtol=1e-5, atol=1e-6)


def test_a_softmax_with_some_entries_zeroed_is_no_safe_softmax():
    step = step_of("p = Softmax(x) c = Less(x, one) y = Where(c, zero, p)")
    slope = np.e / (1 + np.e) ** 2
    np.testing.assert_allclose(on_onnxruntime(step, [[0, 1]]), [[-slope, slope]], rtol=1e-5)


@pytest.mark.parametrize("op", ["Sqrt", "Log"])
def test_an_infinite_slope_stays_infinite(op):
    assert on_onnxruntime(step_of(f"y = {op}(x)"), [[0]]).tolist() == [[np.inf]]


def test_the_second_derivative_of_a_norm_is_finite():
    second = step_of(f"{SQUARES} y = Sqrt(s)").grad(wrt="x", of="x_grad", suffix="_2")
    feeds = {"x": np.float32(ROWS), "x_grad_2": np.float32([[1, 0], [1, 0]])}
    got = oracles.on_onnxruntime(second.to_onnx(), feeds)[-1]
    np.testing.assert_allclose(got, [[0, 0], [16 / 125, -12 / 125]], rtol=1e-5)


def test_a_users_gradient_counts_within_a_formula(monkeypatch):
    monkeypatch.setitem(registry._users, "Sigmoid", lambda g, node, dy: dy)
    assert on_onnxruntime(step_of("s = Sigmoid(x) y = Log(s)"), [[0]]).tolist() == [[2]]


def test_a_norm_with_an_epsilon_and_the_relus_around_it_need_no_where():
    step = step_of("""r = Relu(x) q = Mul(r, r) v = ReduceMean(q, last) e = Add(v, tiny)
        d = Sqrt(e) unit = Div(r, d) y = Relu(unit)""")
    assert not ops_of(step).keys() & {"Where", "Equal"}


def test_a_relu_is_guarded_however_far_it_is_from_a_pole():
    chain = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(12))
    step = step_of(f"t0 = Relu(x) {chain} s = Sigmoid(t12) d = Sub(s, half) y = Log(d)")
    assert on_onnxruntime(step, [[-1, -2]]).tolist() == [[0, 0]]


def test_a_relu_before_a_division_by_a_count_needs_no_where():
    step = step_of("""r = Relu(x) k = Less(x, one) c = Cast<to = 1>(k) n = ReduceSum(c)
        y = Div(r, n)""")
    assert "Where" not in ops_of(step)
