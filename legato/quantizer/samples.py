"""Choosing the samples to calibrate on and those to measure on, in one pass over the data."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from legato.data import metadata
from legato.data.dataset import Dataset
from legato.data.opening import Source, column_roles, open_pieces, title
from legato.data.reading import Reading
from legato.errors import InputError, about
from legato.inputs.feeding import required_inputs
from legato.ir import Arrays, Module, needed
from legato.progress import Progress
from legato.quantizer.spool import Spool
from legato.training.options import DataOptions

FEWEST = 8  # samples
_BATCH_ELEMENTS, _BATCH_TOKENS, _BATCH_SAMPLES = 1 << 16, 512, 64  # the most of each in a batch
_MEASURED_TOKENS = 128  # in a batch that is measured on, since each layer's blame takes a run
_CALIBRATED, _MEASURED = 128, 32  # the most batches
_SET_ASIDE = 8  # one sample in so many


class Samples:
    """Batches of a model's inputs. Going through it gives the feeds of each."""

    def __init__(self) -> None:
        self.count = 0
        self.inputs: dict[str, Spool] = defaultdict(Spool)
        self.masks: list[np.ndarray | None] = []  # for texts: which tokens are no padding

    def add(self, data: Dataset, numbers: np.ndarray, size: int) -> None:
        for start in range(0, len(numbers), size):
            feeds, _, tokens = data.batch(numbers[start : start + size])
            for name, array in feeds.items():
                self.inputs[name].append(array)
            self.masks.append(None if tokens is None else tokens.mask)
        self.count += len(numbers)

    def __len__(self) -> int:
        return len(self.masks)

    def __iter__(self) -> Iterator[Arrays]:
        for batch in range(len(self)):
            yield {name: spool[batch] for name, spool in self.inputs.items()}


def without_padding(x: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """The real tokens of an array that has a vector for each token. Any other stays whole."""
    if mask is None or mask.all():
        return x
    for layout in (mask, mask.T, mask.ravel()):
        if x.shape[:-1] == layout.shape:
            return x[layout]
    return x


def reading_for(module: Module, path: Path | None, options: DataOptions) -> Reading:
    graph = module.graph
    used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
    return Reading(
        graph,
        [x for x in required_inputs(graph).values() if x in used],
        path,
        metadata.stored_preprocessing(module),
        column_roles(options.columns),
        None if options.tokenizer is None else Path(options.tokenizer),
        options.max_length,
        normalized=metadata.normalized_inputs(module),
        is_streamed=True,
    )


def read_samples(
    reading: Reading, data: Source | None, validate: Source | None, progress: Progress
) -> tuple[Samples | None, Samples | None]:
    """Those to calibrate on, and those to measure on."""
    calibration = measured = None
    if data is not None:
        most = (_CALIBRATED, _MEASURED if validate is None else 0)
        calibration, measured = _chosen(reading, data, *most, progress)
    if validate is not None:
        measured = _chosen(reading, validate, 0, _MEASURED, progress)[1]
    return calibration, measured


def _chosen(
    reading: Reading, source: Source, calibrated: int, measured: int, progress: Progress
) -> tuple[Samples, Samples]:
    """At most so many batches for each purpose, drawn from all over the data."""
    with about(title(source, "data" if calibrated else "validate")):
        total, pieces = open_pieces(source, reading)
        if calibrated and total < FEWEST:
            raise InputError(f"calibration needs at least {FEWEST} samples, and it has {total}")
        first = next(pieces)
        if calibrated and first.count == total and _are_all_equal(first):
            raise InputError(f"its {total} samples are all the same; calibration needs real ones")
        for note in first.notes:
            progress.note(note)
        size, small = (_batch_size(first, reading, n) for n in (_BATCH_TOKENS, _MEASURED_TOKENS))
        aside = min(measured * small, max(2, total // _SET_ASIDE) if calibrated else total)
        count = min(total, aside + calibrated * size)
        drawn = np.random.default_rng(0).choice(total, count, replace=False)
        parts = {Samples(): np.sort(drawn[aside:]), Samples(): np.sort(drawn[:aside])}
        start = 0
        for piece in itertools.chain([first], pieces):
            progress.count("reading samples", start, total)
            for (samples, numbers), batch in zip(parts.items(), (size, small)):
                within = numbers[(start <= numbers) & (numbers < start + piece.count)]
                samples.add(piece, within - start, batch)
            start += piece.count
        progress.count("reading samples", total, total)
    calibration, held_out = parts
    return calibration, held_out


def _are_all_equal(data: Dataset) -> bool:
    """As dummy data are. The error on them would be tiny, however bad the result."""
    samples = (data.batch(np.array([number]))[0] for number in range(data.count))
    first = next(samples)
    return all(np.array_equal(first[name], each[name]) for each in samples for name in first)


def _batch_size(data: Dataset, reading: Reading, most_tokens: int) -> int:
    if data.fixed_batch:
        return data.fixed_batch
    feeds, _, tokens = data.batch(np.zeros(1, np.int64))
    if tokens is None:
        size = _BATCH_ELEMENTS // max(1, sum(array.size for array in feeds.values()))
    elif data.is_padded and reading.tokens.mask is None:  # the model would see the padding
        size = 1
    else:
        length = tokens.mask.size if data.lengths is None else data.lengths.mean()
        size = int(most_tokens // max(1, length))
    return min(max(size, 1), _BATCH_SAMPLES)
