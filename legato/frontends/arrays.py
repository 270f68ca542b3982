"""Arrays in files: .npz, .npy, folders of .npy and ONNX's .pb. A pickle is never loaded."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from legato.errors import InputError, LegatoError, warn
from legato.frontends import extensions
from legato.frontends.atomic import atomic_write
from legato.frontends.ledger import note_input
from legato.frontends.weights import Weights
from legato.ir import Arrays


def is_collection(path: Path) -> bool:
    """Whether it is an .npz or a folder, which hold arrays by name."""
    with _reading():
        if path.is_dir():
            return True
        with path.open("rb") as file:
            return file.read(2) == b"PK" and zipfile.is_zipfile(file)


def read_arrays(path: Path) -> Arrays:
    """A folder's files are mapped, not read. The array of an .npy file has the name ""."""
    if path.is_dir():
        return _read_folder(path)
    note_input(path)
    if is_collection(path):
        with _reading(), np.load(path) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    with _reading():
        content = path.read_bytes()
    if path.suffix == ".pb":
        return _read_tensor(content, path)
    if not content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError("it is not a whole .npz, .npy or .pb file; pickles are never loaded")
    with _reading():
        return {"": np.load(io.BytesIO(content))}


def _read_folder(folder: Path) -> Arrays:
    arrays = {}
    for file in sorted(folder.rglob("*.npy")):
        name = file.relative_to(folder).as_posix()
        if not file.name.startswith("._"):  # macOS leaves these beside the files that it copies
            note_input(file)
            with _reading(name):
                arrays[name.removesuffix(".npy")] = np.load(file, mmap_mode="r")
    return arrays


@contextlib.contextmanager
def _reading(what: str = "it") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror or error}") from None
    except Exception as error:  # NumPy's parser of headers raises many kinds
        raise InputError(f"{what} is damaged or holds a pickle, which is never loaded") from error


def _read_tensor(content: bytes, path: Path) -> Arrays:
    try:
        proto = onnx.TensorProto.FromString(content)
    except DecodeError:
        proto = onnx.TensorProto()
    if not proto.data_type:
        raise InputError("it does not hold an ONNX tensor")
    return {proto.name: Weights(path).array(proto)}


def stored_name(name: str) -> str:
    """What an array is called in an .npz, whose names other tools use as paths, and print."""
    spelled = "".join(c if c.isprintable() else quote(c, errors="surrogatepass") for c in name)
    return re.sub(r"(?<![^/\\])\.\.(?![^/\\])", "%2E%2E", spelled)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As an .npz. `np.savez` would take the name "file" for its own argument."""
    extensions.require_extension(path, extensions.ARRAYS)
    for name in arrays:
        if (safe := stored_name(name)) != name:
            if safe in arrays:
                raise LegatoError(f"cannot write {path}: two arrays would be called '{safe}'")
            warn(f"in {path}, {name!r} is called '{safe}'")
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{stored_name(name)}.npy", "w", force_zip64=True) as entry:
                stored = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(entry, stored, allow_pickle=False)
