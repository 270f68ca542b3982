"""Carrying what is known of the weights through a rewrite, into the result's `WeightsRecord`.

Lowering hides what an array is for, and constant folding makes new arrays. A result whose own
evidence still gives the right answers gets no record.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from legato.autodiff.forward import Forward
from legato.autodiff.weights import verdicts
from legato.autodiff.weights.record import WeightsRecord, read_record, with_record
from legato.editing.gradient_marks import batch_normalized, overridden, rounded
from legato.editing.restoring.separating import originals, separated
from legato.editing.restoring.ties import copies, transposed_copies
from legato.errors import LegatoError
from legato.ir import Graph, Module, Tensor, lineage, needed, traits
from legato.ir.graph import fresh_name
from legato.quantized.operands import quantized_operands

_REMEDY = "use the model from before that rewrite, and rewrite the result"
_COPIED = "repeats the tied weight '{}', since a rewrite has folded a use of it; " + _REMEDY
_MERGED = "stands for several weights that were equal, since a rewrite has merged them; " + _REMEDY
_DECODED = "is quantized, and a rewrite has spelled out how it is decoded; " + _REMEDY


@contextlib.contextmanager
def carrying(source: Module) -> Iterator["Carrier"]:
    """The rewrite must run within it."""
    carrier = Carrier(source)
    with lineage.tracing(carrier.weights):
        yield carrier


class Carrier:
    def __init__(self, source: Module) -> None:
        self.source, self.earlier = source, read_record(source)
        judged = {x: why for x, why in _judged(source).items() if x.name}
        self.reasons = {str(x.name): why for x, why in judged.items()}
        self.codes = _codes(source.graph)
        floats = {str(x.name): np.asarray(x.stored) for x, why in judged.items() if why is None}
        self.weights = floats | self.codes

    def recorded(self, result: Module) -> Module:
        """It names the result's nameless arrays, so the result must be fresh from a pass."""
        if result is self.source:
            return result
        arrays = verdicts.stored_floats(result.graph)
        sources = {x: self._sources(x, array) for x, array in arrays.items()}
        _name(result.graph, sources)
        held = {name for names in sources.values() for name in names}
        used = self._used(result)
        vanished = used - held - self.codes.keys()

        own = {x.name: why for x, why in _judged(with_record(result, WeightsRecord())).items()}
        new_inputs = {x.name for x in result.graph.inputs} - self.reasons.keys()
        reasons = {
            str(x.name): self._reason(x, names, own.get(x.name), bool(vanished))
            for x, names in sources.items()
            if x.name in own and x.name and x.name not in new_inputs
        }
        if all((why is None) == (own[name] is None) for name, why in reasons.items()):
            reasons = {}
        alone = {name for x, names in sources.items() for name in names if len(names) == 1}
        lost = sorted(used - alone - own.keys() - self.codes.keys())
        record = WeightsRecord(
            trained=[name for name, why in reasons.items() if why is None],
            frozen={name: why for name, why in reasons.items() if why is not None},
            entangled=self._entangled(result, sources),
            lost=[*self.earlier.lost, *lost],
            rounded=[*self.earlier.rounded, *rounded(self.source, result)],
            overridden=[*self.earlier.overridden, *overridden(self.source, result)],
            batch_normalized=[
                *self.earlier.batch_normalized,
                *batch_normalized(self.source, result),
            ],
        )
        return with_record(result, record)

    def merged(self, result: Module) -> set[str]:
        """The weights that stood for several, which only the source still tells apart."""
        before = Counter(originals(self.source, separated(self.source)).values())
        after = Counter(originals(result, separated(result)).values()) if before else before
        return {name for name in before - after if name in self.weights}

    def _sources(self, x: Tensor, array: np.ndarray) -> frozenset[str]:
        """A pass that changes a weight's type or its values keeps its name."""
        return lineage.sources(array) or frozenset({str(x.name)} & self.weights.keys())

    def _used(self, result: Module) -> set[str]:
        """The weights that the result's outputs depended on, unless the graph was cut."""
        graph = self.source.graph
        if _border(graph) != _border(result.graph):
            return set()
        nodes = [node for node in graph.nodes if node.op not in traits.SIZES_ONLY]
        read = needed(nodes, (y.tensor for y in graph.outputs))[1]
        return {str(x.name) for x in read} & self.weights.keys()

    def _reason(
        self, x: Tensor, sources: frozenset[str], own: str | None, may_be_weight: bool
    ) -> str | None:
        if sources:
            return None
        if x.name not in self.reasons:
            return own if own or may_be_weight else verdicts.CONSTANT
        reason = self.reasons[str(x.name)]
        return verdicts.STATISTIC if reason == verdicts.RUNNING != own else reason

    def _entangled(self, result: Module, sources: dict[Tensor, frozenset[str]]) -> dict[str, str]:
        mended, merged = transposed_copies(result), self.merged(result)
        still_tied = {*copies(result), *(x.name for x in mended.values())}
        copied = set(copies(self.source))
        shares, found = defaultdict[str, float](float), {}
        for x, names in sources.items():
            if names and x not in mended:  # by `retied`
                total = sum(self.weights[name].size for name in names)
                for name in names - self.codes.keys():
                    shares[name] += np.asarray(x.stored).size / total
        for x, names in sources.items():
            for name in sorted(names):
                if name in self.earlier.entangled:
                    found[str(x.name)] = self.earlier.entangled[name]
                elif name in merged:
                    found[str(x.name)] = _MERGED
                elif round(shares[name], 6) > 1 or (name in copied and x.name not in still_tied):
                    found[str(x.name)] = _COPIED.format(name)
        plain = {x.name for x in result.graph.tensors() if x.stored is not None and not x.is_float}
        decoded = (self.codes.keys() | self.earlier.entangled) & plain - _codes(result.graph).keys()
        return found | dict.fromkeys(sorted(decoded), _DECODED)


def _judged(module: Module) -> verdicts.Verdicts:
    """A function hides what it does with its operands, so it is inlined if it can be."""
    if module.functions:
        with contextlib.suppress(LegatoError):
            return verdicts.judge(module, Forward(module).build())
    return verdicts.judge(module)


def _border(graph: Graph) -> list[str | None]:
    return [x.name for x in graph.inputs if x.default is None] + [y.name for y in graph.outputs]


def _codes(graph: Graph) -> dict[str, np.ndarray]:
    """The stored arrays that quantized ops read."""
    read = (q.codes for node in graph.walk() if not node.defect for q in quantized_operands(node))
    stored = (x.behind(traits.MOVES) for x in read)
    return {str(x.name): x.stored for x in stored if x.stored is not None and x.stored.ndim}


def _name(graph: Graph, sources: dict[Tensor, frozenset[str]]) -> None:
    """The record goes by names, so they must be those that the file will have."""
    tensors = [x for each in graph.graphs() for x in each.tensors()]
    taken = {str(x.name) for x in tensors} | {str(y.name) for y in graph.outputs}
    seen = set[str | None]()
    for x, names in sources.items():
        if x.name is None and (names or x.node is None):
            x.name = fresh_name(min(names, default="constant"), taken)
        elif x.name is None and x.node is not None and np.asarray(x.stored).ndim:
            x.name = fresh_name(f"{x.node.origin}/Constant_output".removeprefix("/"), taken)
        elif x.name in seen and names:
            x.name = fresh_name(str(x.name), taken)
        seen.add(x.name)
