"""Runs a table of steps, on any number of threads, without coming back to Python in between.

Every worker goes through the steps in order. In each it claims parts, first from its own share and
then from the others', and waits until all parts are done. It never waits for another worker to
arrive, only for work that was begun, so any one worker can finish the table by itself.
"""

import ctypes
import time
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from legato.ir.limits import require_memory
from legato.runtime.codegen import Address, Call, Kernel, Pointer, Value, kernel
from legato.runtime.codegen.abi import Status, Tile
from legato.runtime.execute.threads import default_threads, launch, yield_address

__all__ = ["Address", "Call", "Outcome", "Step", "Table", "default_threads", "grid"]

_SPINS_BEFORE_YIELDING = 2000
WORD = 8  # bytes
_LINE = 8  # words in a cache line
_YIELD = yield_address()
_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(time.perf_counter_ns)
_CLOCK = ctypes.cast(_clock, ctypes.c_void_p).value or 0


class Step(NamedTuple):
    """Calls to make, in order, on each tile: (band_start, band_stop, column_start, column_stop).

    Part `p` is `tiles[parts[p]:parts[p + 1]]`, and one worker does all of it, in order. Without
    `parts`, each tile is a part.
    """

    calls: Sequence[Call]
    tiles: NDArray[np.int64]
    parts: Sequence[int] | NDArray[np.int64] | None = None


class Outcome(NamedTuple):
    error: int  # the code that a kernel failed with, or 0
    not_finite: bool
    seconds: NDArray[np.float64] | None  # for each step, if the run was timed


