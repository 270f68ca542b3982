"""Tables in .csv, .tsv and .jsonl files, as columns by name."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from legato.data.metadata import read_text
from legato.errors import InputError
from legato.messages import some, suggestion

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
ROLES = ("text", "text_pair", "positive", "label")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**31 - 1
_TITLE = "if that is a title, delete the lines above the header"


@dataclass
class Column:
    name: str
    cells: list[Any]  # strings, or whatever JSON holds
    places: list[str]

    def fault(self, row: int, what: str) -> InputError:
        return InputError(f"{self.places[row]}: '{self.name}' {what}")

    def texts(self) -> list[str]:
        for row, cell in enumerate(self.cells):
            if cell is None or not str(cell).strip():
                raise self.fault(row, "is empty")
            if isinstance(cell, list | dict):
                raise self.fault(row, f"must be a text, not a {type(cell).__name__}")
        return list(map(str, self.cells))

    def is_numeric(self) -> bool:
        return all(isinstance(c, list | bool) or NUMBER.fullmatch(str(c)) for c in self.cells)

    def numbers(self) -> np.ndarray:
        """In float64. A cell of JSON may be a list of them."""
        rows = [self._number(row, cell) for row, cell in enumerate(self.cells)]
        for row, value in enumerate(rows):
            if value.shape != rows[0].shape:
                raise self.fault(row, f"has {value.size} numbers, and the first row {rows[0].size}")
        return np.array(rows)

    def _number(self, row: int, cell: Any) -> np.ndarray:
        if cell is None or cell == "":
            raise self.fault(row, "is empty")
        try:
            if np.isfinite(value := np.array(cell, np.float64)).all():
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.fault(row, f"holds {cell!r}, which is not a finite number{comma_hint(cell)}")


def comma_hint(cell: Any) -> str:
    has_comma = re.fullmatch(r"[-+]?[\d.]*,[\d.,]+([eE][-+]?\d+)?", str(cell))
    return "; write numbers with a decimal point, and no comma" if has_comma else ""


class Table:
    """A column's name counts in any letter case, and without the spaces around it."""

    def __init__(self, path: Path, renamed: Mapping[str, str]) -> None:
        text = read_text(path)
        is_json = path.suffix.lower() in SUFFIXES[2:]
        self.header, names, rows = _read_json(text) if is_json else _read_csv(text, path)
        if not rows:
            raise InputError("it has no rows")
        self.places = [f"line {line}" for line, _ in rows]
        self.columns: dict[str, Column] = {}
        for index, name in enumerate(names):
            if key_of(name) in self.columns:
                raise InputError(f"{self.header} names the column '{name}' twice")
            if key_of(name):  # pandas writes its row numbers under no name
                cells = [row[index] for _, row in rows]
                self.columns[key_of(name)] = Column(name, cells, self.places)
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
            raise InputError(f"there is no column '{name}': {found}{hint}; {_TITLE}")
        return self.columns[key_of(name)]

    def role(self, role: str) -> Column:
        remedy = f"; name it with --columns {role}=NAME"
        return self.roles.get(role) or self.named(role, remedy)


def key_of(name: str) -> str:
    return name.strip().casefold()


NumberedRows = list[tuple[int, list[Any]]]  # each with its line


def _read_csv(text: str, path: Path) -> tuple[str, list[str], NumberedRows]:
    first = next((line for line in text.splitlines() if line.strip()), "")
    unquoted = re.sub(r'"[^"]*"', "", first)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = max(usual + _DELIMITERS, key=unquoted.count)
    records = _records(text, delimiter)
    start, names = next(records, (1, []))
    rows: NumberedRows = []
    for line, cells in records:
        if len(cells) < len(names) - names[::-1].count("") or any(cells[len(names) :]):
            found = f"line {line} has {len(cells)} cells, but the header on line {start} has"
            remedy = f"put a cell that holds {delimiter!r} in quotes, as with a decimal comma"
            raise InputError(f"{found} {len(names)}; {remedy}" + ("" if rows else f", or {_TITLE}"))
        if cells == names:
            raise InputError(f"line {line} repeats the header")
        rows.append((line, cells + [""] * (len(names) - len(cells))))
    return f"the header on line {start}", names, rows


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the line on which it starts."""
    csv.field_size_limit(_LONGEST_CELL)
    lines = io.StringIO(text, newline=None)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = 'a quoted cell must end in a quote, and has "" for each quote within'
        raise InputError(f"line {line}: {error}; {remedy}") from None


def _read_json(text: str) -> tuple[str, list[str], NumberedRows]:
    objects, names = [], dict[str, None]()
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        if content.strip():
            try:
                found = json.loads(content)
            except ValueError as error:
                cause = getattr(error, "msg", error)
                raise InputError(f"line {line} is not one whole JSON object: {cause}") from None
            if not isinstance(found, dict):
                raise InputError(f"line {line} must be an object, not a {type(found).__name__}")
            objects.append((line, {key_of(name): value for name, value in found.items()}))
            names |= dict.fromkeys(objects[-1][1])
    return "the file", list(names), [(line, list(map(row.get, names))) for line, row in objects]
