"""The counter behind a node's random draws."""

import numpy as np

from legato.runtime.codegen import Kernel

WORD = np.dtype(np.uint64)


def advance(k: Kernel) -> None:
    stream, key, count = k.pointer(WORD), k.pointer(WORD), k.integer()
    key[0] = stream.atomic_add(count.astype(WORD))  # other runs may be under way
