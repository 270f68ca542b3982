"""A table of any format whose rows have been counted, and are not yet in memory."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

NUMBER = re.compile(r"[-+−]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
NUMBER_WITH_COMMAS = re.compile(r"[-+]?[\d.]*,[\d.,]+([eE][-+]?\d+)?")


class Row(NamedTuple):
    place: str  # where the user finds it
    cells: Sequence[Any]  # one for each name: strings, or whatever JSON holds


@dataclass(frozen=True)
class Sheet:
    header: str  # what holds the names, for messages
    names: Sequence[str]
    count: int
    rows: Callable[[], Iterator[Row]]  # each call reads from the start
    notes: Sequence[str] = ()
    has_decimal_commas: bool = False


def key_of(name: str) -> str:
    """A name counts in any letter case and Unicode spelling, and without the spaces around it."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def is_number(text: str) -> bool:
    """With a decimal point or with commas."""
    return bool(NUMBER.fullmatch(text) or NUMBER_WITH_COMMAS.fullmatch(text))
