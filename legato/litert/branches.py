"""Branches that are valid only at the sizes at which they are taken.

LiteRT prepares both branches of an IF for each new size, and fails if either does not fit. But it
stops at a node whose shape depends on data, and prepares the rest only when they run.
"""

from dataclasses import replace

import numpy as np

from legato.ir import Graph, Node, Tensor, dims
from legato.ir.dtypes import INT32
from legato.litert.translator import DOMAIN


def defer_branches(graph: Graph) -> None:
    """Start each branch that reads a symbolic size with such a node. No pass may prune it."""
    for node in [node for node in graph.walk() if node.op_type == "IF"]:
        for name, branch in node.attrs.items():
            if not all(x.is_static for x in branch.captures()):
                node.attrs[name] = replace(branch, nodes=[*_stop(node), *branch.nodes])


def _stop(choice: Node) -> list[Node]:
    """A range that is as long as the condition's value."""
    length, steps = Tensor(INT32, ()), Tensor(INT32, [dims.unknown()])
    zero, one = (Tensor.holding(np.array(n, INT32)) for n in (0, 1))
    return [
        Node(f"{DOMAIN}::CAST", choice.inputs[:1], {}, (length,), origin=choice.origin),
        Node(f"{DOMAIN}::RANGE", (zero, length, one), {}, (steps,), origin=choice.origin),
    ]
