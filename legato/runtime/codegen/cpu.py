"""The CPU that code is generated for: the host, unless numba's variables name another."""

import functools
import os

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64
TRIPLE = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

# Without these, LLVM splits 512-bit vectors in two on Intel's CPUs.
FUNCTION_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'


def _name_and_features() -> tuple[str, str]:
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if name:
        return name, features or ""
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every platform
            features = ""
    return llvm.get_host_cpu_name(), features


NAME, FEATURES = _name_and_features()


def has(feature: str) -> bool:
    """By LLVM's name. One that a CPU's name only implies does not count."""
    return f"+{feature}" in FEATURES.split(",")


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    reloc = "static" if IS_X86 else "default"
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(NAME, FEATURES, opt=2, reloc=reloc, jit=True)


@functools.cache
def vector_bytes() -> int:
    """The width of a vector register."""
    if not IS_X86:
        return 16
    if has("avx512f") and "-avx" not in FEATURES.split(","):
        return 64
    # A CPU's name implies features that only LLVM knows, so see which registers it picks.
    probe = f"""define <16 x float> @probe(<16 x float> %x) {FUNCTION_ATTRIBUTES} {{
        %y = fadd <16 x float> %x, %x
        ret <16 x float> %y
    }}"""
    assembly = target_machine().emit_assembly(llvm.parse_assembly(probe))
    return 64 if "zmm" in assembly else 32 if "ymm" in assembly else 16


def has_arm_dot() -> bool:
    """LLVM does not list it among the host's features, so see whether it picks the instruction."""
    probe = """define i32 @probe(<16 x i8> %x) {
        %wide = sext <16 x i8> %x to <16 x i32>
        %squares = mul <16 x i32> %wide, %wide
        %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
        ret i32 %sum
    }
    declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)"""
    return IS_ARM and "sdot" in target_machine().emit_assembly(llvm.parse_assembly(probe))


def registers() -> int:
    """The number of vector registers."""
    return 32 if IS_ARM or vector_bytes() == 64 else 16


def lanes(dtype: DTypeLike) -> int:
    """The number of elements in a vector register."""
    return vector_bytes() // np.dtype(dtype).itemsize
