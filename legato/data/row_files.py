"""Writing tables of results, a run of rows at a time."""

import contextlib
import csv
import io
import json
import math
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from legato.data.sheet import is_number, key_of
from legato.errors import LegatoError
from legato.frontends.atomic import atomic_write, require_writable

Columns = dict[str, list[Any]]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
ROW_FILES = (*_SEPARATORS, ".jsonl", ".ndjson")
_FORMULA_STARTS = ("=", "+", "-", "@")


def with_results(cells: Columns, results: Columns) -> Columns:
    """One of the user's columns that is called like a result gets `given_` before its name."""
    taken, columns = set(map(key_of, (*cells, *results))), {}
    for name, column in cells.items():
        if key_of(name) in results:
            while key_of(name) in taken:
                name = f"given_{name}"
        columns[name] = column
    return columns | results


def require_table_file(path: Path, suffixes: tuple[str, ...] = ROW_FILES) -> None:
    require_writable(path)
    if path.suffix.lower() not in suffixes:
        raise LegatoError(f"cannot write {path}: end its name in one of {', '.join(suffixes)}")


@contextlib.contextmanager
def writing_rows(path: Path) -> Iterator[Callable[[Columns], None]]:
    """A function that appends rows. The file appears only once it is whole."""
    separator = _SEPARATORS.get(path.suffix.lower())
    is_first = True

    def add(columns: Columns) -> None:
        nonlocal is_first
        if separator is None:
            text = "".join(_json(row) + "\n" for row in records(columns))
        else:
            text = _delimited(columns, separator, has_header=is_first)
        file.write(text.encode(errors="backslashreplace"))
        is_first = False

    with atomic_write(path) as file:
        yield add


def records(columns: Columns) -> list[dict[str, Any]]:
    """The rows, in JSON's types."""
    return [dict(zip(columns, map(_plain, row))) for row in zip(*columns.values())]


def _delimited(columns: Columns, separator: str, has_header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    if has_header:
        text.write("\ufeff")  # without which Excel takes UTF-8 for a Windows code page
        writer.writerow(map(_spreadsheet_cell, columns))
    writer.writerows(map(_spreadsheet_cell, row) for row in zip(*columns.values()))
    return text.getvalue()


def _spreadsheet_cell(cell: Any) -> Any:
    """An apostrophe keeps a text from being run as a formula."""
    if not isinstance(cell, str) and not isinstance(cell := _plain(cell), str):
        return _json(cell) if isinstance(cell, list | dict) else cell
    if cell[:1].isalnum():
        return cell
    start = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    is_formula = start in _FORMULA_STARTS or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not is_number(cell) else cell


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(cell: Any) -> Any:
    """JSON has no NaN or infinity. A float32 gets no more digits than it needs."""
    if isinstance(cell, np.ndarray | np.generic):
        cell = (cell.astype(str).astype(float) if cell.dtype.kind == "f" else cell).tolist()
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None if math.isnan(cell) else str(cell)
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, dict):
        return {str(key): _plain(value) for key, value in cell.items()}
    return cell if cell is None or isinstance(cell, str | int) else str(cell)
