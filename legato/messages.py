"""Phrases and checks of arguments that many layers word alike."""

import difflib
import math
import os
import shlex
from collections.abc import Iterable, Sequence

from legato.errors import LegatoError

Names = str | Iterable[str] | None


def listed(names: Names) -> list[str] | None:
    """A single string serves wherever a list of names is taken."""
    return None if names is None else [names] if isinstance(names, str) else list(names)


def some(items: Sequence[str], shown: int = 3) -> str:
    """The first few, for a message."""
    more = len(items) - shown
    return ", ".join(items[:shown]) + (f" and {more} more" if more > 0 else "")


def file_size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def shell_word(value: object) -> str:
    """The value of a suggested flag, quoted where this system's shell would take it apart."""
    quoted = shlex.quote(str(value))
    if os.name != "nt" or quoted == str(value):
        return quoted
    return '"' + str(value).replace('"', '""') + '"'


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a name that is not valid."""
    lowered = {other.lower(): other for other in valid}
    if close := difflib.get_close_matches(name.lower(), lowered, 1):
        return f"; did you mean '{lowered[close[0]]}'?"
    return f"; choose from {', '.join(lowered.values())}" if 0 < len(lowered) <= 16 else ""


def require_choice(flag: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise LegatoError(f"there is no {flag} '{value}'; choose from {', '.join(choices)}")


def require_number(flag: str, value: float | None, least: int) -> None:
    if value is not None and not least <= value < math.inf:
        raise LegatoError(f"{flag} must be a finite number of at least {least}, not {value}")


def printable(text: object) -> str:
    """On one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
