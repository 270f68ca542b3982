"""Which kind of data `--data` is."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from legato.data import tables
from legato.data.arrays import ArrayData, Stream
from legato.data.dataset import Dataset
from legato.data.images import Images
from legato.data.reading import Reading
from legato.data.rows import Features
from legato.data.texts import Texts
from legato.errors import InputError, LegatoError
from legato.frontends.arrays import is_collection, read_arrays
from legato.messages import require_choice

Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
Data = Dataset | Stream

_KINDS = "an .npz, a .csv, .tsv or .jsonl table, a .txt file, nor a folder of .npy files or images"


def open_data(source: Source, reading: Reading) -> Data:
    if isinstance(source, Mapping):
        return ArrayData(source, reading)
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable):
            kind = type(source).__name__
            raise InputError(f"it must be a path, a dict of arrays or batches, not a {kind}")
        return Stream(source, reading)
    path = Path(source)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in tables.SUFFIXES:
        table = tables.Table(path, reading.columns)
        is_text = reading.tokens.ids in reading.table_sizes
        if is_text or "text" in table.roles or reading.in_pairs:
            return Texts(table, reading)
        return Features(table, reading)
    if suffix == ".txt":
        return Texts(path, reading)
    if not is_collection(path) or suffix in (".xlsx", ".ods"):
        raise InputError(f"it is neither {_KINDS}")
    if arrays := read_arrays(path):
        return ArrayData(arrays, reading)
    return Images(path, reading) if path.is_dir() else ArrayData({}, reading)


def title(source: Source | None, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise


def column_roles(given: str | Iterable[str] | Mapping[str, str] | None) -> dict[str, str]:
    """`--columns`: the name of the column for each role."""
    if isinstance(given, Mapping):
        given = {str(role): str(name) for role, name in given.items()}
    else:
        texts = [given] if isinstance(given, str) else given or ()
        pairs = [pair.partition("=") for text in texts for pair in text.split(",")]
        if bad := [role for role, _, name in pairs if not name.strip()]:
            raise LegatoError(f"--columns takes ROLE=NAME, as in text=body, not '{bad[0]}'")
        given = {role.strip(): name for role, _, name in pairs}
    for role in given:
        require_choice("--columns role", role, tables.ROLES)
    return given
