"""Indices at the edges, and scatters and reshapes at opsets that cannot say them."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import legato
from legato.errors import LegatoWarning
from legato.table.row import Row, floats, given, ints
from tests import oracles


def lowered(row, **options):
    return legato.load(row.model()).legalize(**options).to_onnx()


def gradients(row, seed, **options):
    step = legato.load(row.model()).grad(wrt=list(row.fed), **options).to_onnx()
    return oracles.on_onnxruntime(step, row.feeds({}) | {"y0_grad": np.float32(seed)})[1:]


@pytest.mark.parametrize("index", [[0, 3], [1, -4]])
@pytest.mark.parametrize(("op", "updates"), [("GatherND", []), ("ScatterND", [floats(1)])])
def test_an_index_out_of_range_does_not_reach_the_next_row(op, updates, index):
    row = Row(op, floats(2, 3), given([index], np.int64), *updates, opset=18)
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        oracles.on_onnxruntime(lowered(row), row.feeds({}))


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("max", [[2, 0], [0, 2, 2, 4]]), ("mul", [[0, 12], [6, 0, 0, 0]])],
)
def test_scatter_gradients_at_ties_and_zeros(reduction, expected):
    x, updates = given([1, 0]), given([0, 1, 1, 3])
    row = Row("ScatterElements", x, [0, 0, 0, 1], updates, reduction=reduction, opset=18)
    dx, dupdates = gradients(row, [6, 4])
    assert [dx.tolist(), dupdates.tolist()] == expected


def test_unique_puts_one_nan_last():
    row = Row("Unique", given([np.nan, np.inf, 1, np.nan, 1]), outputs=4, opset=11)
    expected = np.unique(row.feeds({})["x0"], True, True, True)
    oracles.assert_close(oracles.on_onnxruntime(lowered(row), row.feeds({})), expected)


def test_unique_of_nothing_is_empty():
    row = Row("Unique", floats("n"), outputs=4, opset=11)
    results = oracles.on_onnxruntime(lowered(row), row.feeds({"n": 0}))
    assert [y.shape for y in results] == [(0,)] * 4


@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 0, 0), (0, 0, 0)])
def test_reshape_to_a_computed_zero_below_opset_14(shape):
    row = Row("Reshape", floats("n"), given(shape, np.int64), allowzero=1, opset=14)
    (y,) = oracles.on_onnxruntime(lowered(row, opset=13), row.feeds({"n": np.prod(shape)}))
    assert y.shape == shape


def test_gather_gradient_below_opset_16_is_a_matmul_with_a_warning():
    row = Row("Gather", floats(400, "k"), ints("m"), opset=13)
    with pytest.warns(LegatoWarning, match="below opset 16"):
        step = legato.load(row.model()).grad(wrt=["x0"], opset=13).to_onnx()
    assert "MatMul" in {node.op_type for node in step.graph.node}
    feeds = {"x0": np.zeros((400, 2), np.float32), "x1": np.array([1, -1, 1])}
    feeds["y0_grad"] = np.float32([[1, 2], [3, 4], [5, 6]])
    expected = [[0, 0], [6, 8], *[[0, 0]] * 397, [3, 4]]
    assert oracles.on_onnxruntime(step, feeds)[1].tolist() == expected


def test_the_opset_is_raised_for_a_scatter_when_none_was_asked_for():
    row = Row("Gather", floats(4, "k"), ints("m"), opset=13)
    assert legato.load(row.model()).grad(wrt=["x0"]).to_onnx().opset_import[0].version == 16
