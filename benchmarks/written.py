"""What the files that Legato writes cost: the time to write them, and to run them on onnxruntime.

    python benchmarks/written.py legalize|grad [MODEL[,BATCH[,LENGTH]] ...] [--rounds N]

`legalize` times the command against a script that loads the model, infers shapes and saves it with
onnx, each as a whole process, and then the result against the original. `grad` times the graph of
the forward and backward pass against the forward graph.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from catalog import model_file, onnxruntime_session, workload
from reporting import MarkdownTable, time_cells
from timing import ROUNDS, compare, python

import legato

BASELINE = """import sys, onnx
onnx.save(onnx.shape_inference.infer_shapes(onnx.load(sys.argv[1])), sys.argv[2])"""


def write(out: Path, *arguments: object) -> None:
    """Run Python to write a new file, whose path is its last argument."""
    for stale in out.parent.glob(f"{out.name}*"):
        stale.unlink()
    python(*arguments, out)


def legalize(specs: Sequence[str], rounds: int) -> None:
    table = MarkdownTable(
        "Model", "Legalize s", "Script s", "Ratio", "Legalized ms", "Original ms", "Ratio"
    )
    for label, name, feeds in map(workload, specs):
        with tempfile.TemporaryDirectory() as folder:
            source, legal = model_file(name), Path(folder, "legal.onnx")
            ours = partial(write, legal, "-m", "legato", "legalize", source, "-o")
            theirs = partial(write, Path(folder, "copy.onnx"), "-c", BASELINE, source)
            writing = compare(ours, theirs, rounds)
            runs = (partial(onnxruntime_session(file).run, None, feeds) for file in (legal, source))
            table.add(label, *time_cells(writing, 1), *time_cells(compare(*runs, rounds)))


def grad(specs: Sequence[str], rounds: int) -> None:
    table = MarkdownTable("Model", "Forward and backward ms", "Forward ms", "Ratio")
    for label, name, feeds in map(workload, specs):
        forward = onnxruntime_session(model_file(name))
        written = legato.load(model_file(name)).grad(target="onnxruntime").to_onnx()
        backward = onnxruntime_session(written.SerializeToString())
        y = forward.run(None, feeds)[0]
        seed = np.random.default_rng(0).standard_normal(y.shape, y.dtype)
        seeded = feeds | {f"{forward.get_outputs()[0].name}_grad": seed}
        runs = partial(backward.run, None, seeded), partial(forward.run, None, feeds)
        table.add(label, *time_cells(compare(*runs, rounds)))


STAGES = {
    "legalize": (legalize, "resnet50 mobilenet minilm minilm-int8"),
    "grad": (grad, "resnet50,8 minilm,16,128 vit,4"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("specs", nargs="*", metavar="MODEL[,BATCH[,LENGTH]]")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    report, workloads = STAGES[options.stage]
    report(options.specs or workloads.split(), options.rounds)
