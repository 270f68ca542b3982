"""What all plans of one program share: memory, prepared weights and the cache of plans."""

import math
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from legato.ir import Module, Node, limits
from legato.ir.dtypes import DType
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen.cpu import CACHE_LINE
from legato.runtime.planning.plan import Plan, Timing
from legato.runtime.randomness import RandomStreams

T = TypeVar("T")

MOST_STAGES = 64
_LARGE_ARENA = 2**27
_MOST_LENT = 256  # outputs of one size: a long Loop must not keep them all
_RECYCLED = 2**18  # bytes from which an output's pages are worth using again


class _Shared:
    def __init__(self, value: Any) -> None:
        self.value = value


class Resources:
    def __init__(self, module: Module, threads: int) -> None:
        self.module, self.threads = module, threads
        self.random = RandomStreams()
        self.timings: list[Timing] | None = None  # collects them while it is a list
        self.on_plan: Callable[[Sequence[Node], Plan], None] | None = None
        self._stages: OrderedDict[Hashable, Any] = OrderedDict()
        self.shared: weakref.WeakValueDictionary[Hashable, _Shared] = weakref.WeakValueDictionary()
        self._arena = np.empty(0, np.uint8)
        self._lent: dict[int, list[np.ndarray]] = {}  # outputs of this run, by size
        self._earlier: dict[int, list[np.ndarray]] = {}

    def stage(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._stages:
            self._stages[key] = make()
            if len(self._stages) > MOST_STAGES:
                self._stages.popitem(last=False)
        self._stages.move_to_end(key)
        return self._stages[key]

    def arena(self, size: int) -> int:
        """The address of at least that much memory. One plan runs at a time, so they share it."""
        if self._arena.size < size:
            self._arena = np.empty(0, np.uint8)  # frees the old one first
            if size >= _LARGE_ARENA:
                limits.release_unused_memory()
            self._arena = aligned_empty((size,), np.uint8)
        return self._arena.ctypes.data

    def start_run(self) -> None:
        self._earlier, self._lent = self._lent, {}

    def end_run(self) -> None:
        self._earlier = {}

    def output(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        """A new array. Fresh pages are slow, so it reuses those of a result that was dropped."""
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED:
            return np.empty(shape, dtype)
        earlier, lent = self._earlier.get(size, []), self._lent.setdefault(size, [])
        index = next((i for i in range(len(earlier)) if _is_unused(earlier, i)), None)
        memory = np.empty(size + CACHE_LINE, np.uint8) if index is None else earlier.pop(index)
        lent.append(memory)
        del lent[:-_MOST_LENT]
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


class Share:
    """One stage's hold on what is made from weights, such as a packed matrix.

    Stages for other shapes find it by its key for as long as any holds it.
    """

    def __init__(self, resources: Resources) -> None:
        self._all = resources.shared
        self._held: list[_Shared] = []

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        entry = self._all.get(key)
        if entry is None:
            entry = self._all[key] = _Shared(make())
        self._held.append(entry)
        return entry.value


def _references(arrays: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(arrays[index])


def _is_unused(arrays: list[np.ndarray], index: int) -> bool:
    """Every view of an array refers to it, so it is unused when only the list does."""
    return _references(arrays, index) == _references([np.empty(0)], 0)
