"""The pass that replays a graph, and tries each fusion at the node that ends its pattern."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from legato.ir import Module, Node, Tensor, schemas
from legato.ir.match import ANY, Match, Pattern
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import import_all

FLOAT = ANY.where(lambda x: x.is_float)
Replacement = Callable[["Fuser", Match], Tensor | None]
_FUSIONS: list[Callable[["Fuser", Tensor], Tensor | None]] = []


def fusion(
    pattern: Pattern, absorbs: str | None = None, needs: str | None = None
) -> Callable[[Replacement], Replacement]:
    """Registers a function that emits what equals the pattern, or declines by returning None.

    The match names the pattern's result "y". The tensor that is named by `absorbs` must have no
    other reader, or its node would be computed twice. The opset must have the op that it `needs`.
    """

    def register(replacement: Replacement) -> Replacement:
        def attempt(g: Fuser, end: Tensor) -> Tensor | None:
            if needs and not schemas.schema(needs, g.opset):
                return None
            if g.only not in (None, needs):
                return None
            for found in pattern.search(end, Match(y=end)):
                if absorbs and not g.has_one_reader(found.node(absorbs)):
                    continue
                if (y := replacement(g, found)) is not None:
                    return y
            return None

        _FUSIONS.append(attempt)
        return replacement

    return register


def fused(module: Module, opset: int, only: str | None = None) -> Module:
    """With every fusion, or `only` those that need this op."""
    import_all("legato.convert.fuse")
    return replace(module, graph=Fuser(module, opset, only).rebuild(module.graph))


class Fuser(Lowerer):
    verbatim = True

    def __init__(self, module: Module, opset: int, only: str | None = None) -> None:
        super().__init__(module)
        self.opset, self.only = opset, only
        self._uses = Counter(x for node in module.graph.walk() for x in node.inputs)
        self._uses.update(y.tensor for graph in module.graph.graphs() for y in graph.outputs)
        self._shared: set[Tensor] = set()  # new tensors that have more than one reader

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        super().replay_node(old, mapping)
        self._shared.update(mapping[y] for y in old.results() if self._uses[y] > 1)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        has_ranks = all(x.known_shape is not None for x in node.inputs if x is not None)
        if has_ranks and len(node.results()) == 1 and not node.defect:
            end = Tensor()  # stands for the result, which the node gets only if it stays
            end.node = node
            for attempt in _FUSIONS:
                if (y := attempt(self, end)) is not None:
                    return [y]
        return super().add(node, verbatim)

    def has_one_reader(self, node: Node) -> bool:
        return len(node.results()) == 1 and node.output not in self._shared

    def again(self, like: Node, *inputs: Tensor | None, **changes: object) -> Tensor:
        """A node with other inputs. It keeps its name, its notes and its other attributes."""
        y = self.op(like.op, *inputs, **(like.attrs | changes))
        if y.node is not None and y.node.name is None:
            y.node.name, y.node.origin, y.node.proto = like.name, like.origin, like.notes()
        return y
