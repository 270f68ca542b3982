"""What `legato train` shows while it runs: lines on standard error, and a bar on a terminal."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from legato.cli import output
from legato.training.history import Epoch
from legato.training.loop import Observer

_QUIET = 30  # the most seconds without a line, where there is no bar


class Display(Observer):
    def __init__(self, bar: Progress) -> None:
        self.bar, self.last_line = bar, time.perf_counter()
        self.recent: deque[tuple[float, int, float]] = deque(maxlen=20)  # time, samples and loss

    def note(self, text: str) -> None:
        output.note(text)
        self.last_line = time.perf_counter()

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        self.recent.append((time.perf_counter(), samples, loss))
        times, counts, losses = zip(*self.recent)
        status = f"loss {sum(losses) / len(losses):.4g}"
        if times[-1] > times[0]:
            status += f"  {sum(counts[1:]) / (times[-1] - times[0]):,.1f} samples/s"
        if self.bar.disable and len(times) > 1 and times[-1] - self.last_line > _QUIET:
            left = (steps - done) * (times[-1] - times[0]) / (len(times) - 1)
            self.note(f"step {done}/{steps}: {status}  {timedelta(seconds=round(left))} left")
        if not self.bar.task_ids:
            self.bar.add_task(status, total=steps, completed=done)
        self.bar.update(self.bar.task_ids[0], description=status, completed=done)

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        self.note(f"epoch {epoch.epoch}/{epochs}: {scores(epoch)}")


def scores(epoch: Epoch) -> str:
    text = f"loss {epoch.loss:.4g}"
    if epoch.validation_loss is not None:
        text += f", validation loss {epoch.validation_loss:.4g}"
    if epoch.validation_accuracy is not None:
        text += f", accuracy {epoch.validation_accuracy:.2%}"
    return text


@contextlib.contextmanager
def display() -> Iterator[Display]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(
        *columns, TimeRemainingColumn(), TextColumn("left"), console=Console(stderr=True),
        transient=True, redirect_stdout=False, refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    ) as bar:  # fmt: skip
        yield Display(bar)
