"""A step is the same however its batch is divided or filled up, and scores do not depend on it."""

import numpy as np
import pytest

import legato
from tests.classifier import Truth, classifier, model_of, normal, run_by_name, samples, stored

PLAIN = {"optimizer": "sgd", "lr": 0.1, "shuffle": False, "threads": 1}
DATA = samples(7) | {"labels": np.array([0, 2, 1, -100, -100, -100, 1])}
CROSS_ENTROPY = "SoftmaxCrossEntropyLoss <ignore_index = -100, reduction = {}> (h, labels{})"
OWN = {
    "mean": "loss = " + CROSS_ENTROPY.format('"mean"', ", classes"),
    "sum and a penalty": f"""s = {CROSS_ENTROPY.format('"sum"', "")}
        p = ReduceSumSquare <keepdims = 0> (w)  loss = Add (s, p)""",
    "root": "q = Mul (h, h)  m = ReduceMean <keepdims = 0> (q)  loss = Sqrt (m)",
}


def with_loss(text, batch="n"):
    inputs = f"float[{batch}, 4] x, int64[{batch}] labels"
    text = f"g ({inputs}) => (float loss) {{ h = MatMul (x, w)  {text} }}"
    return model_of(text, w=normal(4, 3), classes=[1.0, 3.0, 0.5])


def whole_step(model, **flags):
    """The loss and the weight after a step on all samples at once, by onnxruntime."""
    got = run_by_name(legato.load(model).grad(wrt="w", **flags).to_onnx(), DATA)
    return float(got["loss"]), normal(4, 3) - PLAIN["lr"] * got["w_grad"]


def assert_same_step(model, expected, loss=None, **flags):
    tuned, history = legato.train(model, DATA, wrt="w", loss=loss, **PLAIN, **flags)
    np.testing.assert_allclose(stored(tuned.to_onnx())["w"], expected[1], atol=1e-5)
    scores = legato.evaluate(model, DATA, loss=loss, batch_size=flags.get("batch_size"))
    assert [*history.losses, scores.loss] == pytest.approx([expected[0]] * 2, rel=1e-5)


@pytest.mark.parametrize(("batch", "flags"), [("n", {"batch_size": 3}), (3, {})])
@pytest.mark.parametrize("name", OWN)
def test_a_models_own_loss(name, batch, flags):
    expected = whole_step(with_loss(OWN[name]))
    assert_same_step(with_loss(OWN[name], batch), expected, accumulate=3, **flags)


@pytest.mark.parametrize(("batch", "accumulate"), [(8, 1), (1, 7)])
def test_a_models_own_loss_at_a_fixed_size(batch, accumulate):
    expected = whole_step(with_loss(OWN["mean"]))
    assert_same_step(with_loss(OWN["mean"], batch), expected, accumulate=accumulate)


def ratio(g, y, labels: int):
    counts = labels > 0
    return (counts * y[:, 0] ** 2).sum() / (counts.sum() + g.exp(y).mean())


@pytest.mark.parametrize(("batch", "loss"), [("n", ratio), (4, ratio), (4, "cross-entropy")])
def test_a_users_function_and_a_loss_of_ours(batch, loss):
    text = "g (float[{0}, 4] x) => (float[{0}, 3] y) {{ y = MatMul (x, w) }}"
    free, model = (model_of(text.format(n), w=normal(4, 3)) for n in ("n", batch))
    assert_same_step(model, whole_step(free, loss=loss), loss, batch_size=4, accumulate=2)


def test_dropout_draws_the_batchs_masks_where_the_batch_is_not_the_first_axis():
    model = with_loss("t = Transpose (h)  d = Dropout (t)  loss = ReduceMean <keepdims = 0> (d)")
    whole, parts = (
        stored(legato.train(model, DATA, **PLAIN, **flags)[0].to_onnx())["w"]
        for flags in ({}, {"batch_size": 3, "accumulate": 3})
    )
    np.testing.assert_allclose(parts, whole, atol=1e-6)


