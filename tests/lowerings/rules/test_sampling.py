"""Lowered random ops draw from the right distributions."""

import numpy as np
import onnx
import pytest

import legato
from legato.table.row import Row, given
from tests import oracles

COUNT = 40_000
NOISE = 5 / COUNT**0.5  # five standard errors of a mean, at a deviation of 1


def draw(op, *inputs, seed=1.0, **attributes):
    row = Row(op, *inputs, seed=seed, opset=18, **attributes)  # onnxruntime has none from 22 on
    return oracles.on_onnxruntime(legato.load(row.model()).legalize().to_onnx(), row.feeds({}))[0]


def test_uniform_fills_its_interval():
    x = draw("RandomUniform", shape=[COUNT], low=2.0, high=3.0)
    np.testing.assert_allclose(np.quantile(x, [0, 0.25, 1]), [2, 2.25, 3], atol=NOISE)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal_has_the_normal_quantiles(dtype):
    x = draw("RandomNormalLike", given(np.zeros(COUNT), dtype), mean=3.0, scale=0.5)
    assert x.dtype == dtype
    assert np.isfinite(x).all()
    quantiles = np.quantile(np.float64(x), [0.0228, 0.5, 0.8413])
    np.testing.assert_allclose(quantiles, [2, 3, 3.5], atol=2 * NOISE)


def test_a_seed_repeats_and_its_neighbour_is_independent():
    a, b, c = (draw("RandomNormal", shape=[COUNT], seed=seed) for seed in (1.0, 1.0, 2.0))
    np.testing.assert_array_equal(a, b)
    assert abs(np.corrcoef(a * a, c * c)[0, 1]) < NOISE


def test_bernoulli_follows_its_probabilities():
    x = draw("Bernoulli", given(np.tile([0, 0.3, 1], (COUNT, 1))), dtype=onnx.TensorProto.BOOL)
    assert x.mean(0).tolist() == [0, pytest.approx(0.3, abs=NOISE / 2), 1]


def test_multinomial_follows_its_logits_and_skips_impossible_classes():
    logits = [[-np.inf, 500, 500 + np.log(3), -np.inf]]
    x = draw("Multinomial", given(logits), sample_size=COUNT)
    assert (x.dtype, x.shape, set(x.flat)) == (np.int32, (1, COUNT), {1, 2})
    assert np.mean(x == 2) == pytest.approx(0.75, abs=NOISE / 2)
