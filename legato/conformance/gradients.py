"""Gradients against central differences in float64, and the backward graph on the oracle."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from legato.autodiff.options import StepOptions
from legato.autodiff.step import StepGraph
from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import Difference
from legato.comparing.randomness import random_nodes
from legato.comparing.runners import Runtime
from legato.conformance.compare import Comparison
from legato.conformance.report import Report, Trial
from legato.convert.driver import Conversion, convert
from legato.errors import LegatoError, LegatoWarning, UnsupportedError
from legato.ir import Arrays, Module, dtypes
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.target import BUILT_IN
from legato.messages import some
from legato.quantized.formats import QUANTIZERS
from legato.runtime.program import Program

TOLERANCE = 1e-4  # of a slope, as a share of what it typically is in a random direction
_STEPS = (1e-6, 1e-8, 1e-4)  # the others are for a kink nearby, and for a flat function
_MOST_GROUPS = 16  # tensors are moved together if there are more, until a group is found wrong
_SUFFIX = ".gradient"


def check_gradients(comparison: Comparison) -> None:
    """Of the first floating-point output, by such inputs and by the trainable weights."""
    title, feeds = next(comparison.inputs())
    piece = comparison.case(feeds).ours
    if obstacle := _obstacle(piece):
        raise UnsupportedError(f"finite differences cannot check it, since {obstacle}")
    if not any(piece.dtypes.get(name) in dtypes.FLOATS for name in piece.outputs):
        raise UnsupportedError("no output is floating-point, so it has no gradients to check")
    wrt = [name for name, x in piece.feeds.items() if x.dtype in dtypes.FLOATS]
    try:
        wrt += _backward(piece.module)[0].variables
    except LegatoError:
        if not wrt:
            raise
    step, backward = _backward(piece.module, list(dict.fromkeys(wrt)))
    seeds = _seeds(piece, step.of)
    on_both = replace(comparison, model=backward)
    on_both.add(f"the backward graph, {title}", piece.feeds | _cotangents(seeds))
    _add_differences(comparison.report, piece, list(step.variables), seeds)


def check_step(report: Report, step: StepGraph, feeds: Arrays) -> None:
    """Hold the gradients of a step's tensors to differences too, where that has a meaning."""
    source = with_names(step.module)
    own = {str(x.name): feeds[x.name] for x in source.graph.inputs if x.name in feeds}
    piece = Piece(source, own)
    needed = piece.cut(step.of).tensors
    wrt = [x for x in step.variables if x in needed]
    wrt = [x for x in wrt if x in feeds or piece.tensors[x].stored is not None]
    obstacle = "it is in training mode" if step.options.training else _obstacle(piece)
    if obstacle or not wrt:
        cause = obstacle or "no input or weight that is asked for reaches the result"
        report.notes.append(f"finite differences were not taken, since {cause}")
    else:
        _add_differences(report, piece, wrt, _seeds(piece, step.of))


def _obstacle(piece: Piece) -> str | None:
    for node in random_nodes(piece):
        return f"{node.label} is random"
    for node in piece.module.graph.walk():
        if node.op in QUANTIZERS:
            return f"gradients pass straight through {node.label}"
    return None


def _backward(
    module: Module, wrt: list[str] | None = None, of: list[str] | None = None
) -> tuple[StepGraph, Module]:
    """Without the warnings of what does not reach the result."""
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        step = StepGraph(module, StepOptions(wrt, of=of, suffix=_SUFFIX))
        whole = step.whole()
        return step, carry_out(whole, plan(whole, BUILT_IN["onnx"]))[0]


def _seeds(piece: Piece, of: Sequence[str]) -> Arrays:
    cut, random = piece.cut(of), np.random.default_rng(0)
    return {
        name: np.asarray(random.standard_normal(y.shape) if y.ndim else 1).astype(y.dtype)
        for name, y in Runtime().run(cut.module, cut.feeds).items()
    }


