"""A model's graph with its types inferred, for given sizes of its inputs."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from legato.errors import LegatoError
from legato.ir import Graph, Module, Node, Tensor
from legato.lowerings.lowerer import Lowerer

Shapes = Mapping[str, Sequence[int]]


class _Typer(Lowerer):
    verbatim = True

    def __init__(self, module: Module, lowered: Collection[str]) -> None:
        super().__init__(module)
        self.lowered = lowered

    def refuses(self, node: Node) -> str | None:
        is_opened = node.domain or node.op in self.lowered
        return "it is opened up" if is_opened else super().refuses(node)

    def type(self, shapes: Shapes, twins: dict[Tensor, Tensor]) -> Graph:
        self.trusts_shapes = not shapes
        for x in self.module.graph.inputs:
            if x.default is not None and x.name not in shapes:
                twins[x] = self.initializer(x.name, x.default)
            else:
                twins[x] = self.input(x.name, x.known_dtype, shapes.get(str(x.name), x.known_shape))
        return self.rebuild(self.module.graph, twins)


def typed(module: Module, shapes: Shapes | None = None, lowered: Collection[str] = ()) -> Graph:
    """In the newest spelling. Functions, foreign ops and those `lowered` are opened up."""
    return _Typer(module, lowered).type(shapes or {}, {})


def typed_tensors(module: Module, shapes: Shapes | None = None) -> dict[str, Tensor]:
    """A typed twin of each tensor, as far into the graph as it is valid."""
    twins: dict[Tensor, Tensor] = {}
    with contextlib.suppress(LegatoError):
        _Typer(module, ()).type(shapes or {}, twins)
    return {name: twins[x] for name, x in module.graph.by_name().items() if x in twins}
