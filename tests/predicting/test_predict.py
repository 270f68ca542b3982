"""`predict` gives each sample what onnxruntime gives it alone, and says what that means."""

import csv
import json
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

import legato
from tests import language
from tests.classifier import model_of, normal, run_by_name
from tests.commandline import legato_command

TEXTS = ["red cat , blue owl", "dog", "green café", "owl", "blue blue dog"]
X, W = normal(7, 4), normal(4, 3)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def linear(last="Identity", width=3, batch="n", name="y", labels=None):
    text = f"""g (float[{batch}, 4] x) => (float[{batch}, {width}] {name}) {{
        scores = MatMul (x, w)  {name} = {last} (scores)
    }}"""
    model = model_of(text, w=W[:, :width].copy())
    if labels:
        onnx.helper.set_model_props(model, {"labels": json.dumps(labels)})
    return model


def bag_of_words(folder, labels=("a", "b")):
    """It has no mask, so any padding would change its mean."""
    text = """g (int64[n, t] input_ids) => (float[n, 2] y) {
        words = Gather (table, input_ids)  y = ReduceMean <axes = [1], keepdims = 0> (words)
    }"""
    model = model_of(text, 17, table=normal(len(language.WORDS), 2))
    onnx.helper.set_model_props(model, {"labels": json.dumps(labels)})
    path = language.save(folder, model)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"padding": None}))
    return path


def alone(path, text):
    model, feeds = onnx.load(path), language.padded([text])
    outputs = run_by_name(model, {x.name: feeds[x.name] for x in model.graph.input})
    return next(iter(outputs.values()))[0]


def test_a_text_gets_the_same_answer_whatever_stands_beside_it(tmp_path):
    model = bag_of_words(tmp_path)
    expected = np.array([alone(model, text) for text in TEXTS])
    found = legato.predict(model, TEXTS * 300, batch_size=7)
    np.testing.assert_allclose(found["y"], np.tile(expected, (300, 1)), atol=1e-6)
    assert found.table["text"] == TEXTS * 300
    assert found.table["prediction"] == ["ab"[n] for n in expected.argmax(1)] * 300
    assert pickle.loads(pickle.dumps(found)).keys() == {"y"}


def test_outputs_by_token_are_filled_up_with_zeros(tmp_path):
    model, texts = language.save(tmp_path, language.encoder()), ["owl"] * 1030 + TEXTS
    legato.predict(model, texts, output=tmp_path / "out.npz")
    hidden = np.load(tmp_path / "out.npz")["hidden"]
    np.testing.assert_array_equal(hidden, legato.predict(model, texts)["hidden"])
    assert hidden.shape == (len(texts), 5, language.WIDTH)
    for row, text in zip(hidden[-7:], texts[-7:]):
        length = len(text.split())
        np.testing.assert_allclose(row[:length], alone(model, text), atol=1e-5)
        assert not row[length:].any()
    with pytest.raises(legato.LegatoError, match=r"too much for a cell; write an \.npz"):
        legato.predict(model, texts, output=tmp_path / "out.csv")


def test_each_token_gets_a_class_if_the_model_names_them(tmp_path):
    model = language.save(tmp_path, language.encoder())
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abcdefgh"))}))
    table = legato.predict(model, TEXTS).table
    assert table["tokens"] == [text.split() for text in TEXTS]
    assert table["prediction"] == [
        ["abcdefgh"[n] for n in alone(model, t).argmax(1)] for t in TEXTS
    ]


def test_a_decoder_gives_its_logits_without_its_cache(tmp_path):
    model = language.save(tmp_path, language.decoder())
    assert list(legato.predict(model, text="red cat")) == ["logits"]


