"""What a model is fed, by the files beside it."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

import legato
from legato.data.opening import open_data
from legato.data.reading import Reading
from legato.lowerings.typed import typed
from tests import language
from tests.classifier import model_of, normal

TEXTS = {"text": ["red green blue cat", "owl"]}
POOLING = """g (int64[n, t] input_ids, int64[n, t] position_ids) => (float[n, 8] y) {
    words = Gather (table, input_ids)  places = Gather (wpe, position_ids)
    both = Add (words, places)  y = ReduceMax <axes = [1], keepdims = 0> (both) }"""


def fed(model, folder, source, **settings):
    graph = typed(legato.load(model).module)
    data = open_data(source, Reading(graph, graph.inputs, folder / "model.onnx", **settings))
    return data.batch(np.arange(data.count)).feeds


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def pooling(tmp_path):
    model = model_of(POOLING, 17, table=normal(10, 8), wpe=normal(5, 8))
    language.save(tmp_path, model)
    write(
        tmp_path,
        tokenizer=json.loads((tmp_path / "tokenizer.json").read_text()) | {"padding": None},
    )
    return model


@pytest.mark.parametrize(
    ("files", "ids", "positions"),
    [
        ({}, [[2, 3, 4], [7, 0, 0]], [0, 1, 2]),
        ({"config": {"pad_token_id": 9}}, [[2, 3, 4], [7, 9, 9]], [0, 1, 2]),
        ({"config": {"model_type": "xlm-roberta"}}, [[2, 3, 4], [7, 0, 0]], [2, 3, 4]),
        (
            {"tokenizer_config": {"pad_token": {"content": ","}, "padding_side": "left"}},
            [[2, 3, 4], [9, 9, 7]],
            [0, 1, 2],
        ),
        ({"tokenizer_config": {"truncation_side": "left"}}, [[3, 4, 5], [7, 0, 0]], [0, 1, 2]),
    ],
)
def test_the_configs_rule_padding_cutting_and_positions(files, ids, positions, pooling, tmp_path):
    write(tmp_path, **files)
    feeds = fed(pooling, tmp_path, TEXTS, max_length=3)
    assert feeds["input_ids"].tolist() == ids and feeds["position_ids"][0].tolist() == positions


def test_texts_are_cut_to_the_positions_that_roberta_leaves(pooling, tmp_path):
    write(tmp_path, config={"model_type": "roberta", "pad_token_id": 1})
    assert fed(pooling, tmp_path, TEXTS)["position_ids"][0].tolist() == [2, 3, 4]


def test_a_tuned_model_heeds_nothing_that_lies_beside_it(pooling, tmp_path):
    write(tmp_path, tokenizer_config={"truncation_side": "left"}, config={"pad_token_id": 9})
    rows = TEXTS | {"label": ["a", "b"]}
    tuned, history = legato.train(
        tmp_path / "model.onnx", rows, head="classify", lr=0, max_length=3
    )
    language.save(tmp_path, pooling, language.WORDS[::-1])
    write(tmp_path, tokenizer_config={}, config={"model_type": "roberta"})
    tuned.save(tmp_path / "tuned.onnx")
    assert legato.evaluate(tmp_path / "tuned.onnx", rows).loss == pytest.approx(history.losses[0])


def image_model(shape, dtype="float", more=""):
    return model_of(
        f"g ({dtype}[n, {shape}] pixel_values {more}) => (float y)"
        " { y = Cast <to = 1> (pixel_values) }"
    )


@pytest.fixture
def photos(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "photos"
    folder.mkdir()
    images = [
        Image.fromarray(random.integers(0, 256, (h, w, 3), np.uint8))
        for h, w in ((30, 50), (41, 20))
    ]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    return images


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}),
        ("ConvNext", {"size": {"shortest_edge": 16}}),
        ("Detr", {"size": {"shortest_edge": 16, "longest_edge": 24}}),
    ],
)
def test_an_image_processor_prepares_the_pictures(family, settings, photos, tmp_path):
    language.require_image_processors()
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    model = image_model("3, h, w", more=", int64[n, h, w] pixel_mask" * (family == "Detr"))
    feeds = fed(model, tmp_path, tmp_path / "photos")
    np.testing.assert_equal(feeds, dict(processor(photos, return_tensors="np")))


@pytest.mark.parametrize(
    ("shape", "mode"), [("3, 8, 8", "RGB"), ("8, 8, 3", "RGB"), ("1, 8, 8", "L")]
)
def test_an_input_of_bytes_gets_a_processors_pixels_unscaled(shape, mode, photos, tmp_path):
    language.require_image_processors()
    write(
        tmp_path, preprocessor_config={"feature_extractor_type": "ViTFeatureExtractor", "size": 8}
    )
    (pixels,) = fed(image_model(shape, "uint8"), tmp_path, tmp_path / "photos").values()
    expected = np.atleast_3d(photos[1].convert(mode).resize((8, 8), Image.BILINEAR))
    np.testing.assert_equal(pixels[1], expected if shape[0] == "8" else expected.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("name", "message"), [("ViT", "comes out as .*224.* has the shape"), ("Own", "has no OwnImage")]
)
def test_a_processor_that_cannot_feed_the_model_is_refused(name, message, photos, tmp_path):
    language.require_image_processors()
    write(tmp_path, preprocessor_config={"image_processor_type": f"{name}ImageProcessor"})
    with pytest.raises(legato.LegatoError, match=message):
        fed(image_model("3, 8, 8"), tmp_path, tmp_path / "photos")


RAMP = np.tile(np.uint8([0, 51, 102, 255]), (2, 1))


def inked(level):
    return np.dstack([np.full((2, 4, 3), level, np.uint8), RAMP if level else 255 - RAMP])


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("8.png", RAMP),
        ("16.png", RAMP.astype(np.uint16) * 257),
        ("16.pgm", RAMP.astype(np.uint16) * 257),
        ("16.tif", (RAMP.astype(np.uint16) * 257).astype(">u2")),
        ("12.tif", RAMP.astype(np.uint16) * 16),
        ("float.tif", np.float32(RAMP / 255)),
        ("float255.tif", np.float32(RAMP)),
        ("black ink.png", inked(0)),
        ("white ink.png", inked(255)),
    ],
)
def test_a_ramp_comes_whole_to_an_oblong_input_however_it_is_stored(name, samples, tmp_path):
    Image.fromarray(samples).save(tmp_path / name)
    (pixels,) = fed(image_model("1, 2, 4", "uint8"), tmp_path, tmp_path / name).values()
    np.testing.assert_equal(pixels[0, 0], RAMP)


def test_a_dark_deep_picture_stays_dark_beside_a_bright_one(tmp_path):
    for name, level in ("dark", 257), ("light", 200 * 257):
        Image.fromarray(np.full((2, 4), level, np.uint16)).save(tmp_path / f"{name}.png")
    (pixels,) = fed(image_model("1, 2, 4", "uint8"), tmp_path, tmp_path).values()
    assert pixels[:, 0, 0, 0].tolist() == [1, 200]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-3, "from -3"), (5, "reach 5")])
def test_floats_of_no_usual_range_are_refused(value, message, tmp_path):
    Image.fromarray(np.float32([[0.5, value]])).save(tmp_path / "a.tif")
    with pytest.raises(legato.LegatoError, match=f"a.tif: .*{message}"):
        fed(image_model("1, 2, 4"), tmp_path, tmp_path)
