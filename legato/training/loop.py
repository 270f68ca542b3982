"""A training run, from the model and the data to the tuned model."""

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from legato.autodiff.step import StepGraph
from legato.data.dataset import Batch, Picked
from legato.data.opening import Source
from legato.errors import LegatoError, about, warn
from legato.frontends.arrays import Arrays
from legato.ir import Module
from legato.progress import Progress
from legato.training import order, settings
from legato.training.checkpoint import Checkpoint, difference
from legato.training.history import Epoch, History
from legato.training.job import Job
from legato.training.options import Adaptation, RunOptions
from legato.training.plan import DryRun
from legato.training.rates import choose_rates
from legato.training.steppers import MicroBatch, Stepper, SummingStepper
from legato.training.trainee import Trainee
from legato.training.typed import Typed
from legato.training.validation import score
from legato.training.world import World

_BEST = "best:"  # before the names of the best epoch's weights, in a checkpoint


class Observer(Progress):
    """Is told how a run goes, on rank 0. This one does nothing with it."""

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        """`done` of `steps` are over, and the last had that many samples."""

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """An epoch is over."""


class Run:
    """Making one checks everything that can be checked before the first step."""

    def __init__(
        self, job: Job, held_out: Source | None, how: Adaptation, options: RunOptions, world: World
    ) -> None:
        if held_out is None and (options.keep_best or options.patience):
            raise LegatoError("--keep-best and --patience need --validate")
        self.job, self.how, self.options, self.world = job, how, options, world
        self.held_out = None if held_out is None else job.held_out(held_out)
        self.batch = job.batch_size(options.batch_size, world.size)
        self.steps_per_epoch = math.ceil(job.data.batch_count(self.batch) / options.accumulate)
        self.steps = self.steps_per_epoch * options.epochs
        self.trainee = Trainee(job.model, job.objective.results, job.options, how)
        self.rates = choose_rates(options.lr, self.trainee, job, how)

        in_parts = world.size > 1 or options.accumulate > 1
        step = self._step_graph(in_parts)
        self.stepper = (
            SummingStepper(step, job.threads, world) if in_parts else Stepper(step, job.threads)
        )
        self._warn_of_statistics()
        state, named = self.stepper.state, job.model.named
        kept = [name for name in state if name in self.trainee.trained or name in named]
        self.best = {name: state[name].copy() for name in kept} if options.keep_best else {}
        self.history = History(job.objective.description)
        self.checkpoint: Checkpoint | None = None
        self._saved = (0, time.monotonic())  # the step of the last checkpoint, and when
        self._batches: Iterator[Picked] | None = None  # the rest of the epoch's

    def _step_graph(self, in_parts: bool) -> StepGraph:
        terms = [goal.term for goal in self.job.objective.goals]
        settled = dataclasses.replace(
            self.job.options, wrt=list(self.trainee.trained), freeze=None, loss=terms
        )
        step = StepGraph(self.trainee.working, settled, in_parts)
        if not step.gradients:
            raise LegatoError("none of the chosen weights can influence the loss")
        if bare := [x.name for x in (*step.variables.values(), *step.next) if x.default is None]:
            raise LegatoError(f"the input '{bare[0]}' has no stored value, so it cannot be trained")
        step.outputs, step.rates = step.outputs[-1:], self.rates.groups  # the loss alone
        return step

    def _warn_of_statistics(self) -> None:
        layers = (node for node in self.job.model.graph.nodes if node.op == "BatchNormalization")
        moving = sum(
            node.inputs[3].name in self.stepper.state
            and node.inputs[1].behind({"Identity", "Cast"}).name not in self.trainee.trained
            for node in layers
        )
        if moving:
            what = f"{moving} frozen batch normalization{'s' * (moving > 1)}"
            remedy = "--freeze-statistics keeps them"
            warn(f"the running statistics of {what} will change, and so the features; {remedy}")

    def plan(self) -> DryRun:
        picked = next(self.job.data.batches(self.batch))
        mine = picked.samples[: picked.data.fixed_batch]
        feeds, labels, _ = self.job.batch(picked.data, mine)
        shapes = {name: array.shape for name, array in (feeds | labels).items()}
        trainee, description = self.trainee, self.job.objective.description
        return DryRun(description, self.job.data.count, shapes, trainee.trained, trainee.frozen)

    def announce(self, observer: Observer) -> None:
        job, plan = self.job, self.plan()
        self.history.plan = plan
        accumulate, ranks = self.options.accumulate, self.world.size
        notes = [
            *job.notes,
            f"loss: {plan.objective}",
            f"trained: {plan.summary(plan.trained)}",
            f"frozen: {plan.summary(plan.frozen)}",
            f"training with {job.options.optimizer}, at the rate {self.rates.description}",
            f"samples: {job.data.count:,}, steps: {self.steps:,}, batch size: {self.batch}"
            + (f" x {accumulate}" if accumulate > 1 else "")
            + (f", ranks: {ranks}, threads each" if ranks > 1 else ", threads")
            + f": {job.threads}",
        ]
        if job.data.first.fixed_batch is not None:
            notes.append(job.fixed_batch())
        if job.objective.needs_whole_batches and accumulate < ranks:
            notes.append(f"each rank takes whole batches of pairs; --accumulate {ranks} uses all")
        for note in () if self.world.rank else notes:
            observer.note(note)

    def train(self, folder: Path | None, resume: bool, observer: Observer) -> Module:
        observer = Observer() if self.world.rank else observer
        self._begin(folder, resume, observer)
        with _deferred_interrupt() as interrupted:
            while len(self.history.epochs) < self.options.epochs and not self._has_stalled(
                observer
            ):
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
        state = self.stepper.state
        del self.stepper  # its memory serves for the written weights
        if self.options.keep_best and (best := self.history.best):
            observer.note(f"keeping the weights of epoch {best.epoch}")
            state = self.best
        return self.trainee.written(state)

    def _has_stalled(self, observer: Observer) -> bool:
        best, patience = self.history.best, self.options.patience
        if patience is None or len(self.history.epochs) - (best.epoch if best else 0) < patience:
            return False
        observer.note(f"stopping early: --patience {patience} passed with no lower validation loss")
        return True

    def _state(self) -> Arrays:
        return self.stepper.state | {_BEST + name: array for name, array in self.best.items()}

    def _settings(self) -> dict[str, Any]:
        found = settings.of_run(self.job, self.how, self.options, self.rates, self.batch)
        if self.held_out is not None and self.options.keep_best:
            found["validate"] = self.held_out.fingerprint()
        return found

    def _begin(self, folder: Path | None, resume: bool, observer: Observer) -> None:
        if resume and folder is None:
            raise LegatoError("there is nothing to resume without a checkpoint folder")
        ours = self._settings() if folder is not None or self.world.size > 1 else {}
        plan = self.history.plan
        if other := difference(ours, self.world.first(ours)):
            raise LegatoError(f"rank 0 was started with {other}")
        if folder is not None and not self.world.rank:
            self.checkpoint = Checkpoint(folder, ours)
            if not self.checkpoint.path.exists():
                if resume:
                    observer.note(
                        f"there is no checkpoint in {folder}; starting from the beginning"
                    )
            elif resume:
                self.history = self.checkpoint.restore(self._state())
                observer.note(f"resuming after step {len(self.history.losses)} of {self.steps}")
            else:
                warn(f"{self.checkpoint.path} will be replaced; --resume would continue from it")
        self.history = dataclasses.replace(self.world.first(self.history), plan=plan)
        if (done := len(self.history.losses)) > self.steps:
            raise LegatoError(f"the checkpoint is past --epochs {self.options.epochs} already")
        self._saved = (done, time.monotonic())
        for array in self._state().values() if done else ():
            self.world.take_first(array)

    def _step(self, step: int, interrupted: threading.Event, observer: Observer) -> bool:
        """Returns whether to go on."""
        objective, batches = self.job.objective, self._next_batches(step)
        with about(f"step {step + 1}"):
            shards = list(self._shards(batches))
            counts = [objective.counts(batch.labels, samples) for batch, _, samples in shards]
            self.world.add_up(totals := sum(counts, np.zeros(len(objective.goals))))
            parts = [
                MicroBatch(self._feeds(batch), first, objective.shares(count, totals))
                for (batch, first, _), count in zip(shards, counts)
            ]
            rates = {
                name: self.options.scheduled(rate, step, self.steps)
                for name, rate in self.rates.values.items()
            }
            own = self.stepper(parts, rates)
        self.world.add_up(agreed := np.array([own, interrupted.is_set()], np.float64))
        loss, stop = map(float, agreed)
        if not math.isfinite(loss):
            raise self._diverged(
                f"the loss is {'NaN' if math.isnan(loss) else loss} at step {step + 1}"
            )
        self.history.losses.append(loss)
        self.history.counts.append(float(totals[0]))
        observer.step(step + 1, self.steps, sum(len(each.samples) for each in batches), loss)
        return not stop

    def _next_batches(self, step: int) -> list[Picked]:
        epoch, index = divmod(step, self.steps_per_epoch)
        data, accumulate = self.job.data, self.options.accumulate

        def in_order(places: np.ndarray) -> np.ndarray:
            seed = self.job.options.seed
            return (
                order.shuffled(places, data.count, seed, epoch) if self.options.shuffle else places
            )

        if self._batches is None or not index:
            self._batches = data.batches(self.batch, in_order, index * accumulate)
        return list(itertools.islice(self._batches, accumulate))

    def _shards(self, batches: list[Picked]) -> Iterator[tuple[Batch, int, int]]:
        """This rank's share of each batch, its place among the step's samples, and its size."""
        start, world = 0, self.world
        for number, (data, samples) in enumerate(batches):
            places = np.arange(len(samples))
            if not self.job.objective.needs_whole_batches:
                places = np.array_split(places, world.size)[world.rank]
            elif number % world.size != world.rank:
                places = places[:0]
            if len(places):
                yield self.job.batch(data, samples[places], samples), start + places[0], len(places)
            start += len(samples)

    def _feeds(self, batch: Batch) -> Arrays:
        given = self.stepper.names.given
        return batch.feeds | {given[name]: labels for name, labels in batch.labels.items()}

    def _end_epoch(self, observer: Observer) -> None:
        history = self.history
        scores: tuple[float | None, ...] = ()
        self._require_finite()
        if self.held_out is not None:
            tuned = Typed(self.trainee.written(self.stepper.state))
            batch = self.job.data.first.fixed_batch or self.batch
            found = score(tuned, self.job, self.held_out, batch, self.world)
            scores = found.loss, found.accuracy
        # Checkpoints of release 0.1.0 lack the counts.
        counts = [self.batch * self.options.accumulate] * self.steps_per_epoch + history.counts
        losses, counts = (each[-self.steps_per_epoch :] for each in (history.losses, counts))
        loss = float(np.average(losses, weights=counts if any(counts) else None))
        history.epochs.append(Epoch(len(history.epochs) + 1, len(history.losses), loss, *scores))
        history.counts.clear()
        if history.best is history.epochs[-1]:
            for name, array in self.best.items():
                array[...] = self.stepper.state[name]
        self._save()
        observer.epoch(history.epochs[-1], self.options.epochs)

    def _require_finite(self) -> None:
        """A step can spoil the weights though its loss was finite."""
        done, state = len(self.history.losses), self.stepper.state
        if spoiled := next((n for n, array in state.items() if not np.isfinite(array).all()), None):
            raise self._diverged(f"'{spoiled}' holds NaN or infinity after step {done}")

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._require_finite()
            self.checkpoint.save(self._state(), self.history)
        self._saved = (len(self.history.losses), time.monotonic())

    def _diverged(self, what: str) -> LegatoError:
        remedy = "look for NaN in the data, lower --lr, or set --clip-norm or --warmup"
        return LegatoError(f"{what}: {remedy}{self._fallback()}")

    def _fallback(self) -> str:
        if self.checkpoint is None or not self._saved[0]:
            return ""
        return f"; {self.checkpoint.path} holds step {self._saved[0]}, for --resume"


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
