"""What one command reads and what it will write, so that no output takes the place of an input.

Whatever opens a user's file calls `note_input`, and every write goes through `require_unread`. An
output that is announced by `note_output` fails as soon as both are known, and not after the work.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from legato.errors import LegatoError


@dataclass
class _Ledger:
    inputs: dict[tuple[int, int], Path] = field(default_factory=dict)  # by device and inode
    unwritten: set[Path] = field(default_factory=set)
    replaceable: set[Path] = field(default_factory=set)


_current: ContextVar[_Ledger] = ContextVar("ledger")


def _ledger() -> _Ledger:
    """Outside a command, nothing is remembered."""
    return _current.get(_Ledger())


@contextlib.contextmanager
def inputs_guarded() -> Iterator[None]:
    """The span of a command. One within another shares its ledger."""
    token = _current.set(_ledger())
    try:
        yield
    finally:
        _current.reset(token)


def note_input(path: Path) -> None:
    ledger = _ledger()
    if identity := _identity(path):
        ledger.inputs[identity] = path
        for output in ledger.unwritten:
            require_unread(output)


def note_output(path: Path, source: Path | None = None) -> None:
    """Only a model may replace an input, and only the `source` that it is made from."""
    if source is not None and _is_same(path, source):
        _ledger().replaceable.add(path)
    require_unread(path)
    _ledger().unwritten.add(path)


def note_written(path: Path) -> None:
    """From now on it may be read back."""
    _ledger().unwritten.discard(path)
    _ledger().replaceable.add(path)


def require_unread(path: Path, others: Iterable[Path | None] = ()) -> None:
    """`others` are inputs that may have been read before the command, as by a Python program."""
    ledger, identity = _ledger(), _identity(path)
    noted = ledger.inputs.get(identity) if identity and path not in ledger.replaceable else None
    if any(_is_same(path, file) for file in (noted, *others) if file is not None):
        raise LegatoError(f"cannot write {path}: it is one of the inputs; choose another name")


def _identity(path: Path) -> tuple[int, int] | None:
    """Of a regular file, by whichever name. A terminal or a pipe loses nothing to a write."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_same(a: Path, b: Path) -> bool:
    identity = _identity(a)
    return identity is not None and identity == _identity(b)
