"""`train`, `evaluate`, and training from one file to another."""

import contextlib
import os
from pathlib import Path
from typing import Any

from legato.api.keywords import filled, takes_fields
from legato.api.model import Model, load
from legato.data.genai import write_genai_files
from legato.data.opening import Source
from legato.data.row_files import require_table_file
from legato.errors import warn
from legato.frontends import files
from legato.frontends.ledger import inputs_guarded
from legato.messages import some
from legato.predicting.mistakes import writing_mistakes
from legato.runtime.execute.threads import default_threads
from legato.training.checkpoint import NAME, read_earlier
from legato.training.history import History, blank_figure
from legato.training.job import Job, Outset
from legato.training.loop import Observer, TrainingLoop
from legato.training.options import Adaptation, DataOptions, RunOptions, TrainingStep
from legato.training.run import Run
from legato.training.validation import Scores, score
from legato.training.world import World, find_world

_SCORING = (
    "loss", "of", "class_axis", "class_weights", "label_smoothing",
    "columns", "tokenizer", "max_length", "batch_size", "threads",
)  # fmt: skip


class TunedModel(Model):
    def save(self, path: str | os.PathLike[str], external_data: bool | None = None) -> None:
        """A language model that came with onnxruntime-genai's files gets them beside it."""
        super().save(path, external_data)
        if not files.is_litert(Path(path)):
            write_genai_files(self.module, Path(path))


@takes_fields(TrainingStep, RunOptions, Adaptation, DataOptions)
def train(
    model: files.Source | Model,
    data: Source,
    *,
    validate: Source | None = None,
    teacher: files.Source | Model | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    plot: str | os.PathLike[str] | None = None,
    observer: Observer | None = None,
    dry_run: bool = False,
    **keywords: Any,
) -> tuple[Model, History]:
    """Fine-tune a model on a file or a folder, a mapping of arrays, or an iterable of batches.

    Returns the tuned model, and the losses. The keywords are the flags of `legato train`. With
    `dry_run`, the model comes back as it was, and the history has only its `plan`. Under
    `mpiexec`, every rank calls this and gets the same result.
    """
    world = find_world()
    if observer is None or world.rank:
        observer = Observer()
    with inputs_guarded(), world.together():
        options, how = filled(RunOptions, keywords), filled(Adaptation, keywords)
        if plot is not None and not world.rank:
            blank_figure(Path(plot))
        source = load(model)
        resumed = Path(checkpoint) if resume and checkpoint and not world.rank else None
        earlier = world.first(read_earlier(resumed))
        job = _job(source, data, teacher, keywords, world, earlier.outset)
        run = Run(job, validate, how, options, world, earlier.weights)
        run.announce(observer)
        if dry_run:
            return source, History(run.plan.objective, plan=run.plan)
        loop = TrainingLoop(run, observer)
        tuned = loop.train(None if checkpoint is None else Path(checkpoint), resume)
        if plot is not None and not world.rank:
            loop.history.plot(Path(plot))
    return TunedModel(tuned, source.source), loop.history


@takes_fields(TrainingStep, RunOptions, DataOptions, only=_SCORING)
def evaluate(
    model: files.Source | Model,
    data: Source,
    *,
    teacher: files.Source | Model | None = None,
    observer: Observer | None = None,
    mistakes: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Scores:
    """The loss of a model on some data and, for classes, its accuracy and confusion table.

    `mistakes` names a .csv, .tsv or .jsonl file for the samples that were wrong.
    """
    world = find_world()
    with inputs_guarded(), world.together():
        if mistakes is not None and not world.rank:
            require_table_file(Path(mistakes))
        options = filled(RunOptions, keywords)
        job = _job(load(model), data, teacher, keywords, world, world.first(Outset()))
        if job.has_new_classes:
            order = some(job.classes or ())
            warn(f"the model does not name its classes, so they are taken as sorted: {order}")
        for note in () if world.rank else job.notes:
            (observer or Observer()).note(note)
        module, batch = job.model.module, job.batch_size(options.batch_size, 1)
        if mistakes is None:
            return score(module, job, job.data, batch, world)
        # The rows come in order only if one process sees them all.
        writing = contextlib.nullcontext() if world.rank else writing_mistakes(Path(mistakes), job)
        with writing as watch:
            return score(module, job, job.data, batch, World(), watch)


def _job(
    model: Model,
    data: Source,
    teacher: files.Source | Model | None,
    keywords: dict[str, Any],
    world: World,
    outset: Outset,
) -> Job:
    step, how = filled(TrainingStep, keywords), filled(Adaptation, keywords)
    reading = filled(DataOptions, keywords)
    path = None if model.source is None else Path(model.source)
    taught = None if teacher is None else load(teacher).module
    threads = keywords.get("threads") or world.share(default_threads())
    return Job(model.module, path, data, step, how, reading, taught, threads, outset)


def train_to_file(
    model: Path, data: Path, out: Path, checkpoint: Path | None, **options: Any
) -> History | None:
    """Rank 0 writes `out`, and the others get None. A checkpoint that nobody asked for is kept
    beside `out`, until that is written."""
    world, folder = find_world(), checkpoint or Path(f"{out}.checkpoint")
    try:
        with world.together():
            if not world.rank:
                files.require_savable(out, model)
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
