"""What the dropouts drop, how they scale the rest, and that the gradient sees the same mask."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, floats, given
from tests import oracles

X = np.random.default_rng(0).standard_normal((50, 200, 4)).astype(np.float32)
ATEN = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def aten(op, p, train=True):
    return Row(op, floats(*X.shape), p, train, domain="org.pytorch.aten").model()


def run(model, **feeds):
    return oracles.on_onnxruntime(legato.load(model).legalize().to_onnx(), {"x0": X} | feeds)


def test_the_mask_tells_what_was_kept_at_a_run_time_ratio():
    row = Row("Dropout", floats(*X.shape), given(0), given(0, bool), outputs=2, seed=3, opset=13)
    y, mask = run(row.model(), x1=np.array(0.25, np.float32), x2=np.array(True))
    assert mask.mean() == pytest.approx(0.75, abs=0.02)
    oracles.assert_close([y], [np.where(mask, X / 0.75, 0)])


@pytest.mark.parametrize("op", ATEN)
def test_nothing_changes_at_inference_or_a_ratio_of_0_and_nothing_is_left_at_1(op):
    np.testing.assert_array_equal(run(aten(op, 0.5, train=False))[0], X)
    np.testing.assert_array_equal(run(aten(op, 0.0))[0], X)
    assert not run(aten(op, 1.0))[0].any()


@pytest.mark.parametrize("op", ATEN)
def test_the_gradient_uses_the_forward_mask(op):
    step = legato.load(aten(op, 0.3)).grad(wrt=["x0"]).to_onnx()
    y, dx = oracles.on_onnxruntime(step, {"x0": X, "y0_grad": np.ones_like(X)})
    kept = dx != 0
    assert kept.mean() == pytest.approx(0.7, abs=0.03)
    assert np.ptp(y[~kept]) == 0
    assert np.ptp((y - X * dx)[kept]) < 1e-5
    assert (kept == kept[..., :1]).all() == op.startswith("feature")


@pytest.mark.parametrize("op", ["alpha_dropout", "feature_alpha_dropout"])
def test_alpha_dropout_keeps_the_mean_and_the_variance(op):
    (y,) = run(aten(op, 0.3))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.05)


def test_a_ratio_above_1_is_refused():
    with pytest.raises(legato.LegatoError, match="between 0 and 1"):
        run(aten("dropout", 1.5))
