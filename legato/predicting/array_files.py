"""Writing an .npz from runs of samples, of which only one is in memory at a time."""

import contextlib
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from legato.frontends.arrays import stored_name
from legato.frontends.atomic import atomic_write, real_path
from legato.ir import Arrays
from legato.predicting.predictions import filled_up


class _Spool:
    """An array's header holds its shape, which is known only after the last run."""

    def __init__(self, file: IO[bytes], first: np.ndarray) -> None:
        self._file, self._dtype = file, first.dtype
        self._runs, self._count, self._shape = 0, 0, first.shape[1:]

    def add(self, array: np.ndarray) -> None:
        np.save(self._file, array)
        self._runs, self._count = self._runs + 1, self._count + len(array)
        self._shape = tuple(map(max, self._shape, array.shape[1:]))

    def copy_to(self, entry: IO[bytes]) -> None:
        shape = self._count, *self._shape
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(entry, header)
        self._file.seek(0)
        for _ in range(self._runs):
            entry.write(filled_up(np.load(self._file), self._shape).tobytes())


@contextlib.contextmanager
def writing_arrays(path: Path) -> Iterator[Callable[[Arrays], None]]:
    """A function that appends samples. They wait beside `path`, as /tmp may be in memory."""
    with atomic_write(path) as file, contextlib.ExitStack() as stack:
        spools: dict[str, _Spool] = {}

        def add(arrays: Arrays) -> None:
            for name, array in arrays.items():
                if name not in spools:
                    scratch = tempfile.TemporaryFile(dir=real_path(path).parent)  # noqa: SIM115
                    spools[name] = _Spool(stack.enter_context(scratch), array)
                spools[name].add(array)

        yield add
        with zipfile.ZipFile(file, "w") as archive:
            for name, spool in spools.items():
                with archive.open(f"{stored_name(name)}.npy", "w", force_zip64=True) as entry:
                    spool.copy_to(entry)
