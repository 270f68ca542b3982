"""`eval --mistakes`: the samples that a model got wrong, as rows of a table."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from legato.autodiff.losses import IGNORED
from legato.data.dataset import Picked
from legato.data.row_files import Columns, with_results, writing_rows
from legato.data.rows import Rows
from legato.data.sheet import key_of
from legato.errors import LegatoError
from legato.predicting.answers import probabilities
from legato.training.job import Job
from legato.training.objective import Goal
from legato.training.validation import Verdicts, judge_of


@contextlib.contextmanager
def writing_mistakes(path: Path, job: Job) -> Iterator[Callable[[Picked, Verdicts], None]]:
    """A function that is to be given each batch, in the data's order."""
    goal = judge_of(job.objective.goals)
    if goal is None:
        cause = f"by {job.objective.description}, no answer is right or wrong"
        raise LegatoError(f"--mistakes: {cause}; `legato predict` writes each beside its label")
    count = 2 if goal.is_binary else goal.y.shape[-1 if goal.term.axis is None else goal.term.axis]
    names = job.classes if job.classes and len(job.classes) == count else None
    done = 0

    def add(picked: Picked, verdicts: Verdicts) -> None:
        nonlocal done
        cells = picked.data.cells(picked.samples, done)
        results = _results(goal, names, picked, verdicts)
        if isinstance(picked.data, Rows) and (table := picked.data.table) is not None:
            results["place"] = list(map(picked.data.place, picked.samples))
            if "label" in table.roles and key_of(table.roles["label"].name) == "label":
                results.pop("label", None)
        wrong = np.flatnonzero(_wrong(verdicts).any(1))
        columns = with_results(cells, results)
        add_rows({name: [column[row] for row in wrong] for name, column in columns.items()})
        done += len(picked.samples)

    with writing_rows(path) as add_rows:
        yield add


def _wrong(verdicts: Verdicts) -> np.ndarray:
    """A row for each sample, with a place for each of its labels."""
    truth, guess, _ = verdicts
    return ((truth != guess) & (truth != IGNORED)).reshape(len(truth), -1)


def _results(goal: Goal, names: list[str] | None, picked: Picked, verdicts: Verdicts) -> Columns:
    def named(numbers: np.ndarray) -> list[Any]:
        return [names[n] if names and n >= 0 else n for n in numbers.ravel().tolist()]

    truth, guess, logits = verdicts
    if goal.term.name == "contrastive":  # the sample whose positive came closer than its own
        return {"prediction": [picked.data.place(sample) for sample in picked.samples[guess]]}
    if truth.size == len(truth):
        scores = logits.reshape(len(truth), -1).astype(np.float64)
        scores = np.hstack([np.zeros_like(scores), scores]) if goal.is_binary else scores
        chances = probabilities(scores, None, are_apart=False).max(1).round(6)
        return {"label": named(truth), "prediction": named(guess), "probability": chances.tolist()}
    if goal.term.name == "bce-logits" and truth.ndim == 2:
        given, found = ([named(np.flatnonzero(row)) for row in side] for side in (truth, guess))
        return {"label": given, "prediction": found}
    counted = (truth != IGNORED).reshape(len(truth), -1).sum(1)  # tokens or pixels
    return {"wrong": _wrong(verdicts).sum(1).tolist(), "scored": counted.tolist()}
