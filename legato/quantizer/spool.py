"""Arrays that wait on disk, so that memory does not grow with the samples."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np


class Spool:
    """One array for each batch, in a temporary file that goes when the spool does."""

    def __init__(self) -> None:
        handle, self._path = tempfile.mkstemp(prefix="legato-")
        os.close(handle)
        weakref.finalize(self, os.remove, self._path)
        self.shapes: list[tuple[int, ...]] = []
        self.dtype: np.dtype | None = None
        self._offsets: list[int] = []

    def append(self, array: np.ndarray) -> None:
        with open(self._path, "ab") as file:
            self._offsets.append(file.tell())
            pickle.dump(array, file, pickle.HIGHEST_PROTOCOL)
        self.shapes.append(array.shape)
        self.dtype = array.dtype

    def __getitem__(self, batch: int) -> np.ndarray:
        with open(self._path, "rb") as file:
            file.seek(self._offsets[batch])
            return pickle.load(file)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self._offsets)))