def test_a_loss_that_is_no_sum_is_refused_in_parts_unless_it_is_called_a_mean():
    model, flags = (
        with_loss("loss = ReduceMax <keepdims = 0> (h)"),
        {"batch_size": 4, "accumulate": 2},
    )
    with pytest.raises(legato.LegatoError, match=r"own loss cannot be taken in parts.*ReduceMax"):
        legato.train(model, DATA, **flags)
    h = DATA["x"] @ normal(4, 3)
    history = legato.train(model, DATA, loss="mean", **flags, **PLAIN)[1]
    assert history.losses == pytest.approx([(4 * h[:4].max() + 3 * h[4:].max()) / 7])


@pytest.mark.parametrize(
    "total", ["ReduceSum <keepdims = 0> (h)", CROSS_ENTROPY.format('"sum"', "")]
)
def test_a_batch_size_that_was_traced_into_the_loss_is_refused(total):
    text = f"s = {total}  n = Constant <value_float = 5.0> ()  loss = Div (s, n)"
    with pytest.raises(legato.LegatoError, match=r"own loss.*filled up"):
        legato.train(with_loss(text, 5), DATA)


def test_the_filling_does_not_reach_the_statistics():
    truth, data = Truth("sgd"), samples(5)
    truth.step(PLAIN["lr"], data["x"], data["labels"])
    for name, value in stored(legato.train(classifier(8), data, **PLAIN)[0].to_onnx()).items():
        np.testing.assert_allclose(value, truth.values[name], atol=1e-5)


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_one_value_a_channel_is_normalized_by_the_running_statistics(batch):
    data, before = samples(1), stored(classifier())
    slopes = run_by_name(legato.load(classifier()).grad(loss="cross-entropy").to_onnx(), data)
    for name, value in stored(legato.train(classifier(batch), data, **PLAIN)[0].to_onnx()).items():
        expected = before[name] - PLAIN["lr"] * slopes.get(f"{name}_grad", 0)
        np.testing.assert_allclose(value, expected, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "d = Dropout (x, half, on)",
        """d, m, v = BatchNormalization <training_mode = 1, epsilon = 0.0>
            (x, ones, zeros, zeros, ones)""",
        """u = RandomUniformLike (x)  k = Less (u, half)  m = Cast <to = 1> (k)
            s = Div (m, half)  d = Mul (x, s)""",
        """u = RandomUniformLike (x)  p = CastLike (half, u)  k = Less (u, p)  m = CastLike (k, x)
            s = Div (m, half)  d = Mul (x, s)""",
        """u = RandomUniformLike (x)  k = Less (u, half)  m = CastLike (k, x)  g = Mul (m, half)
            s = Mul (x, g)  minus = Constant <value_float = -1.0> ()  lost = Add (m, minus)
            l = Mul (lost, half)  b = Add (l, half)  d = Add (s, b)""",
    ],
)
def test_scoring_switches_off_what_the_file_has_on(text):
    constants = {"half": 0.5, "on": np.array(True), "ones": [1.0] * 4, "zeros": [0.0] * 4}
    text = f"g (float[n, 4] x) => (float[n, 3] y) {{ {text}  y = MatMul (d, w) }}"
    model, x = model_of(text, w=normal(4, 3), **constants), 3 + normal(9, 4)
    assert legato.evaluate(model, {"x": x, "labels": x @ normal(4, 3)}).loss < 1e-10
    written = legato.load(model).convert(inference=True).to_onnx()
    np.testing.assert_allclose(run_by_name(written, {"x": x})["y"], x @ normal(4, 3), atol=1e-5)


@pytest.mark.parametrize(
    ("bias", "words"), [("onnx::Conv_8", "folded 1 batch"), ("b", "nothing to")]
)
def test_training_mode_says_when_the_norms_are_gone(bias, words):
    text = f'g (float[n, 2, 3] x) => (float[n, 2, 3] y) {{ y = Conv (x, w, "{bias}") }}'
    model = legato.load(model_of(text, w=normal(2, 2, 1), **{bias: normal(2)}))
    with pytest.warns(legato.errors.LegatoWarning, match=words):
        model.grad(training=True)


@pytest.mark.filterwarnings("error")
def test_training_notes_folded_norms_without_a_warning():
    text = 'g (float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Conv (x, w, "onnx::Conv_8") }'
    model, x = model_of(text, w=normal(2, 2, 1), **{"onnx::Conv_8": normal(2)}), normal(4, 2, 3)
    assert len(legato.train(model, {"x": x, "labels": x}, threads=1)[1].losses) == 1
