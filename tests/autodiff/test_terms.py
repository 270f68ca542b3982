"""Several losses at once, and the user's own."""

import numpy as np
import pytest

import legato
from tests.classifier import model_of, normal, run_by_name

TWO = "g (float[n, 4] x) => (float[n, 3] a, float[n, 3] b) { a = MatMul (x, w)  b = Tanh (a) }"
OWN = """
import numpy as np
def scaled(g, y, labels):
    return g.sum(g.const(np.float32([1, 2, 3])) * y * labels)
def unreduced(g, y, labels):
    return y
def broken(g, y, labels):
    return y.nothing
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    return legato.load(model_of(TWO, w=normal(4, 3)))


def test_terms_are_weighted_and_their_constants_are_not_trained(model):
    step = model.grad(loss=["a=own.py:scaled", "b=0.5*mse"]).to_onnx()
    x, first, second = normal(5, 4), normal(5, 3), normal(5, 3, seed=1)
    results = run_by_name(step, {"x": x, "a_labels": first, "b_labels": second})
    a = x @ normal(4, 3)
    error = np.tanh(a) - second
    assert list(results) == ["a", "b", "loss", "w_grad"]
    assert results["loss"] == pytest.approx((a * first * [1, 2, 3]).sum() + np.mean(error**2) / 2)
    slope = first * [1, 2, 3] + error / error.size * (1 - np.tanh(a) ** 2)
    np.testing.assert_allclose(results["w_grad"], x.T @ slope, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss": "hinge"}, "there is no --loss 'hinge'"),
        ({"loss": "1e999*mse"}, "the weight must be a finite number"),
        ({"loss": "c=mse"}, "'c' matches no"),
        ({"loss": "gone.py:f"}, "there is no file gone.py"),
        ({"loss": "own.py:scale"}, "no function 'scale'; did you mean 'scaled'"),
        ({"loss": "own.py:unreduced"}, "must return a float scalar"),
        ({"loss": "own.py:broken"}, r"own\.py: line 8: AttributeError"),
        ({"loss": ["mse", "cross-entropy"]}, "needs other 'a_labels'"),
        ({"loss": "mse", "label_smoothing": 0.1}, "--label-smoothing is only for"),
        ({"loss": "cross-entropy", "class_weights": [1, 2]}, "2 numbers, for 3 classes"),
    ],
)
def test_a_bad_loss_is_refused(model, flags, message):
    with pytest.raises(legato.LegatoError, match=message):
        model.grad(**flags)
