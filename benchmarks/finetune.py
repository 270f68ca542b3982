"""Fine-tune beside PyTorch, by the step and by the job, and watch memory as the data grows.

    python benchmarks/finetune.py [speed] [classifier] [lora] [memory]

All but `memory` need the `bench` and `text` extras, and the models of `models.py`. Memory is
measured on Linux only. The exit status is 1 if a figure is over its limit.
"""

import multiprocessing
import re
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import jobs
import numpy as np
from catalog import MODELS, THREADS

import legato
from legato.training.loop import Observer

DIGITS = Path(__file__).parents[1] / "samples" / "digits"
STEPS, BATCH, LENGTH, RATE = 20, 16, 128, 1e-4
PAUSE = 0.3  # lets the other process's threads stop spinning
SPAWN = multiprocessing.get_context("spawn")


def sentences() -> dict[str, np.ndarray]:
    rng, shape = np.random.default_rng(0), (STEPS * BATCH, LENGTH)
    lengths = rng.integers(LENGTH // 2, LENGTH + 1, (STEPS * BATCH, 1))
    return {
        "input_ids": rng.integers(1000, 20000, shape),
        "attention_mask": (np.arange(LENGTH) < lengths).astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
        "labels": 0.1 * rng.standard_normal((*shape, 384), np.float32),
    }


def serve_pytorch(pipe: Connection) -> None:
    """Take a step whenever asked, and answer with its loss and its time."""
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    net = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    optimizer = torch.optim.AdamW(net.parameters(), RATE)
    data = {name: torch.from_numpy(array).split(BATCH) for name, array in sentences().items()}
    pipe.send("ready")
    for _ in range(STEPS):
        step, start = pipe.recv(), time.perf_counter()
        batch = {name: batches[step] for name, batches in data.items()}
        labels = batch.pop("labels")
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(net(**batch)[0], labels)
        loss.backward()
        optimizer.step()
        pipe.send((loss.item(), time.perf_counter() - start))


class TakingTurns(Observer):
    """After each of Legato's steps, PyTorch takes the same one."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.start = pipe, time.perf_counter()
        self.rows: list[tuple[float, ...]] = []  # our loss and time, then theirs

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        seconds = time.perf_counter() - self.start
        time.sleep(PAUSE)
        self.pipe.send(done - 1)
        self.rows.append((loss, seconds, *self.pipe.recv()))
        time.sleep(PAUSE)
        self.start = time.perf_counter()


def speed() -> bool:
    ours, theirs = SPAWN.Pipe()
    SPAWN.Process(target=serve_pytorch, args=(theirs,), daemon=True).start()
    theirs.close()
    ours.recv()
    turns = TakingTurns(ours)
    legato.train(
        MODELS / "minilm" / "model.onnx", sentences(), loss="mse", lr=RATE, batch_size=BATCH,
        training=False, shuffle=False, threads=THREADS, observer=turns,
    )  # fmt: skip
    loss, seconds, their_loss, their_seconds = np.array(turns.rows).T
    gap = np.abs(loss / their_loss - 1).max()
    ratio = statistics.median(seconds[1:] / their_seconds[1:])
    print(f"minilm {BATCH}x{LENGTH}, {STEPS} steps of AdamW: loss {loss[0]:.4f} to {loss[-1]:.4f}")
    print(f"  the curve is within {gap:.4%} of PyTorch's (limit 1%)")
    print(f"  a step takes {np.median(seconds[1:]) * 1e3:.0f} ms, ", end="")
    print(f"PyTorch's {np.median(their_seconds[1:]) * 1e3:.0f} ms: ratio {ratio:.2f} (limit 0.8)")
    print(f"  loading, planning and the first step take {seconds[0]:.1f} s")
    return gap <= 0.01 and ratio <= 0.8


def classifier() -> bool:
    ours = jobs.run("minilm, a new head", jobs.legato_classifier)
    theirs = jobs.run("the same in PyTorch", jobs.pytorch_classifier)
    return within("time, of PyTorch's", ours.seconds / theirs.seconds, 0.6)


def lora() -> bool:
    ours = jobs.run("LoRA on smollm", jobs.legato_lora, "smollm")
    theirs = jobs.run("the same in PyTorch with peft", jobs.pytorch_lora)
    narrow = jobs.run("LoRA on smollm-int4", jobs.legato_lora, "smollm-int4")
    results = [
        within("time, of PyTorch's", ours.seconds / theirs.seconds, 0.7),
        within("peak memory, of PyTorch's", ours.megabytes / theirs.megabytes, 0.7),
        within("smollm-int4's time, of smollm's", narrow.seconds / ours.seconds, 1.3),
    ]
    return all(results)


def within(what: str, ratio: float, limit: float) -> bool:
    print(f"  {what}: {ratio:.2f} (limit {limit})")
    return ratio <= limit


def peak_megabytes(folder: str) -> float:
    """The most anonymous memory, so without mapped pages, seen during an epoch."""
    over, peak = threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not over.wait(0.005):
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))

    threading.Thread(target=watch, daemon=True).start()
    legato.train(DIGITS / "model.onnx", folder, batch_size=250, threads=THREADS)
    over.set()
    return peak / 1024


def memory() -> bool:
    digits, peaks = np.load(DIGITS / "train.npz"), []
    for count in (250, 50_000, 500_000):  # the first run fills the cache of compiled kernels
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, SPAWN) as pool:
            image = np.resize(digits["image"].astype(np.float32), (count, 1, 8, 8))
            np.save(f"{folder}/image.npy", image)
            np.save(f"{folder}/labels.npy", np.resize(digits["labels"], count))
            peaks.append((image.nbytes / 2**20, pool.submit(peak_megabytes, folder).result()))
    lines = (f"{peak:.0f} MB for {size:.0f} MB of data" for size, peak in peaks[1:])
    print(f"peak memory: {', '.join(lines)} (limit 5% more)")
    return peaks[2][1] <= 1.05 * peaks[1][1]


if __name__ == "__main__":
    parts = {"speed": speed, "classifier": classifier, "lora": lora, "memory": memory}
    held = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(0 if all(held) else 1)
