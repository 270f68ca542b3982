"""A stage: as much of a graph as can be planned at once, and what has to follow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from legato.errors import ModelError
from legato.ir import DType
from legato.runtime.memory import Memory, address
from legato.runtime.planning.plan import Plan, Timing

Arrays = list[np.ndarray]


class Progress(NamedTuple):
    """What some rounds of a Loop have made."""

    rounds: int
    state: Arrays  # the condition, and the carried values
    stacks: Arrays


class Callee(Protocol):
    def __call__(self, arrays: Sequence[np.ndarray]) -> Arrays: ...

    def repeat(self, arrays: Arrays, state_count: int, most: float) -> Progress | None:
        """As a Loop's body, do up to `most` rounds natively. None if it cannot do the first."""


class Continuation(NamedTuple):
    """A routine, and the places of its inputs among a stage's arrays."""

    routine: Callee
    inputs: Sequence[int]


class SteppedLoop(NamedTuple):
    """A Loop whose shapes change or depend on data, so that each round needs binding."""

    origin: str
    body: Continuation  # with what it takes from outside
    limit: int | None  # these are places too
    going: int | None
    carried: Sequence[int]
    row_types: Sequence[tuple[DType, int]]  # each stack's dtype, and the shape of its rows

    def run(self, arrays: Arrays) -> Arrays:
        going = np.array(True) if self.going is None else arrays[self.going]
        count = np.inf if self.limit is None else self._scalar(arrays[self.limit])
        state = [going, *(arrays[i] for i in self.carried)]
        outer, body = [arrays[i] for i in self.body.inputs], self.body.routine
        columns: list[Arrays] = [[] for _ in self.row_types]
        done = next_try = 0
        while self._scalar(state[0]) and done < count:
            inputs, progress = [np.array(done, np.int64), *state, *outer], None
            if done >= next_try and not (progress := body.repeat(inputs, len(state), count - done)):
                next_try = 2 * done + 1
            if progress is None:
                results = body(inputs)
                rows = [row[None] for row in results[len(state) :]]
                progress = Progress(1, results[: len(state)], rows)
            done, state = done + progress.rounds, progress.state
            for column, stack in zip(columns, progress.stacks):
                column.append(stack)
        empties = [np.zeros((0, *arrays[shape]), dtype) for dtype, shape in self.row_types]
        return [*state[1:], *map(self._stack, columns, empties)]

    def _scalar(self, array: np.ndarray) -> float:
        if array.size != 1:
            raise ModelError(f"its count or condition has the shape {array.shape}").at(self.origin)
        return array.item()

    def _stack(self, parts: Arrays, empty: np.ndarray) -> np.ndarray:
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            raise ModelError("a stacked output changes shape between iterations").at(self.origin)
        return np.concatenate(parts) if parts else empty


@dataclass(eq=False)
class Stage:
    """Its arrays are numbered: the inputs, the plan's outputs, the constants, the loops' results,
    and those of the rest."""

    plan: Plan
    constants: Arrays
    loops: Sequence[SteppedLoop]
    rest: Continuation | None
    results: Sequence[int]

    def bind(self, numbers: np.ndarray) -> bool:
        """Adapt it to the sizes of the runs to come. False if a number overflows."""
        if (sizes := self.plan.bind(numbers)) is None:
            return False
        self._arena, self._outputs = sizes
        return True

    @property
    def outputs(self) -> list[tuple[tuple[int, ...], DType]]:
        """The plan's, as it is bound."""
        return [(shape, dtype) for shape, dtype, count in self._outputs for _ in range(count)]

    def run(
        self, inputs: Sequence[np.ndarray], memory: Memory, timings: list[Timing] | None
    ) -> Arrays:
        """All but the rest."""
        arrays = list(inputs)
        for shape, dtype, count in self._outputs:
            arrays += memory.outputs(shape, dtype, count)
        bases = [0, memory.arena(self._arena), *map(address, arrays)]
        self.plan.run(bases, timings)
        arrays += map(_read_only, self.constants)
        for loop in self.loops:
            arrays += loop.run(arrays)
        return arrays


def _read_only(constant: np.ndarray) -> np.ndarray:
    """So that a caller gets a copy."""
    array = np.asarray(constant, order="C").view()
    array.flags.writeable = False
    return array
