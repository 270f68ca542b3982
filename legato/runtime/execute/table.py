"""Runs a table of steps, on any number of threads, without coming back to Python in between."""

import ctypes
import struct
import time
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from legato.host.memory import require_memory
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen import Compiled, Integer, Kernel, Offsets, Pointer, Value, kernel
from legato.runtime.codegen.abi import Status, Tile
from legato.runtime.execute import worker
from legato.runtime.execute.layout import RUN_SLOT, WORD, Image, NestField, Step, image
from legato.runtime.execute.threads import callable_at, launch, yield_address
from legato.runtime.execute.worker import FUEL, LINE, WORKER_WORDS, RunWord
from legato.runtime.sizes import Guards

_YIELD = yield_address()
_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(time.perf_counter_ns)
_CLOCK = ctypes.cast(_clock, ctypes.c_void_p).value or 0
_ERROR = RunWord.STATUS + Status.ERROR
_FUEL, _TILE_BYTES = int(RunWord.FUEL), WORD * len(Tile)


class Outcome(NamedTuple):
    error: int  # the code that a kernel failed with, or 0
    seconds: NDArray[np.float64] | None  # for each step, if the run was timed


class Handle(NamedTuple):
    """What a kernel needs of a table in order to bind it, and to `run_alone`."""

    registers: Offsets
    bases: Offsets
    patch: Integer
    patching: Offsets
    worker: Integer
    run: Offsets
    fresh: Offsets  # what the run starts as
    tile: Integer


class _Patching(IntEnum):
    """The arguments of `_patch`: addresses and counts."""

    WORDS = 0
    REGISTERS = 1
    PATCHES = 2
    PATCH_COUNT = 3
    NESTS = 4
    NEST_COUNT = 5
    FIRST_NEST = 6
    OFFSETS = 7


