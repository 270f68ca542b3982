"""What a kernel can do to its float32 sums on their way out of the registers:

    min(max(sum * scales[j] + shifts[j], low), high)

for column `j`. That covers a bias, a batch normalization, Relu and Clip. NaN stays NaN.
"""

import numpy as np

from legato.runtime.alignment import aligned
from legato.runtime.codegen import Kernel, Pointer, Value, Variable, cpu, fma, where

_BOUNDS = 16  # words before the scales, of which the first two are the bounds
_GROUP = 16  # columns whose scales are followed by their shifts


def table(scales: np.ndarray, shifts: np.ndarray, low: float, high: float) -> np.ndarray:
    pairs = np.pad(np.stack([scales, shifts]), [(0, 0), (0, -len(scales) % _GROUP)])
    grouped = pairs.reshape(2, -1, _GROUP).transpose(1, 0, 2).ravel()
    return aligned(np.concatenate([np.resize([low, high], _BOUNDS), grouped], dtype=np.float32))


def apply(k: Kernel, table: Pointer, sums: list[list[Variable]], column: Value) -> None:
    """To rows of vectors that start at `column`, a multiple of the lanes. `table` may be null."""
    if table.dtype != np.float32:
        return
    lanes = cpu.lanes(np.float32)
    with k.when(table.address != 0):
        for row in sums:
            for v, total in enumerate(row):
                j = column + v * lanes
                at = table + (_BOUNDS + j + (j & -_GROUP))
                y = fma(total.value, at.load(lanes), (at + _GROUP).load(lanes))
                low, high = table[0].splat(lanes), table[1].splat(lanes)
                y = where(low > y, low, y)
                total.value = where(high < y, high, y)
