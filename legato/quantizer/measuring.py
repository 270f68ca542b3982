"""The error of a quantized model: the length of the difference over that of the float result."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from legato.errors import InputError
from legato.inputs.tokens import TokenInputs, TokenRole
from legato.ir import Arrays, Graph, Module, Node, Output, Tensor, needed, traits
from legato.ir.graph import fresh_name
from legato.progress import Progress
from legato.quantizer.samples import Samples, without_padding
from legato.quantizer.selections import LAYERS, selections
from legato.quantizer.spool import Spool
from legato.quantizer.sweep import input_for
from legato.runtime.execute.threads import default_threads
from legato.training.programs import PrunedProgram

_SELECTING = {"NonMaxSuppression", "NonZero", "TopK", "Unique"}
_HUGE = 1e30  # a mask's fill value, beside which any error would vanish
_FED = "the float model's "  # before the name of a selection, for the input that stands for it

Run = Callable[[Arrays], Sequence[np.ndarray]]


class Yardstick:
    """The float model's results on the samples that were set aside.

    Other models are fed its `selections`, so that their rows can be compared with its own.
    """

    def __init__(self, module: Module, samples: Samples, progress: Progress) -> None:
        graph, self.samples = module.graph, samples
        # Whichever experts a language model selects, its results have a row for each token.
        picks = selections(graph) if samples.masks[0] is None else []
        self.names = _measured_names(graph, picks)
        self.selections = {name: Spool() for name in _names(picks, "selected", graph)}
        self._expected = [Spool() for _ in self.names]
        run = PrunedProgram(_giving(module, [*self.names, *self.selections]), default_threads())
        for _, feeds in zip(progress.track(samples.masks, "running the float model"), samples):
            for spool, array in zip([*self._expected, *self.selections.values()], run(feeds)):
                spool.append(array)
        for name, spool in zip(self.names, self._expected):
            _require_numbers(name, spool)

    def can_measure(self, module: Module) -> bool:
        """Legalizing keeps the names of outputs, but may drop that of an inner tensor."""
        return module.graph.by_name().keys() >= {*self.names, *self.selections}

    def measurable(self, module: Module) -> Module:
        """It takes the selections, and gives the tensors that are measured."""
        graph = _giving(module, self.names).graph
        named = module.graph.by_name()
        fed = {named[name]: input_for(_FED + name, x) for name, x in self.selections.items()}
        graph = replace(graph, inputs=[*graph.inputs, *fed.values()]).substituted(fed)
        return replace(module, graph=graph.pruned())

    def program(self, module: Module) -> PrunedProgram:
        return PrunedProgram(self.measurable(module), default_threads())

    def errors(
        self, run: Run, more: Arrays | None = None, batches: int | None = None
    ) -> dict[str, float]:
        """By name, over the first `batches` or all. `more` is fed beside the samples."""
        sums = np.zeros((len(self.names), 2))
        for batch, feeds in enumerate(islice(self.samples, batches)):
            picks = {_FED + name: spool[batch] for name, spool in self.selections.items()}
            results, mask = run(feeds | picks | (more or {})), self.samples.masks[batch]
            sums += [_squares(y[batch], got, mask) for y, got in zip(self._expected, results)]
        return {name: _ratio(*each) for name, each in zip(self.names, sums)}


def _giving(module: Module, names: list[str]) -> Module:
    named = module.graph.by_name()
    outputs = [Output(name, named[name]) for name in names]
    return replace(module, graph=replace(module.graph, outputs=outputs))


def _require_numbers(name: str, expected: Spool) -> None:
    """A NaN does not count, so nothing else would give an error of 0."""
    are_nan = [bool((y != y).all()) for y in expected if y.size]
    if are_nan and all(are_nan):
        raise InputError(
            f"the float model gives only NaN in '{name}', so no error can be measured; "
            "check that the samples are scaled as it expects"
        )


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


def _measured_names(graph: Graph, picks: list[Tensor]) -> list[str]:
    """The outputs, less a decoder's cache, and the scores behind the `picks`.

    A label or a selection jumps at the least change, so the scores behind it stand in for it.
    """
    caches = TokenInputs(graph).of_role(TokenRole.CACHE)
    outputs = [y for y in graph.outputs if not (caches and "present" in str(y.name))]
    makers = {x.node for x in picks}
    unpicked, names = [node for node in graph.nodes if node not in makers], []
    for y in outputs or graph.outputs:
        names += _names(_scores(unpicked, y.tensor), "scores", graph) or [str(y.name)]
    for x in picks:
        names += _names(_scores(graph.nodes, x), "scores", graph)
    return list(dict.fromkeys(names))


def _names(tensors: Iterable[Tensor], stem: str, graph: Graph) -> list[str]:
    """Those that have none get one."""
    names = []
    for x in tensors:
        x.name = x.name or fresh_name(stem, set(graph.by_name()))
        names.append(x.name)
    return names


def _after_last_layers(nodes: Sequence[Node], y: Tensor) -> list[Node]:
    ends = LAYERS | traits.SIZE_READERS
    return needed([node for node in nodes if node.op not in ends], [y])[0]


def _decides(node: Node, output: Tensor) -> bool:
    if not _varying_floats(node.reads()):
        return False
    return node.op in _SELECTING or not (output.is_float or node.results()[0].is_float)


def _scores(nodes: Sequence[Node], y: Tensor) -> Iterator[Tensor]:
    """What the first decisions between the last layers and y read."""
    tail = _after_last_layers(nodes, y)
    deciding = {node for node in tail if _decides(node, y)}
    decided: set[Tensor] = set()
    for node in tail:
        if node in deciding:
            yield from (x for x in _varying_floats(node.reads()) if x not in decided)
        if node in deciding or not decided.isdisjoint(node.reads()):
            decided.update(node.results())


def _varying_floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_float and x.stored is None]
