"""Whole fine-tuning jobs for `finetune.py`, in Legato and in PyTorch, each in a process of its own.

The texts are paragraphs of Python's language reference, which comes with Python. Both sides read
the same CSV file, take the same batches, pad each to its longest text, and have no dropout. The
clock runs from after the imports to the end of the epoch, so it counts loading the model, reading
and tokenizing, and for Legato planning and merging too. Kernels come from the cache.
"""

import csv
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from catalog import MODELS, THREADS

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH, RANK = 256, 8


class Size(NamedTuple):
    texts: int
    batch: int
    rate: float


CLASSIFIER, LORA = Size(512, 16, 5e-5), Size(128, 8, 1e-3)
Job = Callable[[], list[float]]  # it returns each step's loss


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    losses: list[float]


def run(title: str, prepare: Callable[..., Job], *arguments: str) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost = pool.submit(_measure, prepare, *arguments).result()
    losses = f"loss {cost.losses[0]:.3f} to {cost.losses[-1]:.3f} in {len(cost.losses)} steps"
    print(f"{title}: {cost.seconds:.1f} s, {cost.megabytes:,.0f} MB, {losses}", flush=True)
    return cost


def _measure(prepare: Callable[..., Job], *arguments: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(Path(folder, "texts.csv"), *arguments)
        start = time.perf_counter()
        losses = job()
        seconds = time.perf_counter() - start
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return Cost(seconds, int(peak) / 1024, losses)


def _write_table(table: Path, count: int) -> None:
    """Each paragraph of five words or more, labelled with its topic."""
    paragraphs = ((part.split(), topic) for topic in topics for part in topics[topic].split("\n\n"))
    labelled = {" ".join(words): topic for words, topic in paragraphs if len(words) >= 5}
    rows = random.Random(0).sample(sorted(labelled.items()), count)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def _legato(table: Path, name: str, size: Size, **flags: Any) -> Job:
    import tokenizers  # noqa: F401

    from legato import train

    _write_table(table, size.texts)
    flags |= {"batch_size": size.batch, "lr": size.rate, "shuffle": False, "threads": THREADS}
    return lambda: train(MODELS / name / "model.onnx", table, **flags)[1].losses


def legato_classifier(table: Path) -> Job:
    from huggingface_hub import hf_hub_download

    tokenizer = hf_hub_download(MINILM, "tokenizer.json")
    return _legato(table, "minilm", CLASSIFIER, head="classify", tokenizer=tokenizer)


def legato_lora(table: Path, name: str) -> Job:
    return _legato(table, name, LORA, loss="next-token", lora=RANK)


def _downloaded(name: str) -> str:
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    paths = [hf_hub_download(name, file) for file in files]
    return str(Path(paths[0]).parent)


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _batches(rows: list[dict[str, str]], tokenizer: Any, size: Size) -> Iterator[tuple[Any, Any]]:
    settings = {"padding": True, "truncation": True, "max_length": MAX_LENGTH}
    for start in range(0, len(rows), size.batch):
        batch = rows[start : start + size.batch]
        yield batch, tokenizer([row["text"] for row in batch], return_tensors="pt", **settings)


def _descend(optimizer: Any, loss: Any) -> float:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def pytorch_classifier(table: Path) -> Job:
    import torch
    from transformers import AutoTokenizer, BertModel

    torch.set_num_threads(THREADS)
    _write_table(table, CLASSIFIER.texts)
    folder = _downloaded(MINILM)

    def job() -> list[float]:
        net = BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
        rows, losses = _rows(table), []
        classes = sorted({row["label"] for row in rows})
        head = torch.nn.Linear(net.config.hidden_size, len(classes))
        optimizer = torch.optim.AdamW([*net.parameters(), *head.parameters()], CLASSIFIER.rate)
        for batch, inputs in _batches(rows, AutoTokenizer.from_pretrained(folder), CLASSIFIER):
            mask = inputs["attention_mask"][..., None]
            logits = head((net(**inputs)[0] * mask).sum(1) / mask.sum(1))
            labels = torch.tensor([classes.index(row["label"]) for row in batch])
            losses.append(_descend(optimizer, torch.nn.functional.cross_entropy(logits, labels)))
        return losses

    return job


def pytorch_lora(table: Path) -> Job:
    import peft
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    torch.set_num_threads(THREADS)
    _write_table(table, LORA.texts)
    folder = _downloaded(SMOLLM)

    def job() -> list[float]:
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
        net = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        net, losses = peft.get_peft_model(net, config).eval(), []
        optimizer = torch.optim.AdamW([w for w in net.parameters() if w.requires_grad], LORA.rate)
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
        for _, inputs in _batches(_rows(table), tokenizer, LORA):
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            losses.append(_descend(optimizer, net(**inputs, labels=labels, use_cache=False).loss))
        return losses

    return job
