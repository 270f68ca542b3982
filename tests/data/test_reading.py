"""Data that is read for a model alone, with no labels and no loss."""

import numpy as np
import pytest
from PIL import Image

import legato
from legato.data.opening import open_data
from legato.data.reading import Reading
from legato.lowerings.typed import typed
from tests import language
from tests.classifier import classifier, model_of


def only_batch(model, source, path=None):
    graph = typed(legato.load(model).module)
    (picked,) = open_data(source, Reading(graph, graph.inputs, path)).batches(8)
    feeds, labels, _ = picked.data.batch(picked.samples)
    assert not labels
    return feeds


def test_texts_need_no_labels(tmp_path):
    path = language.save(tmp_path, language.decoder())
    (tmp_path / "texts.csv").write_text("text\nred cat dog\nowl")
    feeds = only_batch(path, tmp_path / "texts.csv", path)
    for name, expected in language.padded(["red cat dog", "owl"]).items():
        np.testing.assert_array_equal(feeds[name], expected)
    assert feeds["past_key"].shape == (2, 1, 0, language.WIDTH)


def test_a_column_of_labels_is_neither_read_nor_a_feature(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,label,c,d\n1,2,,3,4")
    assert only_batch(classifier(), tmp_path / "rows.csv")["x"].tolist() == [[1, 2, 3, 4]]


def test_images_need_no_folders_of_classes(tmp_path):
    Image.new("L", (5, 5), 7).save(tmp_path / "a.png")
    model = model_of("g (uint8[n, 1, 2, 2] x) => (uint8[n, 4] y) { y = Flatten (x) }")
    assert only_batch(model, tmp_path)["x"].tolist() == [[[[7, 7], [7, 7]]]]


def passing(dtype):
    return model_of(f"g ({dtype}[n, 2] x) => (float[n, 2] y) {{ y = Cast <to = 1> (x) }}")


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,-2\n1,0\n",
        "Readings\n2026\n\na,b\n1.5,-2\n1,0\n",
        "# made today\n# a,b\n1.5,-2\n1,0\n",
        ",0,1\n0,1.5,-2\n1,1,0\n",
        "a,b\n1.5,−2\n1,0\n",
        "0,1\n1.5,-2\n1,0\n",
        "a;b\n1,5;-2\n1,000;0\n",
        "a,b\n1.5,-2\nTRUE,false\n",
        'both\n"[1.5, -2]"\n"[1, 0]"\n',
    ],
)
def test_numbers_as_programs_write_them(tmp_path, content):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    assert only_batch(passing("float"), tmp_path / "a.csv")["x"].tolist() == [[1.5, -2], [1, 0]]


def test_a_column_may_be_called_as_the_input_is():
    assert only_batch(passing("float"), {"x": [1, 2], "y": [3, 4]})["x"].tolist() == [
        [1, 3],
        [2, 4],
    ]


def test_large_whole_numbers_keep_every_digit(tmp_path):
    (tmp_path / "a.csv").write_text(f"a,b\n{2**53 + 1},{2**63 - 1}\n")
    assert only_batch(passing("int64"), tmp_path / "a.csv")["x"].tolist() == [
        [2**53 + 1, 2**63 - 1]
    ]


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("int64", 2**63),
        ("int32", 0.5),
        ("bool", 2),
        ("float16", 70000),
    ],
)
def test_a_number_that_does_not_fit_its_input_is_refused(dtype, number):
    with pytest.raises(legato.LegatoError, match=f"sample 1: 'b' holds {number}, .* in {dtype}"):
        only_batch(passing(dtype), {"a": [0, 1], "b": [1, number]})
    with pytest.raises(legato.LegatoError, match="'x' holds"):
        only_batch(passing(dtype), {"x": np.array([[0, 1], [1, number]])})


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_only_a_model_that_tests_for_missing_values_gets_them(tmp_path, value):
    arrays = {"x": np.array([[1, 2], [3, value]], np.float32)}
    with pytest.raises(legato.LegatoError, match=f"'x' holds {value} at sample 1"):
        only_batch(passing("float"), arrays)
    text = "g (float[n, 2] x) => (float[n, 2] y) { gap = IsNaN (x)  y = Where (gap, mean, x) }"
    filling = model_of(text, mean=0.5)
    np.testing.assert_array_equal(only_batch(filling, arrays)["x"], arrays["x"])
    (tmp_path / "a.csv").write_text("a,b\n1,\nNA,2\n")
    np.testing.assert_array_equal(
        only_batch(filling, tmp_path / "a.csv")["x"], [[1, np.nan], [np.nan, 2]]
    )