class StepTable:
    """An image with the memory to run it in. It serves one run at a time."""

    def __init__(self, source: Image | Sequence[Step]) -> None:
        """Steps must have no symbolic size."""
        self.image = own = source if isinstance(source, Image) else image(source, Guards(()), ())
        self._offsets = np.empty(0, np.int64)
        patching = [
            own.words.ctypes.data, own.program.address, own.patches.ctypes.data, len(own.patches),
            own.nests.ctypes.data, len(own.nests), 0, 0,
        ]  # fmt: skip
        self._patching = np.array(patching, np.int64)
        self._patch = callable_at(kernel(_patch).address)
        self._worker = kernel(worker.worker).address
        self._most_parts = 1
        self._prepared: tuple[int, int] | None = None
        if own is not source:
            self.bind(())

    def bind(self, numbers: Sequence[int] | np.ndarray, spare: int = 0) -> list[int] | None:
        """Adapt it to a run's sizes. Returns the reported ones, or None if any overflows.

        It keeps room for so many `spare` offsets.
        """
        program = self.image.program
        if not program(numbers):
            return None
        length, self._most_parts, *reported = program.words[self.image.reported].tolist()
        length += spare
        if length > len(self._offsets):
            require_memory(length * WORD)
            length += length // 2  # or a cache that grows would move them for each token
            self._offsets, self._prepared = aligned_empty((length,), np.int64), None
            self._patching[[_Patching.FIRST_NEST, _Patching.OFFSETS]] = 0, self._offsets.ctypes.data
        address = self._patching.ctypes.data
        self._patch(address, address)
        self._patching[_Patching.FIRST_NEST] = self.image.fixed_nests
        return reported

    def handle(self, numbers: np.ndarray, slots: int, spare: int) -> Handle:
        """Hand it over to a kernel, which must keep the offsets within `offsets_limit`."""
        self.bind(numbers, spare)
        self._prepare(slots, threads=1)
        bases = np.frombuffer(self._state, np.int64, offset=self._first_base)
        return Handle(
            self.image.program.words, bases, kernel(_patch).address, self._patching, self._worker,
            self._run, self._run.copy(), self._tiles,
        )  # fmt: skip

    @property
    def offsets_limit(self) -> tuple[int, int]:
        """The register that counts them, and how many there is room for."""
        return int(self.image.reported[0]), len(self._offsets)

    def _prepare(self, slots: int, threads: int) -> None:
        """One allocation, in this order: the run, the workers' tiles, and the bases."""
        held = [x.address if isinstance(x, Compiled) else x.ctypes.data for x in self.image.held]
        own = [*reversed(held), 0, self._offsets.ctypes.data, self.image.words.ctypes.data]
        tiles = RunWord.OFFERS + threads * WORKER_WORDS
        first_base = tiles + (threads + 1) * len(Tile) + len(own)
        state = aligned_empty((first_base + slots,), np.int64)
        state.fill(0)
        self._start = start = state.ctypes.data
        state[first_base - len(own) : first_base] = own
        state[first_base + RUN_SLOT] = start
        state[RunWord.WORDS] = self.image.words.ctypes.data
        state[RunWord.STEP_COUNT] = self.image.step_count
        state[[RunWord.THREADS, RunWord.YIELD, RunWord.FUEL]] = threads, _YIELD, FUEL
        for number in range(threads):
            tile = state[tiles + number * len(Tile) :]
            tile[Tile.WORKER], tile[Tile.BASES] = number, start + WORD * first_base
            tile[Tile.STATUS] = start + WORD * RunWord.STATUS
        # For a small model, NumPy is too slow at writing a few words.
        self._run, self._state = state[:tiles], state.data
        self._run_bytes, self._fresh = self._run.data.cast("B"), self._run.tobytes()
        self._bases, self._first_base = struct.Struct(f"{slots}q"), WORD * first_base
        self._tiles, self._prepared = start + WORD * tiles, (slots, threads)

    def run(self, bases: Sequence[int] = (0,), threads: int = 1, *, timed: bool = False) -> Outcome:
        """Run all steps. Workers are numbered below `threads`, and `bases[0]` must be 0."""
        threads = min(threads, self._most_parts)
        if self._prepared != (len(bases), threads):
            self._prepare(len(bases), threads)
        run, times = self._run, None
        self._run_bytes[:] = self._fresh
        self._bases.pack_into(self._state, self._first_base, *bases)
        if timed:
            times = np.zeros(self.image.step_count, np.int64)
            clocking = _CLOCK, times.ctypes.data, time.perf_counter_ns()
            run[[RunWord.CLOCK, RunWord.TIMES, RunWord.LAST_TIME]] = clocking
        launch(self._worker, self._start, self._tiles, _TILE_BYTES, threads)
        while run.item(_FUEL) < 0 and not run.item(_ERROR):  # a loop has paused
            run[RunWord.STARTED], run[RunWord.FUEL], run[RunWord.OFFERS :] = 0, FUEL, 0
            launch(self._worker, self._start, self._tiles, _TILE_BYTES, threads)
        seconds = None if times is None else times / 1e9
        return Outcome(run.item(_ERROR), seconds)


def run_alone(k: Kernel, table: Handle) -> Value:
    """On this thread, at the sizes in its registers. Whether it succeeded. It may have no loop."""
    k.call(table.patch, table.patching, table.patching)
    for line in range(0, RunWord.OFFERS + LINE, LINE):
        (table.run + line).store((table.fresh + line).load(LINE))
    k.call(table.worker, table.run, table.tile)
    return table.run[_ERROR] == 0


def _patch(k: Kernel) -> None:
    """Put the registers into the words, and then write the nests' offsets."""
    words, registers, patches, nests, offsets = (
        Pointer.at(k.args[_Patching[name]], np.int64)
        for name in ("WORDS", "REGISTERS", "PATCHES", "NESTS", "OFFSETS")
    )
    for i in k.range(k.args[_Patching.PATCH_COUNT]):
        words[patches[2 * i]] = registers[patches[2 * i + 1]]
    for i in k.range(k.args[_Patching.FIRST_NEST], k.args[_Patching.NEST_COUNT]):
        nest = words + nests[i]
        target, written = offsets + nest[NestField.TARGET], k.variable(1)
        target[0] = 0
        with k.when(nest[NestField.LENGTH] > 0):
            for factor in k.range(nest[NestField.FACTOR_COUNT]):  # innermost first
                size, stride = (nest[len(NestField) + 2 * factor + j] for j in (0, 1))
                for at in k.range(written.value, written.value * size):
                    target[at] = target[at - written.value] + stride
                written.value *= size
