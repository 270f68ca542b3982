"""Keeping out of the loss what fills a short batch up to a model's fixed batch size.

Where the loss is taken on tensors that have the batch first, their last rows are cut off. A model
that reduces the batch itself runs as a twin whose batch is free, which also shows `Division` where
the batch is.
"""

import warnings
from dataclasses import replace

import numpy as np

from legato.autodiff.parts import REAL
from legato.convert.free.freeing import with_free_axes
from legato.data.arrays import Stream
from legato.data.dataset import Batch
from legato.data.opening import Data
from legato.errors import LegatoError, LegatoWarning, UnsupportedError
from legato.ir import Module, Output, computed_from_inputs, needed
from legato.training.job import Job
from legato.training.programs import Typed


def batch_sizes(data: Data, batch: int) -> set[int]:
    if isinstance(data, Stream):
        return set(data.sizes)
    return {min(batch, data.count), data.count % batch or batch}


class Filling:
    """`module` is the one to run, and `fixed` is for its `Part`."""

    def __init__(
        self, module: Module, job: Job, data: Data, batch: int, in_parts: bool = False
    ) -> None:
        self.module, self.fixed = module, None
        self._job, self._size = job, data.first.fixed_batch
        self._is_filled = self._size is not None and batch_sizes(data, batch) != {batch}
        self._freed: list[str] = []  # the inputs
        self._obstacle: LegatoError | None = None
        terms = [goal.term for goal in job.objective.goals]
        is_divided = in_parts and any(term.is_open for term in terms)
        if self._size is None or not (self._is_filled or is_divided):
            return
        if self._hides_batch():
            try:
                self._free()
            except LegatoError as error:
                self._obstacle = error
        self.fixed = None if self._freed else self._size

    def _hides_batch(self) -> bool:
        sampled = computed_from_inputs(self._job.model.graph)
        results = self._job.objective.results.values()
        return any(y in sampled and y.shape[:1] != (self._size,) for y in results)

    def _free(self) -> None:
        typed, goals = Typed(self.module), self._job.objective.goals
        names = [*self._job.objective.results, *(n for g in goals for n in g.term.reads.values())]
        outputs = [Output(name, typed.named[name]) for name in dict.fromkeys(names)]
        graph = replace(typed.graph, outputs=outputs).pruned()
        used = needed(graph.nodes, (y.tensor for y in outputs))[1]
        graph.inputs = [x for x in graph.inputs if x in used]
        fed = (x for x in graph.inputs if x.default is None and x.shape[:1] == (self._size,))
        inputs = [str(x.name) for x in fed]
        with warnings.catch_warnings(action="ignore", category=LegatoWarning):
            axes = [f"{name}:0=filled batch" for name in inputs]
            self.module = with_free_axes(replace(self.module, graph=graph), axes)
        self._freed = inputs

    def require_exact(self, in_parts: bool = False) -> None:
        """Refuse a batch that cannot be followed, unless the user has said what the loss is."""
        terms = [goal.term for goal in self._job.objective.goals]
        is_trusted = all(term.is_trusted for term in terms if term.is_open)
        if self._obstacle and (self._is_filled or in_parts) and not is_trusted:
            what = "taken in parts" if in_parts else "taken of a batch that is filled up"
            cause = str(self._obstacle.__cause__ or self._obstacle)
            found = f"the model's own loss cannot be {what}, as the batch is fixed at {self._size}"
            remedy = "--loss mean or sum takes it for one over the samples, filling included"
            raise UnsupportedError(f"{found}: {cause}; {remedy}")

    def marked(self, batch: Batch, samples: int) -> Batch:
        """A batch of which only the first `samples` are real, as `module` takes it."""
        if self._size is None:
            return batch
        labels = {name: array[:samples] for name, array in batch.labels.items()}
        feeds = batch.feeds | {name: batch.feeds[name][:samples] for name in self._freed}
        return batch._replace(feeds=feeds, labels=labels | {REAL: np.ones(samples, bool)})
