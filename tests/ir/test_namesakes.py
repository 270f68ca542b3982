"""Axes that a file gives one name may differ, and every rewrite is right when they do."""

import pytest

import legato
from legato.ir import dims
from tests import oracles
from tests.textual import noise, parsed

PICTURE = "float[1,2,n,n] x", {"x": noise(1, 2, 4, 6)}
PAIR = "float[n,2] x, float[n,2] z", {"x": noise(3, 2), "z": noise(5, 2, seed=1)}
BROADCAST = "float[n,2] x, float[n,2] z", {"x": noise(1, 2), "z": noise(5, 2, seed=1)}
CASES = {
    "y = GlobalAveragePool(x)": PICTURE,
    "y = MeanVarianceNormalization(x)": PICTURE,
    "t = Transpose<perm = [0, 1, 3, 2]>(x)  s = Shape(x)  y = Reshape(t, s)": PICTURE,
    "a = ReduceMean(x)  b = ReduceMean(z)  y = Add(a, b)": PAIR,
    "c = Concat<axis = 0>(x, z)  y = ReduceMean(c)": PAIR,
    "a = Add(x, z)  y = ReduceMean(a)": BROADCAST,
    "s = Shape(z)  y = Expand(x, s)": BROADCAST,
}
REWRITES = {
    "legalize": lambda model: model.legalize(),
    "simplify": lambda model: model.convert(simplify=True),
    "opset": lambda model: model.convert(opset=13).legalize(),
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("body", CASES)
def test_a_rewrite_is_right_where_namesakes_differ(body, rewrite):
    inputs, feeds = CASES[body]
    model = parsed(f"({inputs}) => (y) {{ {body} }}")
    written = REWRITES[rewrite](legato.load(model)).to_onnx()
    assert written.graph.input == model.graph.input
    expected = oracles.on_onnxruntime(model, feeds)
    oracles.assert_close(oracles.on_onnxruntime(written, feeds), expected)
    oracles.assert_close(legato.Session(written).run(None, feeds), expected)


def test_a_weights_gradient_counts_the_rows_of_its_own_input():
    text = "{ a = ReduceMean(x)  p = Mul(z, w)  b = ReduceMean(p)  y = Add(a, b) }"
    model, feeds = parsed(f"({PAIR[0]}) => (y) {text}", w=noise(2)), PAIR[1]
    step = legato.load(model).grad(loss="sum").to_onnx()
    oracles.assert_close(oracles.on_onnxruntime(step, feeds)[-1:], [feeds["z"].mean(0) / 2])


def test_a_new_input_has_axes_of_its_own():
    model = parsed(f"({PICTURE[0]}) => (y) {{ r = Relu(x)  y = GlobalAveragePool(r) }}")
    written, r = legato.load(model).convert(start="r").legalize().to_onnx(), noise(1, 2, 4, 6)
    oracles.assert_close(oracles.on_onnxruntime(written, {"r": r}), [r.mean((2, 3), keepdims=True)])


def test_the_caches_of_fused_attention_share_their_sizes():
    text = """(float[b,1,n,2] q, float[b,1,n,2] k, float[b,1,n,2] v) => (y) {
        y, keys, values = Attention(q, q, q, "", k, v) }"""
    q, k, v = (x.shape for x in legato.load(parsed(text, 23)).module.graph.inputs)
    assert k == v and q[0] == k[0] and q[2] != k[2]


def test_arithmetic_on_namesakes_does_not_depend_on_their_order():
    a, b = dims.named("n", "x", 0), dims.named("n", "x", 1)
    assert a != b and a * b == b * a and dims.exact_quotient(a * b + b * b, a + b) == b
    assert dims.maximum(a, b) == dims.maximum(b, a)
    assert dims.name_of(dims.broadcast_dim(a, b)) == "n" and dims.name_of(a + b) is None
