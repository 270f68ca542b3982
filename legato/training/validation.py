"""Loss and accuracy on held-out data, by the model as it is written."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from legato.autodiff.forward import Forward
from legato.autodiff.losses import IGNORED
from legato.autodiff.signature import Names
from legato.autodiff.terms import Terms
from legato.data.opening import Data
from legato.ir import Arrays, Module, Output, dims
from legato.training.job import Job
from legato.training.objective import Goal
from legato.training.programs import PrunedProgram, Typed
from legato.training.world import World

_MOST_CLASSES = 1024  # in a confusion table
_BY_CLASS = ("cross-entropy", "nll", "soft-cross-entropy", "kl")
_JUDGES = (*_BY_CLASS, "next-token", "bce-logits", "contrastive")  # the losses with an accuracy


@dataclass(frozen=True)
class Scores:
    objective: str
    samples: int
    loss: float
    accuracy: float | None = None
    classes: list[str] | None = None
    confusion: list[list[int]] | None = None  # a row for each true class, a column for each guess


def score(model: Typed, job: Job, data: Data, batch: int, world: World) -> Scores:
    """The ranks take turns at batches. The accuracy is by the first loss that has one."""
    goals = job.objective.goals
    names = list(job.objective.results)
    graph = replace(model.graph, outputs=[Output(name, model.named[name]) for name in names])
    run = PrunedProgram(replace(model.module, graph=graph), job.threads)
    losses = PrunedProgram(_loss_graph(model.module, job), job.threads)
    judge = next((goal for goal in goals if goal.term.name in _JUDGES), None)
    classes = _class_names(judge, job.classes)
    totals, answers = np.zeros((2, len(goals))), np.zeros(2)
    confusion = np.zeros((len(classes or ()),) * 2)
    for picked in itertools.islice(data.batches(batch), world.rank, None, world.size):
        feeds, labels, _ = job.batch(picked.data, picked.samples)
        results = dict(zip(names, run(feeds)))
        if labels and picked.data.fixed_batch is not None:  # without the repeats that fill it
            kept = slice(len(picked.samples))
            results = {name: y[kept] if y.ndim else y for name, y in results.items()}
            labels = {name: array[kept] for name, array in labels.items()}
        counts = job.objective.counts(labels, len(picked.samples))
        operands = {f"result {name}": y for name, y in results.items()}
        totals += np.array(losses(operands | labels), np.float64) * counts, counts
        if judge is not None:
            truth, guess = _answers(judge, results, labels)
            answers += np.array([np.count_nonzero(truth == guess), truth.size])
            if classes:
                np.add.at(confusion, (truth, guess), 1)
    for array in (totals, answers, confusion):
        world.add_up(array.reshape(-1))
    means = totals[0] / np.where(totals[1] > 0, totals[1], 1)
    return Scores(
        job.objective.description,
        data.count,
        float(means @ [goal.term.weight for goal in goals]),
        float(answers[0] / answers[1]) if answers[1] else None,
        classes,
        confusion.astype(int).tolist() if classes else None,
    )


def _loss_graph(module: Module, job: Job) -> Module:
    """The value of each term, for any number of samples."""
    g, samples = Forward(module), dims.unknown()
    operands = {
        name: g.input(f"result {name}", y.dtype, (samples, *y.shape[1:]) if y.rank else ())
        for name, y in job.objective.results.items()
    }
    terms, outputs = Terms(g, job.options, Names((), job.options.suffix)), list[Output]()
    for goal in job.objective.goals:
        term = goal.term
        if term.labels_type is not None:
            dtype, shape = term.labels_type
            term = replace(term, labels_type=(dtype, (samples, *shape[1:])))
        with g.on_behalf_of("loss"):
            value = terms.value(term, {name: operands[name] for name in goal.results})
        outputs.append(Output(f"term {len(outputs)}", value))
    return replace(module, graph=g.finish(outputs))


def _class_names(judge: Goal | None, named: list[str] | None) -> list[str] | None:
    count = judge.classes if judge and judge.term.name in _BY_CLASS else None
    if judge and judge.is_binary:
        count = 2
    if not isinstance(count, int) or count > _MOST_CLASSES:
        return None
    return named if named and len(named) == count else list(map(str, range(count)))


def _answers(goal: Goal, results: Arrays, given: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted class of each label that counts."""
    term, y = goal.term, results[next(iter(goal.results))]
    if term.name == "contrastive":
        texts, positives = np.split(y.astype(np.float32), 2)
        similarity = texts @ positives.T / np.maximum(np.linalg.norm(positives, axis=1), 1e-12)
        return np.arange(len(texts)), similarity.argmax(1)
    labels = given[str(term.labels_name)]
    if term.name == "bce-logits":
        return (labels > 0.5).astype(int), (y > 0).astype(int)
    guess = np.asarray(y.argmax(term.axis))
    if term.name == "next-token":
        labels, guess = labels[:, 1:], guess[:, :-1]
    elif labels.ndim == y.ndim:
        labels = np.where(labels.any(term.axis), labels.argmax(term.axis), IGNORED)
    return labels[labels != IGNORED], guess[labels != IGNORED]
