"""The error of a quantized model: the length of the difference over that of the float result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from legato.inputs.tokens import TokenInputs, TokenRole
from legato.ir import Arrays, Graph, Module, Node, Output, Tensor, needed, traits
from legato.ir.graph import fresh_name
from legato.progress import Progress
from legato.quantizer.samples import Samples, without_padding
from legato.quantizer.spool import Spool
from legato.runtime.execute.threads import default_threads
from legato.training.programs import PrunedProgram

_SELECTING = {"NonMaxSuppression", "NonZero", "TopK", "Unique"}
_HUGE = 1e30  # a mask's fill value, beside which any error would vanish


class Yardstick:
    """The float model's results on the samples that were set aside."""

    def __init__(self, module: Module, samples: Samples, progress: Progress) -> None:
        self.samples, self.names = samples, _measured_names(module.graph)
        self._expected = [Spool() for _ in self.names]
        run = self.program(module)
        for _, feeds in zip(progress.track(samples.masks, "running the float model"), samples):
            for spool, array in zip(self._expected, run(feeds)):
                spool.append(array)

    def program(self, module: Module) -> PrunedProgram:
        """It gives the tensors that are measured."""
        named = module.graph.by_name()
        graph = replace(module.graph, outputs=[Output(name, named[name]) for name in self.names])
        return PrunedProgram(replace(module, graph=graph), default_threads())

    def errors(
        self, run: PrunedProgram, more: Arrays | None = None, batches: int | None = None
    ) -> dict[str, float]:
        """By name, over the first `batches` or all. `more` is fed beside the samples."""
        sums = np.zeros((len(self.names), 2))
        for batch, feeds in enumerate(islice(self.samples, batches)):
            results, mask = run(feeds | (more or {})), self.samples.masks[batch]
            sums += [_squares(y[batch], got, mask) for y, got in zip(self._expected, results)]
        return {name: _ratio(*each) for name, each in zip(self.names, sums)}


def _squares(expected: np.ndarray, got: np.ndarray, mask: np.ndarray | None) -> tuple[float, float]:
    if expected.shape != got.shape:
        return math.inf, 0
    expected, got = (without_padding(y, mask).astype(np.float64) for y in (expected, got))
    counted = np.abs(expected) < _HUGE
    expected, got = expected[counted], got[counted]
    return np.square(got - expected).sum(), np.square(expected).sum()


def _ratio(wrong: float, whole: float) -> float:
    if wrong == 0:
        return 0.0
    return math.sqrt(wrong / whole) if whole > 0 and not math.isnan(wrong) else math.inf


def _measured_names(graph: Graph) -> list[str]:
    """The outputs, less a decoder's cache.

    A label or a selection jumps at the least change, so the scores behind it stand in for it.
    """
    caches = TokenInputs(graph).of_role(TokenRole.CACHE)
    outputs = [y for y in graph.outputs if not (caches and "present" in str(y.name))]
    taken, names = set(graph.by_name()), []
    for y in outputs or graph.outputs:
        tail = _after_last_layers(graph.nodes, y.tensor)
        deciding = [node for node in tail if _decides(node, y.tensor)]
        if not deciding:
            names.append(str(y.name))
        for x in _scores(tail, deciding):
            x.name = x.name or fresh_name("scores", taken)
            names.append(x.name)
    return list(dict.fromkeys(names))


def _after_last_layers(nodes: Sequence[Node], y: Tensor) -> list[Node]:
    layers = traits.PRODUCTS | traits.RECURRENT | traits.SIZE_READERS
    return needed([node for node in nodes if node.op not in layers], [y])[0]


def _decides(node: Node, output: Tensor) -> bool:
    if not _varying_floats(node.reads()):
        return False
    return node.op in _SELECTING or not (output.is_float or node.results()[0].is_float)


def _scores(tail: list[Node], deciding: list[Node]) -> Iterator[Tensor]:
    """What the first decisions read."""
    decided: set[Tensor] = set()
    for node in tail:
        if node in deciding:
            yield from (x for x in _varying_floats(node.reads()) if x not in decided)
        if node in deciding or not decided.isdisjoint(node.reads()):
            decided.update(node.results())


def _varying_floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_float and x.stored is None]
