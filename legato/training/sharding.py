"""The samples of each step, and this rank's shard of them."""

import hashlib
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from legato.data.dataset import Batch, Order, Picked
from legato.training.run import Run
from legato.training.steppers import MicroBatch

_ROUNDS = 8


def batches_by_step(run: Run, start: int) -> Iterator[list[Picked]]:
    """The batches of each step from `start` on, over all ranks."""
    data, seed, accumulate = run.job.data, run.job.options.seed, run.options.accumulate
    first_epoch, skipped = divmod(start, run.steps_per_epoch)
    for epoch in itertools.count(first_epoch):
        shuffle = partial(shuffled, count=data.count, seed=seed, epoch=epoch)
        order: Order = shuffle if run.options.shuffle else lambda places: places
        batches = data.batches(run.batch, order, skipped * accumulate)
        for _ in range(skipped, run.steps_per_epoch):
            yield list(itertools.islice(batches, accumulate))
        skipped = 0


def micro_batches(run: Run, batches: list[Picked]) -> tuple[list[MicroBatch], float]:
    """This rank's parts of a step, and what the first loss is the mean over on all ranks."""
    objective, shards = run.job.objective, list(_shards(run, batches))
    counts = [objective.counts(batch.labels, size) for batch, _, size in shards]
    totals = sum(counts, np.zeros(len(objective.goals)))
    run.world.add_up(totals)
    parts = [
        MicroBatch(batch.feeds, batch.labels, first, count / np.where(totals > 0, totals, 1))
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
            batch = run.job.batch(data, samples[places], samples)
            yield run.filling.marked(batch, len(places)), start + places[0], len(places)
        start += len(samples)


def shuffled(positions: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """The samples at `positions` of an epoch's permutation of `range(count)`.

    A Feistel network permutes the next power of four, and is applied again to what lands outside.
    No permutation is stored, so memory does not grow with the data.
    """
    digest = hashlib.sha512(f"{seed}/{epoch}".encode()).digest()
    keys = np.frombuffer(digest, "<u8", _ROUNDS)
    bits = max(4, ((count - 1).bit_length() + 1) // 2)
    samples, outside = positions.astype(np.uint64), np.ones(len(positions), bool)
    while outside.any():
        left, right = np.divmod(samples[outside], 1 << bits)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93
            left, right = right, left ^ (mixed >> (64 - bits))
        samples[outside] = (left << bits) | right
        outside = samples >= count
    return samples.astype(np.int64)
