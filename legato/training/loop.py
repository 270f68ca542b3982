"""A training run, from the model and the data to the tuned model."""

import contextlib
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from legato.autodiff.options import StepOptions, listed
from legato.autodiff.step import Step
from legato.errors import LegatoError, about, warn
from legato.frontends.arrays import Arrays
from legato.ir import Module
from legato.runtime.execute.threads import default_threads
from legato.training import order, weights
from legato.training.checkpoint import Checkpoint, difference
from legato.training.data import Dataset, Source, read_data
from legato.training.history import Epoch, History
from legato.training.objective import choose_objective
from legato.training.options import BATCH_SIZE, RunOptions
from legato.training.steppers import Part, Stepper, SummingStepper
from legato.training.validation import validate
from legato.training.world import World

_PRIVATE = ":train"  # the suffix of a new name, such as `loss`, that the model has already


class Observer:
    """Is told how a run goes, on rank 0. This one does nothing with it."""

    def note(self, text: str) -> None:
        """A choice that was made for the user."""

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        """`done` of `steps` are over, and the last had that many samples."""

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """An epoch is over."""


class Run:
    """Making one checks everything that can be checked before the first step."""

    def __init__(
        self,
        module: Module,
        data: Source,
        held_out: Source | None,
        step_options: StepOptions,
        options: RunOptions,
        world: World,
    ) -> None:
        self.module, self.options, self.world = module, options, world
        with about(_title(data, "data")):
            arrays = read_data(data)
        private = dataclasses.replace(step_options, suffix=_PRIVATE)
        self.objective = choose_objective(module, private, arrays)
        in_parts = world.size > 1 or options.accumulate > 1
        step = Step(module, self.objective.options, in_parts)
        if not step.gradients:
            raise LegatoError("none of the chosen weights can influence the loss")
        if bare := [x.name for x in (*step.variables.values(), *step.next) if x.default is None]:
            raise LegatoError(f"the input '{bare[0]}' has no stored value, so it cannot be trained")
        with about(_title(data, "data")):
            self.data = self._dataset(arrays, step)
        with about(_title(held_out, "validation data")):
            self.held_out = None if held_out is None else self._dataset(read_data(held_out), step)

        self.batch = self._batch_size()
        self.steps_per_epoch = math.ceil(self.data.count / (self.batch * options.accumulate))
        self.steps = self.steps_per_epoch * options.epochs
        self.threads = options.threads or world.share(default_threads())
        self.trained = step.summary()
        self.stepper = (
            SummingStepper(step, self.threads, world) if in_parts else Stepper(step, self.threads)
        )
        self.history = History(self.objective.description)
        self.checkpoint: Checkpoint | None = None
        self._saved = (0, time.monotonic())  # the step of the last checkpoint, and when

    def _dataset(self, arrays: Arrays, step: Step) -> Dataset:
        state = {x.name for x in (*step.variables.values(), *step.next)}
        own = (x for x in self.module.graph.inputs if x.name not in state)
        inputs = [x for x in own if x.default is None or x.name in arrays]
        labels = next((x for x in step.g.inputs if x.name == step.names.given.get("labels")), None)
        data = Dataset(arrays, inputs, labels, self.objective.description)
        if data.labels is not None:
            self.objective.check(data.labels)
        return data

    def _batch_size(self) -> int:
        asked, fixed, ranks = self.options.batch_size, self.data.fixed_batch, self.world.size
        if fixed is None:
            return asked or BATCH_SIZE
        if asked not in (None, fixed * ranks):
            raise LegatoError(f"leave out --batch-size: {self._fixed_batch()}")
        return fixed * ranks

    def _fixed_batch(self) -> str:
        remedy = f"`legato convert --free {next(iter(self.data.sampled)).name}:0` frees it"
        return f"the model's batch size is fixed at {self.data.fixed_batch}; {remedy}"

    def settings(self) -> dict[str, Any]:
        """All that the weights depend on, but for the order of sums."""
        every = dataclasses.asdict(self.objective.options) | dataclasses.asdict(self.options)
        every |= {"batch_size": self.batch}
        free = {"suffix", "threads", "checkpoint_seconds"}
        free |= {"precision"} if every["precision"] == "float32" else set()  # as older ones lack it
        free |= {"epochs"} if self.options.schedule == "constant" else set()
        return {"model": weights.fingerprint(self.module), "data": self.data.fingerprint()} | {
            key: listed(value) if key in ("wrt", "freeze", "of") else np.asarray(value).item()
            for key, value in every.items()
            if key not in free
        }

    def train(self, folder: Path | None, resume: bool, observer: Observer) -> Module:
        observer = Observer() if self.world.rank else observer
        observer.note(f"loss: {self.objective.description}")
        observer.note(f"training {self.trained} with {self.objective.options.optimizer}")
        observer.note(self._plan())
        if self.data.fixed_batch is not None:
            observer.note(self._fixed_batch())
        self._begin(folder, resume, observer)
        with _deferred_interrupt() as interrupted:
            while len(self.history.epochs) < self.options.epochs:
                done = len(self.history.losses)
                if done == (len(self.history.epochs) + 1) * self.steps_per_epoch:
                    self._end_epoch(observer)
                elif not self._step(done, interrupted, observer):
                    self._save()
                    self.world.first(None)  # the other ranks wait for the checkpoint
                    observer.note(f"stopped after step {done + 1}{self._fallback()}")
                    raise KeyboardInterrupt
                elif time.monotonic() - self._saved[1] > self.options.checkpoint_seconds:
                    self._save()
        return weights.with_weights(self.module, self.stepper.state)

    def _plan(self) -> str:
        accumulate, ranks = self.options.accumulate, self.world.size
        return (
            f"samples: {self.data.count:,}, steps: {self.steps:,}, batch size: {self.batch}"
            + (f" x {accumulate}" if accumulate > 1 else "")
            + (f", ranks: {ranks}, threads each" if ranks > 1 else ", threads")
            + f": {self.threads}"
        )

    def _begin(self, folder: Path | None, resume: bool, observer: Observer) -> None:
        if resume and folder is None:
            raise LegatoError("there is nothing to resume without a checkpoint folder")
        settings = self.settings() if folder is not None or self.world.size > 1 else {}
        if other := difference(settings, self.world.first(settings)):
            raise LegatoError(f"rank 0 was started with {other}")
        if folder is not None and not self.world.rank:
            self.checkpoint = Checkpoint(folder, settings)
            if not self.checkpoint.path.exists():
                if resume:
                    observer.note(
                        f"there is no checkpoint in {folder}; starting from the beginning"
                    )
            elif resume:
                self.history = self.checkpoint.restore(self.stepper.state)
                observer.note(f"resuming after step {len(self.history.losses)} of {self.steps}")
            else:
                warn(f"{self.checkpoint.path} will be replaced; --resume would continue from it")
        self.history = self.world.first(self.history)
        if (done := len(self.history.losses)) > self.steps:
            raise LegatoError(f"the checkpoint is past --epochs {self.options.epochs} already")
        self._saved = (done, time.monotonic())
        for array in self.stepper.state.values() if done else ():
            self.world.take_first(array)

    def _step(self, step: int, interrupted: threading.Event, observer: Observer) -> bool:
        """Returns whether to go on."""
        epoch, index = divmod(step, self.steps_per_epoch)
        length, count = self.batch * self.options.accumulate, self.data.count
        samples = np.arange(index * length, min((index + 1) * length, count))
        if self.data.fixed_batch is not None:  # a short batch is filled from the epoch's start
            samples = (samples[0] + np.arange(len(samples) + -len(samples) % self.batch)) % count
        if self.options.shuffle:
            samples = order.shuffled(samples, count, self.objective.options.seed, epoch)
        with about(f"step {step + 1}"):
            own = self.stepper(self._parts(samples), self.options.rate(step, self.steps))
        self.world.add_up(agreed := np.array([own, interrupted.is_set()], np.float64))
        loss, stop = map(float, agreed)
        if not math.isfinite(loss):
            raise self._diverged(
                f"the loss is {'NaN' if math.isnan(loss) else loss} at step {step + 1}"
            )
        self.history.losses.append(loss)
        observer.step(step + 1, self.steps, len(samples), loss)
        return not stop

    def _parts(self, samples: np.ndarray) -> Iterator[Part]:
        """This rank's shard of each batch of a step."""
        total = max(1, self.objective.weight(self.data.labels, samples))
        for start in range(0, len(samples), self.batch):
            places = np.arange(start, min(start + self.batch, len(samples)))
            if len(mine := np.array_split(places, self.world.size)[self.world.rank]):
                share = self.objective.weight(self.data.labels, samples[mine]) / total
                is_mean = self.objective.options.loss != "sum"
                yield Part(self.data.batch(samples[mine]), int(mine[0]), share if is_mean else 1.0)

    def _end_epoch(self, observer: Observer) -> None:
        history = self.history
        scores: tuple[float | None, ...] = ()
        if self.held_out is not None:
            tuned = weights.with_weights(self.module, self.stepper.state)
            batch = math.ceil(self.batch / self.world.size)
            scores = validate(tuned, self.objective, self.held_out, batch, self.threads, self.world)
        starts = np.arange(0, self.data.count, self.batch * self.options.accumulate)
        lengths = np.diff(starts, append=self.data.count)
        loss = float(np.average(history.losses[-self.steps_per_epoch :], weights=lengths))
        history.epochs.append(Epoch(len(history.epochs) + 1, len(history.losses), loss, *scores))
        self._save()
        observer.epoch(history.epochs[-1], self.options.epochs)

    def _save(self) -> None:
        """A step can spoil the weights though its loss was finite, so they are checked first."""
        done, state = len(self.history.losses), self.stepper.state
        if spoiled := next((n for n, array in state.items() if not np.isfinite(array).all()), None):
            raise self._diverged(f"'{spoiled}' holds NaN or infinity after step {done}")
        if self.checkpoint is not None:
            self.checkpoint.save(state, self.history)
        self._saved = (done, time.monotonic())

    def _diverged(self, what: str) -> LegatoError:
        remedy = "look for NaN in the data, lower --lr, or set --clip-norm or --warmup"
        return LegatoError(f"{what}: {remedy}{self._fallback()}")

    def _fallback(self) -> str:
        if self.checkpoint is None or not self._saved[0]:
            return ""
        return f"; {self.checkpoint.path} holds step {self._saved[0]}, for --resume"


def _title(source: Source | None, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the step under way ends. A second raises."""
    event = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def defer(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
