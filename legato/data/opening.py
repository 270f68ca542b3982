"""Which kind of data `--data` is, and opening it whole or piece by piece."""

import itertools
import mimetypes
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from legato.data import records
from legato.data.archives import Archive
from legato.data.arrays import ArrayData, Stream, is_shared
from legato.data.dataset import LABELS, Dataset, fixed_batch
from legato.data.delimited import read_delimited
from legato.data.images import Images
from legato.data.reading import Reading
from legato.data.rows import Features
from legato.data.sheet import Sheet, key_of
from legato.data.tables import ROLES, Table
from legato.data.texts import Texts
from legato.errors import InputError, LegatoError, warn
from legato.frontends.arrays import is_collection, read_arrays
from legato.messages import require_choice, some

Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
Data = Dataset | Stream

_KINDS = (
    "an .npz or .npy, a .csv, .tsv, .json, .jsonl or .parquet table, a .txt file, an image, "
    "nor a folder of .npy files or images"
)
_PIECE = 1024  # rows of a table
_TARGETS = ("label", "positive", "completion")  # the roles that only a loss reads


class Pieces(NamedTuple):
    """Data of which only one piece is in memory at a time."""

    samples: int
    datasets: Iterator[Dataset]


def open_data(source: Source, reading: Reading) -> Data:
    if (sheet := _sheet(source, reading)) is None:
        return _without_table(source, reading)
    table = Table(sheet, reading.columns)
    data = _of_table(table, reading)
    _report_unread(table, data, reading)
    return data


def open_pieces(source: Source, reading: Reading) -> Pieces:
    """For one pass without labels. A .txt file has a text on each line."""
    is_plain = _suffix(source) == ".txt"
    sheet = records.read_lines(Path(title(source, ""))) if is_plain else _sheet(source, reading)
    if sheet is not None:
        return Pieces(sheet.count, _table_pieces(sheet, reading))
    if isinstance(source, str | os.PathLike) and (pieces := _array_pieces(Path(source), reading)):
        return pieces
    data = _without_table(source, reading)
    return Pieces(data.count, data.pieces())


def _suffix(source: Source) -> str:
    is_file = isinstance(source, str | os.PathLike) and not os.path.isdir(source)
    return Path(title(source, "")).suffix.lower() if is_file else ""


def _sheet(source: Source, reading: Reading) -> Sheet | None:
    """None for data that is no table."""
    if not isinstance(source, str | os.PathLike):
        return _sheet_in_memory(source, reading)
    match _suffix(source):
        case ".csv" | ".tsv":
            return read_delimited(
                Path(source), _expected_columns(reading), trusts_quotes=reading.is_version_1
            )
        case ".json" | ".jsonl" | ".ndjson":
            return records.read_json(Path(source))
        case ".parquet":
            return records.read_parquet(Path(source))
    return None


def _expected_columns(reading: Reading) -> set[str]:
    names = ["text", "label", LABELS, "messages", "prompt", "completion"]
    names += [str(x.name) for x in reading.inputs] if len(reading.inputs) > 1 else []
    names += [*reading.columns.values(), *reading.preprocessing.get("columns", ())]
    return set(map(key_of, names))


def _sheet_in_memory(source: Any, reading: Reading) -> Sheet | None:
    if isinstance(source, Mapping):
        return records.of_columns(source) if _are_columns(source, reading) else None
    if hasattr(source, "columns"):  # a data frame
        names = getattr(source, "column_names", source.columns)
        return records.of_columns({name: source[name] for name in names})
    if isinstance(source, list | tuple) and source and _is_row(source[0], reading):
        return records.of_rows(source)
    return None


def _is_image(name: Any) -> bool:
    suffix = _suffix(name)
    return suffix == ".webp" or mimetypes.types_map.get(suffix, "").startswith("image/")


def _are_columns(given: Mapping[str, Any], reading: Reading) -> bool:
    """Or else they are arrays, which hold numbers and bear the names of the model's inputs."""
    firsts = {n: next(iter(c), None) if np.iterable(c) else None for n, c in given.items()}
    texts = {name for name, first in firsts.items() if isinstance(first, str)}
    flat = {name for name, first in firsts.items() if not np.iterable(first)} - {LABELS}
    named = [x for x in reading.graph.inputs if x.name in given and x.name not in texts]
    if not named:
        expected = _expected_columns(reading) - {LABELS}
        return bool(texts or flat) or any(key_of(str(name)) in expected for name in given)
    if reading.tokens.ids in reading.table_sizes:
        return False
    if len(reading.inputs) > 1:
        return all(x.name in flat and len(x.known_shape or ()) > 1 for x in named)
    # One of several columns may be called "x", as the input is.
    is_one_of_many = named[0].name in flat and len(flat) > 1 and len(named[0].known_shape or ()) > 1
    return is_one_of_many or (len(given) == 2 and bool(texts & {"label", LABELS}))


