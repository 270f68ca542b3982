"""Printing. Names come from users' files, so nothing printed may drive the terminal."""

import json
import math
import re
import sys
from dataclasses import dataclass
from typing import Any, TextIO

from legato.messages import printable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Result:
    """What a command returns: `data` is printed for `--json`, and `text` otherwise."""

    data: Any
    text: str
    status: int = 0


def _write(text: str, stream: TextIO) -> None:
    text = "\n".join(map(printable, text.rstrip("\n").split("\n")))
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show(text: str) -> None:
    """A result, on standard output."""
    _write(text, sys.stdout)


def stream(piece: str) -> None:
    """A piece of running text, on standard output. It keeps its newlines and tabs."""
    text = _CONTROL.sub(lambda found: printable(found[0]), piece)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def note(text: str) -> None:
    """Progress, a warning or an error, on standard error."""
    _write(text, sys.stderr)


def print_json(data: Any) -> None:
    print(json.dumps(_plain(data), indent=2), flush=True)


def _plain(data: Any) -> Any:
    """In JSON's types. It has no NaN or infinity, so those become strings."""
    if hasattr(data, "tolist"):
        data = data.tolist()
    if isinstance(data, dict):
        return {str(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_plain, data))
    is_number = isinstance(data, int) or (isinstance(data, float) and math.isfinite(data))
    return data if is_number or data is None else str(data)
