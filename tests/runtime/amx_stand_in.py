"""AMX's instructions in NumPy, after Intel's pseudocode, for kernels to call on any CPU."""

import collections
import ctypes
import threading

import llvmlite.binding as llvm
import numpy as np

from legato.ir.dtypes import BFLOAT16
from legato.runtime.kernels.amx import Amx

_REGISTER, _WORD = ctypes.c_int8, ctypes.c_int64
_SIGNATURES = {
    "ldtilecfg": [_WORD],
    "tilerelease": [],
    "tilezero": [_REGISTER],
    "tileloadd64": [_REGISTER, _WORD, _WORD],
    "tilestored64": [_REGISTER, _WORD, _WORD],
    "tdpbusd": [_REGISTER] * 3,
    "tdpbf16ps": [_REGISTER] * 3,
}


def _memory(address, shape, stride):
    rows, width = shape
    span = (ctypes.c_uint8 * ((rows - 1) * stride + width)).from_address(address)
    return np.ndarray(shape, np.uint8, span, strides=(stride, 1))


class StandIn:
    """Keep it alive, as compiled kernels hold its address. `faults` are what a CPU would trap."""

    def __init__(self, name):
        self.unit, self.faults, self.counts = Amx(f"{name}_"), [], collections.Counter()
        self.registers = {}  # by thread, while it has a configuration
        self._callbacks = [self._export(*instruction) for instruction in _SIGNATURES.items()]

    def _export(self, name, types):
        def instruction(*operands):
            self.counts[name] += 1
            try:
                getattr(self, name)(*operands)
            except Exception as error:  # ctypes would only print it
                self.faults.append(f"{name}: {error!r}")

        callback = ctypes.CFUNCTYPE(None, *types)(instruction)
        llvm.add_symbol(self.unit.prefix + name, ctypes.cast(callback, ctypes.c_void_p).value)
        return callback

    @property
    def tiles(self):
        return self.registers[threading.get_ident()]

    def ldtilecfg(self, address):
        (record,) = _memory(address, (1, 64), 64)
        palette, widths, heights = record[0], record[16:32].view("<u2"), record[48:56]
        assert palette == 1 and widths.max() <= 64 and heights.max() <= 16
        assert not record[np.r_[1:16, 32:48, 56:64]].any(), "reserved bytes"
        tiles = [np.zeros(shape, np.uint8) for shape in zip(heights.tolist(), widths.tolist())]
        self.registers[threading.get_ident()] = tiles

    def tilerelease(self):
        del self.registers[threading.get_ident()]

    def tilezero(self, tile):
        self.tiles[tile][...] = 0

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile][...] = _memory(address, self.tiles[tile].shape, stride)

    def tilestored64(self, tile, address, stride):
        _memory(address, self.tiles[tile].shape, stride)[...] = self.tiles[tile]

    def tdpbusd(self, *tiles):
        self._add_products(tiles, np.int32, np.uint8, np.int8)

    def tdpbf16ps(self, *tiles):
        self._add_products(tiles, np.float32, BFLOAT16, BFLOAT16)

    def _add_products(self, tiles, *dtypes):
        """Row `k` of B holds, for each column, the elements that meet word `k` of a row of A."""
        assert len(set(tiles)) == 3
        c, a, b = (self.tiles[tile].view(dtype) for tile, dtype in zip(tiles, dtypes))
        b = b.reshape(len(b), c.shape[1], -1).swapaxes(1, 2).reshape(a.shape[1], -1)
        with np.errstate(all="ignore"):
            c += a.astype(c.dtype) @ b.astype(c.dtype)
