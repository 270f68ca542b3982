"""Exact products of bytes by AVX2's instruction that saturates.

`vpmaddubsw` adds two neighbouring products in 16 bits. No byte of A can overflow those unless the
two weights sum past ±128, and packing can see that. It takes the second weight of such a pair out
of B, as an *outlier*, whose product is added apart and in 32 bits.

Outliers are kept in patches, each for one vector of columns and 16 adjacent bytes of A:

    word 0        the step in depth at which those bytes begin
    words 1 to 8  for each column, two of: a weight << 8 | which of the bytes it multiplies

A packed matrix is followed by a directory, and that by its patches. The directory has a word for
each vector and one more, which says how far ahead of that word the vector's patches begin.
"""

import math
from collections.abc import Sequence

import numpy as np

from legato.ir.dtypes import INT32
from legato.runtime.codegen import Kernel, Pointer, Value, Variable
from legato.runtime.kernels import dots

_LANES = 8
_REACH = 4  # words of A that a patch picks from
_PATCH = 1 + _LANES  # words
_LARGEST_PAIR = np.iinfo(np.int16).max // np.iinfo(np.uint8).max


def are_set_apart(element: np.dtype, run: int) -> bool:
    """For a packed B, and an A whose words are adjacent in depth for a `run` at a time."""
    return dots.is_plain_avx2() and element == dots.LEFT_BYTES and run >= _REACH


def take_out(columns: np.ndarray, run: int) -> np.ndarray:
    """Zero the outliers of contiguous int8 `(..., n, depth)`. Returns what follows each matrix."""
    *stack, n, depth = columns.shape
    tables = [_table(matrix, run) for matrix in columns.reshape(-1, n, depth)]
    longest = max(map(len, tables))
    return np.stack([np.pad(x, (0, longest - len(x))) for x in tables]).reshape(*stack, longest)


def _table(columns: np.ndarray, run: int) -> np.ndarray:
    pairs = columns.view(np.int16)
    is_too_large = np.abs((pairs << 8 >> 8) + (pairs >> 8)) > _LARGEST_PAIR
    column, byte = np.divmod(2 * np.flatnonzero(is_too_large) + 1, columns.shape[1])
    weights = columns[column, byte]
    columns[column, byte] = 0

    word = byte // INT32.itemsize
    within = np.minimum(word % run // _REACH * _REACH, run - _REACH)  # never past the run's end
    start = word - word % run + within
    rank = _ranks(column * columns.shape[1] + start)
    vectors = math.ceil(len(columns) / _LANES)
    per_vector = columns.shape[1]  # keys: four for each start, since its 8 pairs fill 4 patches
    keys = column // _LANES * per_vector + 4 * start + rank // 2
    used, patch = np.unique(keys, return_inverse=True)

    patches = np.zeros((len(used), _PATCH), INT32)
    patches[patch, 0] = start
    picks = patches.view(np.int16)[:, 2:]
    picks[patch, column % _LANES * 2 + rank % 2] = weights.astype(int) << 8 | byte - 4 * start
    slots = np.arange(vectors + 1)
    directory = len(slots) - slots + _PATCH * np.searchsorted(used, slots * per_vector)
    return np.concatenate([directory, patches.ravel()], dtype=INT32)


def _ranks(keys: np.ndarray) -> np.ndarray:
    """How many equal ones precede each of some sorted keys."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def add_words(left: Value, right: Value, total: Value) -> Value:
    """As a `dots.Pass` does, for weights without outliers."""
    pairs = dots.saturating_pairs(left, right)
    return dots.add_pairs(pairs, pairs.like(1), total)


def add_patches(
    k: Kernel, slot: Pointer, rows: Sequence[Pointer], depth: Pointer, sums: Sequence[Variable]
) -> None:
    """To one vector of each row's sums. `slot` is that vector's word of the directory."""
    for at in k.range(slot[0], slot[1] + 1, _PATCH):
        offset, both = depth[slot[at]], (slot + (at + 1)).load(_LANES).bitcast(np.int16)
        weights, picks = both >> 8, (both | -256).bitcast(np.int8)  # a negative pick gives 0
        for row, total in zip(rows, sums):
            window = (row + offset).load(_REACH).shuffle([*range(_REACH)] * 2).bitcast(np.int8)
            name = k.code.call_external(picks.type, "llvm.x86.avx2.pshuf.b", window, picks)
            picked = Value(k.code, name, picks.dtype, picks.lanes).bitcast(np.int16)
            total.value = dots.add_pairs(picked, weights, total.value)
