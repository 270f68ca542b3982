"""Folders of images."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

import legato
from tests import language
from tests.classifier import model_of, normal
from tests.commandline import legato_command

COLOURS = {"blue": (10, 20, 200), "red": (220, 30, 40)}
TEXT = """g (float[n, 3, 16, 16] x) => (float[n, 2] y) {
    pooled = GlobalAveragePool (x)  flat = Flatten (pooled)  y = MatMul (flat, w)
}"""


@pytest.fixture
def job(tmp_path):
    onnx.save(model_of(TEXT, w=normal(3, 2)), tmp_path / "model.onnx")
    for name, colour in COLOURS.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (40, 25), colour).save(tmp_path / "photos" / name / "a.PNG")
        (tmp_path / "photos" / name / "._a.PNG").write_bytes(b"\0")
    return tmp_path / "model.onnx", tmp_path / "photos"


def expected_loss(mean, std):
    y = (np.array(list(COLOURS.values())) / 255 - mean) / std @ normal(3, 2)
    return np.mean(np.log(np.exp(y).sum(1)) - y.diagonal())


def test_the_scaling_is_imagenets_or_the_configs_and_travels_with_the_file(job, tmp_path):
    out = tmp_path / "far" / "away" / "out.onnx"
    out.parent.mkdir(parents=True)
    command = "train", job[0], "--data", job[1], "--lr=0", "-o", out, "--json"
    outcome = legato_command(*command)
    assert "ImageNet's scaling" in outcome.err
    usual = expected_loss([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert outcome.json["losses"] == [pytest.approx(usual, rel=1e-5)]
    language.require_image_processors()
    config = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.1] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert "preprocessor_config.json" in legato_command(*command).err
    scores = legato.evaluate(out, job[1])
    assert scores.loss == pytest.approx(expected_loss(0.5, 0.1), rel=1e-5)
    assert scores.classes == ["blue", "red"]


def test_a_photo_is_turned_upright_and_its_middle_is_cut_out(tmp_path):
    """The model scores the top half against the bottom half, with the channels last."""
    text = "g (uint8[n, 2, 2, 1] x) => (float[n, 2] y) { c = Cast <to = 1> (x)  f = Flatten (c)"
    model = model_of(text + " y = MatMul (f, w) }", w=[[1, 0], [1, 0], [0, 1], [0, 1]])
    upright = Image.fromarray(np.uint8([[0, 0], [9, 9], [1, 1], [200, 200]]))
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "0").mkdir()
    upright.rotate(90, expand=True).save(tmp_path / "0" / "a.png", exif=exif)
    assert legato.evaluate(model, tmp_path).loss == pytest.approx(np.log1p(np.exp(-16)), abs=1e-6)


def test_an_unreadable_image_is_named_before_the_first_step(job):
    Image.fromarray(np.uint8(normal(64, 64, 3) * 99)).save(file := job[1] / "red" / "b.jpg")
    file.write_bytes(file.read_bytes()[:-900])
    with pytest.raises(legato.LegatoError, match=r"cannot read the image red/b\.jpg"):
        legato.train(*job, dry_run=True)


def test_images_are_not_kept_in_memory(job):
    model, peaks = model_of(TEXT.replace("16, 16", "96, 96"), w=normal(3, 2)), []
    for count in (24, 24, 160):  # the first run also pays for imports
        for index in range(count):
            Image.new("RGB", (96, 96)).save(job[1] / "red" / f"{index}.png")
        tracemalloc.start()
        legato.train(model, job[1], batch_size=8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
