"""Norms, losses and attention where a careless formula gives NaN, noise or a silent result."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, floats, given
from tests import oracles

LABEL_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def run(row):
    return oracles.on_onnxruntime(legato.load(row.model()).legalize().to_onnx(), row.feeds({}))


def with_gradients(row, wrt=("x0",)):
    """The outputs, then the gradients of the first one's sum, with the sum itself left out."""
    step = legato.load(row.model()).grad(wrt=list(wrt), loss="sum").legalize().to_onnx()
    results = oracles.on_onnxruntime(step, row.feeds({}))
    return [y for y, output in zip(results, step.graph.output) if output.name != "loss"]


@pytest.mark.parametrize("op", LABEL_LOSSES)
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(op, label):
    with pytest.raises(Exception, match=r"(?i)out of range"):
        run(Row(op, floats(2, 3), given([0, label], np.int64), ignore_index=-100))


@pytest.mark.parametrize("op", LABEL_LOSSES)
def test_an_ignored_label_gives_exactly_0_beside_infinite_scores(op):
    scores = given([[np.inf, -np.inf, np.nan], [0, 0, -np.inf]])
    row = Row(op, scores, given([-100, 1], np.int64), ignore_index=-100, reduction="none")
    loss, dx = with_gradients(row)
    assert loss[0] == 0
    assert not dx[0].any()
    assert dx[1] == pytest.approx([0.5, -0.5, 0] if op.startswith("Softmax") else [0, -1, 0])


def test_a_mean_over_no_labels_has_a_zero_gradient():
    row = Row("SoftmaxCrossEntropyLoss", floats(2, 3), given([7, 7], np.int64), ignore_index=7)
    loss, dx = with_gradients(row)
    assert np.isnan(loss)
    assert not dx.any()


def test_binary_cross_entropy_is_exact_at_huge_logits_and_at_0():
    inputs = given([1e4, -1e4, 1e4, 0]), given([0, 1, 1, 1]), None, None, 0
    row = Row("binary_cross_entropy_with_logits", *inputs, domain="org.pytorch.aten")
    loss, dx = with_gradients(row)
    assert loss == pytest.approx([1e4, 1e4, 0, np.log(2)])
    assert dx == pytest.approx([1, -1, 0, -0.5])


@pytest.mark.parametrize(
    "mask", [given([[0, 0], [1, 0]], bool), given([[-np.inf, -np.inf], [0, -np.inf]])]
)
def test_a_fully_masked_row_gives_zeros_and_no_gradient(mask):
    row = Row("Attention", *[floats(1, 1, 2, 3)] * 3, mask)
    y, dq, dk, dv = with_gradients(row, ["x0", "x1", "x2"])
    np.testing.assert_array_equal(y[0, 0], [np.zeros(3), row.feeds({})["x2"][0, 0, 0]])
    assert not dq.any()
    assert not dk.any()
    np.testing.assert_array_equal(dv[0, 0], [[1] * 3, [0] * 3])


def test_norms_do_not_cancel_when_the_mean_dwarfs_the_deviation():
    x, one = given([[[1e6 - 1, 1e6 + 1]]]), given([1])
    batch = Row("BatchNormalization", x, given([0.3]), given([0]), given([1e6]), one)
    assert run(batch)[0].ravel() == pytest.approx([-0.3, 0.3], rel=1e-4)
    assert run(Row("LayerNormalization", x, one))[0].ravel() == pytest.approx([-1, 1], rel=1e-4)


@pytest.mark.parametrize("p", [1, 2])
def test_a_zero_vector_normalizes_to_zero(p):
    y, dx = with_gradients(Row("LpNormalization", given([[0, 0]]), p=p))
    assert not y.any()
    assert not dx.any()


def test_an_even_response_window_reaches_further_ahead():
    (y,) = run(Row("LRN", given([[1, 2, 3]]), size=2, alpha=2.0, beta=1.0, bias=0.0))
    assert y[0] == pytest.approx([1 / 5, 2 / 13, 3 / 9])


@pytest.mark.parametrize(
    ("row", "once"),
    [
        (Row("LayerNormalization", floats("n", 4), floats(4)), "Sqrt"),
        (Row("SoftmaxCrossEntropyLoss", floats(2, 3), given([0, 1], np.int64)), "ReduceMax"),
        (Row("Attention", *[floats(1, 1, 2, 3)] * 3), "Exp"),
    ],
)
def test_the_forward_pass_appears_once_and_nothing_is_scattered(row, once):
    step = legato.load(row.model()).grad(wrt=row.wrt).legalize().to_onnx()
    ops = [node.op_type for node in step.graph.node]
    assert ops.count(once) == 1
    assert "ScatterElements" not in ops
