"""Labels as people write them, which are the names of classes or numbers."""

import re

import numpy as np

from legato.data.reading import LabelKind, Reading
from legato.data.tables import NUMBER, Column, comma_hint
from legato.errors import warn
from legato.messages import suggestion

_WHOLE = re.compile(r"-?\d+")


def read_labels(column: Column, reading: Reading) -> tuple[np.ndarray, list[str] | None]:
    """The labels, and the names of the classes if they are those."""
    has_lists = any(isinstance(cell, list) for cell in column.cells)
    is_open = reading.labels is LabelKind.EITHER and reading.classes is None
    if reading.labels is LabelKind.NUMBERS:
        return column.numbers(), None
    is_numeric = column.is_numeric() or all(
        NUMBER.fullmatch(str(cell)) or comma_hint(cell) for cell in column.cells
    )
    if has_lists or (is_open and is_numeric):
        return as_numbers(column), None
    # A spreadsheet or pandas may have made 1.0 of 1.
    names = [re.sub(r"^(-?\d+)\.0+$", r"\1", name.strip()) for name in column.texts()]
    classes = reading.classes or _sorted(set(names))
    numbers = {name: number for number, name in enumerate(classes)}
    are_words = not any(NUMBER.fullmatch(name) or comma_hint(name) for name in classes)
    if is_numeric and are_words and not numbers.keys() >= set(names):
        return as_numbers(column), None
    for row, name in enumerate(names):
        if name not in numbers:
            found = f"is '{name}', which is none of the model's classes"
            raise column.fault(row, found + suggestion(name, classes))
    return np.array([numbers[name] for name in names]), classes


def as_numbers(column: Column) -> np.ndarray:
    """Integers where all are written as such."""
    numbers = column.numbers()
    is_whole = (numbers == np.round(numbers)).all() and not any("." in str(c) for c in column.cells)
    return numbers.astype(np.int64) if is_whole else numbers


def _sorted(names: set[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            warn(f"'{other}' and '{name}' are two classes, though they differ only in letter case")
    is_numeric = all(map(_WHOLE.fullmatch, names))
    return sorted(sorted(names), key=int) if is_numeric else sorted(names)
