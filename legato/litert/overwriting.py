"""Keeping LiteRT from overwriting a tensor that is still needed.

Its memory planner lets a reshape share its operand's memory, and arithmetic overwrite an operand
that has no other reader. It asks that only of the first and the last tensor in a chain of such
nodes, and so overlooks a second reader in between. XNNPACK hides this for the nodes that it takes.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from legato.ir import Graph, Node, Tensor
from legato.ir.dtypes import INT32
from legato.litert.integers.codes import Codes
from legato.litert.translator import DOMAIN

_VIEWS = ("BITCAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_IN_PLACE = ("ADD", "DIV", "DYNAMIC_UPDATE_SLICE", "LOG_SOFTMAX", "MUL", "SOFTMAX", "SUB")


def guarded(graph: Graph) -> Graph:
    """Each operand at risk gets a second reader: an unread RESHAPE, which copies nothing.

    No pass may prune it.
    """
    readers = Counter(x for node in graph.nodes for x in node.reads())
    makers = {y: node for node in graph.nodes if node.op != "Constant" for y in node.results()}

    def made_by(x: Tensor, builtins: tuple[str, ...]) -> bool:
        return x in makers and makers[x].op_type in builtins

    def overwritten(node: Node) -> list[Tensor]:
        operands = node.inputs[:2] if node.op_type in _IN_PLACE else ()
        return [x for x in operands if x in makers and readers[x] == 1 and _fills(node.output, x)]

    def is_at_risk(x: Tensor) -> bool:
        while made_by(x, _VIEWS):
            x = makers[x].inputs[0]
            if readers[x] > 1:
                return made_by(x, _VIEWS) or (x in makers and bool(overwritten(makers[x])))
        return False

    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += (_idle_reader(x, node) for x in overwritten(node) if is_at_risk(x))
        bodies = {name: guarded(x) for name, x in node.attrs.items() if isinstance(x, Graph)}
        nodes.append(replace(node, attrs=node.attrs | bodies) if bodies else node)
    return replace(graph, nodes=nodes)


def _fills(y: Tensor, x: Tensor) -> bool:
    """Whether they may have one size."""
    return x.size == y.size or not (x.is_static and y.is_static)


def _idle_reader(x: Tensor, reader: Node) -> Node:
    flat = Tensor(x.dtype, [x.size])
    flat = Codes.on(x.grid, flat) if isinstance(x, Codes) and x.grid else flat
    inputs = x, Tensor.holding(np.array([-1], INT32))
    return Node(f"{DOMAIN}::RESHAPE", inputs, {}, (flat,), origin=reader.origin)
