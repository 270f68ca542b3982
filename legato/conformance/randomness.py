"""Which nodes draw random numbers, so that two runs of them cannot be compared."""

from __future__ import annotations

from legato.conformance.cutting import Piece
from legato.inputs.typed import stored
from legato.ir import Node, Tensor, schemas
from legato.legalize import functions


def random_nodes(piece: Piece) -> list[Node]:
    return [node for node in dict.fromkeys(piece.makers.values()) if _draws(node, piece)]


def _draws(node: Node, piece: Piece) -> bool:
    op = str(node.attrs.get("operator", node.op_type))  # as an ATen node names it
    if "ropout" in op:
        return _may_be_true(node.input(2), piece)
    called = functions.reachable(piece.module, [node]).values() if node.domain else ()
    within = {op for function in called for op in functions.ops_within(function)} - {"Dropout"}
    return any(map(schemas.is_random, {op, *within})) or any(
        _draws(inner, piece) for body in node.subgraphs() for inner in body.nodes
    )


def _may_be_true(flag: Tensor | None, piece: Piece) -> bool:
    if flag is None:
        return False
    value = piece.feeds.get(str(flag.name), stored(flag))
    return value is None or bool(value.any())
