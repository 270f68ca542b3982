"""`train`, `evaluate`, and training from one file to another."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from legato.api.model import Model, load
from legato.autodiff.options import Losses, Patterns, StepOptions
from legato.data.opening import Source
from legato.errors import warn
from legato.frontends import files
from legato.frontends.atomic import require_unread, require_writable
from legato.messages import some
from legato.runtime.execute.threads import default_threads
from legato.training.checkpoint import NAME
from legato.training.history import History, blank_figure
from legato.training.job import Job
from legato.training.loop import Observer, Run
from legato.training.options import Adaptation, Columns, DataOptions, Rates, RunOptions
from legato.training.validation import Scores, score
from legato.training.world import World, find_world

_PRIVATE = ":train"  # the suffix of a new name, such as `loss`, that the model has already


def train(
    model: files.Source | Model,
    data: Source,
    *,
    loss: Losses = None,
    of: Patterns = None,
    class_axis: int | None = None,
    wrt: Patterns = None,
    freeze: Patterns = None,
    optimizer: str = "adamw",
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    training: bool = True,
    seed: int = 0,
    lr: Rates = None,
    epochs: int = 1,
    batch_size: int | None = None,
    accumulate: int = 1,
    warmup: int = 0,
    schedule: str = "constant",
    shuffle: bool = True,
    threads: int | None = None,
    validate: Source | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = RunOptions.checkpoint_seconds,
    resume: bool = False,
    plot: str | os.PathLike[str] | None = None,
    observer: Observer | None = None,
    precision: str = "float32",
    columns: Columns = None,
    tokenizer: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    head: str | None = None,
    features: str | None = None,
    pool: str = "mean",
    lora: int | None = None,
    lora_alpha: float | None = None,
    teacher: files.Source | Model | None = None,
    class_weights: Sequence[float] | None = None,
    label_smoothing: float = 0,
    freeze_statistics: bool = False,
    keep_best: bool = False,
    patience: int | None = None,
    dry_run: bool = False,
    recompute: bool = False,
) -> tuple[Model, History]:
    """Fine-tune a model on a file or a folder, a mapping of arrays, or an iterable of batches.

    Returns the tuned model, and the losses. The keywords are the flags of `legato train`. With
    `dry_run`, the model comes back as it was, and the history has only its `plan`. Under
    `mpiexec`, every rank calls this and gets the same result.
    """
    world, observer = find_world(), observer or Observer()
    with world.together():
        step = StepOptions(
            wrt, freeze, of, loss, class_axis, optimizer or "adamw", momentum, weight_decay,
            clip_norm, training, seed, _PRIVATE, precision, class_weights, label_smoothing,
            freeze_statistics, recompute,
        )  # fmt: skip
        options = RunOptions(
            lr, epochs, batch_size, accumulate, warmup, schedule, shuffle, threads,
            checkpoint_seconds, keep_best, patience,
        )  # fmt: skip
        how = Adaptation(head, features, pool, lora, lora_alpha)
        reading = DataOptions(columns, tokenizer, max_length)
        if plot is not None and not world.rank:
            blank_figure(Path(plot))
        source = load(model)
        job = _job(source, data, step, how, reading, teacher, threads, world)
        run = Run(job, validate, how, options, world)
        run.announce(observer)
        if dry_run:
            return source, run.history
        tuned = run.train(None if checkpoint is None else Path(checkpoint), resume, observer)
        if plot is not None and not world.rank:
            run.history.plot(Path(plot))
    return Model(tuned, source.source), run.history


def evaluate(
    model: files.Source | Model,
    data: Source,
    *,
    loss: Losses = None,
    of: Patterns = None,
    class_axis: int | None = None,
    class_weights: Sequence[float] | None = None,
    label_smoothing: float = 0,
    columns: Columns = None,
    tokenizer: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    teacher: files.Source | Model | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    observer: Observer | None = None,
) -> Scores:
    """The loss of a model on some data and, for classes, its accuracy and confusion table."""
    world = find_world()
    with world.together():
        step = StepOptions(
            of=of, loss=loss, class_axis=class_axis, suffix=_PRIVATE, class_weights=class_weights,
            label_smoothing=label_smoothing,
        )  # fmt: skip
        options = RunOptions(batch_size=batch_size, threads=threads)
        reading = DataOptions(columns, tokenizer, max_length)
        job = _job(load(model), data, step, Adaptation(), reading, teacher, threads, world)
        if job.has_new_classes:
            order = some(job.classes or ())
            warn(f"the model does not name its classes, so they are taken as sorted: {order}")
        for note in () if world.rank else job.notes:
            (observer or Observer()).note(note)
        return score(job.model, job, job.data, job.batch_size(options.batch_size, 1), world)


def _job(
    model: Model,
    data: Source,
    step: StepOptions,
    how: Adaptation,
    reading: DataOptions,
    teacher: files.Source | Model | None,
    threads: int | None,
    world: World,
) -> Job:
    path = None if model.source is None else Path(model.source)
    taught = None if teacher is None else load(teacher).module
    threads = threads or world.share(default_threads())
    return Job(model.module, path, data, step, how, reading, taught, threads)


def train_to_file(
    model: Path, data: Path, out: Path, checkpoint: Path | None, **options: Any
) -> History | None:
    """Rank 0 writes `out`, and the others get None. A checkpoint that nobody asked for is kept
    beside `out`, until that is written."""
    world, folder = find_world(), checkpoint or Path(f"{out}.checkpoint")
    try:
        with world.together():
            if not world.rank:
                require_writable(out)
                require_unread(out, [data, *map(options.get, ("validate", "tokenizer"))])
            tuned, history = train(model, data, checkpoint=folder, **options)
        if world.rank:
            return None
        tuned.save(out)
        if checkpoint is None:
            (folder / NAME).unlink(missing_ok=True)
        return history
    finally:
        if checkpoint is None and not world.rank:
            with contextlib.suppress(OSError):  # it stays if it holds a checkpoint
                folder.rmdir()
