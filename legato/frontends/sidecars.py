"""The weights files that Legato writes beside a model, and which models still name them.

A model that is renamed or copied goes on naming its old weights file. So a file's name does not
tell whose it is: only the models in its folder do.
"""

import contextlib
import glob
import os
import secrets
from collections.abc import Collection
from pathlib import Path

from legato.errors import LegatoError
from legato.frontends import formats
from legato.frontends.atomic import real_path
from legato.frontends.weights import tensors_within

_SUFFIX = ".data"
_SMALL = 2**26  # in bytes
_START = b"\x08"  # of a binary model, whatever its name: the tag of its IR version


def usual_name(model: Path) -> Path:
    return model.with_name(model.name + _SUFFIX)


def fresh_name(model: Path) -> Path:
    return model.with_name(f"{model.name}.{secrets.token_hex(4)}{_SUFFIX}")


def held_by(model: Path) -> set[Path]:
    """Those that a model names, and that Legato would have written for it."""
    patterns = (glob.escape(model.name) + end + _SUFFIX for end in ("", f".{'[0-9a-f]' * 8}"))
    found = {file for pattern in patterns for file in model.parent.glob(pattern)}
    return found and found & _named_by(model)


def named_in(folder: Path, but_for: Collection[Path]) -> set[Path]:
    """Those that a folder's other models name, even if they are missing. Paths must be real.

    A model whose weights are outside it is small, or about as large as the one it is a copy of.
    """
    named = set[Path]()
    with contextlib.suppress(OSError):  # a folder may be writable and not readable
        largest = max([_SMALL, *(2 * file.stat().st_size for file in but_for if file.exists())])
        for file in folder.iterdir():
            if _may_be_model(file, largest) and real_path(file) not in but_for:
                named |= _named_by(file)
    return named


def _may_be_model(file: Path, largest: int) -> bool:
    try:
        if not os.path.isfile(file) or file.stat().st_size > largest:
            return False
        with file.open("rb") as opened:
            return formats.format_of(file) != formats.BINARY or opened.read(1) == _START
    except OSError:
        return False


def _named_by(model: Path) -> set[Path]:
    try:
        content = model.read_bytes() if model.is_file() else b""
        if _SUFFIX.encode() not in content:
            return set()
        proto = formats.parse(content, formats.format_of(model))
    except (OSError, LegatoError):
        return set()
    entries = (entry for tensor in tensors_within(proto) for entry in tensor.external_data)
    return {model.parent / str(entry.value) for entry in entries if entry.key == "location"}
