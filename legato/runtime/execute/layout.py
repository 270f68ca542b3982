"""Lays steps out as words for the workers. The words hold no address, so they can be stored."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from legato.runtime.codegen import Address, Call, Compiled, Nest, Words
from legato.runtime.codegen.control import leaves
from legato.runtime.execute.binding import Assembler, SizeProgram
from legato.runtime.execute.worker import WORKER_WORDS, Record, RunWord
from legato.runtime.sizes import Guards, Size, ceil_div, is_fixed, larger, smaller

WORD = 8  # bytes
WORDS_SLOT, NESTS_SLOT, RUN_SLOT = -1, -2, -3  # a table's own slots count down from 0
ROUND = Address(RUN_SLOT, WORD * RunWord.ROUND, WORD * WORKER_WORDS)  # of a step that has several


class Grid(NamedTuple):
    """Tiles of `height` by `width`, and their division into at most so many `parts`.

    One worker does all of a part, in order. Without `parts`, each tile is one. If the bands form
    several `chains`, each has tiles of its own, and lies within one part.
    """

    bands: Size
    columns: Size
    height: Size
    width: Size
    parts: Size | None = None
    chains: Size = 1

    @property
    def chain_tiles(self) -> Size:
        return ceil_div(self.bands // self.chains, self.height) * ceil_div(self.columns, self.width)

    @property
    def units(self) -> Size:
        return self.chain_tiles if self.chains == 1 else self.chains

    @property
    def part_count(self) -> Size:
        return self.units if self.parts is None else smaller(self.parts, self.units)


class Step(NamedTuple):
    """Calls to make, in order, on each tile."""

    calls: Sequence[Call]
    grid: Grid
    jump: int = 0  # the position of the step that follows, if a kernel asks for it
    jump_cost: Size = 0  # of the rounds that it ends
    rounds: Size = 1  # for which the calls are made on a tile, before the next tile


class NestField(IntEnum):
    """The words that describe a nest, before a size and a stride for each factor."""

    TARGET = 0
    LENGTH = 1
    FACTOR_COUNT = 2


class Image(NamedTuple):
    """A table, before it is given sizes and addresses."""

    words: np.ndarray
    step_count: int
    held: list[np.ndarray | Compiled]  # what the slots below `RUN_SLOT` point to
    program: SizeProgram
    patches: np.ndarray  # pairs: a word, and the register that it is to hold
    nests: np.ndarray  # where each is described, the fixed ones first
    fixed_nests: int
    reported: np.ndarray  # registers: the nests' length, the most parts, then the caller's


def image(steps: Sequence[Step], guards: Guards, reported: Sequence[Size]) -> Image:
    writer = _Writer(len(steps))
    for position, step in enumerate(steps):
        writer.add_step(position, step)
    nests, length = writer.add_nests()
    most_parts = larger(1, *dict.fromkeys(step.grid.part_count for step in steps))
    assembler, words = Assembler(guards), writer.words
    patches = []
    for at, word in enumerate(words):
        if type(word) is not int and not is_fixed(word):
            patches.append((at, assembler.register(word)))
            words[at] = 0
    registers = [assembler.register(size) for size in (length, most_parts, *reported)]
    return Image(
        np.array(words, np.int64), len(steps), writer.held, assembler.finish(),
        np.array(patches, np.int64), np.array(nests, np.int64),
        sum(nest.is_fixed for nest in writer.nests), np.array(registers),
    )  # fmt: skip


class _Writer:
    def __init__(self, step_count: int) -> None:
        self.words: list[Size] = [0] * (max(step_count, 1) * len(Record))
        self.held: list[np.ndarray | Compiled] = []
        self.nests: dict[Nest, list[int]] = {}  # and the words that point into each
        self._slots: dict[int, int] = {}
        self._lists: dict[Words, int] = {}

    def _append(self, words: Sequence[Size]) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _slot(self, held: np.ndarray | Compiled) -> int:
        if id(held) not in self._slots:
            self.held.append(held)
            self._slots[id(held)] = RUN_SLOT - len(self.held)
        return self._slots[id(held)]

    def add_step(self, position: int, step: Step) -> None:
        pairs = [x for call in step.calls for x in (self._slot(call.kernel), self._arguments(call))]
        grid, start = step.grid, position * len(Record)
        fields = {
            Record.CALLS: self._append(pairs),
            Record.CALL_COUNT: len(step.calls),
            Record.BANDS: grid.bands // grid.chains,
            Record.COLUMNS: grid.columns,
            Record.HEIGHT: grid.height,
            Record.WIDTH: grid.width,
            Record.ACROSS: ceil_div(grid.columns, grid.width),
            Record.CHAIN_TILES: grid.chain_tiles,
            Record.UNITS: grid.units,
            Record.UNIT_TILES: 1 if grid.chains == 1 else grid.chain_tiles,
            Record.PARTS: grid.part_count,
            Record.JUMP: step.jump,
            Record.JUMP_COST: step.jump_cost,
            Record.ROUNDS: step.rounds,
        }
        self.words[start : start + len(Record)] = [fields[field] for field in Record]

    def _arguments(self, call: Call) -> int:
        """Every argument is spelled as an `Address`."""
        addresses = list(map(self._address, leaves(call.args, stop=Address)))
        for slot, *fields in addresses:
            if isinstance(slot, Nest):
                self.nests.setdefault(slot, []).append(len(self.words) + 1)
            self.words += (NESTS_SLOT if isinstance(slot, Nest) else slot, *fields)
        return len(self.words) - len(addresses) * len(Address._fields)

    def _address(self, arg: Any) -> Sequence[Any]:
        if not isinstance(arg, Address | np.ndarray | Nest | Words):
            return 0, arg, 0, 0, 0
        address = arg if isinstance(arg, Address) else Address(arg)
        if isinstance(address.slot, np.ndarray):
            return self._slot(address.slot), *address[1:]
        if isinstance(address.slot, Words):
            if address.slot not in self._lists:
                self._lists[address.slot] = self._append(address.slot.values)
            return WORDS_SLOT, address.offset + self._lists[address.slot] * WORD, *address[2:]
        return address

    def add_nests(self) -> tuple[list[int], Size]:
        """Returns where each is described, and the length of them all."""
        described, length = [], 0
        for nest in sorted(self.nests, key=lambda nest: not nest.is_fixed):
            for at in self.nests[nest]:
                self.words[at] += length * WORD
            factors = [number for factor in reversed(nest.factors) for number in factor]
            described.append(self._append([length, nest.size, len(nest.factors), *factors]))
            length += larger(nest.size, 1)
        return described, length
