"""Which nodes draw random numbers, so that two runs of them cannot be compared."""

from legato.comparing.cutting import Piece
from legato.ir import Node, Tensor, traits
from legato.lowerings import functions
from legato.lowerings.rules.aten import ATEN


def random_nodes(piece: Piece) -> list[Node]:
    return [node for node in dict.fromkeys(piece.makers.values()) if _draws(node, piece)]


def random_outputs(piece: Piece) -> list[str]:
    """Those that depend on a random node."""
    graph, tainted = piece.module.graph, set(random_nodes(piece))
    for node in graph.nodes if tainted else ():
        if any(x.node in tainted for x in node.reads()):
            tainted.add(node)
    return [str(y.name) for y in graph.outputs if y.tensor.node in tainted]


def _draws(node: Node, piece: Piece) -> bool:
    op = node.op
    if node.op_type == "ATen":
        op = f"{ATEN}::{node.attrs.get('operator', '').removeprefix('aten::').removesuffix('_')}"
    if op in traits.DROPOUTS:
        return _may_be_true(node.input(2), piece)
    called = functions.reachable(piece.module, [node]).values() if node.domain else ()
    within = {op for function in called for op in functions.ops_within(function)} - {"Dropout"}
    return not traits.RANDOM.isdisjoint({op, *within}) or any(
        _draws(inner, piece) for body in node.subgraphs() for inner in body.nodes
    )


def _may_be_true(flag: Tensor | None, piece: Piece) -> bool:
    if flag is None:
        return False
    value = piece.feeds.get(str(flag.name), flag.stored)
    return value is None or bool(value.any())
