"""What the microkernel does with one word of A and one of B.

A word of a wide type is one element. Narrow elements that are adjacent in depth share a word of 32
bits, whose products are summed at once: two bfloat16 into a float32, or two int16 or four bytes
into an int32. The bytes of A are `LEFT_BYTES`, those of B are signed, and no sum saturates.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from legato.ir import DType
from legato.ir.dtypes import BFLOAT16, FLOAT32, INT32
from legato.runtime.codegen import Value, cpu, fma
from legato.runtime.codegen.listing import Raw

_HAS_ARM_DOT = cpu.has_arm_dot()
LEFT_BYTES = np.dtype(np.int8 if _HAS_ARM_DOT else np.uint8)
SHORTS = np.dtype(np.int16)
_WORDS = {BFLOAT16: FLOAT32, LEFT_BYTES: INT32, SHORTS: INT32}


def has_quick_bfloat16() -> bool:
    """Intel's vector instruction for it does less than its multiply-adds of float32."""
    is_amd = cpu.has("sse4a")
    return is_amd and cpu.vector_bytes() == 64 and cpu.has("avx512bf16")


def has_vnni() -> bool:
    return cpu.has("avx512vnni") or (cpu.vector_bytes() == 32 and cpu.has("avxvnni"))


def is_plain_avx2() -> bool:
    return cpu.vector_bytes() == 32 and cpu.has("avx2") and not has_vnni()


def has_pairs() -> bool:
    """Whether words of `SHORTS` can be multiplied."""
    return _pair_instruction() is not None


def word(dtype: DTypeLike) -> DType:
    """The type of a product's sums, which also carries its operands' words."""
    return _WORDS.get(np.dtype(dtype), np.dtype(dtype))


def per_word(dtype: DTypeLike) -> int:
    return word(dtype).itemsize // np.dtype(dtype).itemsize


def bias_of(dtype: DType) -> int:
    """An unsigned weight stands for itself less this."""
    return 128 if dtype == np.uint8 else 0


def as_signed(weights: np.ndarray) -> np.ndarray:
    return (weights ^ np.uint8(128)).view(np.int8) if bias_of(weights.dtype) else weights


def _whole(words: Value) -> Value:
    return words


class Pass(NamedTuple):
    """Adds the products of some of the words' elements, which `left` and `right` pick out."""

    add: Callable[[Value, Value, Value], Value]
    left: Callable[[Value], Value] = _whole
    right: Callable[[Value], Value] = _whole


def passes(dtype: DTypeLike) -> list[Pass]:
    if dtype == BFLOAT16.name:
        return [Pass(functools.partial(_dot, "x86.avx512bf16.dpbf16ps.512", "bfloat", 2))]
    bits = 8 * cpu.vector_bytes()
    if dtype == SHORTS.name and has_vnni():
        return [Pass(functools.partial(_dot, f"x86.avx512.vpdpwssd.{bits}", "i16", 2))]
    if dtype == SHORTS.name:
        return [Pass(add_pairs, *[operator.methodcaller("bitcast", SHORTS)] * 2)]
    if dtype != LEFT_BYTES.name:
        return [Pass(fma)]
    if _HAS_ARM_DOT:
        return [Pass(functools.partial(_dot, "aarch64.neon.sdot.v4i32.v16i8", "i8", 4))]
    if has_vnni():
        return [Pass(functools.partial(_dot, f"x86.avx512.vpdpbusd.{bits}", "i8", 4))]
    if _pair_instruction():  # the one for bytes saturates, so widen every other byte
        return [Pass(add_pairs, *_fields(np.int16, index)) for index in range(2)]
    return [Pass(fma, *_fields(np.int32, index)) for index in range(4)]


def _pair_instruction() -> str | None:
    bits = 8 * cpu.vector_bytes()
    if bits == 512:
        return "avx512.pmaddw.d.512" if cpu.has("avx512bw") else None
    if bits == 256:
        return "avx2.pmadd.wd" if cpu.has("avx2") else None
    return "sse2.pmadd.wd" if cpu.IS_X86 else None


def _dot(name: str, element: str, count: int, left: Value, right: Value, total: Value) -> Value:
    code, type = total.code, f"<{count * total.lanes} x {element}>"
    factors = [Raw(type, code.let(f"bitcast {x} to {type}")) for x in (left, right)]
    result = code.call_external(total.type, f"llvm.{name}", total, *factors)
    return Value(code, result, total.dtype, total.lanes)


def add_pairs(left: Value, right: Value, total: Value) -> Value:
    """Each lane of `total` gets two products of int16. Only on x86."""
    sums = total.code.call_external(total.type, f"llvm.x86.{_pair_instruction()}", left, right)
    return total + Value(total.code, sums, total.dtype, total.lanes)


def saturating_pairs(left: Value, right: Value) -> Value:
    """Each int16 gets two products of unsigned and signed bytes. Only with AVX2."""
    factors = left.bitcast(np.uint8), right.bitcast(np.int8)
    name = left.code.call_external("<16 x i16>", "llvm.x86.avx2.pmadd.ub.sw", *factors)
    return Value(left.code, name, SHORTS, 16)


def _fields(dtype: DTypeLike, index: int) -> tuple[Callable[[Value], Value], ...]:
    """Readers of one byte of each `dtype`: as unsigned, and as signed."""
    top = 8 * np.dtype(dtype).itemsize - 8

    def unsigned(words: Value) -> Value:
        return (words.bitcast(dtype) >> 8 * index) & 0xFF

    def signed(words: Value) -> Value:
        return (words.bitcast(dtype) << top - 8 * index) >> top

    return unsigned, signed
