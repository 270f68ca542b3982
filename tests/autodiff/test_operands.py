"""A last Softmax or Sigmoid is applied once, however the file spells it."""

import numpy as np
import pytest

import legato
from tests.classifier import model_of, normal, run_by_name, samples, stored

CONSTANTS = {"rows": np.array([-1, 3]), "last": np.array([1]), "one": 1.0, "half": 0.5}
SOFTMAXES = [
    "y = Softmax (h)",
    "p = Softmax (h)  u = Unsqueeze (p, last)  y = Reshape (u, rows)",
    "t = Transpose (h)  p = Softmax <axis = 0> (t)  y = Transpose (p)",
    "e = Exp (h)  s = ReduceSum (e, last)  y = Div (e, s)",
    "m = ReduceLogSumExp (h, last)  d = Sub (h, m)  y = Exp (d)",
    "l = LogSoftmax (h)  y = Exp (l)",
    """s = ReduceSum <keepdims = 0> (x)  c = Less (s, one)  y = If (c) <
        then_branch = a () => (float[n, 3] p) { p = Softmax (h) },
        else_branch = b () => (float[n, 3] q) { l = LogSoftmax (h)  q = Exp (l) }>""",
    "p = Softmax (h)  a = Add (p, p)  y = Mul (a, half)",
]
SIGMOIDS = [
    "p = Sigmoid (h)  y = Flatten (p)",
    "n = Neg (h)  e = Exp (n)  s = Add (e, one)  y = Reciprocal (s)",
    "a = Mul (h, half)  t = Tanh (a)  s = Add (t, one)  y = Mul (s, half)",
]
DATA, W = samples(6), normal(4, 3)
LOGITS = np.float64(DATA["x"] @ W)
CHANCES = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
ONE_HOT = np.eye(3, dtype=np.float32)[DATA["labels"]]
SURPRISAL = -np.log(CHANCES[ONE_HOT > 0]).mean()


def ending_in(last, w=W):
    text = f"g (float[n, 4] x) => (float[n, 3] y) {{ h = MatMul (x, w)  {last} }}"
    return legato.load(model_of(text, w=w, **CONSTANTS))


@pytest.mark.parametrize("loss", ["cross-entropy", "nll"])
@pytest.mark.parametrize("last", SOFTMAXES)
def test_a_softmax_is_not_applied_twice(last, loss):
    got = run_by_name(ending_in(last).grad(loss=loss, wrt="w").to_onnx(), DATA)
    np.testing.assert_allclose(got["y"], CHANCES, atol=1e-6)
    assert got["loss"] == pytest.approx(SURPRISAL, rel=1e-5)
    np.testing.assert_allclose(got["w_grad"], DATA["x"].T @ (CHANCES - ONE_HOT) / 6, atol=1e-5)


@pytest.mark.parametrize("last", SIGMOIDS)
def test_a_sigmoid_is_not_applied_twice_and_passes_a_gradient_where_it_is_saturated(last):
    step = ending_in(last, 12 * W).grad(loss="bce-logits", wrt="w").to_onnx()
    got = run_by_name(step, DATA | {"labels": ONE_HOT})
    slope = (1 + np.tanh(6 * LOGITS)) / 2 - ONE_HOT
    np.testing.assert_allclose(got["w_grad"], DATA["x"].T @ slope / 18, atol=1e-5)


@pytest.mark.parametrize("target", ["onnx", "primitives"])
def test_training_and_scoring_follow_the_same_rule(target):
    model = ending_in(SOFTMAXES[1]).legalize(target)
    tuned, history = legato.train(model, DATA, optimizer="sgd", lr=1, wrt="w")
    assert (history.losses[0], legato.evaluate(model, DATA).loss) == pytest.approx([SURPRISAL] * 2)
    expected = W - DATA["x"].T @ (CHANCES - ONE_HOT) / 6
    np.testing.assert_allclose(stored(tuned.to_onnx())["w"], expected, atol=1e-5)


@pytest.mark.parametrize("last", ["y = Tanh (h)", "s = Sigmoid (h)  y = Mul (s, h)"])
def test_other_activations_give_scores(last):
    got = run_by_name(ending_in(last).grad(loss="cross-entropy").to_onnx(), DATA)
    losses = np.log(np.exp(got["y"]).sum(1)) - got["y"][ONE_HOT > 0]
    assert got["loss"] == pytest.approx(losses.mean(), rel=1e-5)


def test_the_probabilities_themselves_have_a_gradient():
    step = ending_in("p = Softmax (h)  y = Identity (p)").grad(loss="nll", wrt="p")
    slope = run_by_name(step.to_onnx(), DATA)["p_grad"]
    np.testing.assert_allclose(slope, -ONE_HOT / CHANCES / 6, rtol=1e-4)


@pytest.mark.parametrize("last", SOFTMAXES[:2])
def test_each_samples_gradient_is_taken_on_the_logits(last):
    step = ending_in(last).grad(loss="cross-entropy", wrt="w", per_sample=True)
    got = run_by_name(step.to_onnx(), DATA)
    expected = DATA["x"][:, :, None] * (CHANCES - ONE_HOT)[:, None]
    np.testing.assert_allclose(got["w_grad"], expected, atol=1e-5)
    np.testing.assert_allclose(got["y"], CHANCES, atol=1e-6)
