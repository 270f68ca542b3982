"""Users' text files, which are in UTF-8, UTF-16 or Windows-1252, whole or line by line."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import chardet

from legato.errors import InputError
from legato.frontends.ledger import note_input

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLOCK = 1 << 16
_NO_TEXT = re.compile("[\0\udc80-\udcff]")  # the second are the bytes that did not decode
_REMEDY = "save it as UTF-8"


class TextFile:
    def __init__(self, path: Path) -> None:
        note_input(path)
        self.path = path
        with _reading(), path.open("rb") as file:
            # Plain ASCII reads the same in all of them, so the sample starts where that ends.
            blocks = iter(partial(file.read, _BLOCK), b"")
            sample = next((b for b in blocks if not b.isascii() or b"\0" in b), b"")
            sample += file.read(_BLOCK)
        found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
        if found["encoding"] is None:
            raise InputError(f"it is not text in UTF-8, UTF-16 or Windows-1252; {_REMEDY}")
        self.encoding = found["encoding"]

    @property
    def notes(self) -> list[str]:
        """Text in any other code page would pass for Windows-1252 too."""
        note = f"{self.path.name} is read as Windows-1252; if it is not, {_REMEDY}"
        return [note] if self.encoding == "cp1252" else []

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Each ends in a plain newline. One of more than `longest` characters comes in parts."""
        with _reading(), self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            number = 1
            for line in iter(partial(file.readline, longest), ""):
                if _NO_TEXT.search(line):
                    found = f"line {number} is not text in the file's encoding, {self.encoding}"
                    remedy = "delete its NUL characters" if "\0" in line else _REMEDY
                    raise InputError(f"{found}; {remedy}")
                number += line.endswith("\n")
                yield line


def read_text(path: Path) -> str:
    return "".join(TextFile(path).lines())


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"its UTF-16 is damaged or cut short; {_REMEDY}") from None
