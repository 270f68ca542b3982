"""`eval --mistakes` lists the samples that the accuracy counts as wrong."""

import csv
import json

import numpy as np
import onnx
import pytest

import legato
from tests import language
from tests.classifier import model_of, normal, stored
from tests.commandline import legato_command

X, W = normal(40, 4), normal(4, 3)
SCORES = X @ W


def linear(batch="n", width=3):
    text = f"g (float[{batch}, 4] x) => (float[{batch}, {width}] y) {{ y = MatMul (x, w) }}"
    return model_of(text, w=W[:, :width].copy())


def mistakes(folder, model, data, **flags):
    legato.evaluate(model, data, mistakes=folder / "wrong.jsonl", **flags)
    return list(map(json.loads, (folder / "wrong.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("batch", ["n", 3])
def test_arrays_are_listed_by_number(tmp_path, batch):
    labels = SCORES.argmax(1)
    labels[[2, 39]] = (labels[[2, 39]] + 1) % 3
    labels[5] = -100
    chances = np.exp(SCORES.max(1)) / np.exp(SCORES).sum(1)
    assert mistakes(tmp_path, linear(batch), {"x": X, "labels": labels}) == [
        {
            "sample": n,
            "label": labels[n],
            "prediction": SCORES[n].argmax(),
            "probability": pytest.approx(chances[n], abs=1e-5),
        }
        for n in (2, 39)
    ]


@pytest.mark.parametrize("wrong", [[], [33]])
def test_rows_keep_their_cells_and_name_their_line(tmp_path, wrong):
    names, model = ["=a", "b", "c"], linear()
    onnx.helper.set_model_props(model, {"labels": json.dumps(names)})
    onnx.save(model, tmp_path / "m.onnx")
    labels = [names[(n + (i in wrong)) % 3] for i, n in enumerate(SCORES.argmax(1))]
    lines = [",".join([*map(str, x), label]) for x, label in zip(X, labels)]
    (tmp_path / "a.csv").write_text("\n".join(["p,q,r,s,label", *lines]))
    flags = "--data", tmp_path / "a.csv", "--mistakes", tmp_path / "wrong.csv"
    assert legato_command("eval", tmp_path / "m.onnx", *flags).status == 0
    with (tmp_path / "wrong.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == [*"pqrs", "label", "prediction", "probability", "place"]
    quoted = {name: name.replace("=", "'=") for name in names}
    assert [(row[0], row[4], row[5], row[7]) for row in rows] == [
        (str(X[n, 0]), quoted[labels[n]], quoted[names[SCORES[n].argmax()]], f"line {n + 2}")
        for n in wrong
    ]
    outcome = legato_command("eval", tmp_path / "m.onnx", *flags[:3], tmp_path / "a.csv")
    assert "it is one of the inputs" in outcome.err


def test_yes_or_no_and_several_classes_at_once(tmp_path):
    labels = np.float32(SCORES > 0)
    labels[7, 0] = 1 - labels[7, 0]
    (row,) = mistakes(tmp_path, linear(), {"x": X, "labels": labels}, loss="bce-logits")
    assert row["label"] == np.flatnonzero(labels[7]).tolist()
    assert row["prediction"] == np.flatnonzero(SCORES[7] > 0).tolist()
    data = {"x": X, "labels": labels[:, 0]}
    (row,) = mistakes(tmp_path, linear(width=1), data, loss="bce-logits")
    assert (row["sample"], row["prediction"]) == (7, SCORES[7, 0] > 0)
    assert row["probability"] == pytest.approx(1 / (1 + np.exp(-abs(SCORES[7, 0]))), abs=1e-5)


def test_wrong_tokens_are_counted_without_the_padding(tmp_path):
    texts, decoder = ["red cat owl dog blue", "dog green"], language.decoder()
    expected = []
    for text in texts:
        logits, ids = language.decoder_logits(stored(decoder), text)
        expected.append((text, np.sum(logits.argmax(1)[:-1] != ids[1:]), len(ids) - 1))
    rows = mistakes(tmp_path, language.save(tmp_path, decoder), {"text": texts})
    assert [(row["text"], row["wrong"], row["scored"]) for row in rows] == expected


def test_a_quantity_is_neither_right_nor_wrong(tmp_path):
    with pytest.raises(legato.LegatoError, match="by mse on 'y', no answer is right or wrong"):
        mistakes(tmp_path, linear(), {"x": X, "labels": SCORES})
    assert not list(tmp_path.iterdir())
