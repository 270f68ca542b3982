"""Tasks: kernel calls, with what the scheduler must know to fuse and place them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from legato.runtime.codegen import Call
from legato.runtime.planning.views import Buffer, View
from legato.runtime.sizes import Size, is_fixed


class Access(NamedTuple):
    """A task's use of a buffer.

    If the task is cut into so many `bands`, or a divisor of that, band `i` touches only band `i`
    of the buffer. Two tasks of which that holds can go through the buffer together, tile by tile.
    """

    buffer: Buffer
    bands: Size = 1


class Tiles(NamedTuple):
    """The tiles that a task wants: `height` bands by `width` of its `columns`."""

    height: Size
    width: Size
    columns: Size

    @property
    def are_narrow(self) -> bool:
        if is_fixed(self.width, self.columns):
            return self.width < self.columns
        return self.width != self.columns


class Sharing(NamedTuple):
    """What a task allows and needs of the step that it is in."""

    follows: bool = True  # it may join the step that makes its input
    leads: bool = True  # others may join its step
    team: object = None  # tasks of one team try to share a step even if they share no buffer
    most_parts: int = 0  # if it keeps a partial result for each part
    chains: Size = 0  # if its bands form so many chains, each of which one worker must do in order


class Finisher(NamedTuple):
    """Of a task whose result is a whole matrix, which its kernel could `finish` or `requantize`."""

    columns: int
    task: Callable[[View, View], Task]  # the same, into another matrix and with a table


class Rounds(NamedTuple):
    """Of a Loop that always runs to its count."""

    count: Size
    counter: Buffer


ALONE = Sharing(follows=False, leads=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """Its work can be cut into so many equal `bands`, or a divisor of that."""

    kind: str
    origin: str
    reads: Sequence[Access]
    write: Access
    bands: Size
    work: Size  # in elementwise operations, roughly
    # The calls, with `Place`s for pointers, given into how many bands the work is cut.
    calls: Callable[[Size], list[Call]] = field(repr=False)
    flops: Size = 0
    tiles: Tiles | None = None
    sharing: Sharing = field(default=Sharing())
    scratch: Buffer | None = None  # that each worker needs for itself
    private: Sequence[Buffer] = ()  # in bands, of which each worker has those of its own tile
    finisher: Finisher | None = field(default=None, repr=False)

    @property
    def written(self) -> list[Buffer]:
        return [self.write.buffer]

    def within_columns(self, columns: Size) -> Task | None:
        """The same work as a matrix with that many columns, if it can be tiled by them."""
        return None

    def overwritable(self) -> list[Buffer]:
        """The buffers that it reads only at the very element that it is about to write."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class Turn(Task):
    """A place where the table may jump, or be jumped to. No other task moves across it."""

    label: object = None
    target: object = None  # the label that it jumps to, if its kernel says so
    cost: Size = 0  # of the rounds that it ends
    rounds: Rounds | None = None  # if it begins a Loop whose count is known
    opened: Sequence[Buffer] = ()  # whose lives begin here at the latest

    @property
    def written(self) -> list[Buffer]:
        return [self.write.buffer, *self.opened]
