"""Whether this process may use AMX: the CPU has it, the system grants it, and it is right."""

import ctypes
import functools
import sys

import numpy as np

from legato.errors import warn
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen import Nest, cpu
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import amx, dots, gemm
from legato.runtime.kernels.amx import Amx

# Without VNNI, packing could set weights apart that only the vector microkernel adds back.
_FEATURES = ("amx-tile", "amx-int8", "amx-bf16", "avx512bf16", "avx512vnni")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64
_ROWS, _DEPTH, _COLUMNS = 41, 37, 75  # a block of each shape, and a remainder in each direction


@functools.cache
def usable_amx() -> Amx | None:
    has_it = cpu.vector_bytes() == 64 and all(map(cpu.has, _FEATURES))
    return checked(Amx()) if has_it and is_granted() else None


def is_granted() -> bool:
    """Linux kills a process that uses the registers before it has asked, once for all threads."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


def checked(unit: Amx) -> Amx | None:
    """None if it differs from the vector microkernel, on whole numbers whose sums are exact."""
    for element in amx.DOTS:
        if not np.array_equal(_product(element, unit), _product(element, None)):
            warn(f"AMX gave a wrong product of {element}, so this process does without it")
            return None
    return unit


def _product(element: str, unit: Amx | None) -> np.ndarray:
    word, depth = dots.word(element), _DEPTH * dots.per_word(element)
    rng = np.random.default_rng(0)
    a = rng.integers(0, 256, (_ROWS, depth)).astype(element).view(word)
    b = rng.integers(-128, 128, (_COLUMNS, depth)).astype(np.int8 if word.kind == "i" else element)
    c = np.zeros((_ROWS, _COLUMNS), word)
    call = gemm.call(
        element,
        gemm.Matrix(a, Nest(), 0, Nest(((_ROWS, _DEPTH),)), Nest(((_DEPTH, 1),))),
        gemm.PackedMatrix(gemm.pack(b.view(word).T), Nest(), 0, _COLUMNS),
        gemm.Destination(c, Nest(), 0, Nest(((_ROWS, _COLUMNS),))),
        aligned_empty((gemm.scratch_bytes(word),), np.uint8),
        unit=unit,
    )
    StepTable([Step([call], Grid(_ROWS, _COLUMNS, _ROWS, _COLUMNS))]).run()
    return c
