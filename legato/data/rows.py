"""The rows of a table as samples: their labels, and for a model of numbers, their features."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from legato.data.classes import as_numbers, read_labels
from legato.data.dataset import LABELS, Dataset
from legato.data.reading import Reading
from legato.data.tables import Column, Table
from legato.errors import InputError
from legato.ir import Arrays, dims
from legato.messages import some


class Rows(Dataset):
    """`table` is None for a plain text, which has no labels."""

    def __init__(self, table: Table | None, reading: Reading) -> None:
        super().__init__(reading)
        self.table = table
        if table is not None:
            self.count = len(table.places)
            self.notes += table.notes
            if "label" in table.roles and reading.has_labels:
                self.labels[LABELS], self.classes = read_labels(table.roles["label"], reading)
            if not reading.is_streamed:
                for column in filter(_holds_labels, table.columns.values()):
                    self.labels[column.name] = as_numbers(column)

    def place(self, sample: int) -> str:
        return f"window {sample + 1}" if self.table is None else self.table.places[sample]

    def describe(self, sample: int) -> dict[str, Any]:
        if self.table is None:
            return {"window": sample + 1}
        return {column.name: column.cells[sample] for column in self.table.columns.values()}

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
        columns = _feature_columns(table, reading)
        names = [column.name for column in columns]
        width = dims.product(x.shape[1:])
        has_lists = any(column.has_lists() for column in columns)
        if not columns or (isinstance(width, int) and width != len(columns) and not has_lists):
            if reading.has_labels:
                table.role("label")  # its absence is the likelier cause
            found = f"{table.header} names {len(columns)} beside the labels: {some(names, 12)}"
            is_too_many = isinstance(width, int) and len(columns) > width
            remedy = "; delete those that are no features" * is_too_many
            raise InputError(f"'{x.name}' takes {width} columns, but {found}{remedy}")
        super().__init__(table, reading)
        may_lack = x in reading.non_finite_inputs
        parts = [column.fitted(x, may_lack) for column in columns]
        self._values = np.hstack([part.reshape(self.count, -1) for part in parts])
        if self._values.shape[1] == width:
            self._values = self._values.reshape(self.count, *map(int, x.shape[1:]))
        elif len(parts) == 1 and parts[0].ndim == x.rank:
            self._values = parts[0]
        self._require_fit(str(x.name), self._values, x)
        self.preprocessing = {"columns": names}
        self.notes.append(f"'{x.name}' is the columns {some(names, 8)}")

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, None]:
        return {str(self._x.name): self._values[samples].astype(self._x.dtype)}, None

    def _identity(self) -> str:
        total = self._values.astype(np.float64, copy=False).sum()
        return repr((self._values.shape, total, self.classes))

    def _contents(self) -> Iterator[np.ndarray]:
        yield self._values


def _feature_columns(table: Table, reading: Reading) -> list[Column]:
    if names := reading.preprocessing.get("columns"):
        return [table.named(name) for name in names]
    others = (column for column in table.columns.values() if column is not table.roles.get("label"))
    return [column for column in others if not _holds_labels(column)]