def _cotangents(seeds: Arrays) -> Arrays:
    return {name + _SUFFIX: seed for name, seed in seeds.items() if seed.ndim}


def _add_differences(report: Report, piece: Piece, wrt: Sequence[str], seeds: Arrays) -> None:
    if not report:
        return
    slopes = _Slopes(piece, wrt, seeds)
    names = list(slopes.gradients)
    size = max(1, math.ceil(len(names) / _MOST_GROUPS))
    found = [x for i in range(0, len(names), size) for x in slopes.compare(names[i : i + size])]
    title = f"float64 finite differences of {some(list(seeds))} by {some(names, 2)}"
    report.trials.append(Trial.of(title, found))
    if not report:
        report.oracle = "finite differences"


class _Slopes:
    """Of `sum(seed * result)` along random directions, by the gradient and by differences."""

    def __init__(self, piece: Piece, wrt: Sequence[str], seeds: Arrays) -> None:
        values: Any = {name: piece.feeds.get(name, piece.tensors[name].stored) for name in wrt}
        exposed = piece.cut(list(seeds), values)
        used = [name for name in wrt if name in exposed.feeds]
        if not used:
            raise UnsupportedError(f"{some(list(seeds))} does not depend on {some(wrt)}")
        backward = _backward(exposed.module, used, list(seeds))[1]
        wide = convert(backward, Conversion(dtype=dtypes.FLOAT64, io_dtype=True))[0]
        self.program = Program(wide)
        self.seeds, self.feeds = _widened(seeds), _widened(exposed.feeds | _cotangents(seeds))
        self.random = np.random.default_rng(1)
        results = dict(zip(self.program.outputs, self.program.run(self.feeds)))
        self.gradients = {name: results[name + _SUFFIX] for name in used}
        self.height = math.hypot(*(np.linalg.norm(x * results[k]) for k, x in self.seeds.items()))
        if not math.isfinite(self.height):
            raise UnsupportedError("its result is not finite, so it has no slope; try other inputs")

    def compare(self, names: Sequence[str]) -> list[Difference]:
        """A group that is wrong is split, down to single tensors."""
        found, half = self._along(names), len(names) // 2
        if found.agrees or not half:
            return [found]
        return self.compare(names[:half]) + self.compare(names[half:])

    def _along(self, names: Sequence[str]) -> Difference:
        directions = {name: self._direction(self.feeds[name]) for name in names}
        terms = [self.gradients[name] * direction for name, direction in directions.items()]
        slope, typical = sum(map(np.sum, terms)), math.hypot(*map(np.linalg.norm, terms))
        label, measured = f"gradient by {some(names)}", []
        for step in _STEPS:
            rise = self._height(directions, step) - self._height(directions, -step)
            measured.append(rise / (2 * step))
            error, noise = float(abs(slope - measured[-1])), 1e-14 * self.height / step
            size = max(typical, abs(measured[-1]), noise / TOLERANCE)
            if error <= TOLERANCE * size < math.inf:
                return Difference(label, error, error / size if error else 0, TOLERANCE * size)
        slopes = f"{slope:.6g}, and differences give {measured[0]:.6g}"
        return Difference.total(label, f"its slope in a random direction is {slopes}")

    def _direction(self, x: np.ndarray) -> np.ndarray:
        """In proportion to a tensor's values, of which a mask's huge ones say nothing."""
        sizes = np.abs(x[np.abs(x) < 1e4])
        return self.random.standard_normal(x.shape) * (sizes.mean() if sizes.any() else 1)

    def _height(self, directions: Arrays, step: float) -> float:
        moved = {name: np.asarray(self.feeds[name] + step * d) for name, d in directions.items()}
        results = self.program.run(self.feeds | moved, list(self.seeds))
        return float(sum((seed * y).sum() for seed, y in zip(self.seeds.values(), results)))


def _widened(arrays: Arrays) -> Arrays:
    return {k: x.astype(np.float64) if x.dtype in dtypes.FLOATS else x for k, x in arrays.items()}
