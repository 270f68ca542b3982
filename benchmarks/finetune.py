"""Fine-tune beside PyTorch, by the step and by the job, and watch memory as the data grows.

    python benchmarks/finetune.py [speed] [classifier] [lora] [memory] [bfloat16] [--short]

All but `memory` need the `bench` and `text` extras, and the models of `models.py`. `memory` runs on
Linux only. The exit status is 1 if a figure is over its limit. With `--short`, the jobs have half
of their texts, smollm-int4 is left out, and no limit applies.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial

import jobs
import numpy as np
from catalog import DIGITS, MINILM, THREADS, Feeds, model_file
from jobs import JobCost, JobSize
from reporting import MarkdownTable, Ratio, time_cells, within
from timing import SideProcess, in_new_process, medians, settled, status_megabytes, timed

import legato

STEPS, BATCH, LENGTH, RATE = 20, 16, 128, 1e-4
Limits = dict[str, tuple[float, float]]  # by what it measures, a figure and its limit


def sentences() -> Feeds:
    rng, shape = np.random.default_rng(0), (STEPS * BATCH, LENGTH)
    lengths = rng.integers(LENGTH // 2, LENGTH + 1, (STEPS * BATCH, 1))
    return {
        "input_ids": rng.integers(1000, 20000, shape),
        "attention_mask": (np.arange(LENGTH) < lengths).astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
        "labels": 0.1 * rng.standard_normal((*shape, 384), np.float32),
    }


def legato_steps(**flags: object) -> list[float]:
    """Train minilm on the sentences, and give each step's loss."""
    _, history = legato.train(
        model_file("minilm"), sentences(), loss="mse", lr=RATE, batch_size=BATCH, training=False,
        shuffle=False, threads=THREADS, **flags,
    )  # fmt: skip
    return history.losses


def pytorch_steps() -> Callable[[int], float]:
    """A function that takes the same step of that number, and gives its loss."""
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    net = transformers.BertModel.from_pretrained(MINILM).eval()
    optimizer = torch.optim.AdamW(net.parameters(), RATE)
    data = {name: torch.from_numpy(array).split(BATCH) for name, array in sentences().items()}

    def step(number: int) -> float:
        batch = {name: batches[number] for name, batches in data.items()}
        labels = batch.pop("labels")
        return jobs.descend(optimizer, torch.nn.functional.mse_loss(net(**batch)[0], labels))

    return step


def largest_gap(losses: list[float], reference: list[float]) -> float:
    return np.abs(np.divide(losses, reference) - 1).max()


def speed() -> Limits:
    """Whole AdamW steps. After each of Legato's, PyTorch takes the same one."""
    rounds, their_losses = [], []

    def take_turn(_: float) -> None:
        nonlocal start
        ours = time.perf_counter() - start
        theirs, loss = settled(pytorch.call, timed, len(rounds))
        rounds.append((ours, theirs))
        their_losses.append(loss)
        start = settled(time.perf_counter)

    with SideProcess(pytorch_steps) as pytorch:
        pytorch.wait()
        start = time.perf_counter()
        losses = legato_steps(observer=jobs.observer(take_turn))
    times, gap = medians(rounds[1:]), largest_gap(losses, their_losses)
    table = MarkdownTable("AdamW steps", "Legato ms", "PyTorch ms", "Ratio", "Largest gap in loss")
    table.add(f"minilm {BATCH}×{LENGTH}", *time_cells(times), f"{gap:.4%}")
    return {"a step's time": (times.ratio, 0.8), "the gap in loss": (gap, 0.01)}


def bfloat16() -> Limits:
    gap = largest_gap(legato_steps(precision="bfloat16"), legato_steps())
    table = MarkdownTable("AdamW steps in bfloat16", "Largest gap to float32's loss")
    table.add(f"minilm {BATCH}×{LENGTH}", f"{gap:.2%}")
    return {}


def job_table(title: str, size: JobSize) -> MarkdownTable:
    title = f"{title}, {size.texts} texts in batches of {size.batch}"
    return MarkdownTable(title, "First step s", "Whole job s", "Peak MB", "Last loss")


def rehearsed(prepare: Callable[..., jobs.Tuning], size: JobSize) -> JobCost:
    """Legato's job, after one of a single step that leaves its kernels on disk."""
    jobs.run(prepare, size._replace(texts=size.batch))
    return jobs.run(prepare, size)


def add_sides(table: MarkdownTable, ours: JobCost, theirs: JobCost) -> JobCost:
    """Add a row for each side, and one of their ratios, which it returns."""
    ratios = JobCost(*(Ratio(a / b) for a, b in zip(ours, theirs)))
    for label, cost in {"Legato": ours, "PyTorch": theirs, "Ratio": ratios}.items():
        table.add(label, *cost)
    return ratios


def classifier(size: JobSize) -> Limits:
    ours, theirs = rehearsed(jobs.legato_classifier, size), jobs.run(jobs.pytorch_classifier, size)
    ratios = add_sides(job_table("minilm with a new head", size), ours, theirs)
    return {"the classifier's time": (ratios.seconds, 0.6)}


def lora(size: JobSize, with_int4: bool) -> Limits:
    ours = rehearsed(partial(jobs.legato_lora, "smollm"), size)
    theirs = jobs.run(jobs.pytorch_lora, size)
    table = job_table(f"LoRA of rank {jobs.RANK} on smollm", size)
    ratios = add_sides(table, ours, theirs)
    limits = {"LoRA's time": (ratios.seconds, 0.7), "LoRA's memory": (ratios.megabytes, 0.7)}
    if with_int4:
        narrow = rehearsed(partial(jobs.legato_lora, "smollm-int4"), size)
        table.add("Legato on smollm-int4", *narrow)
        limits["smollm-int4's time over smollm's"] = narrow.seconds / ours.seconds, 1.3
    return limits


def anonymous_peak(folder: str) -> float:
    """The most anonymous memory, so without mapped pages, seen during an epoch."""
    over, peak = threading.Event(), 0.0

    def watch() -> None:
        nonlocal peak
        while not over.wait(0.005):
            peak = max(peak, status_megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    legato.train(DIGITS / "model.onnx", folder, batch_size=250, threads=THREADS)
    over.set()
    return peak


def peak_on_digits(count: int) -> float:
    digits = np.load(DIGITS / "train.npz")
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/image.npy", np.resize(np.float32(digits["image"]), (count, 1, 8, 8)))
        np.save(f"{folder}/labels.npy", np.resize(digits["labels"], count))
        return in_new_process(anonymous_peak, folder)


def memory() -> Limits:
    peak_on_digits(250)  # which leaves the kernels on disk
    peaks = {count: peak_on_digits(count) for count in (50_000, 500_000)}
    table = MarkdownTable("An epoch on the digits sample", "Peak MB, without mapped pages")
    for count, peak in peaks.items():
        table.add(f"{count:,} pictures", peak)
    few, many = peaks.values()
    return {"the memory for ten times the data": (many / few, 1.05)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART")
    parser.add_argument("--short", action="store_true")
    options = parser.parse_args()

    def sized(size: JobSize) -> JobSize:
        return size._replace(texts=size.texts // 2) if options.short else size

    parts = {
        "speed": speed,
        "classifier": partial(classifier, sized(jobs.CLASSIFIER)),
        "lora": partial(lora, sized(jobs.LORA), with_int4=not options.short),
        "memory": memory,
        "bfloat16": bfloat16,
    }
    limits: Limits = {}
    for name in options.names or parts:
        limits |= parts[name]()
    if not options.short:
        held = [within(what, *figures) for what, figures in limits.items()]
        sys.exit(not all(held))
