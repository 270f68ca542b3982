"""Small rounds of a Loop whose shapes change, for as long as one stage of its body serves them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from legato.ir import DType, dtypes
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen import Call, kernel
from legato.runtime.execute import rounds
from legato.runtime.execute.binding import FIRST_NUMBER, SizeProgram
from legato.runtime.execute.layout import WORD, Grid, Step
from legato.runtime.execute.rounds import ROOM
from legato.runtime.execute.table import StepTable
from legato.runtime.memory import Memory, address
from legato.runtime.planning.arena import ARENA_SLOT, FIRST_SLOT
from legato.runtime.source import Kind
from legato.runtime.stage import Progress, Stage

_MOST_WORK = 2**20  # of a round. More is worth sharing among threads, and dwarfs Python's part
_MOST_ROUNDS = 2**12  # at a time, so that Python can see a Ctrl-C
_SPARE_ARENA, _SPARE_OFFSETS = 4 * ROOM, 2**14  # bytes and words that sizes may grow into


class _Typed(NamedTuple):
    """One of a stage's arrays."""

    dtype: DType
    sizes: Sequence[int]  # the address of each


def can_repeat(stage: Stage, kinds: Sequence[Kind], state_count: int) -> bool:
    """Whether one plan is all of the body, and gives a state of the kind that it takes."""
    if stage.loops or stage.rest or stage.plan.has_loop:
        return False
    types = [(kind.dtype, kind.rank) for kind in kinds]
    types += ((dtype, len(shape)) for shape, dtype in stage.outputs)
    types += ((x.dtype, x.ndim) for x in stage.constants)
    shapes = [*[()] * len(kinds), *(shape for shape, _ in stage.outputs)]
    shapes += (x.shape for x in stage.constants)
    state, going = kinds[1 : 1 + state_count], stage.results[0]
    return (
        [types[i] for i in stage.results[:state_count]] == types[1 : 1 + state_count]
        and all(types[i][0] in dtypes.ORDINARY for i in stage.results)
        and (going == 1 or (going >= len(kinds) and math.prod(shapes[going]) == 1))
        and state[0].dtype == dtypes.BOOL
        and all(x.value is None and (x.sizes is None or x.dtype == dtypes.INT64) for x in state)
    )


class Repeater:
    """It binds copies of the stage's guards and table, so that those stay as they were bound."""

    def __init__(
        self,
        stage: Stage,
        serves: SizeProgram,
        kinds: Sequence[Kind],
        numbers: np.ndarray,
        state_count: int,
    ) -> None:
        self._state_count, self._guards = state_count, serves.words.copy()
        self._outputs = [aligned_empty((ROOM,), np.uint8) for _ in stage.outputs]
        self._constants = [np.asarray(x, order="C") for x in stage.constants]
        self._constant_shapes = [np.array(x.shape, np.int64) for x in self._constants]
        self._table, registers = stage.plan.copy_of_table()
        others = [*self._outputs, *self._constants]
        handle = self._table.handle(numbers, FIRST_SLOT + len(kinds) + len(others), _SPARE_OFFSETS)
        handle.bases[FIRST_SLOT + len(kinds) :] = list(map(address, others))
        self._bases = handle.bases

        places = itertools.count(FIRST_NUMBER)
        held = [(kind.dtype, list(itertools.islice(places, kind.rank))) for kind in kinds]
        held += ((dtype, shape) for (_, dtype), shape in zip(stage.outputs, registers.shapes))
        arrays = [_Typed(dtype, _addresses(handle.registers, shape)) for dtype, shape in held]
        for x, shape in zip(self._constants, self._constant_shapes):
            arrays.append(_Typed(x.dtype, _addresses(shape, range(x.ndim))))
        self._results = [arrays[i] for i in stage.results]
        self._stores = [aligned_empty((2 * ROOM,), np.uint8) for _ in stage.results]
        self._starts = [0, *itertools.accumulate(len(x.sizes) for x in self._results)]
        results = [
            rounds.Result(FIRST_SLOT + i, x.dtype.itemsize, start, len(x.sizes), address(store))
            for i, x, start, store in zip(stage.results, self._results, self._starts, self._stores)
        ]
        sizes = [size for x in self._results for size in x.sizes]

        self._arena = int(handle.registers[registers.arena]) + _SPARE_ARENA
        limits = [(registers.arena, self._arena), (registers.work, _MOST_WORK)]
        limits.append(self._table.offsets_limit)
        elements = _elements(kinds, 1 + state_count)
        self._counter, self._stop = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._shapes = np.zeros(len(sizes), np.int64)
        arguments = rounds.Arguments(
            self._counter, self._stop, self._guards, handle, len(numbers),
            np.array(limits, np.int64), len(limits),
            np.array(results, np.int64), len(results), state_count, FIRST_SLOT + 1,
            np.array(sizes, np.int64), self._shapes, len(sizes), self._starts[state_count],
            np.array(elements, np.int64), len(elements),
        )  # fmt: skip
        step = Step([Call(kernel(rounds.rounds), [arguments])], Grid(1, 1, 1, 1))
        self._driver = StepTable([step])

    def run(
        self, arrays: Sequence[np.ndarray], numbers: np.ndarray, most: float, memory: Memory
    ) -> Progress | None:
        """Up to `most` rounds, the first of them on `arrays`. None if it did none."""
        first = arrays[0].item()
        self._counter[0], self._stop[0] = first, first + min(most, _MOST_ROUNDS)
        self._guards[FIRST_NUMBER : FIRST_NUMBER + len(numbers)] = numbers
        inputs = map(address, (self._counter, *arrays[1:]))
        bases = [memory.arena(self._arena), *inputs]
        self._bases[ARENA_SLOT : ARENA_SLOT + len(bases)] = bases
        self._driver.run()
        if not (done := self._counter.item() - first):
            return None
        sizes, found = self._shapes.tolist(), []
        for i, (result, store) in enumerate(zip(self._results, self._stores)):
            shape = sizes[self._starts[i] : self._starts[i + 1]]
            if i < self._state_count:
                found.append(np.ndarray(shape, result.dtype, store, (done - 1) % 2 * ROOM).copy())
            else:
                found.append(np.ndarray([done, *shape], result.dtype, store).copy())
        return Progress(done, found[: self._state_count], found[self._state_count :])


def _addresses(words: np.ndarray, places: Iterable[int]) -> list[int]:
    return [address(words) + WORD * place for place in places]


def _elements(kinds: Sequence[Kind], changing: int) -> list[rounds.Element]:
    """Those of the first inputs that decide shapes. `Signature` has them after all shapes."""
    numbers = itertools.count(sum(kind.rank for kind in kinds))
    return [
        rounds.Element(next(numbers), FIRST_SLOT + index, position)
        for index, kind in enumerate(kinds[:changing])
        for position in range(kind.sizes or 0)
    ]
