"""`legato.train` and `legato train` in one process."""

import math
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.training.sharding import shuffled
from tests.classifier import Truth, classifier, model_of, normal, run_by_name, samples, stored
from tests.commandline import legato_command

DIGITS = Path(__file__).parents[2] / "samples" / "digits"


def linear(last="y = Identity (h)", output="float[n, 3] y", inputs="float[n, 4] x"):
    return model_of(f"g ({inputs}) => ({output}) {{ h = MatMul (x, w) {last} }}", w=normal(4, 3))


def tuned_weights(model, data, **flags):
    return stored(legato.train(model, data, **flags)[0].to_onnx())


def test_a_run_follows_the_truth_with_its_schedule_and_its_short_last_batch():
    data, truth, losses = samples(11), Truth("adamw", clip_norm=1), []
    flags = {"lr": 0.05, "warmup": 2, "schedule": "cosine", "clip_norm": 1, "seed": 5}
    tuned, history = legato.train(classifier(), data, epochs=2, batch_size=4, **flags)
    factors = [0.5, 1] + [(1 + math.cos(math.pi * k / 4)) / 2 for k in range(4)]
    for step, factor in enumerate(factors):
        batch = shuffled(np.arange(11), 11, 5, step // 3)[step % 3 * 4 :][:4]
        losses.append(truth.step(0.05 * factor, data["x"][batch], data["labels"][batch]))
    np.testing.assert_allclose(history.losses, losses, atol=1e-5)
    assert history.epochs[1].loss == pytest.approx(np.dot(losses[3:], [4, 4, 3]) / 11, abs=1e-5)
    for name, value in stored(tuned.to_onnx()).items():
        np.testing.assert_allclose(value, truth.values[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_an_epoch_visits_every_sample_once(count):
    assert sorted(shuffled(np.arange(count), count, 0, 0)) == list(range(count))


def test_every_sample_is_as_likely_to_come_first():
    firsts = [shuffled(np.arange(1), 5, 0, epoch)[0] for epoch in range(500)]
    assert np.bincount(firsts).min() > 70


def test_accumulated_batches_equal_one_large_batch():
    model, data = linear("y = Dropout (h)"), samples(21)
    data["labels"][::4] = -100
    flags = {"lr": 0.1, "epochs": 2, "clip_norm": 0.5}
    whole = tuned_weights(model, data, batch_size=12, **flags)
    parts = tuned_weights(model, data, batch_size=4, accumulate=3, **flags)
    np.testing.assert_allclose(parts["w"], whole["w"], atol=1e-5)


def test_the_output_is_the_users_graph_and_frozen_weights_stay():
    source = legato.load(classifier())
    before = source.to_onnx()
    after = legato.train(source, samples(8), freeze="w1", training=False)[0].to_onnx()
    assert source.to_onnx() == before
    changed = {name for name, w in stored(after).items() if (w != stored(before)[name]).any()}
    assert changed == {"scale", "bias", "w2"}
    assert [entry.key for entry in after.metadata_props] == ["preprocessing"]  # with the loss
    for model in (before, after):
        del model.graph.initializer[:], model.metadata_props[:]
    assert after == before


def test_constants_and_aliased_statistics_are_written_back():
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        scale = Constant <value_floats = [1.0, 1.0]> ()
        bias = Constant <value = float[2] {0, 0}> ()
        mean = Identity (bias)  variance = Identity (scale)
        y = BatchNormalization <momentum = 0.0> (x, scale, bias, mean, variance)
    }"""
    x = 3 * normal(400, 2) + 5
    data = {"x": x, "labels": 2 * (x - x.mean(0)) / x.std(0) + 1}
    tuned, _ = legato.train(model_of(text), data, optimizer="sgd", lr=0.9, epochs=6, batch_size=400)
    assert len(tuned.to_onnx().graph.node) == 5
    np.testing.assert_allclose(
        run_by_name(tuned.to_onnx(), {"x": x})["y"], data["labels"], atol=0.02
    )


@pytest.mark.parametrize(
    ("last", "labels", "objective"),
    [
        ("y = Identity (h)", np.array([0, 2]), "cross-entropy on 'y'"),
        ("y = Identity (h)", normal(2, 3), "mse on 'y'"),
        ("y = Sigmoid (h)", np.eye(2, 3, dtype=int), "bce-logits on the logits 'h'"),
        ("y = Softmax (h)", np.array([0, 2]), "cross-entropy on the logits 'h'"),
        ("y = LogSoftmax (h)", np.eye(2, 3), "soft-cross-entropy on the logits 'h'"),
    ],
)
def test_the_default_loss_suits_the_last_node_and_the_labels(last, labels, objective):
    _, history = legato.train(linear(last), {"x": normal(2, 4), "labels": labels}, epochs=2)
    assert history.objective.startswith(objective)
    assert history.losses[1] < history.losses[0]


def test_a_scalar_output_is_the_loss_and_an_input_may_have_no_batch_axis():
    last = "s = Mul (h, gains) loss = SoftmaxCrossEntropyLoss (s, labels)"
    model = linear(last, "float loss", "float[n, 4] x, int64[n] labels, float[3] gains")
    data = samples(6) | {"gains": np.float32([1, 2, 3])}
    _, history = legato.train(model, data, validate=data, lr=0)
    expected = float(run_by_name(model, data)["loss"])
    assert (history.losses[0], history.epochs[0].validation_loss) == pytest.approx((expected,) * 2)


@pytest.mark.parametrize("batch", ["n", 4])
def test_validation_scores_the_written_model_on_every_sample(batch):
    held_out = samples(7, seed=1)
    tuned, history = legato.train(classifier(batch), samples(10), validate=held_out, batch_size=4)
    y = run_by_name(model_with(stored(tuned.to_onnx())), {"x": held_out["x"]})["y"]
    losses = np.log(np.exp(y).sum(1)) - y[np.arange(7), held_out["labels"]]
    assert len(history.losses) == 3
    assert history.epochs[0].validation_loss == pytest.approx(losses.mean(), rel=1e-5)
    assert history.epochs[0].validation_accuracy == np.mean(y.argmax(1) == held_out["labels"])


def model_with(weights):
    model = classifier()
    for weight in model.graph.initializer:
        weight.raw_data = weights[weight.name].tobytes()
    return model


def test_another_batch_size_than_a_fixed_one_points_to_convert():
    with pytest.raises(legato.LegatoError, match=r"fixed at 4.*convert --free x:0"):
        legato.train(classifier(4), samples(10), batch_size=8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "'x' is missing; there are: labels"),
        ({"labels": None}, "'labels' is missing"),
        ({"labels": np.zeros(4, int)}, "'labels' has 4 samples, but 'x' has 5"),
        ({"x": normal(5, 3)}, r"'x' has the shape \(5, 3\), not \(samples, 4\)"),
        ({"x": [[1.0], [1.0, 2.0]]}, "the samples of 'x' differ in shape"),
        ({"x": np.float32(1)}, r"'x' has the shape \(\)"),
        ({"x": np.full((5, 4), "a")}, "'x' holds <U1"),
        ({"labels": np.array([0, 1, 3, 0, 0])}, "'labels' holds 3 at sample 2"),
        ({"labels": np.array([0, -1, 0, 0, 0])}, "'labels' holds -1 at sample 1"),
        ({"labels": np.full((5, 3), np.nan)}, "'labels' holds nan at sample 0"),
        ({"x": normal(0, 4), "labels": np.zeros(0, int)}, "no samples"),
    ],
)
def test_bad_data_is_refused_by_name(change, message):
    data = {name: array for name, array in (samples(5) | change).items() if array is not None}
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(classifier(), data)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"batch_size": 2.5}, "--batch-size must be a whole number"),
        ({"epochs": 0}, "--epochs must be a whole number from 1"),
        ({"wrt": "x"}, "'x' has no stored value"),
        ({"loss": "mse"}, r"'labels' has the shape.*the loss is mse on 'y'"),
        ({"resume": True}, "without a checkpoint folder"),
    ],
)
def test_bad_settings_are_refused(flags, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(classifier(), samples(5), **flags)


def test_a_plot_in_an_unknown_format_is_refused():
    pytest.importorskip("matplotlib")
    with pytest.raises(legato.LegatoError, match="cannot plot"):
        legato.train(classifier(), samples(5), plot="curves.doc")


def test_integers_that_the_input_cannot_hold_are_refused():
    model = model_of(
        "g (int8[n] i) => (float[n, 2] y) { j = Cast <to = 7> (i)  y = Gather (w, j) }",
        w=normal(3, 2),
    )
    with pytest.raises(legato.LegatoError, match="'i' holds 257, which does not fit in int8"):
        legato.train(model, {"i": [0, 257, 1], "labels": [0, 1, 0]})


def test_a_folder_may_come_from_macos_and_a_damaged_file_in_it_is_named(tmp_path):
    for name, array in samples(5).items():
        np.save(tmp_path / f"{name}.npy", array)
    (tmp_path / "._x.npy").write_bytes(b"\0\5\26\7")
    assert legato.train(linear(), tmp_path)[1] == legato.train(linear(), samples(5))[1]
    (tmp_path / "z.npy").write_bytes((tmp_path / "x.npy").read_bytes().replace(b"}", b"(", 1))
    with pytest.raises(legato.LegatoError, match=r"z\.npy is damaged"):
        legato.train(linear(), tmp_path)


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_data_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(legato.LegatoError, match=r"data\.npz"):
        legato.train(classifier(), tmp_path / "data.npz")


def test_memory_does_not_grow_with_a_folder_of_data(tmp_path):
    peaks = []
    for count in (40_000, 400_000) * 2:  # any one run may pay for imports, or for a cache's growth
        for name, array in samples(count).items():
            np.save(tmp_path / f"{name}.npy", array)
        tracemalloc.start()
        legato.train(linear(), tmp_path, batch_size=20_000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks[1::2]) < 1.1 * min(peaks[::2])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_sample_learns_digits(tmp_path, precision):
    pytest.importorskip("matplotlib")
    out, plot = tmp_path / "digits.onnx", tmp_path / "curves.png"
    outcome = legato_command(
        "train", DIGITS / "model.onnx", "--data", DIGITS / "train.npz", "-o", out, "--epochs", 8,
        "--validate", DIGITS / "test.npz", "--plot", plot, "--precision", precision, "--json",
    )  # fmt: skip
    assert "loss: cross-entropy on the logits" in outcome.err
    test = np.load(DIGITS / "test.npz")
    scores = run_by_name(onnx.load(out), {"image": np.float32(test["image"])})["probabilities"]
    accuracy = np.mean(scores.argmax(1) == test["labels"])
    assert outcome.json["epochs"][-1]["validation_accuracy"] == accuracy >= 0.97
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert sorted(tmp_path.iterdir()) == [plot, out]