def _is_row(first: Any, reading: Reading) -> bool:
    """Or else it is a batch, which has a list or an array for an input."""
    if not isinstance(first, Mapping):
        return isinstance(first, str) and (reading.tokens.ids is not None or not _is_image(first))
    return _are_columns({name: [cell] for name, cell in first.items()}, reading)


def _of_table(table: Table, reading: Reading) -> Dataset:
    is_text = reading.tokens.ids in reading.table_sizes
    if is_text or "text" in table.roles or reading.in_pairs:
        return Texts(table, reading)
    return Features(table, reading)


def _report_unread(table: Table, data: Dataset, reading: Reading) -> None:
    for role, name in reading.columns.items():
        is_set_aside = role == "label" and isinstance(data, Features)
        if not table.roles[role].is_read and not (is_set_aside or reading.is_version_1):
            found = f"--columns names '{name}' as the {role}, which this model and loss do not read"
            answers = ", or name a prompt and a completion to learn answers" * (role == "label")
            raise InputError(f"{found}; leave it out{answers}")
    if unread := [column.name for column in table.columns.values() if not column.is_read]:
        data.notes.append(f"columns that are not read: {some(unread, 8)}")


def _table_pieces(sheet: Sheet, reading: Reading) -> Iterator[Dataset]:
    keys = set(map(key_of, sheet.names))
    renamed = {r: n for r, n in reading.columns.items() if r not in _TARGETS or key_of(n) in keys}
    rows = sheet.rows()
    for _ in range(0, max(1, sheet.count), _PIECE):
        data = _of_table(Table(sheet, renamed, itertools.islice(rows, _PIECE)), reading)
        if "columns" in data.preprocessing and "columns" not in reading.preprocessing:
            # The first piece settles the features for all.
            reading = replace(
                reading, preprocessing={**reading.preprocessing, **data.preprocessing}
            )
        yield data


def _array_pieces(path: Path, reading: Reading) -> Pieces | None:
    """None unless they can be read in order. Others are read whole, and checked then."""
    inputs = {str(x.name): x for x in reading.graph.inputs}
    if _suffix(path) == ".npy":
        x = reading.only_input("one array")
        inputs = {str(x.name): x}
    elif not is_collection(path):
        return None
    archive, batch = Archive(path, inputs), fixed_batch(reading.inputs)
    sampled = {n: s for n, s in archive.shapes.items() if s and not is_shared(inputs[n], s, batch)}
    counts = {shape[0] for shape in sampled.values()}
    if len(counts) != 1 or 0 in counts or not archive.has_rows:
        return None
    count = counts.pop()
    pieces = archive.pieces(sampled, count)
    return Pieces(count, (ArrayData(arrays, reading, start) for start, arrays in pieces))


def _without_table(source: Source, reading: Reading) -> Data:
    if reading.columns:
        warn(f"--columns does not apply to {title(source, 'the data')}, which is no table")
    if isinstance(source, Mapping):
        return ArrayData(source, reading)
    if isinstance(source, str | os.PathLike):
        return _of_path(Path(source), reading)
    if hasattr(source, "__array__"):
        return ArrayData({str(reading.only_input("one array").name): source}, reading)
    if isinstance(source, list | tuple) and source and _is_image(source[0]):
        return Images(list(map(Path, source)), reading)
    if not isinstance(source, Iterable):
        kinds = "a path, a dict of arrays or columns, a list of rows, or batches"
        raise InputError(f"it must be {kinds}, not a {type(source).__name__}")
    return Stream(source, reading)


def _of_path(path: Path, reading: Reading) -> Data:
    suffix = _suffix(path)
    if suffix == ".txt":
        return Texts(path, reading)
    if not is_collection(path) or suffix in (".xlsx", ".ods"):
        if _is_image(path):
            return Images(path, reading)
        if suffix == ".npy":
            return _without_table(read_arrays(path)[""], reading)
        raise InputError(f"it is neither {_KINDS}")
    if arrays := read_arrays(path):
        return ArrayData(arrays, reading)
    return Images(path, reading) if path.is_dir() else ArrayData({}, reading)


def title(source: Source | None, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise


def column_roles(given: str | Iterable[str] | Mapping[str, str] | None) -> dict[str, str]:
    """`--columns`: the name of the column for each role."""
    if isinstance(given, Mapping):
        pairs = [(str(role), str(name)) for role, name in given.items()]
    else:
        texts = [given] if isinstance(given, str) else given or ()
        pairs = [pair.partition("=")[::2] for text in texts for pair in text.split(",")]
    roles: dict[str, str] = {}
    for role, name in pairs:
        if not name.strip():
            raise LegatoError(f"--columns takes ROLE=NAME, as in text=body, not '{role}'")
        require_choice("--columns role", role.strip(), ROLES)
        if (other := roles.setdefault(role.strip(), name)) != name:
            raise LegatoError(f"--columns names both '{other}' and '{name}' as the {role.strip()}")
    return roles