@pytest.mark.parametrize("last", ["Identity", "Softmax", "LogSoftmax"])
def test_scores_become_probabilities_once(last):
    table = legato.predict(linear(last), X).table
    assert table["sample"] == list(range(7))
    assert table["prediction"] == (X @ W).argmax(1).tolist()
    np.testing.assert_allclose(table["probability"], softmax(X @ W).max(1), atol=1e-5)


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_one_score_decides_between_two_classes(last):
    table = legato.predict(linear(last, 1, labels=["no", "yes"]), X).table
    chances = sigmoid(X @ W[:, 0])
    assert table["prediction"] == ["yes" if p > 0.5 else "no" for p in chances]
    np.testing.assert_allclose(table["probability"], np.maximum(chances, 1 - chances), atol=1e-5)


@pytest.mark.parametrize(
    "how", [{"width": 1}, {"name": "embedding"}, {"last": "LpNormalization"}], ids=str
)
def test_quantities_and_embeddings_are_no_classes(how):
    table = legato.predict(linear(**how), X).table
    assert "probability" not in table
    (expected,) = run_by_name(linear(**how), {"x": X}).values()
    np.testing.assert_allclose(table["prediction"], expected.squeeze(), atol=1e-5)


def test_a_tuned_model_is_read_by_the_loss_that_taught_it():
    several, _ = legato.train(linear(), {"x": X, "labels": np.float32(X > 0)}, head="classify")
    found = legato.predict(several, X)
    assert found.table["prediction"] == [np.flatnonzero(y > 0).tolist() for y in found["logits"]]
    chances = np.concatenate(found.table["probability"])
    np.testing.assert_allclose(chances, sigmoid(found["logits"][found["logits"] > 0]), atol=1e-5)
    quantities, _ = legato.train(linear(), {"x": X, "labels": X[:, :3]})
    assert "probability" not in legato.predict(quantities, X).table
    assert "probability" in legato.predict(quantities, X, answer="class").table


def test_dropout_is_off_however_the_file_was_exported():
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Dropout (x, ratio, training) }"
    model = model_of(text, ratio=0.5, training=np.array(True))
    np.testing.assert_array_equal(legato.predict(model, X)["y"], X)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_gives_one_row_for_each_sample(batch):
    np.testing.assert_allclose(legato.predict(linear(batch=batch), X)["y"], X @ W, atol=1e-5)


def test_the_samples_are_found_on_any_axis_and_a_loss_needs_no_labels():
    text = """g (float[n, 4] x, float[n, 4] labels) => (float loss, float[4, n] turned) {
        turned = Transpose (x)  error = Sub (x, labels)  loss = ReduceL2 <keepdims = 0> (error)
    }"""
    found = legato.predict(model_of(text), {"x": X[:4]})
    assert list(found) == ["turned"]
    np.testing.assert_array_equal(found["turned"], X[:4])


def test_an_output_that_mixes_the_samples_is_refused():
    model = model_of("g (float[n, 4] x) => (float[m, 4] y) { y = Concat <axis = 0> (x, x) }")
    with pytest.raises(legato.LegatoError, match=r"'y' has the shape \(14, 4\) for 7 samples"):
        legato.predict(model, X)


def test_nan_is_no_class():
    with pytest.warns(legato.LegatoWarning, match="NaN"):
        table = legato.predict(linear("Sqrt"), X).table
    assert [p is None for p in table["prediction"]] == (X @ W < 0).any(1).tolist()


