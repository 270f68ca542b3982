"""A model that computes in float32, but rounds as one in half precision does.

CPU runtimes compute halves in float32 and skip the roundings between nodes, which hides both
overflow and loss of precision. Here each rounding is a pair of casts.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from legato.ir import Module, Node, Tensor, dtypes, traits
from legato.ir.control import Subgraph
from legato.ir.dtypes import DType
from legato.legalize.widening import recast
from legato.lowerings.lowerer import Lowerer


class _Rounder(Lowerer):
    verbatim = True

    def __init__(self, module: Module, narrow: Container[Node], dtype: DType) -> None:
        super().__init__(module)
        self.narrow_nodes, self.dtype = narrow, dtype

    def refuses(self, node: Node) -> str | None:
        return None

    def _rounded(self, x: Tensor) -> Tensor:
        return x.astype(self.dtype).astype(x.dtype) if x.is_float else x

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old not in self.narrow_nodes:
            return super().replay_node(old, mapping)
        is_data = old.op not in traits.RESIZES
        read = [x for x in old.inputs[: None if is_data else 1] if x is not None]
        local = {x: mapping.get(x, x) for x in old.reads()}
        local |= {x: self._rounded(local[x]) for x in read}
        super().replay_node(old, local)
        mapping.update((y, self._rounded(local[y])) for y in old.results())


def with_roundings(module: Module, narrow: Container[Node], dtype: DType) -> Module:
    """The operands and results of the `narrow` nodes are rounded to `dtype`."""
    return replace(module, graph=_Rounder(module, narrow, dtype).rebuild(module.graph))


class _Widener(Lowerer):
    """A node with operands in half precision computes in float32, and its results are rounded."""

    verbatim = True

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        halves = {x.dtype for x in node.inputs if x is not None and x.known_dtype in dtypes.HALVES}
        has_body = any(isinstance(value, Subgraph) for value in node.attrs.values())
        is_opaque = node.domain or has_body or any(x.known_dtype is None for x in node.reads())
        if not halves or is_opaque or node.is_legacy or node.op in (*traits.CASTS, "BitCast"):
            return super().add(node, verbatim)
        twin, former = recast(node, dict.fromkeys(halves, dtypes.FLOAT32), Tensor.astype)
        results = zip(super().add(twin), former)
        return [y if y is None or half is None else y.astype(half) for y, half in results]


def in_real_halves(module: Module) -> Module:
    """For a model that has tensors in half precision already."""
    return replace(module, graph=_Widener(module).rebuild(module.graph))
