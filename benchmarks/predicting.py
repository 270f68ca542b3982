"""The time and the peak memory of `predict`, on some samples and on ten times as many.

python benchmarks/predicting.py [texts] [rows] [pictures] [arrays]
"""

import csv
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from catalog import DIGITS, MINILM, model_file
from reporting import MarkdownTable, Ratio, within
from timing import in_new_process, peak_megabytes

MOST_TIME, MOST_MEMORY = 12, 1.1  # of the smaller run's


def digits(count: int) -> np.ndarray:
    images = np.load(DIGITS / "train.npz")["image"]
    return np.resize(images, (count, *images.shape[1:]))


def write_texts(path: Path, count: int) -> None:
    """Runs of 2 to 6 words of Python's manual."""
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    starts = (draw.randrange(len(words) - 6) for _ in range(count))
    texts = ([" ".join(words[start : start + draw.randint(2, 6)])] for start in starts)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *texts])


def write_rows(path: Path, count: int) -> None:
    header = ",".join(f"pixel{n}" for n in range(64))
    np.savetxt(path, digits(count).reshape(count, 64), "%g", ",", header=header, comments="")


def write_pictures(path: Path, count: int) -> None:
    from PIL import Image

    path.mkdir()
    images = digits(count)[:, 0]
    for number, image in enumerate(images * (255 / images.max())):
        Image.fromarray(image.astype(np.uint8)).save(path / f"{number}.png")


def write_arrays(path: Path, count: int) -> None:
    np.savez(path, image=digits(count))


class Case(NamedTuple):
    write: Callable[[Path, int], None]
    given: str  # the suffixes of the data and of the results
    written: str
    count: int


CASES = {
    "texts": Case(write_texts, ".csv", ".csv", 500),
    "rows": Case(write_rows, ".csv", ".csv", 5000),
    "pictures": Case(write_pictures, "", ".jsonl", 1000),
    "arrays": Case(write_arrays, ".npz", ".npz", 40_000),
}


def text_classifier(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    import legato

    data = {"text": ["yes", "no"], "label": ["a", "b"]}
    flags = {"tokenizer": hf_hub_download(MINILM, "tokenizer.json"), "wrt": "head.*"}
    tuned, _ = legato.train(model_file("minilm"), data, head="classify", **flags)
    tuned.save(folder / "classifier.onnx")
    return folder / "classifier.onnx"


def cost(model: Path, single: Path, few: Path, data: Path, out: Path) -> tuple[float, float]:
    """The CPU seconds beyond those for a single sample, and the process's peak megabytes."""
    import legato

    def seconds(source: Path) -> float:
        gc.collect()  # the model of the call before
        start = time.process_time()
        legato.predict(model, source, output=out, threads=1)
        return time.process_time() - start

    seconds(few)  # which compiles the kernels, and loads numba
    loading = seconds(single)
    return seconds(data) - loading, peak_megabytes()


def measure(name: str, folder: Path, table: MarkdownTable) -> bool:
    case, is_text = CASES[name], name == "texts"
    model = in_new_process(text_classifier, folder) if is_text else DIGITS / "model.onnx"
    counts = 1, case.count, 10 * case.count
    single, few, many = files = [folder / f"{count}{case.given}" for count in counts]
    for file, count in zip(files, counts):
        case.write(file, count)
    out = folder / f"out{case.written}"
    small, large = (in_new_process(cost, model, single, few, data, out) for data in (few, many))
    slower, larger = Ratio(large[0] / small[0]), Ratio(large[1] / small[1])
    label = f"{case.count:,} {name}, {'minilm' if is_text else 'digits'}"
    table.add(label, small[0], large[0], slower, small[1], large[1], larger)
    is_linear = within(f"the time for {name}", slower, MOST_TIME)
    return within(f"the memory for {name}", larger, MOST_MEMORY) and is_linear


if __name__ == "__main__":
    titles = "Samples", "CPU s", "Tenfold", "Time ratio", "MB", "Tenfold", "Memory ratio"
    results, are_met = MarkdownTable(*titles), []
    for chosen in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            are_met.append(measure(chosen, Path(scratch), results))
    sys.exit(not all(are_met))
