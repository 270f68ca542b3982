"""Requests as they really come, beside onnxruntime: no timed size was met in the warm-up.

    python benchmarks/serving.py [MODEL ...]

Each engine has a process of its own, and has done the job once before, so that its files on disk
are there. The first result is timed from the start of that process.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from catalog import inputs, legato_session, model_file, onnxruntime_session
from reporting import MarkdownTable, Ratio
from timing import SideProcess, require_alike, settled, timed

ENGINES = legato_session, onnxruntime_session
ROUNDS, WARM_SIZES, NEW_TOKENS = 4, 12, 30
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
    takes_positions = any(x.name == "position_ids" for x in session.get_inputs())
    cache = [np.zeros((1, x.shape[1], 0, 64), np.float32) for x in slots]
    for length in range(prompt, prompt + NEW_TOKENS + 1):
        feeds = {x.name: array for x, array in zip(slots, cache)}
        feeds["input_ids"] = tokens[:, seen:length]
        feeds["attention_mask"] = np.ones((1, length), np.int64)
        if takes_positions:
            feeds["position_ids"] = np.arange(seen, length)[None]
        logits, *cache = session.run(None, feeds)
        seen = length
        yield logits[:, -1]


class Traffic(NamedTuple):
    description: str
    request: Callable[[Any, str, int], Results]
    sizes: range
    count: int  # of requests in a round

    def round(self, number: int) -> list[int]:
        """Round 0 is the warm-up, which spans the range."""
        warm = np.geomspace(self.sizes[0], self.sizes[-1], WARM_SIZES).round().astype(int).tolist()
        others = np.random.default_rng(0).permutation([n for n in self.sizes if n not in warm])
        return others[(number - 1) * self.count :][: self.count].tolist() if number else warm


JOBS = {
    "minilm": Traffic("1 to 3 sentences of 4 to 255 tokens", encode, range(4, 256), 20),
    "piper": Traffic("speech for 10 to 119 phonemes", speak, range(10, 120), 3),
    "smollm": Traffic("a prompt, then 30 tokens with a cache", generate, range(4, 160), 1),
    "lstm": Traffic("1 or 8 series of 20 to 399 steps", recur, range(20, 400), 20),
    "minilm-int8": Traffic("as minilm", encode, range(4, 256), 20),
    "resnet50-int8": Traffic("one picture", classify, range(1, 100), 20),
    "smollm-int4": Traffic("as smollm", generate, range(4, 160), 1),
    "t5-encoder": Traffic("as minilm", encode, range(4, 256), 20),
    "gpt2-cached": Traffic("as smollm", generate, range(4, 160), 1),
    "mobilenet-int8": Traffic("one picture", classify, range(1, 100), 20),
}


def server(engine: Callable[..., Any], name: str) -> Callable[[Sequence[int]], float]:
    """Compute a first result. What it returns serves requests, and gives their mean magnitude."""
    job = JOBS[name]
    request = partial(job.request, engine(model_file(name)), name)
    next(request(job.sizes[0]))
    return lambda sizes: np.mean([np.abs(y).mean() for size in sizes for y in request(size)])


def ratios(name: str) -> list[Ratio]:
    """Of the timed rounds, the first result, the whole job, and the peak memory."""
    rounds = [JOBS[name].round(number) for number in range(ROUNDS + 1)]
    for engine in ENGINES:
        with SideProcess(server, engine, name) as rehearsal:
            rehearsal.call(timed, rounds[0])

    with ExitStack() as stack:

        def start(engine: Callable[..., Any]) -> SideProcess:
            side = stack.enter_context(SideProcess(server, engine, name))
            side.wait()
            return side

        first, sides = zip(*(settled(timed, start, engine) for engine in ENGINES))
        served = [[settled(side.call, timed, sizes) for side in sides] for sizes in rounds]
        memory = [side.peak_megabytes() for side in sides]

    seconds, magnitudes = np.moveaxis(served, -1, 0)  # each by round and side
    require_alike(*magnitudes.T, tolerance=0.05)
    figures = seconds[1:].sum(0), first, first + seconds.sum(0), memory
    return [Ratio(ours / theirs) for ours, theirs in figures]


if __name__ == "__main__":
    table = MarkdownTable("Model", "Job", "Steady", "First result", "Whole job", "Memory", labels=2)
    for name in sys.argv[1:] or JOBS:
        table.add(name, JOBS[name].description, *ratios(name))
    table.add_means()
