"""Arrays that start on a cache line."""

import math

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen.cpu import CACHE_LINE

_SMALL_CONSTANT = 2**18  # bytes


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def aligned(constant: np.ndarray) -> np.ndarray:
    """A small constant is read many times, and a vector that straddles two lines costs double."""
    is_small = CACHE_LINE <= constant.nbytes <= _SMALL_CONSTANT and constant.flags.c_contiguous
    if not is_small or constant.ctypes.data % CACHE_LINE == 0:
        return constant
    copy = aligned_empty(constant.shape, constant.dtype)
    copy[...] = constant
    return copy
