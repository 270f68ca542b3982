"""The rows of a table as samples: their labels, and for a model of numbers, their features."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from legato.data.classes import as_numbers, read_labels
from legato.data.dataset import LABELS, Dataset
from legato.data.reading import Reading
from legato.data.tables import Column, Table
from legato.errors import InputError
from legato.ir import Arrays, Tensor, dims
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
    """The columns that are not labels are the model's one input. Each of several has its own."""

    def __init__(self, table: Table, reading: Reading) -> None:
        if len(reading.inputs) > 1:
            remedy = "; the model has several inputs, and each takes the column of its name"
            columns = {x: [table.named(str(x.name), remedy)] for x in reading.inputs}
        else:
            x = reading.only_input("a table without a text column")
            columns = {x: _feature_columns(x, table, reading)}
            _require_width(x, columns[x], table, reading)
        super().__init__(table, reading)
        self._values = {x: self._joined(x, its, reading) for x, its in columns.items()}
        if len(columns) == 1:
            ((x, its),) = columns.items()
            names = [column.name for column in its]
            self.preprocessing = {"columns": names}
            self.notes.append(f"'{x.name}' is the columns {some(names, 8)}")

    def _joined(self, x: Tensor, columns: list[Column], reading: Reading) -> np.ndarray:
        parts = [column.fitted(x, x in reading.non_finite_inputs) for column in columns]
        values = np.hstack([part.reshape(self.count, -1) for part in parts])
        if values.shape[1] == dims.product(x.shape[1:]):
            values = values.reshape(self.count, *map(int, x.shape[1:]))
        elif len(parts) == 1 and parts[0].ndim == x.rank:
            values = parts[0]
        self._require_fit(str(x.name), values, x)
        return values

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, None]:
        return {str(x.name): a[samples].astype(x.dtype) for x, a in self._values.items()}, None

    def _identity(self) -> str:
        values = next(iter(self._values.values()))
        return repr((values.shape, values.astype(np.float64, copy=False).sum(), self.classes))

    def _contents(self) -> Iterable[np.ndarray]:
        return self._values.values()


def _require_width(x: Tensor, columns: list[Column], table: Table, reading: Reading) -> None:
    width, names = dims.product(x.shape[1:]), [column.name for column in columns]
    is_open = not isinstance(width, int) or any(column.has_lists() for column in columns)
    if columns and (is_open or width == len(columns)):
        return
    if reading.has_labels:
        table.role("label")  # its absence is the likelier cause
    found = f"{table.header} names {len(columns)} beside the labels: {some(names, 12)}"
    is_too_many = isinstance(width, int) and len(columns) > width
    remedy = "; delete those that are no features" * is_too_many
    raise InputError(f"'{x.name}' takes {width} columns, but {found}{remedy}")


def _feature_columns(x: Tensor, table: Table, reading: Reading) -> list[Column]:
    if names := reading.preprocessing.get("columns"):
        return [table.named(name) for name in names]
    others = (column for column in table.columns.values() if column is not table.roles.get("label"))
    columns = [column for column in others if not _holds_labels(column)]
    width = dims.product(x.shape[1:])
    if isinstance(width, int) and len(columns) > width:  # some may hold names or remarks
        numeric = [column for column in columns if column.has_numbers()]
        return numeric if len(numeric) == width else columns
    return columns
