"""What is made from weights, such as a packed matrix: once, for all plans."""

import mmap
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from legato.ir.emitter import array_key


class Recipe(NamedTuple):
    """A function of a module, so that a stored plan can name it, and its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Made:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.value = recipe, recipe.function(*recipe.args)
        for arg in recipe.args:
            if isinstance(arg, np.ndarray):
                release(arg)


def release(array: np.ndarray) -> None:
    """Stop holding the pages of an array that maps a file. They come back if they are read."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        low, high = np.lib.array_utils.byte_bounds(array)
        start = low - np.frombuffer(owner, np.uint8).ctypes.data
        owner.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, high - low)


Workshop = weakref.WeakValueDictionary[Hashable, Made]


class Share:
    """One stage's hold on such things. Other stages find them for as long as any holds them."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self.held: dict[int, Made] = {}  # by the identity of the value

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which must depend on nothing else."""
        key = (function, *(array_key(x) if isinstance(x, np.ndarray) else x for x in args))
        made = self._workshop.get(key)
        if made is None:
            made = self._workshop[key] = Made(Recipe(function, args))
        self.held.setdefault(id(made.value), made)
        return made.value
