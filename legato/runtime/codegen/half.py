"""float16 and bfloat16, which are stored as 16 bits and computed as float32.

The conversions are integer arithmetic, so they need nothing of the CPU. They round to even.
"""

import numpy as np

from legato.runtime.codegen import cpu
from legato.runtime.codegen.vector import Value, where

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def from_bits(bits: Value, dtype: str) -> Value:
    wide = bits.astype(np.uint32)
    if dtype == "bfloat16":
        return (wide << 16).bitcast(np.float32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    denormal = (magnitude.astype(np.int32).astype(np.float32) * 2.0**-24).bitcast(np.uint32)
    result = where(magnitude < 0x400, denormal, where(magnitude < 0x7C00, normal, normal + _REBIAS))
    return (result | (wide & 0x8000) << 16).bitcast(np.float32)


def widened(bits: Value) -> Value:
    """float16 as float32, by the CPU's own instruction if it has one, which may alter a NaN."""
    if not (cpu.IS_ARM or cpu.has("f16c")):
        return from_bits(bits, "float16")
    code, halves = bits.code, f"<{bits.lanes} x half>"
    narrow = code.let(f"bitcast {bits} to {halves}")
    wide = code.let(f"fpext {halves} {narrow} to <{bits.lanes} x float>")
    return Value(code, wide, np.dtype(np.float32), bits.lanes)


def exact_bits(x: Value, dtype: str) -> Value:
    """For values that need no rounding."""
    if dtype == "bfloat16":
        return (x.bitcast(np.uint32) >> 16).astype(np.uint16)
    return to_bits(x, dtype)


def to_bits(x: Value, dtype: str) -> Value:
    bits = x.bitcast(np.uint32)
    if dtype == "bfloat16":
        return where(x != x, (bits >> 16) | 0x40, _rounded(bits, 16)).astype(np.uint16)
    magnitude = bits & 0x7FFFFFFF
    denormal = (abs(x) + 0.5).bitcast(np.uint32) - 0x3F000000  # 0.5 is spaced as they are
    finite = where(abs(x) < 2.0**-14, denormal, _rounded(magnitude - _REBIAS, 13))
    special = where(magnitude > _INFINITY, magnitude.like(0x7E00), 0x7C00)
    return (where(abs(x) < 65536, finite, special) | (bits >> 16) & 0x8000).astype(np.uint16)


def _rounded(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
