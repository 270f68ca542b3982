"""Typed pointers and mutable variables. Nothing here checks bounds or assumes alignment.

A mask has as many lanes as the vector that it guards. A scalar takes none.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen.listing import Listing, Raw
from legato.runtime.codegen.vector import (
    BOOL,
    INT32,
    INT64,
    Operand,
    Value,
    constant,
    index,
    llvm_type,
    mangled,
)


class Pointer:
    """The address of elements of one dtype. Offsets count elements, and a bool takes a byte."""

    type = "ptr"

    def __init__(self, code: Listing, name: str, dtype: DTypeLike) -> None:
        self.code, self.name, self.dtype = code, name, np.dtype(dtype)
        self._stored = np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @classmethod
    def at(cls, address: Value, dtype: DTypeLike) -> Pointer:
        return cls(address.code, address.code.let(f"inttoptr {address} to ptr"), dtype)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.let(f"ptrtoint {self} to i64"), INT64)

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.code, self.name, dtype)

    def __add__(self, offset: int | Value) -> Pointer:
        return Pointer(self.code, self._offset(index(self.code, offset)), self.dtype)

    def __getitem__(self, offset: int | Value) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: int | Value, value: Operand) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1, mask: Value | None = None, fill: Operand = 0) -> Value:
        """Read adjacent elements. Lanes that are off in `mask` touch no memory and get `fill`."""
        if mask is not None:
            return self._read_masked("load", self, mask.splat(lanes), fill)
        name = self.code.let(f"load {llvm_type(self._stored, lanes)}, {self}, align 1")
        return Value(self.code, name, self._stored, lanes).astype(self.dtype)

    def reload(self, lanes: int) -> Value:
        """A load that is merged with no other, so that it needs no register between its uses."""
        name = self.code.let(f"load volatile {llvm_type(self.dtype, lanes)}, {self}, align 1")
        return Value(self.code, name, self.dtype, lanes)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        if mask is None:
            self.code.do(f"store {self._to_stored(value)}, {self}, align 1")
        else:
            self._write_masked("store", self, mask, self._to_stored(value, mask.lanes))

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """Read one element for each lane of `offsets`. A scalar offset ignores `mask`."""
        if offsets.lanes == 1:
            return self[offsets]
        return self._read_masked("gather", self._spread(offsets), _all(offsets, mask), 0)

    def scatter(self, offsets: Value, value: Operand, mask: Value | None = None) -> None:
        """The reverse of `gather`. Of equal offsets, the last one wins."""
        if offsets.lanes == 1:
            return (self + offsets).store(value)
        stored = self._to_stored(value, offsets.lanes)
        return self._write_masked("scatter", self._spread(offsets), _all(offsets, mask), stored)

    def prefetch(self, level: int = 1, *, write: bool = False) -> None:
        """Start to bring this line into the cache of the given level. Any address is safe."""
        options = [constant(self.code, n, INT32) for n in (write, 4 - level, 1)]
        self.code.call_external("void", "llvm.prefetch.p0", self, *options)

    def atomic_load(self) -> Value:
        instruction = f"load atomic {llvm_type(self.dtype)}, {self} acquire"
        name = self.code.let(f"{instruction}, align {self.dtype.itemsize}")
        return Value(self.code, name, self.dtype)

    def atomic_store(self, value: Operand) -> None:
        """Unlike an exchange, it does not wait for the line to come from another core."""
        stored = self._to_stored(value)
        self.code.do(f"store atomic {stored}, {self} release, align {self.dtype.itemsize}")

    def atomic_add(self, value: Operand) -> Value:
        """Add to an integer, and return what it was before."""
        return self._atomic("add", value)

    def atomic_exchange(self, value: Operand) -> Value:
        return self._atomic("xchg", value)

    def _atomic(self, operation: str, value: Operand) -> Value:
        name = self.code.let(f"atomicrmw {operation} {self}, {self._to_stored(value)} acq_rel")
        return Value(self.code, name, self.dtype)

    def _offset(self, offsets: Value) -> str:
        return self.code.let(f"getelementptr {llvm_type(self._stored)}, {self}, {offsets}")

    def _spread(self, offsets: Value) -> Raw:
        return Raw(f"<{offsets.lanes} x ptr>", self._offset(offsets))

    def _to_stored(self, value: Operand, lanes: int = 1) -> Value:
        if not isinstance(value, Value):
            value = constant(self.code, value, self.dtype)
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} through a pointer to {self.dtype}")
        return value.astype(self._stored).splat(max(lanes, value.lanes))

    def _masked_name(self, operation: str, lanes: int) -> str:
        pointer = "p0" if operation in ("load", "store") else f"v{lanes}p0"
        return f"llvm.masked.{operation}.{mangled(self.dtype, lanes)}.{pointer}"

    def _read_masked(self, operation: str, at: Pointer | Raw, mask: Value, fill: Operand) -> Value:
        rest = self._to_stored(fill, mask.lanes)
        intrinsic = self._masked_name(operation, mask.lanes)
        name = self.code.call_external(rest.type, intrinsic, at, mask, rest)
        return Value(self.code, name, self._stored, mask.lanes).astype(self.dtype)

    def _write_masked(self, operation: str, at: Pointer | Raw, mask: Value, value: Value) -> None:
        self.code.call_external("void", self._masked_name(operation, mask.lanes), value, at, mask)


def _all(offsets: Value, mask: Value | None) -> Value:
    return constant(offsets.code, True, BOOL).splat(offsets.lanes) if mask is None else mask


class Variable:
    """A value that loops and branches may change, as in `total.value += x`.

    It is written as a stack slot, which the compiler turns into a register.
    """

    def __init__(self, initial: Value) -> None:
        self._initial, self._code = initial, initial.code
        self._slot = self._code.allocate(initial.type, initial.dtype.itemsize)
        self.value = initial

    @property
    def value(self) -> Value:
        name = self._code.let(f"load {self._initial.type}, ptr {self._slot}, align 1")
        return Value(self._code, name, self._initial.dtype, self._initial.lanes)

    @value.setter
    def value(self, value: Operand) -> None:
        self._code.do(f"store {self._initial.like(value)}, ptr {self._slot}, align 1")
