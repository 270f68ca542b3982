"""Conditions under which a fault of the planner shows, even on small tensors."""

import contextlib
from unittest import mock

import numpy as np

from legato.runtime import storage
from legato.runtime.codegen.cpu import CACHE_LINE
from legato.runtime.execute import worker
from legato.runtime.kernels import gemm, winograd
from legato.runtime.memory import Memory
from legato.runtime.ops import convolution, pooling, products, thin, tiling, winograd_1d
from legato.runtime.planning import arena, schedule, worklist
from legato.runtime.translating import fusion

_POISON = 0xFF  # every float made of these bytes is NaN
_MARGIN = 4096


@contextlib.contextmanager
def poisoned_memory():
    """Arenas and outputs start as NaN, and nothing may be written around an arena."""
    margins, new_outputs = [], Memory.outputs

    def arena(self, size):
        memory = np.full(size + 2 * _MARGIN, _POISON, np.uint8)
        start = _MARGIN - memory.ctypes.data % CACHE_LINE
        margins.extend([memory[:start], memory[start + size :]])
        return memory.ctypes.data + start

    def outputs(self, shape, dtype, count):
        arrays = new_outputs(self, shape, dtype, count)
        for array in arrays:
            array.reshape(-1).view(np.uint8).fill(_POISON)
        return arrays

    with mock.patch.multiple(Memory, arena=arena, outputs=outputs):
        yield
    assert all((margin == _POISON).all() for margin in margins), "a write missed the arena"


def backwards(k, forwards=worker.worker):
    """No tile may depend on another, which threads would reveal only now and then."""
    with mock.patch.object(worker, "nth_tile", lambda index, count: count - 1 - index):
        forwards(k)


@contextlib.contextmanager
def low_thresholds(seed):
    """The planner cuts small tensors as it would large ones."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    height, side = gemm.HEIGHT * pick(1, 2, 4), pick(None, *winograd.SIDES)

    def blocking(batches, m, n, k, packed, threads, dtype=np.float32):
        return height // m * m or height, gemm.panel_width(dtype)

    def choose(*sizes):
        return side and winograd.Winograd(side, *sizes[:5])

    changes = [
        (schedule, "_PART_WORK", pick(4, 64, 2048, 2**17)),
        (schedule, "_TILE_BYTES", pick(16, 256, 4096)),
        (schedule, "_SMALL_BYTES", pick(0, 256, 2**20)),
        (products, "_SPLIT_DEPTH", pick(4, 2048)),
        (tiling, "_BLOCK_BYTES", pick(64, 4096)),
        (tiling, "_FEWEST_ROWS", pick(2, 7)),
        (worklist, "_LONGEST_SUM", pick(4, 2048)),
        (fusion, "_LARGEST_FORMULA", pick(3, 48)),
        (gemm, "blocking", blocking),
        (winograd, "choose", choose),
        (worker, "worker", pick(worker.worker, backwards)),
        (storage, "FEWEST_NODES", np.inf),
        (gemm, "tallest", lambda columns, dtype: height),
        (tiling, "_OWN_ROWS", pick(1, 48)),
        (tiling, "_LIGHT_BYTES", pick(0, 2**20)),
        (tiling, "_CACHED_FACTOR", pick(0, 2**16)),
        (thin, "_HEAD_WIDTHS", pick(range(0), range(2, 513))),
        (thin, "_LEAST_TILE", pick(1, 4096)),
        (convolution, "_LONG_ROW", pick(2, 32)),
        (pooling, "_FEWEST_COLUMNS", pick(1, 4)),
        (winograd_1d, "_WORTHWHILE", pick(0, np.inf)),
        (arena, "_SHORT_RESULTS", range(pick(0, 2**22))),
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