@pytest.mark.parametrize(
    "names", ["classlabels_ints = [3, 5, 9]", 'classlabels_strings = ["3", "5", "9"]']
)
def test_a_classifier_of_scikit_learn(names):
    kind, listed = (
        ("int64", names.replace("ints", "int64s")) if "ints" in names else ("string", names)
    )
    weights = ", ".join(f"{w:f}" for w in W.T.ravel())
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
    g (float[n, 4] x) => ({kind}[n] output_label, seq(map({kind}, float)) output_probability) {{
        output_label, p = ai.onnx.ml.LinearClassifier <{names}, coefficients = [{weights}],
            intercepts = [0.0, 0.0, 0.0], post_transform = "SOFTMAX"> (x)
        output_probability = ai.onnx.ml.ZipMap <{listed}> (p)
    }}""")
    table = legato.predict(model, dict(zip("abcd", X.T))).table
    assert table["prediction"] == ["359"[n] for n in (X @ W).argmax(1)]
    np.testing.assert_allclose(table["probability"], softmax(X @ W).max(1), atol=1e-4)


def test_a_support_vector_machine_decides_by_its_votes():
    numbers = [", ".join(f"{w:f}" for w in array.ravel()) for array in (W, normal(2, 3), normal(3))]
    text = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
    g (float[n, 4] x) => (string[n] label, float[n, 3] scores) {{
        label, scores = ai.onnx.ml.SVMClassifier <classlabels_strings = ["p", "q", "r"],
            vectors_per_class = [1, 1, 1], kernel_params = [0.0, 0.0, 3.0],
            support_vectors = [{}], coefficients = [{}], rho = [{}]> (x)
    }}"""
    model = onnx.parser.parse_model(text.format(*numbers))
    found = legato.predict(model, X)
    expected = run_by_name(model, {"x": X})["label"].tolist()
    assert found.table["prediction"] == found["label"].tolist() == expected
    assert expected != ["pqr"[n] for n in found["scores"].argmax(1)]
    assert set(found.table["probability"]) == {None}


def test_the_models_own_label_goes_before_its_largest_score():
    text = """g (float[n, 4] x) => (int64[n] label, float[n, 4] distances) {
        distances = Abs (x)  label = ArgMin <axis = 1, keepdims = 0> (distances)
    }"""
    table = legato.predict(model_of(text), X).table
    assert (table["prediction"], set(table["probability"])) == (abs(X).argmin(1).tolist(), {None})


def test_each_of_several_inputs_takes_the_column_of_its_name(tmp_path):
    model = model_of("g (float[n, 1] a, float[n, 1] b) => (float[n, 1] y) { y = Sub (a, b) }")
    (tmp_path / "a.csv").write_text("Of May\nid,B,a\nfirst,1,5\nsecond,2,9\n")
    for data in (tmp_path / "a.csv", {"b": [1, 2], "a": [5, 9]}):
        assert legato.predict(model, data).table["prediction"] == [4, 7]


def test_a_column_without_numbers_is_no_feature():
    x = normal(1100, 4)
    data = {"name": ["Ann"] * 1099 + ["7"]} | dict(zip("abcd", x.T))
    found = legato.predict(linear(), data)
    np.testing.assert_allclose(found["y"], x @ W, atol=1e-5)
    assert found.table["name"] == data["name"]


def test_pictures_in_a_folder_in_a_list_or_alone(tmp_path):
    files = [tmp_path / "a.png", tmp_path / "deep" / "b.png"]
    for shade, file in zip((7, 200), files):
        file.parent.mkdir(exist_ok=True)
        Image.new("L", (5, 5), shade).save(file)
    model = model_of("g (uint8[n, 1, 1, 1] x) => (uint8[n, 1] y) { y = Flatten (x) }")
    assert legato.predict(model, tmp_path).table == {
        "file": ["a.png", "deep/b.png"],
        "prediction": [7, 200],
    }
    assert legato.predict(model, list(map(str, files[::-1]))).table["prediction"] == [200, 7]
    assert legato.predict(model, files[1]).table["prediction"] == [200]


@pytest.mark.parametrize("name", ["x.npy", "all.npz", "folder"])
def test_arrays_are_read_piece_by_piece(tmp_path, name):
    x = normal(20_000, 4)
    (tmp_path / "folder").mkdir()
    np.savez_compressed(tmp_path / "all.npz", x=x, labels=x[:, 0])
    for path in (tmp_path / "x.npy", tmp_path / "folder" / "x.npy"):
        np.save(path, x)
    found = legato.predict(linear(), tmp_path / name, batch_size=1000)
    np.testing.assert_allclose(found["y"], x @ W, atol=1e-5)
    assert found.table["sample"] == list(range(len(x)))


