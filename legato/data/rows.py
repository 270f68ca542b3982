"""The rows of a table as samples: their labels, and for a model of numbers, their features."""

import re

import numpy as np

from legato.data.dataset import LABELS, Dataset
from legato.data.reading import LabelKind, Reading
from legato.data.tables import NUMBER, Column, Table, comma_hint
from legato.errors import InputError, warn
from legato.ir import Arrays, dims
from legato.messages import some, suggestion

_WHOLE = re.compile(r"-?\d+")


class Rows(Dataset):
    """`table` is None for a plain text, which has no labels."""

    def __init__(self, table: Table | None, reading: Reading) -> None:
        super().__init__(reading)
        self.table = table
        if table is not None:
            self.count = len(table.places)
            if "label" in table.roles and reading.has_labels:
                self.labels[LABELS], self.classes = read_labels(table.roles["label"], reading)
            for column in filter(_holds_labels, table.columns.values()):
                self.labels[column.name] = as_numbers(column)

    def place(self, sample: int) -> str:
        return f"window {sample + 1}" if self.table is None else self.table.places[sample]

    def require_labels(self, name: str) -> np.ndarray:
        if name in self.labels:
            return self.labels[name]
        if self.table is None:
            raise InputError("a plain text has no labels; use --loss next-token, or a table")
        column = self.table.role("label") if name == LABELS else self.table.named(name)
        return as_numbers(column)


def _holds_labels(column: Column) -> bool:
    return column.name.casefold().endswith("_labels") and column.is_numeric()


class Features(Rows):
    """The columns that are not labels are the model's one input."""

    def __init__(self, table: Table, reading: Reading) -> None:
        x = self._x = reading.only_input("a table without a text column")
        if names := reading.preprocessing.get("columns"):
            columns = [table.named(name) for name in names]
        else:
            others = (c for c in table.columns.values() if c is not table.roles.get("label"))
            columns = [column for column in others if not _holds_labels(column)]
        names = [column.name for column in columns]
        width = dims.product(x.shape[1:])
        has_lists = any(isinstance(column.cells[0], list) for column in columns)
        if not columns or (isinstance(width, int) and width != len(columns) and not has_lists):
            if reading.has_labels:
                table.role("label")  # its absence is the likelier cause
            found = f"{table.header} names {len(columns)} beside the labels: {some(names, 12)}"
            raise InputError(f"'{x.name}' takes {width} columns, but {found}")
        super().__init__(table, reading)
        self._values = np.hstack([column.numbers().reshape(self.count, -1) for column in columns])
        if self._values.shape[1] == width:
            self._values = self._values.reshape(self.count, *map(int, x.shape[1:]))
        self._require_fit(str(x.name), self._values, x)
        if not x.is_float and (self._values != np.round(self._values)).any():
            raise InputError(f"'{x.name}' is {x.dtype}, and the table holds fractions")
        self.preprocessing = {"columns": names}
        self.notes.append(f"'{x.name}' is the columns {some(names, 8)}")

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, None]:
        return {str(self._x.name): self._values[samples].astype(self._x.dtype)}, None

    def _identity(self) -> str:
        return repr((self._values.shape, self._values.sum(), self.classes))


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
