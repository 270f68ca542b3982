"""Tables whose cells have types: JSON, Parquet and Python's own. And the lines of a text."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from legato.data.sheet import Row, Sheet, key_of
from legato.data.text_files import TextFile, read_text
from legato.errors import InputError, LegatoError
from legato.frontends.ledger import note_input

_BLOCK = 1 << 16  # characters or bytes that are read at once
_ROWS_AT_ONCE = 256
_GAP = re.compile(r"[\s,]*")

Objects = Callable[[], Iterator[tuple[str, Any]]]  # each with its place


def read_json(path: Path) -> Sheet:
    """An object on each line, or a list of objects. A .json may also be an object of columns."""
    file = TextFile(path)
    first = [value for _, value in itertools.islice(_json_values(file), 2)]
    is_alone = path.suffix.lower() == ".json" and len(first) == 1 and isinstance(first[0], dict)
    if is_alone and all(isinstance(cells, list | dict) for cells in first[0].values()):
        whole = json.loads(read_text(path))
        if isinstance(whole, dict):
            return of_columns(_aligned(whole), "the file")
    return _of_objects(lambda: _json_values(file), "the file", file.notes)


def _aligned(columns: dict[str, Any]) -> dict[str, Any]:
    """pandas writes each column as an object, by the rows' index."""
    if not all(isinstance(cells, dict) for cells in columns.values()):
        return columns
    index = dict.fromkeys(key for cells in columns.values() for key in cells)
    return {name: list(map(cells.get, index)) for name, cells in columns.items()}


def _json_values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """The items of the list that the file is, or else its values, one after the other."""
    text = _JsonText(file)
    if text.peek() != "[":
        while text.peek():
            yield f"line {text.line}", text.value(f"line {text.line}")
        return
    text.skip(1)
    for number in itertools.count(1):
        if text.peek() == "]":
            break
        yield f"row {number}", text.value(f"row {number}, on line {text.line},")
    text.skip(1)
    if text.peek():
        raise InputError(f"line {text.line} comes after the list of rows; each row is an object")


class _JsonText:
    """A window on a file, which is as large as the value at hand needs."""

    def __init__(self, file: TextFile) -> None:
        self._parts, self._decoder = file.lines(_BLOCK), json.JSONDecoder()
        self._text, self._at, self.line = "", 0, 1

    def _grow(self) -> bool:
        parts, size = [self._text[self._at :]], 0
        while size <= len(parts[0]) + _BLOCK and (part := next(self._parts, "")):
            parts.append(part)
            size += len(part)
        self._text, self._at = "".join(parts), 0
        return size > 0

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """The character after any spaces and commas, or "" at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self.skip(len(gap[0]) if gap else 0)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def value(self, place: str) -> Any:
        while True:
            try:
                found, end = self._decoder.raw_decode(self._text, self._at)
            except ValueError as error:
                # No token spans lines, so more text cures only an error on the window's last.
                is_cut = self._text.find("\n", getattr(error, "pos", 0)) < 0
                if not (is_cut and self._grow()):
                    cause = getattr(error, "msg", error)
                    raise InputError(f"{place} is not one whole JSON object: {cause}") from None
            else:
                self.skip(end - self._at)
                return found


def of_rows(rows: Sequence[Any]) -> Sheet:
    """A Python list of dicts or of texts."""
    return _of_objects(lambda: ((f"sample {i}", row) for i, row in enumerate(rows)), "the list")


def read_lines(path: Path) -> Sheet:
    """A text on each line that is not empty."""
    file = TextFile(path)

    def texts() -> Iterator[tuple[str, str]]:
        numbered = enumerate(map(str.strip, file.lines()), 1)
        return ((f"line {number}", text) for number, text in numbered if text)

    return _of_objects(texts, "the file", file.notes)


def _of_objects(objects: Objects, header: str, notes: Sequence[str] = ()) -> Sheet:
    """The columns are the keys that any object has."""
    names, count = dict[str, str](), 0
    for place, found in objects():
        count += 1
        for name in _as_object(place, found):
            names.setdefault(key_of(str(name)), str(name))

    def rows() -> Iterator[Row]:
        for place, found in objects():
            given = _as_object(place, found)
            cells = {key_of(str(name)): cell for name, cell in given.items()}
            if len(cells) < len(given):
                raise InputError(f"{place} names a column twice, in two spellings")
            yield Row(place, [_plain(cells.get(key)) for key in names])

    return Sheet(header, list(names.values()), count, rows, notes)


def _as_object(place: str, found: Any) -> Mapping[Any, Any]:
    if isinstance(found, str):
        return {"text": found}
    if not isinstance(found, Mapping):
        raise InputError(f"{place} must be an object, not a {type(found).__name__}")
    return found


def of_columns(given: Mapping[Any, Any], header: str = "the data") -> Sheet:
    """Lists or arrays of one length, by name."""
    for name, cells in given.items():
        is_sized = hasattr(cells, "__len__") and getattr(cells, "shape", None) != ()
        if not is_sized or isinstance(cells, str | bytes | Mapping | set):
            raise InputError(f"the column '{name}' must be a list, not a {type(cells).__name__}")
    lengths = {name: len(cells) for name, cells in given.items()}
    first, count = next(iter(lengths.items()), ("", 0))
    for name, length in lengths.items():
        if length != count:
            raise InputError(f"'{name}' has {length} samples, but '{first}' has {count}")

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(zip(*given.values())):
            yield Row(f"sample {number}", list(map(_plain, cells)))

    return Sheet(header, list(map(str, given)), count, rows)


def _plain(cell: Any) -> Any:
    """In Python's own types, from those of NumPy, PyTorch or Arrow."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if hasattr(cell, "as_py"):
        return cell.as_py()
    return list(cell) if isinstance(cell, tuple) else cell


def read_parquet(path: Path) -> Sheet:
    note_input(path)
    with _parquet(path) as file:
        count, schema = file.metadata.num_rows, file.schema_arrow
        names = [name for name in schema.names if not name.startswith("__index_level_")]

    def cells() -> Iterator[Iterable[Any]]:
        with _parquet(path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
                yield from zip(*(column.to_pylist() for column in batch.columns))

    def rows() -> Iterator[Row]:
        return (Row(f"row {number}", list(row)) for number, row in enumerate(cells(), 1))

    return Sheet("the file", names, count, rows)


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise LegatoError("a .parquet file needs pyarrow: pip install pyarrow") from None
    try:
        with path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