def test_the_command_prints_and_writes_the_same_rows(tmp_path):
    model, data = bag_of_words(tmp_path), tmp_path / "new.txt"
    data.write_text("\n\n".join(TEXTS), encoding="utf-8")
    scores = np.array([alone(model, text) for text in TEXTS])
    rows = legato_command("predict", model, "--data", data, "--json").json["rows"]
    assert [(row["text"], row["prediction"]) for row in rows] == [
        (text, "ab"[n]) for text, n in zip(TEXTS, scores.argmax(1))
    ]
    assert legato_command("predict", model, "--data", data, "-o", tmp_path / "a.jsonl").status == 0
    lines = (tmp_path / "a.jsonl").read_text(encoding="utf-8").splitlines()
    assert list(map(json.loads, lines)) == rows
    assert legato_command("predict", model, "--text", "dog").out.split() == [
        *("text", "prediction", "probability"),
        *("dog", rows[1]["prediction"], f"{softmax(scores[1]).max():.3f}"),
    ]


def test_texts_that_were_cut_are_counted_over_all_pieces(tmp_path):
    (tmp_path / "a.txt").write_text("red cat owl\ndog\n" * 1100)
    flags = "--data", tmp_path / "a.txt", "--max-length", 2
    outcome = legato_command("predict", bag_of_words(tmp_path), *flags)
    assert "cut to --max-length: 1,100 of 2,200" in outcome.err
    assert outcome.out.count("red cat owl") == 1100


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_text_stays_text_in_a_spreadsheet(tmp_path, suffix, separator):
    cells = ["=1+1", "+cat", "-owl", "@dog", " =A1", "\t1+1", "＝1", "-1.5", 'é, "b"\nc']
    data = {"text": ["dog"] * len(cells), "=note": cells, "Prediction": cells}
    out = tmp_path / f"out{suffix}"
    legato.predict(bag_of_words(tmp_path, ("=a", "=b")), data, output=out)
    with out.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["text", "'=note", "given_Prediction", "prediction", "probability"]
    assert [row[1] for row in rows] == [f"'{cell}" for cell in cells[:-2]] + cells[-2:]
    assert rows[0][3] in ("'=a", "'=b")


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_a_late_bad_row_leaves_the_old_file(tmp_path, name):
    (tmp_path / "a.csv").write_text("a,b,c,d\n" + "1,2,3,4\n" * 1500 + "1,2,x,4\n")
    (tmp_path / name).write_text("old")
    with pytest.raises(legato.LegatoError, match=r"a\.csv: line 1502: 'c' holds 'x'"):
        legato.predict(linear(), tmp_path / "a.csv", output=tmp_path / name)
    assert (tmp_path / name).read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "message"), [("a.csv", "it is one of the inputs"), ("a.xlsx", "end its name in")]
)
def test_an_output_that_must_not_be_written(tmp_path, name, message):
    (tmp_path / "a.csv").write_text("a,b,c,d\n1,2,3,4\n")
    with pytest.raises(legato.LegatoError, match=message):
        legato.predict(linear(), tmp_path / "a.csv", output=tmp_path / name)
    assert (tmp_path / "a.csv").read_text() == "a,b,c,d\n1,2,3,4\n"


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        (tmp_path / "a.csv").write_text("a,b,c,d\n" + "1.5,2.5,3.5,4.5\n" * count)
        tracemalloc.start()
        try:
            legato.predict(linear(), tmp_path / "a.csv", output=tmp_path / "b.csv", batch_size=512)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    legato.predict(linear(), normal(512, 4), batch_size=512)  # which compiles
    assert peak(6 * 1024) < 1.2 * peak(2 * 1024)
