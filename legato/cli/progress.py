"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Self

from rich import progress as bars
from rich.console import Console

from legato.cli import output
from legato.progress import Progress

_QUIET = 30  # the most seconds without a line, where there is no bar


class Display(Progress):
    """A context manager, which takes its bars down when it ends."""

    def __init__(self) -> None:
        self._bars = bars.Progress(
            bars.BarColumn(), bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.TimeRemainingColumn(), bars.TextColumn("left"),
            console=Console(stderr=True), transient=True, redirect_stdout=False,
            refresh_per_second=4, disable=not sys.stderr.isatty(),
        )  # fmt: skip
        self._tasks: dict[str, bars.Task] = {}
        self._last_line = time.perf_counter()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Without the bars, which would run into what is printed on standard output."""
        if not self._bars.disable:
            self._bars.stop()
        yield
        self._bars.start()

    def note(self, text: str) -> None:
        output.note(text)
        self._last_line = time.perf_counter()

    def count(self, title: str, done: int, total: int, status: str = "") -> None:
        if title not in self._tasks:
            self._bars.add_task(title, total=total, completed=done)
            self._tasks[title] = self._bars.tasks[-1]
        task, description = self._tasks[title], f"{title}  {status}".rstrip()
        self._bars.update(task.id, description=description, completed=done)
        if done >= total:
            self._bars.remove_task(self._tasks.pop(title).id)
        elif self._bars.disable and time.perf_counter() - self._last_line > _QUIET:
            left = task.time_remaining
            rest = "" if left is None else f"  {timedelta(seconds=left)} left"
            self.note(f"{done}/{total} {description}{rest}")
