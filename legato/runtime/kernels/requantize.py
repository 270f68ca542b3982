"""What a kernel can do to its int32 sums on their way out of the registers, to store bytes:

    clip(round(float32(sum + offsets[j]) * scales[j] + shifts[j]) + zero, low, high)

for column `j`. The bytes are `LEFT_BYTES`, and what is rounded must lie within int32's range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from legato.ir.dtypes import FLOAT32, INT32
from legato.runtime.alignment import aligned
from legato.runtime.codegen import Pointer, Value, cpu, fma, maximum, minimum
from legato.runtime.codegen.listing import Raw
from legato.runtime.kernels.dots import LEFT_BYTES

TOGETHER = 4  # vectors of sums that make one of bytes
PIECE = 16  # bytes of a vector, within which x86 shuffles
_HEADER = 16  # words: the length of each of the three rows that follow, zero, low and high
_INT16 = np.dtype(np.int16)


def table(
    offsets: np.ndarray, scales: np.ndarray, shifts: np.ndarray, zero: int, low: int, high: int
) -> np.ndarray:
    rows = [offsets.astype(INT32), *(x.astype(FLOAT32).view(INT32) for x in (scales, shifts))]
    padded = np.pad(rows, [(0, 0), (0, -len(scales) % _HEADER)])
    header = np.resize([padded.shape[1], zero, low, high], _HEADER)
    return aligned(np.concatenate([header, padded.ravel()], dtype=INT32))


class Columns(NamedTuple):
    """The table's numbers for the lanes of a vector of sums."""

    offsets: Value
    scales: Value
    shifts: Value

    @classmethod
    def at(cls, table: Pointer, column: Value, lanes: int) -> "Columns":
        first, length = table + (_HEADER + column), table[0].astype(np.int64)
        return cls(*((first + row * length).load(lanes) for row in range(3)))

    def scaled(self, sums: Value) -> Value:
        total = (sums + self.offsets).astype(FLOAT32)
        return fma(total, self.scales.bitcast(FLOAT32), self.shifts.bitcast(FLOAT32))


class Levels(NamedTuple):
    zero: Value
    low: Value
    high: Value

    @classmethod
    def at(cls, table: Pointer) -> "Levels":
        return cls(table[1], table[2], table[3])

    def interleaved(self, scaled: Sequence[Value]) -> Value:
        """The bytes of four vectors. Each `PIECE` has four lanes of each of them in turn."""
        if not (prefix := _packing_prefix()):
            low, high = ((x - self.zero).astype(FLOAT32) for x in (self.low, self.high))
            levels = (minimum(maximum(x.round(), low), high).astype(INT32) for x in scaled)
            every = joined([(x + self.zero).astype(LEFT_BYTES) for x in levels])
            return every.shuffle(np.argsort(_places(every.lanes)).tolist())
        whole = [_rounded(x) for x in scaled]
        halves = [_packed(prefix, "packssdw", _INT16, *whole[i : i + 2]) for i in (0, 2)]
        halves = [x.saturating_add(self.zero.astype(_INT16)) for x in halves]
        every = _packed(prefix, "packuswb", LEFT_BYTES, *halves)
        return minimum(maximum(every, self.low.astype(LEFT_BYTES)), self.high.astype(LEFT_BYTES))

    def in_order(self, scaled: Sequence[Value]) -> Value:
        """The bytes of four vectors, one after another."""
        words = self.interleaved(scaled).bitcast(INT32)
        picks = _places(TOGETHER * words.lanes)[::TOGETHER] // TOGETHER
        return words.shuffle(picks.tolist()).bitcast(LEFT_BYTES)


def joined(vectors: Sequence[Value]) -> Value:
    """One, two or four vectors as one."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def _places(count: int) -> np.ndarray:
    """Where each lane of each of four vectors is, once they are interleaved."""
    return np.arange(count).reshape(-1, TOGETHER, TOGETHER).swapaxes(0, 1).ravel()


def _packing_prefix() -> str | None:
    if cpu.vector_bytes() == 64:
        return "avx512" if cpu.has("avx512bw") else None
    return "avx2" if cpu.vector_bytes() == 32 and cpu.has("avx2") else None


def _rounded(x: Value) -> Value:
    type = f"<{x.lanes} x i32>"
    if x.lanes == 8:
        name = x.code.call_external(type, "llvm.x86.avx.cvt.ps2dq.256", x)
    else:  # all lanes, and the usual rounding
        options = Raw(type, "poison"), Raw("i16", "-1"), Raw("i32", "4")
        name = x.code.call_external(type, "llvm.x86.avx512.mask.cvtps2dq.512", x, *options)
    return Value(x.code, name, INT32, x.lanes)


def _packed(prefix: str, instruction: str, dtype: np.dtype, first: Value, second: Value) -> Value:
    """Both vectors in a type of half the width, with saturation."""
    lanes, suffix = 2 * first.lanes, ".512" if prefix == "avx512" else ""
    type, name = f"<{lanes} x i{8 * dtype.itemsize}>", f"llvm.x86.{prefix}.{instruction}{suffix}"
    return Value(first.code, first.code.call_external(type, name, first, second), dtype, lanes)
