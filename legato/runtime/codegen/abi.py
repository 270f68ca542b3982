"""How a kernel is called: `void kernel(int64 *args, int64 *tile)`, seen from both sides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar, get_type_hints

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen.control import Writer
from legato.runtime.codegen.listing import Listing
from legato.runtime.codegen.memory import Pointer
from legato.runtime.codegen.vector import INT64, Value
from legato.runtime.sizes import Size, is_fixed

if TYPE_CHECKING:
    from legato.runtime.codegen.compiler import Compiled


@dataclass(frozen=True)
class Nest:
    """An argument that points to the offset of each position in a nest of loops.

    Its factors are sizes and strides, outermost first. The offsets are written for each run.
    """

    factors: tuple[tuple[Size, Size], ...] = ()

    @property
    def size(self) -> Size:
        return math.prod(size for size, _ in self.factors)

    @property
    def is_fixed(self) -> bool:
        return is_fixed(*itertools.chain(*self.factors))


@dataclass(frozen=True)
class Words:
    """An argument that points to some sizes."""

    values: tuple[Size, ...]


class Address(NamedTuple):
    """A pointer argument, in bytes. For a given tile it stands for

        bases[slot] + offset + worker * per_worker + band_start * per_band + part * per_part

    The bases are given at each run. That of slot 0 is always 0, for absolute addresses. In the
    place of a slot there may be the memory itself.
    """

    slot: int | np.ndarray | Nest | Words
    offset: Size = 0
    per_worker: Size = 0
    per_band: Size = 0
    per_part: Size = 0


# The kinds of a kernel's arguments, for a NamedTuple that both its caller and the kernel use.
Integer = Annotated[Any, "integer"]
Offsets = Annotated[Any, "table"]
Data = Annotated[Any, "pointer"]
Record = TypeVar("Record")


class Call(NamedTuple):
    """A kernel and its arguments: sizes, addresses, and memory, which is passed by address.

    A record of arguments stands for its fields.
    """

    kernel: Compiled
    args: Sequence[Any]


class Tile(IntEnum):
    """The words of a kernel's `tile`."""

    BAND_START = 0
    BAND_STOP = 1
    COLUMN_START = 2
    COLUMN_STOP = 3
    PART = 4
    WORKER = 5
    BASES = 6
    STATUS = 7


class Status(IntEnum):
    """The words in which kernels report back."""

    ERROR = 0
    JUMP = 1


class Kernel(Writer):
    """What a kernel is written with: the statements, its tile, and its arguments in order."""

    def __init__(self, code: Listing, args: Pointer, tile: Pointer) -> None:
        super().__init__(code)
        self.args, self.tile = args, tile
        self.band_start, self.band_stop = tile[Tile.BAND_START], tile[Tile.BAND_STOP]
        self.column_start, self.column_stop = tile[Tile.COLUMN_START], tile[Tile.COLUMN_STOP]
        self.part, self.worker = tile[Tile.PART], tile[Tile.WORKER]
        self._words_read = 0

    def _next_argument(self) -> Pointer:
        argument = self.args + self._words_read
        self._words_read += len(Address._fields)
        return argument

    def record(self, kind: type[Record], dtype: DTypeLike) -> Record:
        """The next arguments, as the fields of a NamedTuple. Its `Data` holds `dtype`."""
        read = {Integer: self.integer, Offsets: self.table, Data: lambda: self.pointer(dtype)}
        fields = get_type_hints(kind, include_extras=True).values()
        return kind(*(read[x]() if x in read else self.record(x, dtype) for x in fields))

    def integer(self) -> Value:
        return self._next_argument()[1]

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def table(self) -> Pointer:
        """The next argument, which is a contiguous int64 array."""
        return self.pointer(INT64)

    def pointer(self, dtype: DTypeLike) -> Pointer:
        argument = self._next_argument()
        slot, offset, per_worker, per_band, per_part = (argument[i] for i in range(5))
        base = Pointer.at(self.tile[Tile.BASES], INT64)[slot]
        shift = self.worker * per_worker + self.band_start * per_band + self.part * per_part
        return Pointer.at(base + offset + shift, dtype)

    def fail(self, code: int | Value) -> None:
        """Record a nonzero error code. This call goes on, unless it leaves; no later one starts."""
        self._status(Status.ERROR).atomic_exchange(code)

    def jump(self) -> None:
        """Have the table go on with the step that this one names, and not with the next."""
        self._status(Status.JUMP).store(1)

    def _status(self, word: Status) -> Pointer:
        return Pointer.at(self.tile[Tile.STATUS], INT64) + word
