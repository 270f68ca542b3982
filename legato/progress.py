"""How long work tells what it is doing. The command line subclasses `Progress` to show it."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """As it is, it shows nothing."""

    def note(self, text: str) -> None:
        """A line that is worth keeping."""

    def count(self, title: str, done: int, total: int, status: str = "") -> None:
        """So much of a task is done. The task ends when `done` reaches `total`."""

    def track(self, items: Sequence[Item], title: str) -> Iterator[Item]:
        """The items of a task, counted as they are taken."""
        for done, item in enumerate(items):
            self.count(title, done, len(items))
            yield item
        self.count(title, len(items), len(items))


SILENT = Progress()
