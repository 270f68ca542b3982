"""Data that is read for a model alone, with no labels and no loss."""

import numpy as np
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
