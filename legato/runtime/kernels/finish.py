"""What a kernel can do to its float32 sums on their way out of the registers:

    min(max(sum * scales[j] + shifts[j], low), high)

for column `j`. That covers a bias, a batch normalization, Relu and Clip. NaN stays NaN.
"""

import numpy as np

from legato.runtime.alignment import aligned
from legato.runtime.codegen import Pointer, Value, fma, where

_BOUNDS = 16  # words before the scales, of which the first two are the bounds
_GROUP = 16  # columns whose scales are followed by their shifts


def table(scales: np.ndarray, shifts: np.ndarray, low: float, high: float) -> np.ndarray:
    pairs = np.pad(np.stack([scales, shifts]), [(0, 0), (0, -len(scales) % _GROUP)])
    grouped = pairs.reshape(2, -1, _GROUP).transpose(1, 0, 2).ravel()
    return aligned(np.concatenate([np.resize([low, high], _BOUNDS), grouped], dtype=np.float32))


def finished(sums: Value, table: Pointer, column: Value) -> Value:
    """`column`, that of the first lane, is a multiple of the number of lanes."""
    at = table + (_BOUNDS + column + (column & -_GROUP))
    y = fma(sums, at.load(sums.lanes), (at + _GROUP).load(sums.lanes))
    low, high = table[0].splat(sums.lanes), table[1].splat(sums.lanes)
    y = where(low > y, low, y)
    return where(high < y, high, y)
