"""bfloat16 products have float32 sums in every layout, whether or not the CPU has pairs."""

import numpy as np
import pytest

from legato.ir.dtypes import BFLOAT16
from legato.runtime.kernels import dots
from legato.runtime.planning.amx_trial import usable_amx
from tests.runtime.ops.test_byte_products import convolved
from tests.runtime.plans import Watched
from tests.textual import parsed


def whole(*shape, seed=0):
    """Small whole numbers, so that every sum is exact."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(BFLOAT16)


@pytest.mark.parametrize("left", ["Identity", "Transpose"])
@pytest.mark.parametrize("right", ["Identity", "Transpose"])
@pytest.mark.parametrize("is_weight", [False, True])
def test_a_matrix_product(left, right, is_weight):
    for m, depth, n in ((1, 2, 1), (37, 600, 70), (8, 33, 20), (6, 4096, 10)):
        a, b = whole(m, depth), whole(depth, n, seed=1)
        stored = {"a": a.T.copy() if left == "Transpose" else a}
        stored["b"] = b.T.copy() if right == "Transpose" else b
        weights = {"b": stored.pop("b")} if is_weight else {}
        inputs = ", ".join(f"bfloat16[{name}0, {name}1] {name}" for name in stored)
        text = f"({inputs}) => (y) {{ p = {left}(a) q = {right}(b) y = MatMul(p, q) }}"
        model = Watched(parsed(text, **weights))
        expected = (a.astype(float) @ b.astype(float)).astype(np.float32).astype(BFLOAT16)
        np.testing.assert_array_equal(model.run(**stored)[0], expected)
        if (dots.has_quick_bfloat16() or usable_amx()) and depth % 2 == 0:
            assert model.products == {"product of bfloat16"}


@pytest.mark.parametrize(
    ("channels", "filters", "side", "groups", "stride"),
    [(3, 8, 3, 1, 2), (10, 20, 1, 1, 1), (12, 16, 2, 2, 2), (10, 10, 3, 10, 1)],
)
@pytest.mark.parametrize("is_weight", [False, True])
def test_a_convolution(channels, filters, side, groups, stride, is_weight):
    x, w = whole(2, channels, 9, 8), whole(filters, channels // groups, side, side, seed=1)
    fed = "" if is_weight else f", bfloat16{list(w.shape)} w"
    text = f"""(bfloat16[n, {channels}, 9, 8] x{fed}) => (y) {{
        y = Conv<group = {groups}, strides = {[stride] * 2}, pads = [1, 1, 1, 1]>(x, w)
    }}"""
    model = Watched(parsed(text, 22, **({"w": w} if is_weight else {})))
    (y,) = model.run(x=x, **({} if is_weight else {"w": w}))
    expected = convolved(x.astype(float), w.astype(float), groups, stride, 1)
    np.testing.assert_array_equal(y, expected.astype(np.float32).astype(BFLOAT16))
