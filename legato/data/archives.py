"""The arrays of an .npz, an .npy or a folder of .npy files, a run of samples at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from legato.errors import InputError
from legato.frontends.ledger import note_input
from legato.ir import Arrays

_PIECE_BYTES = 1 << 23
_MOST_SAMPLES = 1 << 14


class Archive:
    """Those of the named arrays that it has. A lone .npy goes by any name."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self._path = path
        with self._opened(names) as files:
            self._headers = {name: _header(file) for name, file in files.items()}
        self.shapes = {name: shape for name, (shape, _, _) in self._headers.items()}

    @property
    def has_rows(self) -> bool:
        """Whether all hold numbers, and store one sample after the other."""
        return all(
            not is_fortran and t.kind in "biuf" for _, is_fortran, t in self._headers.values()
        )

    def pieces(self, sampled: Collection[str], count: int) -> Iterator[tuple[int, Arrays]]:
        """Runs of the arrays that hold `count` samples, each with the others and with its start."""
        size = sum(math.prod(self.shapes[n][1:]) * self._headers[n][2].itemsize for n in sampled)
        step = max(1, min(_MOST_SAMPLES, _PIECE_BYTES // max(1, size)))
        with self._opened(self.shapes) as files:
            whole = {n: np.lib.format.read_array(f) for n, f in files.items() if n not in sampled}
            dtypes = {name: _header(files[name])[2] for name in sampled}
            for start in range(0, count, step):
                arrays = dict(whole)
                for name, dtype in dtypes.items():
                    shape = min(step, count - start), *self.shapes[name][1:]
                    content = files[name].read(math.prod(shape) * dtype.itemsize)
                    arrays[name] = np.frombuffer(content, dtype).reshape(shape)
                yield start, arrays

    @contextlib.contextmanager
    def _opened(self, names: Iterable[str]) -> Iterator[dict[str, IO[bytes]]]:
        note_input(self._path)
        try:
            with contextlib.ExitStack() as stack:
                root: Path | zipfile.Path = self._path
                is_lone = self._path.suffix.lower() == ".npy" and self._path.is_file()
                if not (is_lone or self._path.is_dir()):
                    root = zipfile.Path(stack.enter_context(zipfile.ZipFile(self._path)))
                members = {name: root if is_lone else root / f"{name}.npy" for name in names}
                found = {name: member for name, member in members.items() if member.exists()}
                for member in found.values():
                    if isinstance(member, Path):
                        note_input(member)
                yield {name: stack.enter_context(m.open("rb")) for name, m in found.items()}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read its arrays: {error}") from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
