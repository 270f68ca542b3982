"""Writing a file so that a kill or a full disk leaves the old one as it was."""

import contextlib
import glob
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from legato.errors import LegatoError
from legato.frontends.ledger import note_output, note_written, require_unread


def is_special(path: Path) -> bool:
    """Whether it is a device or a pipe, which must be written to and not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def require_writable(path: Path, source: Path | None = None) -> None:
    """Fail now, and not after long work, if a file could not be written, or is an input.

    A model may take the place of its `source`.
    """
    folder = real_path(path).parent
    if path.is_dir():
        raise LegatoError(f"cannot write {path}: it is a folder")
    if not is_special(path) and not folder.is_dir():  # Windows' NUL is in no folder
        raise LegatoError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(path if is_special(path) else folder, os.W_OK):
        raise LegatoError(f"cannot write {path}: Permission denied")
    note_output(path, source)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. A link keeps pointing at it."""
    require_unread(path)
    try:
        if not is_special(path):
            _remove_dead_drafts(path)
        with _streaming(path) if is_special(path) else _replacing(real_path(path)) as file:
            yield file
    except OSError as error:
        raise LegatoError(f"cannot write {path}: {error.strerror}") from None
    note_written(path)


def discard(path: Path) -> None:
    """Delete a file, though it may be mapped.

    Windows holds on to such a file's name, so it is moved aside, and goes with its last handle.
    """
    if sys.platform == "win32":
        os.close(os.open(path.rename(_draft_name(path)), os.O_RDONLY | os.O_TEMPORARY))
    else:
        path.unlink()


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


class _Stream(io.FileIO):
    """The null device claims to have a position, which stays 0. zipfile would rely on it."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        raise io.UnsupportedOperation("a device has no position")


def _streaming(path: Path) -> BinaryIO:
    return io.BufferedWriter(_Stream(path, "w"))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    with _draft(path) as draft:
        with draft.open("r+b") as file:
            yield file
            if path.exists():  # only then could a power cut lose something
                shutil.copymode(path, draft)
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)


def _draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """A new empty file, which is locked for as long as its writer lives."""
    while True:
        draft = _draft_name(path)
        draft.touch(exist_ok=False)
        try:
            with _locked(draft, wait=True):
                if draft.exists():  # another writer may have taken it for a dead one's
                    yield draft
                    return
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Windows needs no lock, since it deletes no file that is open."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*[OSError] if wait else []):  # some file systems have no locks
            file = stack.enter_context(path.open("rb"))
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove_dead_drafts(path: Path) -> None:
    """Those that a killed writer left of a file, or of the data file beside it."""
    real = real_path(path)
    for draft in real.parent.glob(f".{glob.escape(real.name[:50])}*.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(OSError):
            if draft.is_file():
                with _locked(draft, wait=False):
                    draft.unlink()
