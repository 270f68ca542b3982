"""Requests as they really come, beside onnxruntime: no timed size was met in the warm-up.

    python benchmarks/serving.py [MODEL ...]

Each engine has a process of its own, and has done the job once before, so that its files on disk
are there. The first result is timed from the start of that process.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from catalog import MODELS, THREADS, inputs
from speed import PAUSE, peak_megabytes

ENGINES, ROUNDS, WARM_SIZES, NEW_TOKENS = ("legato", "onnxruntime"), 4, 12, 30
Results = Iterator[np.ndarray]


def encode(session: Any, name: str, length: int) -> Results:
    yield session.run(None, inputs(name, 1 + length % 3, length))[0]


def speak(session: Any, name: str, length: int) -> Results:
    feeds = inputs(name) | {"input_lengths": np.array([length])}
    yield session.run(None, feeds | {"input": np.resize(feeds["input"], (1, length))})[0]


def recur(session: Any, name: str, length: int) -> Results:
    yield session.run(None, inputs(name, 8 if length % 2 else 1, length))[0]


def classify(session: Any, name: str, _: int) -> Results:
    yield session.run(None, inputs(name, 1))[0]


def generate(session: Any, name: str, prompt: int) -> Results:
    """Both engines are fed the same tokens, whatever they predict."""
    tokens, seen = inputs(name)["input_ids"], 0
    slots = [x for x in session.get_inputs() if x.name.startswith("past")]
    cache = [np.zeros((1, x.shape[1], 0, 64), np.float32) for x in slots]
    for length in range(prompt, prompt + NEW_TOKENS + 1):
        feeds = {x.name: array for x, array in zip(slots, cache)}
        feeds["input_ids"] = tokens[:, seen:length]
        feeds["attention_mask"] = np.ones((1, length), np.int64)
        logits, *cache = session.run(None, feeds)
        seen = length
        yield logits[:, -1]


class Job(NamedTuple):
    request: Callable[[Any, str, int], Results]
    sizes: range
    count: int  # of requests in a round

    def round(self, number: int) -> list[int]:
        """Round 0 is the warm-up, which spans the range."""
        warm = np.geomspace(self.sizes[0], self.sizes[-1], WARM_SIZES).round().astype(int).tolist()
        others = np.random.default_rng(0).permutation([n for n in self.sizes if n not in warm])
        return others[(number - 1) * self.count :][: self.count].tolist() if number else warm


JOBS = {
    "minilm": Job(encode, range(4, 256), 20),
    "piper": Job(speak, range(10, 120), 3),
    "smollm": Job(generate, range(4, 160), 1),
    "lstm": Job(recur, range(20, 400), 20),
    "minilm-int8": Job(encode, range(4, 256), 20),
    "resnet50-int8": Job(classify, range(1, 100), 20),
    "smollm-int4": Job(generate, range(4, 160), 1),
}


def new_session(engine: str, name: str) -> Any:
    if engine == "legato":
        import legato

        return legato.Session(MODELS / name / "model.onnx", THREADS)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(MODELS / name / "model.onnx", options)


def work(pipe: Connection, engine: str, name: str) -> None:
    session, job = new_session(engine, name), JOBS[name]
    next(job.request(session, name, job.sizes[0]))
    pipe.send("ready")
    for sizes in iter(pipe.recv, None):
        start = time.perf_counter()
        norms = [np.abs(y).mean() for size in sizes for y in job.request(session, name, size)]
        pipe.send((time.perf_counter() - start, np.mean(norms)))
    pipe.send(peak_megabytes())


class Worker:
    def __init__(self, engine: str, name: str) -> None:
        start, context = time.perf_counter(), multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=work, args=(theirs, engine, name), daemon=True).start()
        theirs.close()
        self.pipe.recv()
        self.first = time.perf_counter() - start

    def ask(self, sizes: Sequence[int] | None) -> Any:
        time.sleep(PAUSE)
        self.pipe.send(sizes)
        return self.pipe.recv()


def ratios(name: str) -> list[float]:
    """Of the timed rounds, the first result, the whole job, and the peak memory."""
    job = JOBS[name]
    for worker in (Worker(engine, name) for engine in ENGINES):
        worker.ask(job.round(0))
        worker.ask(None)
    workers = [Worker(engine, name) for engine in ENGINES]
    rounds = np.array([[x.ask(job.round(number)) for x in workers] for number in range(ROUNDS + 1)])
    seconds, norms = rounds[..., 0], rounds[..., 1]
    if not np.allclose(*norms.T, rtol=0.05, atol=0):
        raise SystemExit(f"{name}: the engines disagree; their results' sizes are {norms}")
    first, memory = np.array([x.first for x in workers]), [x.ask(None) for x in workers]
    figures = seconds[1:].sum(0), first, first + seconds.sum(0), memory
    return [ours / theirs for ours, theirs in figures]


def report(names: Sequence[str]) -> None:
    print("\n| Job | Steady | First result | Whole job | Memory |\n|---|" + "---:|" * 4)
    rows = []
    for name in names:
        rows.append(ratios(name))
        print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in rows[-1]), "|", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows))
    print("| Geometric mean |", " | ".join(means), "|")


if __name__ == "__main__":
    report(sys.argv[1:] or list(JOBS))
