"""Rows of a table in memory, as columns by name and by role."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Number
from typing import Any

import numpy as np

from legato.data.ranges import unfit
from legato.data.sheet import NUMBER, NUMBER_WITH_COMMAS, Row, Sheet, is_number, key_of
from legato.errors import InputError
from legato.ir import Tensor
from legato.messages import some, suggestion

ROLES = ("text", "text_pair", "positive", "label", "messages", "prompt", "completion", "tools")
_TRUTHS = {"true": 1, "false": 0}
_NULLS = ("None", "nan", "NaN", "<NA>", "NaT")  # as Python, NumPy and pandas print theirs
_GAPS = ("nan", "na", "n/a", "#n/a", "null", "none", "?")  # as files spell a missing number
_EXACT = 2**53  # float64 holds every whole number below it


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return not isinstance(cell, list | dict) and str(cell) in _NULLS


@dataclass
class Column:
    name: str
    cells: list[Any]  # strings, or whatever JSON holds
    places: list[str]
    has_decimal_commas: bool = False
    is_read: bool = False

    def fault(self, row: int, what: str) -> InputError:
        return InputError(f"{self.places[row]}: '{self.name}' {what}")

    def _filled(self) -> list[Any]:
        self.is_read = True
        for row, cell in enumerate(self.cells):
            if is_empty(cell):
                raise self.fault(row, "is empty")
        return self.cells

    def values(self) -> list[Any]:
        """Cells that may be nested. A .csv holds a list as its JSON."""
        return list(map(_parsed, self._filled()))

    def texts(self) -> list[str]:
        for row, cell in enumerate(self._filled()):
            if isinstance(cell, list | dict | bytes):
                raise self.fault(row, f"must be a text, not a {type(cell).__name__}")
        return list(map(str, self.cells))

    def has_lists(self) -> bool:
        return isinstance(_parsed(self.cells[0]), list)

    def has_numbers(self) -> bool:
        """Whether any cell is one."""
        cells = (self._respelled(cell) for cell in self.cells if not is_empty(cell))
        return any(isinstance(c, list | Number) or is_number(str(c)) for c in cells)

    def is_numeric(self) -> bool:
        """Whether it is meant as numbers, though some may be missing or badly spelled."""
        cells = (_parsed(cell) for cell in self.cells if not is_empty(cell))
        return all(isinstance(c, list | Number) or is_number(str(c)) for c in cells)

    def numbers(self, may_lack: bool = False) -> np.ndarray:
        """In float64. A cell may be a list of them. With `may_lack`, a missing one is NaN."""
        self.is_read = True
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if np.isfinite(values := np.array(self.cells, np.float64)).all():
                return values
        rows = [self._number(row, cell, may_lack) for row, cell in enumerate(self.cells)]
        for row, value in enumerate(rows):
            if value.shape != rows[0].shape:
                raise self.fault(row, f"has {value.size} numbers, and the first row {rows[0].size}")
        return np.array(rows)

    def _number(self, row: int, cell: Any, may_lack: bool) -> np.ndarray:
        if may_lack and (is_empty(cell) or str(cell).lower() in _GAPS):
            return np.array(np.nan)
        if is_empty(cell):
            raise self.fault(row, "is empty")
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if np.isfinite(value := np.array(self._respelled(cell), np.float64)).all() or may_lack:
                return value
        found = f"holds {cell!r:.60}, which is not a finite number"
        has_commas = NUMBER_WITH_COMMAS.fullmatch(str(cell))
        hint = "; write numbers with a decimal point, and no comma" if has_commas else ""
        raise self.fault(row, found + hint)

    def _respelled(self, cell: Any) -> Any:
        """A number as Python would write it."""
        if not isinstance(cell, str):
            return cell
        cell = cell.replace("−", "-")
        if self.has_decimal_commas and NUMBER.fullmatch(pointed := cell.replace(",", ".")):
            return pointed
        return _TRUTHS.get(cell.lower(), _parsed(cell))

    def fitted(self, x: Tensor, may_lack: bool = False) -> np.ndarray:
        """Numbers that `x` can hold: in its own type if they are whole, and else in float64."""
        values = self.numbers(may_lack and x.is_float)
        if not x.is_float and np.abs(values).max(initial=0) >= _EXACT:
            cells = np.array(list(map(self._respelled, self.cells)), object)
            values = np.vectorize(Fraction, [object])(cells)
        if len(bad := np.argwhere(unfit(values, x.dtype))):
            row, *within = bad[0]
            shown = values[tuple(bad[0])] if within else self.cells[row]
            raise self.fault(row, f"holds {shown}, which does not fit in {x.dtype}")
        return values if x.is_float else values.astype(x.dtype)


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell


class Table:
    """Some rows of a sheet, by default all. `renamed` has a column's name for a role."""

    def __init__(
        self, sheet: Sheet, renamed: Mapping[str, str], rows: Iterable[Row] | None = None
    ) -> None:
        rows = list(sheet.rows() if rows is None else rows)
        if not rows:
            raise InputError("it has no rows")
        self.header, self.notes = sheet.header, sheet.notes
        self.places = [row.place for row in rows]
        self.columns: dict[str, Column] = {}
        for name, cells in zip(sheet.names, zip(*(row.cells for row in rows))):
            if key_of(name) in self.columns:
                raise InputError(f"{self.header} names the column '{name}' twice")
            if key_of(name):  # pandas writes its row numbers under no name
                column = Column(name, list(cells), self.places, sheet.has_decimal_commas)
                self.columns[key_of(name)] = column
        self.roles = {role: self.columns[role] for role in ROLES if role in self.columns}
        if "labels" in self.columns:
            self.roles.setdefault("label", self.columns["labels"])
        taken = {role: self.named(name) for role, name in renamed.items()}
        kept = {r: c for r, c in self.roles.items() if all(c is not o for o in taken.values())}
        self.roles = kept | taken

    def named(self, name: str, remedy: str = "") -> Column:
        if key_of(name) not in self.columns:
            known = [f"'{column.name}'" for column in self.columns.values()]
            hint = remedy or suggestion(name, self.columns).partition("; choose")[0]
            found = f"{self.header} has only {some(known, 12)}"
            raise InputError(f"there is no column '{name}': {found}{hint}")
        return self.columns[key_of(name)]

    def role(self, role: str) -> Column:
        remedy = f"; name it with --columns {role}=NAME"
        return self.roles.get(role) or self.named(role, remedy)
