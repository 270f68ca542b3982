"""One optimizer step on the runtime. Weights and state live in arrays that it updates in place."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.autodiff import optimizers
from legato.autodiff.signature import Names, variable
from legato.autodiff.step import StepGraph
from legato.ir import Arrays, Module, Output, Tensor, dtypes
from legato.lowerings.lowerer import Lowerer
from legato.training.programs import PrunedProgram
from legato.training.totals import Totals
from legato.training.world import World

_LINE = 64  # bytes


class MicroBatch(NamedTuple):
    """Samples that go through the graph together."""

    feeds: Arrays
    labels: Arrays  # and the other inputs that the loss adds
    first_sample: int  # their place among all samples of the step
    shares: np.ndarray  # for each term of the loss, their weight in the step's


def _packed(shapes: dict[str, tuple[np.dtype, tuple[int, ...]]]) -> tuple[Arrays, list[np.ndarray]]:
    """Arrays of zeros on cache-line boundaries, and the buffers, one a dtype, that hold them."""
    views, buffers = {}, []
    for dtype in dict.fromkeys(dtype for dtype, _ in shapes.values()):
        line = _LINE // dtype.itemsize
        sizes = {name: math.prod(shape) for name, (kind, shape) in shapes.items() if kind == dtype}
        starts = np.cumsum([0, *(size + -size % line for size in sizes.values())])
        spare = np.zeros(starts[-1] + line, dtype)
        buffers.append(spare[-spare.ctypes.data % _LINE // dtype.itemsize :][: starts[-1]])
        for (name, size), start in zip(sizes.items(), starts):
            views[name] = buffers[-1][start : start + size].reshape(shapes[name][1])
    return {name: views[name] for name in shapes}, buffers


def _initial(inputs: Iterable[Tensor]) -> Arrays:
    """Writable copies of the defaults."""
    defaults = {str(x.name): x.default for x in inputs if x.default is not None}
    arrays, _ = _packed({name: (value.dtype, value.shape) for name, value in defaults.items()})
    for name, array in arrays.items():
        array[...] = defaults[name]
    return arrays


def _in_place(names: Names, arrays: Arrays) -> Arrays:
    return {names.given[f"{name}_next"]: array for name, array in arrays.items()}


class Stepper:
    """Runs the graph that `legato grad --optimizer` writes, for a step that has one part."""

    def __init__(self, step: StepGraph, threads: int) -> None:
        self.names, self.program = step.names, PrunedProgram(step.whole(), threads)
        self.state = _initial(x for x, y in step.next.items() if x is not y)
        self.into = _in_place(self.names, self.state)

    def __call__(self, parts: Sequence[MicroBatch], rates: dict[str, float]) -> float:
        """Update the state, and return this rank's part of the loss."""
        (part,) = parts
        return self._run(self._feeds(part) | self.state | self._rates(rates))

    def _feeds(self, part: MicroBatch) -> Arrays:
        return part.feeds | self.names.renamed(part.labels)

    def _rates(self, rates: dict[str, float]) -> Arrays:
        return self.names.renamed({k: np.array(rate, np.float32) for k, rate in rates.items()})

    def _run(self, feeds: Arrays) -> float:
        """Returns the loss. The other results overwrite the arrays of `into`."""
        return float(self.program(feeds, [self.names.given["loss"], *self.into], self.into)[0])


class SummingStepper(Stepper):
    """The same graph cut in two, so that gradients are summed over parts and ranks in between."""

    def __init__(self, step: StepGraph, threads: int, world: World) -> None:
        self.names, self.world, g = step.names, world, step.g
        counter = self.names.given.get("step")
        step.next = {x: y for x, y in step.next.items() if x.name != counter}
        self.statistics = _initial(step.next)

        sums = {}
        for name, gradient in step.gradients.items():
            weight, dtype = step.variables[name], dtypes.accumulator(gradient.dtype)
            total = sums[weight] = g.input(self.names.claim(f"{name}_sum"), dtype, weight.shape)
            step.next[total] = total + gradient.astype(dtype)
        self.program = PrunedProgram(step.finish(step.outputs), threads)
        self.totals = Totals(step.totals, lambda ys: step.module_of(g.finish(ys)), threads, world)

        update, changed = _update_graph(step, sums, counter)
        self.update, self.updated = PrunedProgram(update, threads), _initial(changed)
        self.state = self.updated | self.statistics
        shapes = {str(x.name): (x.dtype, tuple(map(int, x.shape))) for x in sums.values()}
        self.sums, self.buffers = _packed(shapes)
        self.into = _in_place(self.names, self.sums | self.statistics)
        read = {x.name for x in g.inputs}
        self.weights = {name: array for name, array in self.state.items() if name in read}

    def __call__(self, parts: Sequence[MicroBatch], rates: dict[str, float]) -> float:
        loss = 0.0
        totals = self.totals.over(lambda: map(self._feeds, parts))
        for buffer in self.buffers:
            buffer.fill(0)
        for part in parts:
            loss += self._run(self._feeds(part) | self.sums | totals)
        for buffer in self.buffers:
            self.world.add_up(buffer)
        if self.statistics and self.world.size > 1:
            self._average_statistics()
        into = _in_place(self.names, self.updated)
        self.update(self.updated | self.sums | self._rates(rates), list(into), into)
        return loss

    def _feeds(self, part: MicroBatch) -> Arrays:
        placing = {f"share_{i}": np.array(x) for i, x in enumerate(part.shares)}
        placing["first_sample"] = np.array(part.first_sample, np.int64)
        return super()._feeds(part) | self.weights | self.names.renamed(placing)

    def _average_statistics(self) -> None:
        arrays = self.statistics.values()
        flat = np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
        self.world.add_up(flat)
        for array, total in zip(arrays, np.split(flat, np.cumsum([a.size for a in arrays]))):
            array[...] = total.reshape(array.shape) / self.world.size


def _update_graph(
    step: StepGraph, sums: dict[Tensor, Tensor], counter: str | None
) -> tuple[Module, list[Tensor]]:
    """The optimizer alone, and the inputs that it changes."""
    g, names = Lowerer(step.module), step.names

    def twin(x: Tensor) -> Tensor:
        new = g.input(x.name, x.dtype, x.shape)
        new.default = x.default
        return new

    steps = [] if counter is None else [variable(g, counter, np.array(0, np.int64))]
    gradients = {twin(weight): twin(total) for weight, total in sums.items()}
    updates = optimizers.updates(g, gradients, step.options, names, step.rates)
    changes = {x: x + 1 for x in steps} | updates
    outputs = [Output(names.claim(f"{x.name}_next"), y) for x, y in changes.items()]
    return replace(step.module, graph=g.finish(outputs)), list(changes)
