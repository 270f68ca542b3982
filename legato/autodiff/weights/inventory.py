"""The stored arrays that some results depend on: the weights, and why each other is frozen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from legato.autodiff.weights.exporters import Export
from legato.autodiff.weights.record import read_record
from legato.autodiff.weights.verdicts import CONSTANT, ENCODING, RUNNING, SETTING, judge
from legato.errors import LegatoError
from legato.ir import Graph, Module, Tensor, needed, traits
from legato.messages import some
from legato.quantized.operands import weight_counts

UNCHOSEN = "not chosen"
_ABSENT = "not in the file: tied, unused or folded away"
_LOST = "folded away by a rewrite"


class Inventory:
    """`graph` is the module's forward pass, whose tensors are `named`."""

    def __init__(
        self, module: Module, graph: Graph, named: Mapping[str, Tensor], results: Iterable[Tensor]
    ) -> None:
        reached = needed([n for n in graph.nodes if n.op not in traits.SIZES_ONLY], results)[1]
        self._graph, self._named = graph, {n: x for n, x in named.items() if x in reached}
        verdicts = {
            x: reason
            for x, reason in judge(module, graph).items()
            if self._named.get(str(x.name)) is x
        }
        self.weights = {str(x.name): x for x, reason in verdicts.items() if reason is None}
        export, record = Export(module), read_record(module)
        self.frozen = {
            str(x.name): reason
            for x, reason in verdicts.items()
            if reason is not None and _looks_like_weight(x, reason)
        }
        absent = (name for name in export.absent(module.graph) if export.is_parameter(name))
        self.frozen |= dict.fromkeys(absent, _ABSENT) | dict.fromkeys(record.lost, _LOST)
        self._entangled = _copied_parameters(export, self.weights) | record.entangled

    def add_quantized(self) -> dict[str, int]:
        """Takes arrays of codes for weights too, and returns how many numbers each holds."""
        counts = {str(x.name): count for x, count in weight_counts(self._graph).items()}
        counts = {name: count for name, count in counts.items() if name in self._named}
        decoded = (name for name in self._entangled if name in self._named)
        self.weights |= {name: self._named[name] for name in (*counts, *decoded)}
        return counts

    def require_whole(self, names: Iterable[str]) -> None:
        """Refuses an array that is no longer one weight, as its gradient is not that weight's."""
        if broken := [name for name in names if name in self._entangled]:
            remedy = f"or give {some([repr(name) for name in broken])} to --freeze or to --wrt"
            raise LegatoError(f"'{broken[0]}' {self._entangled[broken[0]]}, {remedy}")

    def left_out(self, chosen: Iterable[str]) -> dict[str, str]:
        """The reason for each array that is not among these."""
        reasons = dict.fromkeys(self.weights, UNCHOSEN) | self.frozen
        for name in chosen:
            reasons.pop(name, None)
        return reasons


def _looks_like_weight(x: Tensor, reason: str) -> bool:
    """Nobody misses the numbers of a formula, or what an op's own definition calls no weight."""
    return reason not in (ENCODING, RUNNING, SETTING) and (reason != CONSTANT or x.size != 1)


def _copied_parameters(export: Export, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The arrays that the exporter has computed from a parameter which it also stores."""
    return {
        name: f"was computed from '{source}', to which it is tied; export with optimize=False"
        for name, x in weights.items()
        for source in export.sources(x)
        if source != name and source in weights
    }


def by_reason(frozen: Mapping[str, str]) -> str:
    names = defaultdict(list)
    for name, reason in frozen.items():
        names[reason].append(name)
    return "; ".join(f"{some(group)} ({reason})" for reason, group in names.items())
