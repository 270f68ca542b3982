"""A bias, a scale and bounds are applied in the product's registers, and nothing else is."""

import numpy as np
import pytest

from tests import oracles
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

PRODUCTS = {
    "Conv<pads = [1, 1, 1, 1], strides = [2, 2]>": (37, 37, 3, 3),
    "Conv": (37, 37, 1, 1),
    "Conv<group = 37>": (37, 1, 3, 3),
}
CHAINS = {
    "a = Add(s, v) b = Mul(u, a) y = Clip(b, low, high)": True,
    "a = Relu(s) y = Min(a, high)": True,
    "a = Min(s, low) y = Max(a, high)": True,
    "a = Relu(s) y = Add(a, v)": False,
    "y = Max(s, v)": False,
    "a = Add(s, v) y = Mul(a, s)": False,
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("chain", CHAINS)
def test_a_product_with_a_chain_after_it(product, chain):
    text = f"""(float[n, 6, 7, 37] x) => (z) {{
        turned = Transpose<perm = [0, 3, 1, 2]>(x)
        s = {product}(turned, w)
        {chain}
        z = Transpose<perm = [0, 2, 3, 1]>(y)
    }}"""
    vectors = {"u": noise(37, 1, 1, seed=1), "v": noise(37, 1, 1, seed=2)}
    bounds = {"low": np.float32(-1), "high": np.float32(2)}
    source = parsed(text, w=noise(*PRODUCTS[product]), **vectors, **bounds)
    model, x = Watched(source), noise(3, 6, 7, 37)
    oracles.assert_close(model.run(x=x), oracles.on_onnxruntime(source, {"x": x}))
    assert (model.kinds[-1] != "loop") == CHAINS[chain]
    assert np.isnan(model.run(x=x * np.nan)[0]).all()


def test_a_deep_product_is_finished_once():
    w, bias, x = noise(1500, 70), noise(70), noise(9, 1500)
    text = "(float[m, 1500] x) => (y) { s = Gemm(x, w, b) y = Relu(s) }"
    model = Watched(parsed(text, w=w, b=bias))
    oracles.assert_close(model.run(x=x), [np.maximum(x @ w + bias, 0)])
    assert model.kinds == ["product"]


@pytest.mark.parametrize(("depth", "n"), [(1700, 200), (515, 583)])
def test_a_product_with_halves_is_finished_once(depth, n):
    w, bias = np.float32(np.float16(noise(depth, n) / 30)), noise(n)
    text = f"(float[m, {depth}] x) => (y) {{ s = MatMul(x, w) t = Add(s, b) y = Relu(t) }}"
    model = Watched(parsed(text, w=w, b=bias))
    for rows in (1, 3, 4, 5, 11, 130):
        x = noise(rows, depth)
        oracles.assert_close(model.run(x=x), [np.float32(np.maximum(np.float64(x) @ w + bias, 0))])
    assert set(model.kinds) == {"product with float16"}
