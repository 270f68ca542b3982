"""What is made from weights, such as a packed matrix: once, for all plans."""

import contextlib
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, BinaryIO

import numpy as np

from legato.frontends.spooling import SMALLEST_TOTAL, SMALLEST_WEIGHT
from legato.host.memory import release_freed_memory
from legato.ir import Graph, dtypes
from legato.ir.emitter import array_key
from legato.runtime.codegen import cache

_MOST_MAKERS = 4  # threads, each of which may hold a few copies of one weight


class Made:
    """A value, with its recipe. The function is a module's, so that a stored plan can name it."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args, self.value = function, args, function(*args)
        for arg in args:
            if isinstance(arg, np.ndarray):
                release(arg)


def _mapping(array: np.ndarray) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def release(array: np.ndarray) -> None:
    """Stop holding the pages of an array that maps a file. They come back if they are read."""
    if (mapping := _mapping(array)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        low, high = np.lib.array_utils.byte_bounds(array)
        start = low - np.frombuffer(mapping, np.uint8).ctypes.data
        mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, high - low)


def open_spool() -> BinaryIO:
    """A nameless file for weights that were stored inline.

    The model's own file will not do, since its owner may write over it at any time.
    """
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache.folder())


def map_from_disk(graph: Graph) -> None:
    """Move the weights that are still in memory to a spool, if one can be written."""
    large = (x for x in graph.initializers if x.numpy().nbytes >= SMALLEST_WEIGHT)
    moved = [x for x in large if x.dtype in dtypes.ORDINARY and _mapping(x.numpy()) is None]
    if sum(x.numpy().nbytes for x in moved) < SMALLEST_TOTAL:
        return
    with contextlib.suppress(OSError):
        with open_spool() as file:
            starts = []
            for x in moved:
                starts.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
                file.write(np.ravel(x.numpy()).view(np.uint8).data)
            file.flush()
            mapped = np.asarray(np.memmap(file, np.uint8, "r"))
        for x, start in zip(moved, starts):
            x.value = mapped[start : start + x.numpy().nbytes].view(x.dtype).reshape(x.static_shape)
        release_freed_memory()


Workshop = weakref.WeakValueDictionary[Hashable, Made]


class Share:
    """One stage's hold on such things. Other stages find them for as long as any holds them."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._held: dict[int, Made] = {}  # by the identity of the value

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which must depend on nothing else."""
        key = _key(function, *args)
        made = self._workshop.get(key)
        if made is None:
            made = self._workshop[key] = Made(function, args)
        self._held.setdefault(id(made.value), made)
        return made.value

    def make_all(self, recipes: Sequence[tuple[Any, ...]], threads: int) -> None:
        """Side by side, so that a call with any of these arguments finds its value made.

        `concurrent.futures` would refuse a caller that outlives the main thread.
        """
        missing = [recipe for recipe in recipes if _key(*recipe) not in self._workshop]

        def make() -> None:
            with contextlib.suppress(Exception):  # none is left, or that call will raise it again
                while True:
                    self(*missing.pop())

        count = min(threads, _MOST_MAKERS, len(missing))
        others = [threading.Thread(target=make) for _ in range(count - 1)]
        try:
            for thread in others:
                thread.start()
            make()
        finally:
            missing.clear()
            for thread in filter(threading.Thread.is_alive, others):
                thread.join()


def _key(function: Callable[..., Any], *args: Any) -> Hashable:
    return function, *(array_key(x) if isinstance(x, np.ndarray) else x for x in args)
