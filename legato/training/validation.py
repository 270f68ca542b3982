"""Loss and accuracy on held-out data, by the model as it is written."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from legato.autodiff.division import Division, Indivisible
from legato.autodiff.losses import IGNORED
from legato.autodiff.parts import Part
from legato.autodiff.signature import Names
from legato.autodiff.switches import InferenceMode
from legato.autodiff.total import Operands, Terms
from legato.data.dataset import Batch, Picked
from legato.data.opening import Data
from legato.ir import Arrays, Module, Output, Tensor
from legato.training.filling import Filling
from legato.training.job import Job
from legato.training.objective import Goal
from legato.training.programs import PrunedProgram
from legato.training.totals import Totals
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


class Verdicts(NamedTuple):
    """For each label of a batch, its true class or else `IGNORED`, and the predicted one."""

    truth: np.ndarray
    guess: np.ndarray
    scores: np.ndarray  # those that the loss is taken on


def judge_of(goals: list[Goal]) -> Goal | None:
    """The first term that has an accuracy."""
    return next((goal for goal in goals if goal.term.name in _JUDGES), None)


def score(
    module: Module,
    job: Job,
    data: Data,
    batch: int,
    world: World,
    watch: Callable[[Picked, Verdicts], None] | None = None,
) -> Scores:
    """The loss is that of all samples as one batch. The accuracy is by the first that has one."""
    scorer, goals = _Scorer(module, job, data, batch, world), job.objective.goals
    classes = _class_names(scorer.judge, job.classes)
    sums, answers = np.zeros((2, len(goals))), np.zeros(2)
    confusion = np.zeros((len(classes or ()),) * 2)
    for picked, labels, values, judged in scorer.by_batch():
        counts = job.objective.counts(labels, len(picked.samples))
        sums += values * counts, counts
        if scorer.judge is not None:
            truth, guess = _answers(scorer.judge, judged[0], labels)
            if watch is not None:
                watch(picked, Verdicts(truth, guess, judged[0]))
            truth, guess = truth[truth != IGNORED], guess[truth != IGNORED]
            answers += np.array([np.count_nonzero(truth == guess), truth.size])
            if classes:
                np.add.at(confusion, (truth, guess), 1)
    for array in (sums, answers, confusion):
        world.add_up(array.reshape(-1))
    losses = sums[0] / np.where(sums[1] > 0, sums[1], 1) + scorer.of_totals()
    return Scores(
        job.objective.description,
        data.count,
        float(losses @ [goal.term.weight for goal in goals]),
        float(answers[0] / answers[1]) if answers[1] else None,
        classes,
        confusion.astype(int).tolist() if classes else None,
    )


class _Scorer:
    """A term is a mean over the batches, or a function of totals that its graph shows."""

    def __init__(self, module: Module, job: Job, data: Data, batch: int, world: World) -> None:
        self.job, self.data, self.batch, self.world = job, data, batch, world
        self.filling = Filling(module, job, data, batch, in_parts=data.count > batch)
        self.filling.require_exact()
        module, part = self.filling.module, Part(fixed=self.filling.fixed)
        self.names = Names(module.graph.by_name(), job.options.suffix)
        g = self.g = InferenceMode(module, self.names, part)
        graph, goals = g.build(), job.objective.goals
        terms, self.division = Terms(g, job.options, self.names), Division(g, self.names)
        self.judge = judge_of(goals)
        self.means: dict[int, Tensor] = {}  # by the term's place
        self.divided: dict[int, Tensor] = {}
        self.judged: list[Tensor] = []
        for index, goal in enumerate(goals):
            operands = Operands.of(goal.term, graph, g.named, job.options, part)
            self.judged += operands.scored if goal is self.judge else []
            with g.on_behalf_of("loss"):
                value = terms.value(goal.term, operands)
                with contextlib.suppress(Indivisible):
                    if goal.term.is_open:
                        whole = g.const(1.0)
                        self.divided[index] = self.division.divided(value, operands.tensors, whole)
            if index not in self.divided:
                self.means[index] = value

    def _module(self, outputs: list[Output]) -> Module:
        return replace(self.g.module, graph=self.g.finish(outputs))

    def _program(self, tensors: list[Tensor]) -> PrunedProgram:
        outputs = [Output(f"score {index}", y) for index, y in enumerate(tensors)]
        return PrunedProgram(self._module(outputs), self.job.threads)

    def _picks(self) -> Iterator[Picked]:
        """A stream's batches may have been made for several ranks."""
        for data, samples in self.data.batches(self.batch):
            size = data.fixed_batch or len(samples)
            yield from (Picked(data, samples[i : i + size]) for i in range(0, len(samples), size))

    def _own_picks(self) -> Iterator[Picked]:
        return itertools.islice(self._picks(), self.world.rank, None, self.world.size)

    def _read(self, picked: Picked) -> Batch:
        return self.filling.marked(self.job.batch(*picked), len(picked.samples))

    def _feeds(self, batch: Batch) -> Arrays:
        return batch.feeds | self.names.renamed(batch.labels)

    def by_batch(self) -> Iterator[tuple[Picked, Arrays, np.ndarray, list[np.ndarray]]]:
        """This rank's batches, with their labels, the means, and what the judge is taken on."""
        if not self.means:
            return
        run = self._program([*self.means.values(), *self.judged])
        for picked in self._own_picks():
            batch, values = self._read(picked), np.zeros(len(self.job.objective.goals))
            results = run(self._feeds(batch))
            values[list(self.means)] = results[: len(self.means)]
            yield picked, batch.labels, values, results[len(self.means) :]

    def of_totals(self) -> np.ndarray:
        """The other terms, for which any batch serves once the totals are known."""
        values = np.zeros(len(self.job.objective.goals))
        if self.divided:
            passes = Totals(self.division.totals, self._module, self.job.threads, self.world)
            totals = passes.over(lambda: map(self._feeds, map(self._read, self._own_picks())))
            feeds = self._feeds(self._read(next(self._picks())))
            values[list(self.divided)] = self._program(list(self.divided.values()))(feeds | totals)
        return values


def _class_names(judge: Goal | None, named: list[str] | None) -> list[str] | None:
    count = judge.classes if judge and judge.term.name in _BY_CLASS else None
    if judge and judge.is_binary:
        count = 2
    if not isinstance(count, int) or count > _MOST_CLASSES:
        return None
    return named if named and len(named) == count else list(map(str, range(count)))


def _answers(goal: Goal, y: np.ndarray, given: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted class of each label."""
    term = goal.term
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
    return labels, guess
