"""A model in half precision, made to compute in float32 and to round after each node.

CPU runtimes compute halves in float32 and skip the roundings between nodes, which hides both
overflow and loss of precision. Here each rounding is a pair of casts.
"""

from collections.abc import Sequence
from dataclasses import replace

from legato.ir import Module, Node, Tensor, dtypes, traits
from legato.ir.control import Subgraph
from legato.legalize.widening import recast
from legato.lowerings.lowerer import Lowerer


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
    return replace(module, graph=_Widener(module).rebuild(module.graph))
