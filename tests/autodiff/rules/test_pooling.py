"""Pooling's gradient where finite differences cannot show it."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, given
from tests import oracles
from tests.textual import parsed


def gradient(op, values, *constants, seed=1, dtype=np.float32, **attributes):
    row = Row(op, given([[values]], dtype), *constants, **attributes)
    model, feeds = legato.load(row.model()), row.feeds({})
    y = oracles.on_onnxruntime(model.legalize().to_onnx(), feeds)[0]
    step = model.grad(wrt=["x0"], of=["y0"]).to_onnx()
    return oracles.on_onnxruntime(step, feeds | {"y0_grad": np.ones_like(y) * dtype(seed)})[-1][
        0, 0
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "outputs": 2, "storage_order": 1}),
        ("GlobalMaxPool", [], {}),
        ("adaptive_max_pool2d", [[1, 1]], {"domain": "org.pytorch.aten"}),
    ],
)
def test_a_tie_goes_to_the_first_maximum(op, constants, attributes, dtype):
    dx = gradient(op, [[0, 3], [3, 3]], *constants, dtype=dtype, **attributes)
    assert dx.tolist() == [[0, 1], [0, 0]]


def test_a_window_of_negative_infinities_keeps_its_gradient():
    values = [[1, 2, -np.inf, -np.inf], [0, 0, -np.inf, -np.inf]]
    dx = gradient("MaxPool", values, kernel_shape=[2, 2], strides=[2, 2])
    assert dx.tolist() == [[0, 1, 1, 0], [0, 0, 0, 0]]


def test_an_infinite_cotangent_stays_in_its_window():
    dx = gradient("AveragePool", [1] * 5, seed=np.inf, kernel_shape=[2], dilations=[2], strides=[3])
    assert dx.tolist() == [np.inf, 0, np.inf, 0, 0]


def test_the_norm_of_a_window_of_zeros_has_no_slope():
    dx = gradient("LpPool", [0, 0, 3, 4], kernel_shape=[2], strides=[2])
    assert dx == pytest.approx([0, 0, 0.6, 0.8])


@pytest.mark.parametrize(
    ("op", "slopes"), [("MaxPool", [0, 4, 0, 8]), ("AveragePool", [1.5, 1.5, 3.5, 3.5])]
)
def test_a_last_window_that_an_old_opset_counts_and_engines_drop(op, slopes):
    text = f"""(float[1, 1, 4] x) => (float y) {{
        p = {op}<kernel_shape = [2], strides = [2], pads = [0, 1], ceil_mode = 1>(x)
        squares = Mul(p, p)
        y = ReduceSum<keepdims = 0>(squares)
    }}"""
    step = legato.load(parsed(text, opset=21)).grad(wrt=["x"]).to_onnx()
    found = oracles.on_onnxruntime(step, {"x": np.float32([[[1, 2, 3, 4]]])})[-1]
    np.testing.assert_allclose(found.ravel(), slopes)
