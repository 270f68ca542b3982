"""Fine-tuning jobs for `finetune.py`, in Legato and in PyTorch.

The texts are paragraphs of Python's language reference, which comes with Python. Both sides read
the same CSV file, take the same batches, pad each to its longest text, and have no dropout. The
clock runs from after the imports to the end of the epoch, so it counts loading the model, reading
and tokenizing, and for Legato planning and merging too.
"""

import csv
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from catalog import MINILM, SMOLLM, THREADS, model_file
from timing import SideProcess, timed

MAX_LENGTH, RANK = 256, 8


class JobSize(NamedTuple):
    texts: int
    batch: int
    rate: float


CLASSIFIER, LORA = JobSize(512, 16, 5e-5), JobSize(128, 8, 1e-3)
OnStep = Callable[[float], None]  # it is given each step's loss
Tuning = Callable[[OnStep], object]


class JobCost(NamedTuple):
    first_step: float  # the seconds until it is over
    seconds: float
    megabytes: float
    last_loss: float


def run(prepare: Callable[[Path, JobSize], Tuning], size: JobSize) -> JobCost:
    """Do a job in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        _write_table(table := Path(folder, "texts.csv"), size.texts)
        with SideProcess(prepare, table, size) as side:
            first_step, seconds, last_loss = side.call(_watched)
            return JobCost(first_step, seconds, side.peak_megabytes(), last_loss)


def _watched(job: Tuning) -> tuple[float, float, float]:
    steps, start = [], time.perf_counter()
    seconds, _ = timed(job, lambda loss: steps.append((time.perf_counter() - start, loss)))
    return steps[0][0], seconds, steps[-1][1]


def observer(on_step: OnStep) -> Any:
    from legato.training.loop import Observer

    class StepObserver(Observer):
        def step(self, done: int, steps: int, samples: int, loss: float) -> None:
            on_step(loss)

    return StepObserver()


def _write_table(table: Path, count: int) -> None:
    """Each paragraph of five words or more, labelled with its topic."""
    paragraphs = ((part.split(), topic) for topic in topics for part in topics[topic].split("\n\n"))
    labelled = {" ".join(words): topic for words, topic in paragraphs if len(words) >= 5}
    rows = random.Random(0).sample(sorted(labelled.items()), count)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def _legato(name: str, table: Path, size: JobSize, **flags: Any) -> Tuning:
    import tokenizers  # noqa: F401

    from legato import train

    flags |= {"batch_size": size.batch, "lr": size.rate, "shuffle": False, "threads": THREADS}
    return lambda on_step: train(model_file(name), table, observer=observer(on_step), **flags)


def legato_classifier(table: Path, size: JobSize) -> Tuning:
    from huggingface_hub import hf_hub_download

    tokenizer = hf_hub_download(MINILM, "tokenizer.json")
    return _legato(
        "minilm", table, size, head="classify", tokenizer=tokenizer, max_length=MAX_LENGTH
    )


def legato_lora(name: str, table: Path, size: JobSize) -> Tuning:
    return _legato(name, table, size, loss="next-token", lora=RANK)


def _downloaded(name: str) -> str:
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    paths = [hf_hub_download(name, file) for file in files]
    return str(Path(paths[0]).parent)


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _batches(
    rows: list[dict[str, str]], tokenizer: Any, size: JobSize
) -> Iterator[tuple[Any, Any]]:
    settings = {"padding": True, "truncation": True, "max_length": MAX_LENGTH}
    for start in range(0, len(rows), size.batch):
        batch = rows[start : start + size.batch]
        yield batch, tokenizer([row["text"] for row in batch], return_tensors="pt", **settings)


def descend(optimizer: Any, loss: Any) -> float:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def pytorch_classifier(table: Path, size: JobSize) -> Tuning:
    import torch
    from transformers import AutoTokenizer, BertModel

    torch.set_num_threads(THREADS)
    folder = _downloaded(MINILM)

    def job(on_step: OnStep) -> None:
        net = BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
        rows = _rows(table)
        classes = sorted({row["label"] for row in rows})
        head = torch.nn.Linear(net.config.hidden_size, len(classes))
        optimizer = torch.optim.AdamW([*net.parameters(), *head.parameters()], size.rate)
        for batch, inputs in _batches(rows, AutoTokenizer.from_pretrained(folder), size):
            mask = inputs["attention_mask"][..., None]
            logits = head((net(**inputs)[0] * mask).sum(1) / mask.sum(1))
            labels = torch.tensor([classes.index(row["label"]) for row in batch])
            on_step(descend(optimizer, torch.nn.functional.cross_entropy(logits, labels)))

    return job


def pytorch_lora(table: Path, size: JobSize) -> Tuning:
    import peft
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    torch.set_num_threads(THREADS)
    folder = _downloaded(SMOLLM)

    def job(on_step: OnStep) -> None:
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
        net = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        net = peft.get_peft_model(net, config).eval()
        optimizer = torch.optim.AdamW([w for w in net.parameters() if w.requires_grad], size.rate)
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
        for _, inputs in _batches(_rows(table), tokenizer, size):
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            on_step(descend(optimizer, net(**inputs, labels=labels, use_cache=False).loss))

    return job
