"""Legato's .tflite files beside onnx2tf's: time on LiteRT, ops, and the time to convert.

    python benchmarks/litert_speed.py [MODEL,BATCH[,LENGTH] ...] --onnx2tf VENV/bin/onnx2tf

onnx2tf pins other versions of onnx and LiteRT, so it needs an environment of its own. Both files
run on this one's LiteRT, on one thread, and take pictures with their channels last. All times are
CPU times. A file counts only if it gives onnxruntime's result: if symbolic, at a second size too.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import interpreter, schema_py_generated
from catalog import Feeds, inputs, model_file, onnxruntime_session, workload
from reporting import MarkdownTable, time_cells
from timing import in_new_process, medians, python, warm_up, whole_process

WORKLOADS = ["resnet50,1", "mobilenet,1", "minilm,1,128"]
ORDERS = (1, -1, -1, 1)  # in which the files are loaded and run, which should favour neither
TOLERANCE = 1e-3  # of the largest value

Trial = tuple[Feeds, np.ndarray]


class Converted(NamedTuple):
    path: Path
    seconds: float

    def count_ops(self) -> int:
        model = schema_py_generated.Model.GetRootAs(self.path.read_bytes())
        return sum(model.Subgraphs(i).OperatorsLength() for i in range(model.SubgraphsLength()))


def by_legato(source: Path, folder: Path, feeds: Feeds, is_fixed: bool) -> Converted:
    flags = [f"--channels-last={name}" for name, x in feeds.items() if x.ndim == 4]
    if is_fixed:
        flags += [
            f"--dim={name}:{i}={n}" for name, x in feeds.items() for i, n in enumerate(x.shape)
        ]
    path = folder / "legato.tflite"
    return Converted(
        path, python("-m", "legato", "convert", source, "-o", path, *flags).cpu_seconds
    )


def by_onnx2tf(
    command: Path, source: Path, folder: Path, feeds: Feeds, is_fixed: bool
) -> Converted:
    copy = shutil.copy(source, folder / "peer.onnx")  # which it overwrites
    shapes = [f"{name}:{','.join(map(str, x.shape))}" for name, x in feeds.items()]
    flags = ["-i", copy, "-o", folder, "-n", *(["-ois", *shapes] if is_fixed else [])]
    path = f"{command.parent}{os.pathsep}{os.environ['PATH']}"  # for its onnxsim
    cost = whole_process(command, *flags, PATH=path, TQDM_DISABLE="1")
    return Converted(folder / "peer_float32.tflite", cost.cpu_seconds)


def loaded(path: Path, feeds: Feeds) -> Callable[[], np.ndarray]:
    """A call that runs a file on these inputs."""
    engine = interpreter.Interpreter(str(path), num_threads=1)
    arrays = {}
    for x in engine.get_input_details():
        array = np.asarray(feeds[x["name"]], x["dtype"])
        arrays[x["index"]] = np.moveaxis(array, 1, -1).copy() if array.ndim == 4 else array
        engine.resize_tensor_input(x["index"], arrays[x["index"]].shape)
    engine.allocate_tensors()
    output = engine.get_output_details()[0]["index"]

    def run() -> np.ndarray:
        for index, array in arrays.items():
            engine.set_tensor(index, array)
        engine.invoke()
        return engine.get_tensor(output)

    return run


def is_right(path: Path, trials: list[Trial]) -> bool:
    for feeds, expected in trials:
        got, bound = loaded(path, feeds)(), TOLERANCE * np.abs(expected).max()
        if got.shape != expected.shape or not np.allclose(got, expected, rtol=0, atol=bound):
            return False
    return True


def fault(path: Path, trials: list[Trial]) -> str | None:
    """Found in another process, which a bad file may kill."""
    try:
        return None if in_new_process(is_right, path, trials) else "wrong"
    except (RuntimeError, ValueError, BrokenProcessPool) as error:
        print(f"{path.name}: {error}", file=sys.stderr)
        return "fails"


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def turns(paths: list[Path], feeds: Feeds, rounds: int, order: int) -> list[list[float]]:
    """Each round's seconds for each file."""
    sides = [loaded(path, feeds) for path in paths[::order]]
    for side in sides:
        warm_up(side)
    return [list(map(cpu_seconds, sides))[::order] for _ in range(rounds)]


def measure(
    spec: str, is_fixed: bool, onnx2tf: Path, folder: Path, rounds: int
) -> list[str | float]:
    label, name, feeds = workload(spec)
    source, sizes = model_file(name), map(int, spec.split(",")[1:])
    ours = by_legato(source, folder, feeds, is_fixed)
    theirs = by_onnx2tf(onnx2tf, source, folder, feeds, is_fixed)
    oracle = onnxruntime_session(source)
    tried = [feeds] if is_fixed else [feeds, inputs(name, *(n + 1 for n in sizes))]
    trials = [(each, oracle.run(None, each)[0]) for each in tried]
    if found := fault(ours.path, trials):
        raise SystemExit(f"{label}: Legato's file is not right ({found})")
    found = fault(theirs.path, trials)
    paths = [ours.path] if found else [ours.path, theirs.path]
    seconds = [row for order in ORDERS for row in turns(paths, feeds, rounds, order)]
    times = (1e3 * np.median(seconds), found, "") if found else time_cells(medians(seconds))
    ops = (str(side.count_ops()) for side in (ours, theirs))
    return [label, "fixed" if is_fixed else "symbolic", *times, *ops, ours.seconds, theirs.seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--onnx2tf", type=Path, required=True, help="its command")
    parser.add_argument("--rounds", type=int, default=15, help="for each load")
    parser.add_argument("--keep", type=Path, help="a folder for the converted files")
    options = parser.parse_args()
    whole_process(options.onnx2tf, "--version")  # so that Python has compiled its modules
    columns = ["Legato ms", "onnx2tf ms", "Ratio", "Legato ops", "onnx2tf ops"]
    table = MarkdownTable("Model", "Sizes", *columns, "Legato s", "onnx2tf s", labels=2)
    with tempfile.TemporaryDirectory() as scratch:
        for spec in options.workloads:
            for is_fixed in (True, False):
                folder = Path(
                    options.keep or scratch, f"{spec}-{'fixed' if is_fixed else 'symbolic'}"
                )
                folder.mkdir(parents=True, exist_ok=True)
                table.add(*measure(spec, is_fixed, options.onnx2tf, folder, options.rounds))