def grid(bands: int, columns: int, height: int, width: int) -> NDArray[np.int64]:
    """Tiles of `height` by `width`, going down each strip of columns in turn."""
    require_memory(len(Tile) * WORD * (bands // height + 1) * (columns // width + 1))
    band, column = np.arange(0, bands, height), np.arange(0, columns, width)[:, None]
    tiles = np.empty((len(column), len(band), 4), np.int64)
    tiles[..., 0], tiles[..., 1] = band, np.minimum(band + height, bands)
    tiles[..., 2], tiles[..., 3] = column, np.minimum(column + width, columns)
    return tiles.reshape(-1, 4)


class _Record(IntEnum):
    """The words that describe a step to the workers."""

    CALLS = 0  # the address of pairs: a kernel's address and that of its args
    CALL_COUNT = 1
    TILES = 2
    PARTS = 3
    PART_COUNT = 4
    SPAN = 5  # how many steps are claimed together: one worker takes a whole run of serial steps


class _Run(IntEnum):
    """The words that describe one run to the workers."""

    RECORDS = 0
    STEP_COUNT = 1
    THREADS = 2
    COUNTERS = 3  # by step: a row of parts done, a row of end times, and claims for each worker
    ROW_LENGTH = 4
    YIELD = 5
    CLOCK = 6


class Table:
    """Steps, laid out for the workers. Several threads may run one table at once."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = list(steps)  # keeps the arrays among the arguments alive
        self._arrays: list[NDArray[np.int64]] = []
        records = [self._record(step) for step in self.steps]
        for record, following in zip(records[-2::-1], records[::-1]):
            if record[_Record.PART_COUNT] == following[_Record.PART_COUNT] == 1:
                record[_Record.SPAN] += following[_Record.SPAN]
        self._records = self._keep(records)
        self._most_parts = max((record[_Record.PART_COUNT] for record in records), default=1)
        self._worker = kernel(_worker).address

    def _keep(self, words: ArrayLike) -> int:
        self._arrays.append(np.ascontiguousarray(words, np.int64))
        return self._arrays[-1].ctypes.data

    def _record(self, step: Step) -> list[int]:
        calls = [(call.kernel.address, self._keep(call.words())) for call in step.calls]
        parts = np.arange(len(step.tiles) + 1) if step.parts is None else step.parts
        tiles = self._keep(step.tiles)
        return [self._keep(calls), len(calls), tiles, self._keep(parts), len(parts) - 1, 1]

    def run(self, bases: Sequence[int] = (0,), threads: int = 1, *, timed: bool = False) -> Outcome:
        """Run all steps. Workers are numbered below `threads`, and `bases[0]` must be 0."""
        threads = max(1, min(threads, self._most_parts))
        count = len(self.steps)
        row_length = count + _LINE
        # One allocation, in this order: the run, the status, the workers' tiles, counters, bases.
        status, tiles = _LINE, 3 * _LINE
        counters = tiles + (threads + 1) * len(Tile)
        first_base = counters + (2 + threads) * row_length
        state = np.zeros(first_base + len(bases), np.int64)
        start = state.ctypes.data
        clock = _CLOCK if timed else 0
        run = self._records, count, threads, start + WORD * counters, row_length, _YIELD, clock
        state[: len(_Run)] = run
        state[first_base:] = bases
        for worker in range(threads):
            at = tiles + worker * len(Tile) + Tile.WORKER
            state[at : at + 3] = worker, start + WORD * first_base, start + WORD * status

        began = time.perf_counter_ns()
        launch(self._worker, start, start + WORD * tiles, WORD * len(Tile), threads)
        seconds = None
        if timed:
            ends = state[counters + row_length :][:count]
            seconds = np.diff(np.maximum.accumulate(np.append(began, ends))) / 1e9
        error, not_finite = state[status + Status.ERROR], state[status + Status.NOT_FINITE]
        return Outcome(int(error), bool(not_finite), seconds)


def _worker(k: Kernel) -> None:
    run = k.args
    records, threads = Pointer.at(run[_Run.RECORDS], np.int64), run[_Run.THREADS]
    done, row_length = Pointer.at(run[_Run.COUNTERS], np.int64), run[_Run.ROW_LENGTH]
    ends, claims, clock = done + row_length, done + 2 * row_length, run[_Run.CLOCK]
    tile = k.array(np.int64, len(Tile))
    tile.store(k.tile.load(len(Tile)))

    position = k.variable(0)
    with k.loop(lambda: position.value < run[_Run.STEP_COUNT]):
        first = position.value
        record = records + first * len(_Record)
        parts, stop = record[_Record.PART_COUNT], first + record[_Record.SPAN]
        for turn in k.range(threads):
            owner = (k.worker + turn) % threads
            share_start, share_stop = parts * owner // threads, parts * (owner + 1) // threads
            claimed, size = claims + owner * row_length + first, share_stop - share_start
            with k.loop(lambda: claimed.atomic_load() < size):  # noqa: B023
                part = share_start + claimed.atomic_add(1)
                with k.when(part < share_stop):
                    for step in k.range(first, stop):
                        _do_part(k, records + step * len(_Record), part, tile)
                        is_last = (done + step).atomic_add(1) == parts - 1
                        with k.when(is_last & (clock != 0)):
                            ends[step] = k.evaluate(clock, np.int64)
        _wait(k, done + stop - 1, parts, run[_Run.YIELD])
        position.value = stop


def _do_part(k: Kernel, record: Pointer, part: Value, tile: Pointer) -> None:
    calls, tiles, parts = (
        Pointer.at(record[word], np.int64) for word in (_Record.CALLS, _Record.TILES, _Record.PARTS)
    )
    error = Pointer.at(tile[Tile.STATUS], np.int64) + Status.ERROR
    tile[Tile.PART] = part
    for index in k.range(parts[part], parts[part + 1]):
        tile.store((tiles + 4 * index).load(4))
        for call in k.range(record[_Record.CALL_COUNT]):
            with k.when(error.atomic_load() == 0):
                k.call(calls[2 * call], Pointer.at(calls[2 * call + 1], np.int64), tile)


def _wait(k: Kernel, counter: Pointer, target: Value, yield_cpu: Value) -> None:
    spins = k.variable(0)
    with k.loop(lambda: counter.atomic_load() < target):
        spins.value += 1
        k.pause()
        with k.when(spins.value > _SPINS_BEFORE_YIELDING):
            k.call(yield_cpu)
