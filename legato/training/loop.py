"""The training loop: steps, the end of each epoch, and when to save or stop."""

import math
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from legato.data.dataset import Picked
from legato.errors import LegatoError, about
from legato.ir import Module
from legato.progress import Progress
from legato.training import sharding
from legato.training.checkpoint import Checkpoint, difference, settings_of
from legato.training.history import Epoch, History
from legato.training.interrupts import deferred_interrupt
from legato.training.run import Run
from legato.training.validation import score


class Observer(Progress):
    """Is told how a run goes, on rank 0. This one does nothing with it."""

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        """`done` of `steps` are over, and the last had that many samples."""

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """An epoch is over."""


class TrainingLoop:
    """Every rank runs it, and only rank 0 has a checkpoint."""

    def __init__(self, run: Run, observer: Observer) -> None:
        self.run, self.options, self.world, self.observer = run, run.options, run.world, observer
        self.history = History(run.plan.objective, plan=run.plan)
        self.checkpoint: Checkpoint | None = None
        self.state = run.stepper.state  # which each step updates in place
        weights = {*run.trainee.trained, *run.job.model.named} if self.options.keep_best else ()
        self.best = {name: array.copy() for name, array in self.state.items() if name in weights}
        self.saved = self.state | {f"best:{name}": array for name, array in self.best.items()}

    def train(self, folder: Path | None, resume: bool) -> Module:
        """The user's model with the tuned weights."""
        self._begin(folder, resume)
        batches = sharding.batches_by_step(self.run, self.history.steps)
        with deferred_interrupt() as interrupted:
            while not self._is_over():
                last_step = (len(self.history.epochs) + 1) * self.run.steps_per_epoch
                while self.history.steps < last_step:
                    self._step(next(batches), interrupted)
                self._end_epoch()
        del self.run.stepper  # its memory serves for the written weights
        if self.options.keep_best and (best := self.history.best):
            self.observer.note(f"keeping the weights of epoch {best.epoch}")
            return self.run.trainee.written(self.best)
        return self.run.trainee.written(self.state)

    def _begin(self, folder: Path | None, resume: bool) -> None:
        """Bring every rank to the checkpoint's step, if there is one to resume."""
        if resume and folder is None:
            raise LegatoError("there is nothing to resume without a checkpoint folder")
        ours = settings_of(self.run) if folder is not None or self.world.size > 1 else {}
        if other := difference(ours, self.world.first(ours)):
            raise LegatoError(f"rank 0 was started with {other}")
        if folder is not None and not self.world.rank:
            self.checkpoint = Checkpoint(folder, ours, self.run.trainee)
            self.history = self.checkpoint.begin(self.saved, self.history, resume, self.observer)
        self.history = replace(self.world.first(self.history), plan=self.run.plan)
        if self.history.steps > self.run.steps:
            raise LegatoError(f"the checkpoint is past --epochs {self.options.epochs} already")
        if self.history.steps:
            self.observer.note(f"resuming after step {self.history.steps} of {self.run.steps}")
            for array in self.saved.values():
                self.world.take_first(array)

    def _is_over(self) -> bool:
        done, best, patience = len(self.history.epochs), self.history.best, self.options.patience
        if done >= self.options.epochs:
            return True
        if patience is None or done - (best.epoch if best else 0) < patience:
            return False
        reason = f"--patience {patience} passed with no lower validation loss"
        self.observer.note(f"stopping early: {reason}")
        return True

    def _step(self, batches: list[Picked], interrupted: threading.Event) -> None:
        run, step = self.run, self.history.steps + 1
        rates = {
            name: self.options.scheduled(rate, step - 1, run.steps)
            for name, rate in run.rates.values.items()
        }
        with about(f"step {step}"):
            parts, count = sharding.micro_batches(run, batches)
            own_loss = run.stepper(parts, rates)
        # One message sums the loss, and tells every rank whether any was interrupted.
        totals = np.array([own_loss, interrupted.is_set()], np.float64)
        self.world.add_up(totals)
        loss, must_stop = totals.tolist()
        if not math.isfinite(loss):
            shown = "NaN" if math.isnan(loss) else loss
            raise self._diverged(f"the loss is {shown} at step {step}")
        self.history.losses.append(loss)
        self.history.counts.append(count)
        self.observer.step(step, run.steps, sum(len(each.samples) for each in batches), loss)
        unsaved = time.monotonic() - self.checkpoint.saved_at if self.checkpoint else 0
        if must_stop or unsaved >= self.options.checkpoint_seconds:
            self._save()
        if must_stop:
            self.world.first(None)  # the other ranks wait for the checkpoint
            self.observer.note(f"stopped after step {step}{self._fallback()}")
            raise KeyboardInterrupt

    def _end_epoch(self) -> None:
        run, history = self.run, self.history
        self._require_finite()
        if run.held_out is None:
            history.end_epoch(None, None)
        else:
            tuned = run.trainee.written(self.state)
            batch = run.job.data.first.fixed_batch or run.batch
            scores = score(tuned, run.job, run.held_out, batch, self.world)
            history.end_epoch(scores.loss, scores.accuracy)
        if history.best is history.epochs[-1]:
            for name, array in self.best.items():
                array[...] = self.state[name]
        self._save()
        self.observer.epoch(history.epochs[-1], self.options.epochs)

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._require_finite()
            self.checkpoint.save(self.saved, self.history)

    def _require_finite(self) -> None:
        """A step can spoil the weights though its loss was finite."""
        for name, array in self.state.items():
            if not np.isfinite(array).all():
                step = self.history.steps
                raise self._diverged(f"'{name}' holds NaN or infinity after step {step}")

    def _diverged(self, what: str) -> LegatoError:
        remedy = "look for NaN in the data, lower --lr, or set --clip-norm or --warmup"
        return LegatoError(f"{what}: {remedy}{self._fallback()}")

    def _fallback(self) -> str:
        """The end of a message, which says where the run can be taken up."""
        if self.checkpoint is None or not self.checkpoint.step:
            return ""
        return f"; {self.checkpoint.path} holds step {self.checkpoint.step}, for --resume"
