"""The samples of each step, and this rank's shard of them."""

import itertools
from collections.abc import Iterator

import numpy as np

from legato.data.dataset import Batch, Picked
from legato.training import order
from legato.training.run import Run
from legato.training.steppers import MicroBatch


def batches_by_step(run: Run, start: int) -> Iterator[list[Picked]]:
    """The batches of each step from `start` on, over all ranks."""
    first_epoch, skipped = divmod(start, run.steps_per_epoch)
    for epoch in itertools.count(first_epoch):
        batches = _epoch(run, epoch, skipped * run.options.accumulate)
        for _ in range(skipped, run.steps_per_epoch):
            yield list(itertools.islice(batches, run.options.accumulate))
        skipped = 0


def _epoch(run: Run, epoch: int, skipped: int) -> Iterator[Picked]:
    data, seed = run.job.data, run.job.options.seed

    def in_order(places: np.ndarray) -> np.ndarray:
        return order.shuffled(places, data.count, seed, epoch) if run.options.shuffle else places

    return data.batches(run.batch, in_order, skipped)


def micro_batches(run: Run, batches: list[Picked]) -> tuple[list[MicroBatch], float]:
    """This rank's parts of a step, and what the first loss is the mean over on all ranks."""
    objective, shards = run.job.objective, list(_shards(run, batches))
    counts = [objective.counts(batch.labels, size) for batch, _, size in shards]
    totals = sum(counts, np.zeros(len(objective.goals)))
    run.world.add_up(totals)
    parts = [
        MicroBatch(batch.feeds, batch.labels, first, objective.shares(count, totals))
        for (batch, first, _), count in zip(shards, counts)
    ]
    return parts, float(totals[0])


def _shards(run: Run, batches: list[Picked]) -> Iterator[tuple[Batch, int, int]]:
    """This rank's share of each batch, its place among the step's samples, and its size."""
    start, world = 0, run.world
    for number, (data, samples) in enumerate(batches):
        places = np.arange(len(samples))
        if not run.job.objective.needs_whole_batches:
            places = np.array_split(places, world.size)[world.rank]
        elif number % world.size != world.rank:
            places = places[:0]
        if len(places):
            yield run.job.batch(data, samples[places], samples), start + places[0], len(places)
        start += len(samples)
