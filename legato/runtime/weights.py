"""What is made from weights, such as a packed matrix: once, for all plans."""

import contextlib
import mmap
import tempfile
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from legato.host.memory import release_freed_memory
from legato.ir import Graph, dtypes
from legato.ir.emitter import array_key
from legato.runtime.codegen import cache

_SMALLEST_MAPPED, _WORTH_MAPPING = 2**15, 2**23  # bytes of one weight, and of them all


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


def map_from_disk(graph: Graph) -> None:
    """Move the weights that were stored inline to a nameless file, if one can be written.

    The model's own file will not do, since its owner may write over it at any time.
    """
    large = (x for x in graph.initializers if x.numpy().nbytes >= _SMALLEST_MAPPED)
    moved = [x for x in large if x.dtype in dtypes.ORDINARY and _mapping(x.numpy()) is None]
    if sum(x.numpy().nbytes for x in moved) < _WORTH_MAPPING:
        return
    with contextlib.suppress(OSError):
        cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder()) as file:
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
        key = (function, *(array_key(x) if isinstance(x, np.ndarray) else x for x in args))
        made = self._workshop.get(key)
        if made is None:
            made = self._workshop[key] = Made(function, args)
        self._held.setdefault(id(made.value), made)
        return made.value
