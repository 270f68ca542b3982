"""`train`, and training from one file to another."""

import contextlib
import os
from pathlib import Path
from typing import Any

from legato.api.model import Model, load
from legato.autodiff.options import Patterns, StepOptions
from legato.frontends import files
from legato.frontends.atomic import require_unread, require_writable
from legato.training.checkpoint import NAME
from legato.training.data import Source
from legato.training.history import History, blank_figure
from legato.training.loop import Observer, Run
from legato.training.options import RunOptions
from legato.training.world import find_world


def train(
    model: files.Source | Model,
    data: Source,
    *,
    loss: str | None = None,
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
    lr: float = RunOptions.lr,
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
) -> tuple[Model, History]:
    """Fine-tune a model on an .npz, a folder of .npy files or a mapping of arrays.

    Returns the same graph with new weights, and the losses. The keywords are the flags of
    `legato train`. Under `mpiexec`, every rank calls this and gets the same result.
    """
    world = find_world()
    with world.together():
        step = StepOptions(
            wrt, freeze, of, loss, class_axis, optimizer or "adamw", momentum, weight_decay,
            clip_norm, training, seed, precision=precision,
        )  # fmt: skip
        options = RunOptions(
            lr, epochs, batch_size, accumulate, warmup, schedule, shuffle, threads,
            checkpoint_seconds,
        )  # fmt: skip
        if plot is not None and not world.rank:
            blank_figure(Path(plot))
        source = load(model)
        run = Run(source.module, data, validate, step, options, world)
        tuned = run.train(
            None if checkpoint is None else Path(checkpoint), resume, observer or Observer()
        )
        if plot is not None and not world.rank:
            run.history.plot(Path(plot))
    return Model(tuned, source.source), run.history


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
                require_unread(out, [data, options.get("validate")])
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
