"""The pass that replays a graph, and tries each fusion at the node that ends its pattern."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from legato.ir import Module, Node, Tensor, schemas
from legato.ir.match import Match, Pattern
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import import_all

Replacement = Callable[["Fuser", Match], Tensor | None]


class Fusion(NamedTuple):
    pattern: Pattern
    replacement: Replacement
    absorbs: str | None
    needs: str | None


_FUSIONS: list[Fusion] = []


def fusion(
    pattern: Pattern, absorbs: str | None = None, needs: str | None = None
) -> Callable[[Replacement], Replacement]:
    """Registers a function that emits what equals the pattern, or declines by returning None.

    The match names the pattern's result "y". The tensor that is named by `absorbs` must have no
    other reader, or its node would be computed twice. The opset must have the op that it `needs`.
    """

    def register(replacement: Replacement) -> Replacement:
        _FUSIONS.append(Fusion(pattern, replacement, absorbs, needs))
        return replacement

    return register


def fused(module: Module, opset: int) -> Module:
    import_all("legato.convert.fuse")
    return replace(module, graph=Fuser(module, opset).rebuild(module.graph))


class Fuser(Lowerer):
    verbatim = True

    def __init__(self, module: Module, opset: int) -> None:
        super().__init__(module)
        self.opset = opset
        self._fusions = [f for f in _FUSIONS if not f.needs or schemas.schema(f.needs, opset)]
        self._uses = Counter(x for node in module.graph.walk() for x in node.inputs)
        self._uses.update(y.tensor for graph in module.graph.graphs() for y in graph.outputs)
        self._shared: set[Tensor] = set()  # new tensors that have more than one reader

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        super().replay_node(old, mapping)
        self._shared.update(mapping[y] for y in old.results() if self._uses[y] > 1)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        has_ranks = all(x.known_shape is not None for x in node.inputs if x is not None)
        is_plain = has_ranks and len(node.results()) == 1 and not node.defect
        y = self._fused(node) if is_plain else None
        return super().add(node, verbatim) if y is None else [y]

    def _fused(self, node: Node) -> Tensor | None:
        end = Tensor()  # stands for the result, which the node gets only if it stays
        end.node = node
        for pattern, replacement, absorbs, _ in self._fusions:
            for found in pattern.search(end, Match(y=end)):
                if absorbs and not self._has_one_reader(found[absorbs]):
                    continue
                if (y := replacement(self, found)) is not None:
                    return y
        return None

    def _has_one_reader(self, x: Tensor) -> bool:
        return x not in self._shared and x.node is not None and len(x.node.results()) == 1

    def again(self, like: Node, *inputs: Tensor | None, **changes: object) -> Tensor:
        """A node with other inputs. It keeps its name, its notes and its other attributes."""
        y = self.op(like.op, *inputs, **(like.attrs | changes))
        if y.node is not None and y.node.name is None:
            y.node.name, y.node.proto = like.name, like.notes()
        return y
