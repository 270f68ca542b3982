"""What single calls cost: new lengths in training, bfloat16's loss, a small model, and loops.

python benchmarks/steps.py [lengths] [bfloat16] [small] [growing]
"""

import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from catalog import MODELS, THREADS, inputs

import legato

MINILM = MODELS / "minilm" / "model.onnx"
DIGITS = Path(__file__).parents[1] / "samples" / "digits" / "model.onnx"
GROWING = """<ir_version: 10, opset_import: ["": 18]> g (float[k] x, int64 count) => (float[m] y) {
    y = Loop(count, "", x) <body = g (int64 i, bool go, float[n] old) => (bool go2, float[l] new) {
        go2 = Identity(go)
        mean = ReduceMean(old)
        new = Concat<axis = 0>(old, mean)
    }>
}"""


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def lengths() -> None:
    """Whole AdamW steps. Each length is run twice in a row, and only the first time is new."""
    session = legato.Session(legato.load(MINILM).grad(loss="mean", optimizer="adamw"), THREADS)

    def step(length: int) -> float:
        feeds = inputs("minilm", 8, length) | {"lr": np.array(1e-4, np.float32)}
        return seconds(lambda: session.run(None, feeds))

    planning = step(128)
    step(128)
    drawn = np.random.default_rng(0).permutation(range(16, 128))[:50].tolist()
    new, repeated = np.sum([(step(length), step(length)) for length in drawn], 0)
    print(f"Steps of minilm at 50 new lengths take {new / repeated:.2f} of their repeats' time,")
    print(f"after a first step of {planning:.1f} s.")


def bfloat16() -> None:
    random, shape = np.random.default_rng(0), (160, 64)
    ids = random.integers(1000, 20000, shape)
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    data["labels"] = 0.1 * random.standard_normal((*shape, 384), np.float32)
    flags = {"loss": "mse", "lr": 1e-4, "batch_size": 8, "threads": THREADS}
    wide, narrow = (
        np.array(legato.train(MINILM, data, precision=precision, **flags)[1].losses)
        for precision in ("float32", "bfloat16")
    )
    gap = np.abs(narrow / wide - 1).max()
    print(f"Over {len(wide)} steps, minilm's loss in bfloat16 is within {gap:.2%} of float32's.")


def beside_onnxruntime(model: bytes, feeds: dict[str, np.ndarray], calls: int) -> list[float]:
    """The quickest call of each, in microseconds."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    sessions = legato.Session(model, THREADS), onnxruntime.InferenceSession(model, options)
    timers = [
        timeit.Timer(lambda session=session: session.run(None, feeds)) for session in sessions
    ]
    rounds = [[timer.timeit(calls) for timer in timers] for _ in range(7)]
    return (np.min(rounds, 0) / calls * 1e6).tolist()


def small() -> None:
    feeds = {"image": np.ones((1, 1, 8, 8), np.float32)}
    ours, theirs = beside_onnxruntime(DIGITS.read_bytes(), feeds, 2000)
    print(f"A call on the digits sample takes {ours:.0f} µs, and {theirs:.0f} on onnxruntime.")


def growing(rounds: int = 1000) -> None:
    feeds = {"x": np.ones(20, np.float32), "count": np.array(rounds)}
    model = onnx.parser.parse_model(GROWING).SerializeToString()
    ours, theirs = (total / rounds for total in beside_onnxruntime(model, feeds, 1))
    print(f"A round of a growing Loop takes {ours:.0f} µs, and {theirs:.0f} on onnxruntime.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lengths, bfloat16, small, growing)}
    for name in sys.argv[1:] or parts:
        parts[name]()
