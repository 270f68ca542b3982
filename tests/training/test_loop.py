"""Rates by layer, stopping early, dry runs, teachers, and what lies off the loss's path."""

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import classifier, model_of, normal, run_by_name, samples, stored
from tests.commandline import legato_command

TWO = "g (float[n, 4] x) => (float[n, 3] a, float[n, 3] b) { a = MatMul (x, u)  b = MatMul (x, v) }"


def two():
    return model_of(TWO, u=normal(4, 3), v=normal(4, 3, seed=1))


@pytest.mark.parametrize("parts", [{"batch_size": 7}, {"batch_size": 3, "accumulate": 3}])
def test_each_term_and_each_rate_counts_as_given(parts):
    x, labels, targets = normal(7, 4), np.array([0, -100, -100, 1, 2, 2, 0]), normal(7, 3)
    data = {"x": x, "a_labels": labels, "b_labels": targets}
    flags = {"loss": ["a=cross-entropy", "b=2*mse"], "class_weights": [1, 2, 5], "shuffle": False}
    tuned, _ = legato.train(two(), data, optimizer="sgd", lr=[0.1, "v=0.3"], **flags, **parts)
    (u, v), weights = stored(two()).values(), np.array([1, 0, 0, 2, 5, 5, 1])
    slope = np.exp(x @ u) / np.exp(x @ u).sum(1, keepdims=True) - np.eye(3)[labels.clip(0)]
    after = stored(tuned.to_onnx())
    np.testing.assert_allclose(after["u"], u - 0.1 * x.T * weights / 14 @ slope, atol=1e-5)
    np.testing.assert_allclose(after["v"], v - 0.3 * 4 / 21 * x.T @ (x @ v - targets), atol=1e-5)


def test_the_users_function_gets_the_labels_as_they_are():
    def picked(g, y, labels):
        return g.mean(g.op("GatherElements", y, g.unsqueeze(labels, 1), axis=1))

    data = samples(6)
    tuned, history = legato.train(two(), data, loss=picked, lr=0, validate=data)
    expected = (data["x"] @ normal(4, 3))[np.arange(6), data["labels"]].mean()
    assert (*history.losses, history.epochs[0].validation_loss) == pytest.approx((expected,) * 2)
    assert tuned.to_onnx() == two()


def test_the_best_epoch_is_kept_and_patience_ends_the_run_also_when_resumed(tmp_path):
    """The held-out labels agree with the model's start, so that training only makes them worse."""
    data = samples(16)
    held_out = data | {"labels": (data["x"] @ normal(4, 3)).argmax(1)}
    flags = {"validate": held_out, "lr": 0.3, "keep_best": True, "checkpoint": tmp_path}
    legato.train(two(), data, epochs=2, **flags)
    tuned, history = legato.train(two(), data, epochs=50, patience=3, resume=True, **flags)
    assert len(history.epochs) == history.best.epoch + 3 < 50
    shorter = legato.train(two(), data, epochs=history.best.epoch, lr=0.3)[0]
    assert tuned.to_onnx() == shorter.to_onnx()


def test_a_dry_run_lists_every_weight_and_writes_nothing(tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **samples(5))
    command = "train", tmp_path / "model.onnx", "--data", tmp_path / "data.npz", "--freeze=w*"
    plan = legato_command(*command, "--dry-run", "--json", "-o", tmp_path / "out.onnx").json
    assert (list(plan["trained"]), list(plan["frozen"])) == (["scale", "bias"], ["w1", "w2"])
    assert plan["shapes"] == {"x": [5, 4], "labels": [5]}
    assert "frozen   w2" in legato_command(*command, "--dry-run").out
    assert len(list(tmp_path.iterdir())) == 2
    assert "--output" in legato_command(*command).err


def test_a_student_learns_from_a_teacher_without_labels():
    text = "g (float[n, 4] input) => (float[n, 3] p) { h = MatMul (input, w)  p = Softmax (h) }"
    teacher, x = model_of(text, w=normal(4, 3, seed=2)), normal(32, 4)
    tuned, history = legato.train(two(), {"x": x}, teacher=teacher, lr=0.1, epochs=80)
    p, a = run_by_name(teacher, {"input": x})["p"], x @ normal(4, 3)
    log_q = a - np.log(np.exp(a).sum(1, keepdims=True))
    assert history.losses[0] == pytest.approx((p * (np.log(p) - log_q)).sum(1).mean(), rel=1e-5)
    assert legato.evaluate(tuned, {"x": x}, teacher=teacher).loss < 0.01


@pytest.mark.parametrize(
    ("width", "last"),
    [
        (2, "p = Softmax (h)"),
        (1, "s = Sigmoid (h)  r = Sub (one, s)  p = Concat <axis = 1> (r, s)"),
    ],
)
def test_scikit_learns_outputs_pass_through(tmp_path, width, last):
    text = f"""g (float[n, 2] x) => (string[n, 1] label, seq(map(string, float)) scores) {{
        one = Constant <value = float {{1}}> ()  h = MatMul (x, w)  {last}
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["yes", "no"]> (p)
        best = ArgMax <axis = 1> (p)
        label = ai.onnx.ml.CategoryMapper
            <cats_int64s = [0, 1], cats_strings = ["yes", "no"]> (best)
    }}"""
    model = model_of(text, w=normal(2, width))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    (tmp_path / "a.csv").write_text("a,b,label\n1,0,no\n0,1,yes\n")
    tuned = legato.train(model, tmp_path / "a.csv", lr=0.3, epochs=20)[0].to_onnx()
    assert tuned.graph.node[1:] == model.graph.node[1:]
    assert run_by_name(tuned, {"x": np.eye(2, dtype=np.float32)})["label"].tolist() == [
        ["no"],
        ["yes"],
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lr": "u*=fast"}, "--lr takes X or GLOB=X"),
        ({"lr": {"head.*": 0.1}}, "matches no trained weight"),
        ({"patience": 2}, "need --validate"),
        ({"pool": "max"}, "need a --head"),
        ({"lora": 0}, "--lora must be a whole number"),
        ({"teacher": model_of("g (float[n, 4] x) => (float[n, 4] y) { y = Relu (x) }")}, "shape"),
    ],
)
def test_bad_settings_are_refused(flags, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(two(), samples(5), **flags)


def test_ctc_labels_that_no_alignment_fits_are_named():
    model = model_of(
        "g (float[n, t, 4] x) => (float[n, t, 3] y) { y = MatMul (x, w) }", w=normal(4, 3)
    )
    data = {"x": normal(2, 3, 4), "labels": [[1, 2, 1], [1, 1, 2]]}
    with pytest.raises(legato.LegatoError, match="sample 1 need 4 frames, and there are 3"):
        legato.train(model, data, loss="ctc")
