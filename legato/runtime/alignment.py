"""Arrays that start on a cache line."""

import math
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen.cpu import CACHE_LINE

_SMALL_CONSTANT = 2**18  # bytes
_CHUNK = 2**24  # bytes: NumPy asks the system for huge pages from a quarter of that


class _Chunk:
    """The latest. It is freed with the last array that was cut from it."""

    memory: "weakref.ref[np.ndarray] | None" = None
    used = 0


_cutting = threading.Lock()


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def lasting_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """For a packed weight. Those of middling size share huge pages, which are quicker to read."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _SMALL_CONSTANT // 2 <= size <= _CHUNK // 4:
        return aligned_empty(shape, dtype)
    with _cutting:
        memory = None if _Chunk.memory is None else _Chunk.memory()
        if memory is None or _Chunk.used + size + CACHE_LINE > _CHUNK:
            memory = np.empty(_CHUNK, np.uint8)
            _Chunk.memory, _Chunk.used = weakref.ref(memory), 0
        start = _Chunk.used + -(memory.ctypes.data + _Chunk.used) % CACHE_LINE
        _Chunk.used = start + size
    return np.ndarray(shape, dtype, memory, start)


def aligned(constant: np.ndarray) -> np.ndarray:
    """A small constant is read many times, and a vector that straddles two lines costs double."""
    is_small = CACHE_LINE <= constant.nbytes <= _SMALL_CONSTANT and constant.flags.c_contiguous
    if not is_small or constant.ctypes.data % CACHE_LINE == 0:
        return constant
    copy = aligned_empty(constant.shape, constant.dtype)
    copy[...] = constant
    return copy
