"""A column of labels as numbers, or as classes with names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from legato.data.reading import LabelKind, Reading
from legato.data.sheet import is_number
from legato.data.tables import Column
from legato.errors import warn
from legato.messages import suggestion

_WHOLE = re.compile(r"-?\d+")
_SHORTEST_WORD = 3  # letters
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# What programs write for a missing value. The second may also be meant, as for North America.
_MISSING = ("nan", "NaN", "NAN", "#N/A", "<NA>", "\\N")
_PERHAPS_MISSING = ("NA", "N/A", "n/a", "null", "NULL")


def read_labels(column: Column, reading: Reading) -> tuple[np.ndarray, list[str] | None]:
    """The labels, and the names of the classes if they are those."""
    if reading.labels is LabelKind.NUMBERS:
        return column.numbers(), None
    is_open = reading.labels is LabelKind.EITHER and reading.classes is None
    is_numeric = column.is_numeric()
    if is_numeric and (is_open or column.has_lists()):
        return as_numbers(column), None
    if reading.is_version_1:  # to which each spelling was a class
        names = [_without_point(name.strip()) for name in column.texts()]
        classes = reading.classes or _in_order(set(names))
    else:
        names = list(map(_spelling, column.texts()))
        classes = reading.classes or _found_classes(column, names)
    numbers = _numbering(classes)
    are_words = not any(map(is_number, classes))
    if is_numeric and are_words and not numbers.keys() >= set(names):
        return as_numbers(column), None
    labels = [numbers.get(name, numbers.get(_loosely(name))) for name in names]
    if None in labels:
        name = names[row := labels.index(None)]
        found = f"is '{name}', which is none of the model's classes"
        raise column.fault(row, found + suggestion(name, classes))
    return np.array(labels), classes


def as_numbers(column: Column) -> np.ndarray:
    """Integers where all are written as such."""
    numbers = column.numbers()
    marks = ".," if column.has_decimal_commas else "."
    is_whole = ((numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)).all()
    has_mark = any(mark in str(cell) for cell in column.cells for mark in marks)
    return numbers.astype(np.int64) if is_whole and not has_mark else numbers


def _spelling(name: str) -> str:
    """One for all that look the same."""
    return _without_point(" ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).split()))


def _without_point(name: str) -> str:
    """A spreadsheet or pandas may have made 1.0 of 1."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _loosely(name: str) -> str:
    """In any letter case or width, and without a full stop after a word."""
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", _spelling(name)).casefold())


def _numbering(classes: list[str]) -> dict[str, int]:
    """By each name, and by its loose spelling unless another class shares that."""
    loose: dict[str, list[int]] = {}
    for number, name in enumerate(classes):
        loose.setdefault(_loosely(name), []).append(number)
    numbers = {name: found[0] for name, found in loose.items() if len(found) == 1}
    numbers |= {_spelling(name): number for number, name in enumerate(classes)}
    return numbers | {name: number for number, name in enumerate(classes)}


def _found_classes(column: Column, names: list[str]) -> list[str]:
    found = set(names)
    are_numbers = all(map(is_number, found - {*_MISSING, *_PERHAPS_MISSING}))
    for name in filter(found.__contains__, ("", *_MISSING, *_PERHAPS_MISSING)):
        if are_numbers or name not in _PERHAPS_MISSING:
            remedy = "delete the row, or rename the class if it is one"
            raise column.fault(names.index(name), f"is '{name}', a missing value; {remedy}")
        place = column.places[names.index(name)]
        warn(f"{place}: '{name}' is taken for a class; delete its rows if it is a missing value")
    return _in_order(_one_spelling_each(column, names))


def _in_order(names: Iterable[str]) -> list[str]:
    classes = sorted(names)
    return sorted(classes, key=int) if all(map(_WHOLE.fullmatch, classes)) else classes


def _one_spelling_each(column: Column, names: list[str]) -> list[str]:
    """A word is the same class in any letter case, and goes by its commonest spelling.

    Single letters are classes apart, as in an alphabet. Two may be either: No and no, Aa and AA.
    """
    classes, spellings = list[str](), dict[str, str]()
    for name, _ in Counter(sorted(names)).most_common():
        usual = spellings.setdefault(_loosely(name), name)
        if usual == name or len(name) == len(usual) == 1:
            classes.append(name)
            continue
        row = names.index(name)
        if len(_loosely(name)) < _SHORTEST_WORD:
            remedy = "spell them alike, or rename one if they are two classes"
            raise column.fault(row, f"is '{name}', and elsewhere '{usual}'; {remedy}")
        warn(f"{column.places[row]}: '{name}' is taken for the class '{usual}'")
    return classes
