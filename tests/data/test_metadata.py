"""The class names and the preprocessing that a tuned model carries."""

from pathlib import Path

import onnx
import pytest

import legato
from tests import language

RELEASED = Path(__file__).parent / "version_1"


@pytest.mark.parametrize(
    ("model", "data", "classes", "loss"),
    [
        ("text.onnx", "texts.csv", ["animal", "colour"], 0.03522107),
        ("image.onnx", "images", ["warm", "cold"], 0.22279108),
    ],
)
def test_a_released_model_of_version_1_scores_as_it_did(model, data, classes, loss):
    """Release 0.1.0 tuned and scored them.

    Only the metadata says to cut the texts to 3 tokens, and how to resize and scale the images.
    """
    if data == "texts.csv":
        language.require_tokenizers()
    scores = legato.evaluate(RELEASED / model, RELEASED / data)
    assert (scores.classes, scores.accuracy) == (classes, 1)
    assert scores.loss == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "data", "loss"),
    [("text.onnx", "texts.csv", 1.749684), ("image.onnx", "images", 0.7003289)],
)
def test_a_model_of_version_2_scores_by_the_files_that_it_carries(model, data, loss):
    """The losses are onnxruntime's, on what tokenizers and transformers made of the data.

    The texts are cut on the left, and the images go through MobileViT's processor.
    """
    language.require_tokenizers()
    scores = legato.evaluate(RELEASED.with_name("version_2") / model, RELEASED / data)
    assert scores.loss == pytest.approx(loss, rel=1e-4)


def test_preprocessing_of_a_later_version_is_refused():
    model = onnx.load(RELEASED / "image.onnx")
    entry = next(entry for entry in model.metadata_props if entry.key == "preprocessing")
    entry.value = entry.value.replace('"version": 1', '"version": 99')
    with pytest.raises(legato.LegatoError, match="its preprocessing has version 99"):
        legato.evaluate(model, RELEASED / "images")
