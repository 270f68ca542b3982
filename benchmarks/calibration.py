"""The models of `quantizing.py`, their samples, and how their error is measured.

The pictures are random squares of the photographs that come with scikit-image and scikit-learn, and
no photograph is in both sets. The texts are paragraphs of Python's language reference; in the test,
others of them alternate with those of Python's licence.
"""

import sysconfig
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import onnx
from catalog import Feeds, model_file

CALIBRATED, TESTED = 32, 64  # samples
SIDE, TOKENS = 224, 64
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PHOTOGRAPHS = {
    CALIBRATED: "astronaut coffee china motorcycle_left brick ihc coins moon",
    TESTED: "chelsea rocket flower camera grass retina gravel clock_motion",
}

Samples = tuple[list[Feeds], list[Feeds]]  # to calibrate on and to test on, one at a time


class Network(NamedTuple):
    write: Callable[[Path], None]
    samples: Callable[[], Samples]
    error: Callable[[np.ndarray, np.ndarray, Feeds], float]  # of the expected and the found result
    is_transformer: bool = False


def _write_classifier(name: str, path: Path) -> None:
    import timm
    import torch

    net = timm.create_model(name, pretrained=True, exportable=True).eval()
    example = (torch.zeros(1, 3, SIDE, SIDE),)
    torch.onnx.export(net, example, path, input_names=["x"], opset_version=17, dynamo=False)


def _write_minilm(path: Path) -> None:
    """In an opset that has scales by channel."""
    onnx.save(onnx.version_converter.convert_version(onnx.load(model_file("minilm")), 17), path)


def _photograph(name: str) -> Path:
    folders = (Path(str(resources.files(x))) for x in ("skimage.data", "sklearn.datasets.images"))
    return next(file for folder in folders for file in folder.glob(f"{name}.[jp][pn]g"))


def _squares(name: str, count: int, random: np.random.Generator) -> list[Feeds]:
    from PIL import Image

    whole, squares = Image.open(_photograph(name)).convert("RGB"), []
    for _ in range(count):
        side = int(random.uniform(0.4, 1) * min(whole.size))
        corner = np.array([random.integers(length - side + 1) for length in whole.size])
        pixels = np.asarray(whole.resize((SIDE, SIDE), box=(*corner, *corner + side)))
        squares.append(
            {"x": np.float32(np.moveaxis((pixels / 255 - MEAN) / DEVIATION, -1, 0)[None])}
        )
    return squares


def _pictures() -> Samples:
    random = np.random.default_rng(0)
    calibration, test = (
        [x for name in names.split() for x in _squares(name, count // len(names.split()), random)]
        for count, names in PHOTOGRAPHS.items()
    )
    return calibration, test


def _prose(text: str, random: np.random.Generator) -> list[str]:
    distinct = sorted({" ".join(part.split()) for part in text.split("\n\n")})
    return random.permutation([x for x in distinct if len(x) > 80 and x[0].isalnum()]).tolist()


def paragraphs() -> tuple[list[str], list[str]]:
    """Those to calibrate on, and those to test on."""
    random = np.random.default_rng(0)
    reference = _prose("\n\n".join(topics.values()), random)
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8")
    pairs = zip(reference[1::2], _prose(licence, random))
    return reference[::2], [part for pair in pairs for part in pair]


def _sentences() -> Samples:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)

    def feeds(text: str) -> Feeds:
        tokens = tokenizer.encode(text)
        ids, mask, types = np.array([[tokens.ids], [tokens.attention_mask], [tokens.type_ids]])
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    calibration, test = paragraphs()
    return list(map(feeds, calibration[:CALIBRATED])), list(map(feeds, test[:TESTED]))


def _divergence(expected: np.ndarray, found: np.ndarray, _: Feeds) -> float:
    """Kullback-Leibler's, of the classes' probabilities."""
    p, q = (np.float64(y[0]) - np.logaddexp.reduce(y[0]) for y in (expected, found))
    return float(np.exp(p) @ (p - q))


def _cosine_distance(expected: np.ndarray, found: np.ndarray, feeds: Feeds) -> float:
    """Of the means over the tokens."""
    a, b = (np.float64(y[feeds["attention_mask"] > 0]).mean(0) for y in (expected, found))
    return float(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b))


NETWORKS = {
    "minilm": Network(_write_minilm, _sentences, _cosine_distance, is_transformer=True),
    "resnet18": Network(partial(_write_classifier, "resnet18.a1_in1k"), _pictures, _divergence),
    "mobilenetv3": Network(
        partial(_write_classifier, "mobilenetv3_small_100.lamb_in1k"), _pictures, _divergence
    ),
}
