"""A small vector language, and its compiler to machine code.

A kernel is a Python function that is run once, on symbolic values, to write its code:

    def scale(k: Kernel, dtype: str) -> None:
        x, y = k.pointer(dtype), k.pointer(dtype)
        lanes = cpu.lanes(dtype)
        for j in k.range(k.column_start, k.column_stop, lanes):
            mask = k.first(k.column_stop - j, lanes)
            (y + j).store(2 * (x + j).load(lanes, mask), mask)

    call = Call(kernel(scale, "float32"), [Address(1), Address(2)])
"""

from legato.runtime.codegen import cpu
from legato.runtime.codegen.abi import Address, Call, Data, Integer, Kernel, Nest, Offsets, Words
from legato.runtime.codegen.compiler import Compiled, kernel
from legato.runtime.codegen.memory import Pointer, Variable
from legato.runtime.codegen.vector import Operand, Value, fma, libm, maximum, minimum, where
