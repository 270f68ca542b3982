"""The memory that all plans of one program share: an arena, and the pages of dropped results."""

import ctypes
import math
import sys

import numpy as np

from legato.host.memory import release_unused_memory
from legato.ir import DType
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen.cpu import CACHE_LINE

_LARGE_ARENA = 2**27
_MOST_LENT = 256  # outputs of one size: a long Loop must not keep them all
_RECYCLED = 2**16  # bytes from which an output's pages are worth using again
_SPARED = range(2**21, 2**27)  # bytes of an output whose pages may also serve smaller ones
_SIZE_BITS = 4  # that a size is rounded to, so that one which has grown a little finds them too


_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, which is several times slower. NumPy's ABI puts it after the header."""
    return _word_at(id(array) + _HEADER_BYTES).value


class Memory:
    def __init__(self) -> None:
        self._arena, self._start = np.empty(0, np.uint8), 0
        self._lent: dict[int, list[np.ndarray]] = {}  # outputs of this run, by size
        self._earlier: dict[int, list[np.ndarray]] = {}  # of the last run, and the one before
        self._spare = [np.empty(0, np.uint8)]  # the largest so far, however long ago

    def arena(self, size: int) -> int:
        """The address of at least that much memory. One plan runs at a time, so they share it."""
        if self._arena.size < size:
            self._arena = np.empty(0, np.uint8)  # frees the old one first
            if size >= _LARGE_ARENA:
                release_unused_memory()
            self._arena = aligned_empty((_rounded(size),), np.uint8)
            self._start = address(self._arena)
        return self._start

    @property
    def arena_bytes(self) -> int:
        return self._arena.size

    def end_run(self) -> None:
        """A result that is fed back is dropped a run later, so two runs' pages are kept."""
        if self._lent or self._earlier:
            earlier, lent = self._earlier, self._lent
            self._earlier = {size: earlier.get(size, [])[-len(x) :] + x for size, x in lent.items()}
            self._lent = {}

    def outputs(self, shape: tuple[int, ...], dtype: DType, count: int) -> list[np.ndarray]:
        """New arrays. Fresh pages are slow, so it reuses those of results that were dropped."""
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED:
            return [np.empty(shape, dtype) for _ in range(count)]
        size = _rounded(size)
        earlier, lent = self._earlier.get(size, []), self._lent.setdefault(size, [])
        unused = [i for i, n in enumerate(_references(earlier)) if n == _UNUSED][:count]
        taken = [earlier.pop(index) for index in reversed(unused)]
        spare = self._spared(size) if len(taken) < count and size in _SPARED else []
        taken += [_block(size) for _ in range(count - len(taken) - len(spare))]
        lent += taken
        del lent[:-_MOST_LENT]
        return [np.ndarray(shape, dtype, x, -address(x) % CACHE_LINE) for x in taken + spare]

    def _spared(self, size: int) -> list[np.ndarray]:
        """The spare block, or none while a result uses it.

        It outlasts small runs, such as the tokens between two prompts.
        """
        if self._spare[0].size < size + CACHE_LINE:
            self._spare = [_block(size)]
        return self._spare if _references(self._spare) == [_UNUSED] else []


def _block(size: int) -> np.ndarray:
    return np.empty(size + CACHE_LINE, np.uint8)


def _rounded(size: int) -> int:
    return size + -size % (1 << max(size.bit_length() - _SIZE_BITS, 0))


def _references(arrays: list[np.ndarray]) -> list[int]:
    return list(map(sys.getrefcount, arrays))


# Every view of an array refers to it, so it is unused when only the list does.
(_UNUSED,) = _references([np.empty(0)])
