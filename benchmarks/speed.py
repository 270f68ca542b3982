"""Whole models beside onnxruntime and PyTorch: two threads, a process for each engine.

    python benchmarks/speed.py infer|train|mixed|threads [MODEL,BATCH[,LENGTH] ...]

`infer` is against onnxruntime with all its optimizations. `train` is the forward and backward pass
for every weight, against eager PyTorch. `mixed` is that in bfloat16, against PyTorch's autocast.
`threads` is two threads against one. Rounds alternate.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from catalog import MODELS, THREADS, inputs

Step = Callable[[], Sequence[np.ndarray]]
Feeds = dict[str, np.ndarray]

WORK = {
    "infer": [
        "resnet50,1", "resnet50,8", "minilm,1,128", "minilm,16,128", "vit,1", "distilgpt2,1,128",
        "piper", "mobilenet,1", "mobilenet,8", "convnext,1", "minilm,3,77", "distilgpt2,1,1000",
    ],
    "train": [
        "resnet50,8", "minilm,16,128", "vit,4", "distilgpt2,4,128", "segmenter,32", "mobilenet,7",
        "convnext,3", "minilm,3,500",
    ],
    "mixed": ["resnet50,8", "minilm,16,128", "vit,4", "distilgpt2,4,128"],
    "threads": ["resnet50,8"],
}  # fmt: skip
ROUNDS, ROUND_SECONDS = 5, 0.5
PAUSE = 0.3  # lets the other engine's threads stop spinning


def onnxruntime_inference(name: str, feeds: Feeds) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(MODELS / name / "model.onnx", options)
    return lambda: session.run(None, feeds)


def legato_inference(name: str, feeds: Feeds, threads: int = THREADS) -> Step:
    import legato

    session = legato.Session(MODELS / name / "model.onnx", threads)
    return lambda: session.run(None, feeds)


def legato_on_one_thread(name: str, feeds: Feeds) -> Step:
    return legato_inference(name, feeds, threads=1)


def pytorch_training(name: str, feeds: Feeds, autocast: bool = False) -> Step:
    import models
    import torch

    torch.set_num_threads(THREADS)
    module = models.example(name)[0]
    tensors = {key: torch.from_numpy(array) for key, array in feeds.items()}

    def step() -> list[np.ndarray]:
        module.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            y = module(**tensors)
        (y if isinstance(y, torch.Tensor) else y[0]).float().square().mean().backward()
        return [p.grad.numpy() for p in module.parameters() if p.grad is not None]

    return step


def legato_training(name: str, feeds: Feeds, precision: str = "float32") -> Step:
    """The weights are fed, as in training, so that nothing is folded or packed ahead of a step."""
    import onnx

    import legato

    model = onnx.load(MODELS / name / "model.onnx")
    y = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("Mul", [y, y], ["squared"]))
    model = legato.load(model).grad(of=["squared"], loss="mean", precision=precision).to_onnx()
    wanted = [output.name for output in model.graph.output if output.name.endswith("_grad")]
    for weight in [w for w in model.graph.initializer if f"{w.name}_grad" in wanted]:
        feeds[weight.name] = onnx.numpy_helper.to_array(weight)
        declared = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        model.graph.input.append(declared)
        model.graph.initializer.remove(weight)
    session = legato.Session(model, THREADS)
    return lambda: session.run(wanted, feeds)


ENGINES = {
    "infer": (legato_inference, onnxruntime_inference),
    "train": (legato_training, pytorch_training),
    "mixed": (
        partial(legato_training, precision="bfloat16"),
        partial(pytorch_training, autocast=True),
    ),
    "threads": (legato_inference, legato_on_one_thread),
}


class Comparison(NamedTuple):
    work: str
    seconds: tuple[float, float]  # Legato's and the peer's
    ratio: float
    megabytes: tuple[float, float]  # the peak resident memory of each process

    @property
    def label(self) -> str:
        return self.work.replace(",", " ", 1).replace(",", "×")

    def __str__(self) -> str:
        (ours, theirs), (our_memory, their_memory) = self.seconds, self.megabytes
        times = f"{ours * 1e3:.1f} | {theirs * 1e3:.1f} | {self.ratio:.2f}"
        memory = f"{our_memory:.0f} | {their_memory:.0f} | {our_memory / their_memory:.2f}"
        return f"| {self.label} | {times} | {memory} |"


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def serve(pipe: Connection, engine: Callable[[str, Feeds], Step], work: str) -> None:
    name, *sizes = work.split(",")
    step = engine(name, inputs(name, *map(int, sizes)))
    pipe.send(np.linalg.norm([np.linalg.norm(array.ravel()) for array in step()]))
    while pipe.recv():
        marks = [time.perf_counter()]
        while len(marks) < 3 or marks[-1] - marks[0] < ROUND_SECONDS:
            step()
            marks.append(time.perf_counter())
        pipe.send(np.diff(marks).min())
    pipe.send(peak_megabytes())


def compare(stage: str, work: str) -> Comparison:
    context, pipes, norms = multiprocessing.get_context("spawn"), [], []
    for engine in ENGINES[stage]:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, engine, work), daemon=True).start()
        theirs.close()
        norms.append(ours.recv())
        pipes.append(ours)
    if not np.isclose(*norms, rtol=0.1 if stage == "mixed" else 0.01, atol=0):
        raise SystemExit(f"{work}: the engines disagree; their results' norms are {norms}")

    def ask(pipe: Connection, again: bool) -> float:
        time.sleep(PAUSE)
        pipe.send(again)
        return pipe.recv()

    rounds = [[ask(pipe, True) for pipe in pipes] for _ in range(ROUNDS)]
    seconds = tuple(map(statistics.median, zip(*rounds)))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    return Comparison(work, seconds, ratio, tuple(ask(pipe, False) for pipe in pipes))


def report(stage: str, works: Sequence[str] = ()) -> list[Comparison]:
    print(f"\n| {stage} | Legato ms | Peer ms | Ratio | Legato MB | Peer MB | Ratio |")
    print("|---|" + "---:|" * 6)
    rows = []
    for work in works or WORK[stage]:
        rows.append(compare(stage, work))
        print(rows[-1], flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(row.ratio for row in rows):.2f}")
    return rows


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in WORK:
        raise SystemExit(__doc__)
    report(sys.argv[1], sys.argv[2:])
