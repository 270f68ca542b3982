"""`--head`, and `legato eval` on what it writes."""

import json

import numpy as np
import onnx
import pytest

import legato
from tests import language
from tests.classifier import classifier, model_of, normal, run_by_name, samples, stored
from tests.commandline import legato_command

TEXTS = ["red", "cat dog owl", "green blue", "owl cat", "blue red green red", "dog"]
TOPICS = ["colour", "animal"] * 3


@pytest.fixture
def table(tmp_path):
    rows = (f"{t},{topic},{other}" for t, topic, other in zip(TEXTS, TOPICS, TEXTS[::-1]))
    (tmp_path / "data.csv").write_text("\n".join(["text,label,positive", *rows]))
    return tmp_path / "data.csv"


@pytest.mark.parametrize(("pool", "opset"), [("mean", 9), ("mean", 18), ("max", 11), ("first", 13)])
def test_the_written_head_pools_over_the_real_tokens(table, pool, opset):
    source = language.save(table.parent, language.encoder(opset))
    tuned = legato.train(source, table, head="classify", pool=pool)[0].to_onnx()
    onnx.checker.check_model(tuned, full_check=True)
    results, weights = run_by_name(tuned, language.padded(TEXTS)), stored(tuned)
    assert list(results) == ["logits", "hidden"]
    for text, hidden, logits in zip(TEXTS, results["hidden"], results["logits"]):
        real = hidden[: len(text.split())]
        pooled = {"mean": real.mean(0), "max": real.max(0), "first": real[0]}[pool]
        expected = weights["head.weight"] @ pooled + weights["head.bias"]
        np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_a_classifier_learns_and_eval_counts_its_answers(table, tmp_path):
    source, out = language.save(tmp_path, language.encoder()), tmp_path / "out.onnx"
    flags = "--head=classify", "--epochs=30", "--lr=0.05", "--freeze=layer.0.*"
    outcome = legato_command("train", source, "--data", table, *flags, "-o", out)
    assert "frozen: 1 tensor of 64 elements: val_7" in outcome.err
    notes = {entry.key: entry.value for entry in onnx.load(out).metadata_props}
    assert json.loads(notes["labels"]) == ["animal", "colour"]
    table.write_text("text,label\nred,colour\ndog,colour\ngreen blue,colour\n")
    report = legato_command("eval", out, "--data", table, "--json").json
    assert (report["accuracy"], report["confusion"]) == (2 / 3, [[0, 0], [1, 2]])
    assert "accuracy: 66.67%" in legato_command("eval", out, "--data", table).out
    table.write_text("text,label\nred,color\n")
    assert "line 2: 'label' is 'color'" in legato_command("eval", out, "--data", table).err


def test_an_embedder_brings_pairs_together(table):
    source = language.save(table.parent, language.encoder())
    table.write_text("text,positive\nred,cat dog\ngreen blue,owl\ncafé,dog\n", "utf-8")
    tuned, _ = legato.train(source, table, head="embed", epochs=40, lr=0.05)
    left, right = (
        run_by_name(tuned.to_onnx(), language.padded(side))["embedding"]
        for side in (["red", "green blue", "café"], ["cat dog", "owl", "dog"])
    )
    np.testing.assert_allclose(np.linalg.norm(left, axis=1), 1, atol=1e-6)
    assert (left @ right.T).argmax(1).tolist() == [0, 1, 2]
    assert legato.evaluate(tuned, table, tokenizer=table.parent).accuracy == 1


def test_a_final_layer_is_replaced_with_all_that_follows_it():
    text = """g (float[n, 4] x) => (int64[n, 1] best, float[n, 3] p) {
        h = MatMul (x, w1)  a = Relu (h)  z = MatMul (a, w2)  s = Add (z, b)
        p = Softmax (s)  best = ArgMax <axis = 1> (p)
    }"""
    model = model_of(text, w1=normal(4, 5), w2=normal(5, 3), b=normal(3))
    data = {"x": normal(6, 4), "labels": np.arange(6)}
    tuned = legato.train(model, data, head="regress")[0]
    assert [node.op_type for node in tuned.to_onnx().graph.node] == ["MatMul", "Relu", "Gemm"]
    assert set(stored(tuned.to_onnx())) == {"w1", "head.weight", "head.bias"}
    y = run_by_name(tuned.to_onnx(), {"x": data["x"]})["prediction"]
    assert legato.evaluate(tuned, data).loss == pytest.approx(np.mean((y.T - data["labels"]) ** 2))
    again = legato.train(tuned, data, head="classify", features="h")[0].to_onnx()
    assert [node.op_type for node in again.graph.node] == ["MatMul", "Gemm"]
    assert stored(again)["head.weight"].shape == (6, 5)


def test_moving_statistics_get_a_warning_and_can_be_frozen():
    flags = {"head": "classify", "wrt": "head.*"}
    with pytest.warns(legato.LegatoWarning, match="--freeze-statistics"):
        moved = stored(legato.train(classifier(), samples(8), **flags)[0].to_onnx())
    tuned, _ = legato.train(classifier(), samples(8), freeze_statistics=True, **flags)
    before, after = stored(classifier()), stored(tuned.to_onnx())
    assert (moved["mean"] != before["mean"]).all()
    assert all((after[name] == before[name]).all() for name in before.keys() - {"w2"})


def test_a_backbone_of_constants_is_trained_and_an_input_off_its_path_is_not_needed():
    text = """g (float[n, 2] x, float[n, 2] target) => (float[n, 2] y, float[n, 2] error) {
        w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
        h = MatMul (x, w)  y = Tanh (h)  error = Sub (y, target)
    }"""
    data = {"x": normal(4, 2), "labels": [0, 1, 0, 1]}
    tuned, history = legato.train(model_of(text), data, head="classify")
    assert list(history.plan.trained) == ["w", "head.weight", "head.bias"]
    assert [y.name for y in tuned.to_onnx().graph.output] == ["logits", "y", "error"]
