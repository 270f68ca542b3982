"""Finds attention by its structure, and has the backward pass compute the scores again.

Forward attention needs no help: its two products and the softmax between them share their tiles
like any other tasks. But a gradient graph reads the probabilities much later, which would keep the
whole matrix alive. With a second copy of those nodes, both passes hold one block of rows at a time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from legato.ir import Node, Tensor, graph
from legato.ir.traits import RESHAPES
from legato.runtime.translating.fusion import is_fusible

_LARGEST_REGION = 128  # nodes


@dataclass(eq=False)
class Backward:
    """The products of one attention's backward pass, which should all go into one step."""

    products: list[Node]
    scores: set[Tensor]  # every tensor that is as large as the score matrix


def recompute_scores(nodes: Sequence[Node]) -> tuple[list[Node], dict[Node, Backward]]:
    """The nodes with the copies in place, and the backward pass that each product belongs to."""
    users = graph.users(nodes)
    position = {node: index for index, node in enumerate(nodes)}
    copies: dict[Node, list[Node]] = defaultdict(list)  # by the node that they go before
    passes: dict[Node, Backward] = {}
    for node in nodes:
        if not _is_batched_product(node) or node in passes:
            continue
        region = sorted(_region(node, users), key=position.__getitem__)
        forward, late, others = _halves(region)
        if not (late and others and all(map(is_fusible, forward[1:]))):
            continue
        twins = _copied(forward, late)
        copies[late[0]] += twins
        inner = [x for x in (*twins, *region) if x not in forward and x.op != "MatMul"]
        sources = [x for each in inner for x in each.reads() if x.size == node.output.size]
        products = [x for x in _origins(sources) if _is_batched_product(x) and x is not node]
        scores = {x.output for x in (*inner, *products) if x.output.size == node.output.size}
        backward = Backward(list(dict.fromkeys([twins[0], *products, *others])), scores)
        passes |= dict.fromkeys(backward.products, backward)
    return [each for node in nodes for each in (*copies.get(node, ()), node)], passes


def _is_batched_product(node: Node) -> bool:
    return node.op == "MatMul" and all(x.rank > 2 and x.value is None for x in node.inputs)


def _region(start: Node, users: dict[Tensor, list[Node]]) -> set[Node]:
    """What works on the scores, element by element or row by row, up to the next products."""
    size = start.output.size
    sizes = (size, math.prod(start.output.shape[:-1]))
    region, frontier = {start}, [start]
    while frontier and len(region) < _LARGEST_REGION:
        for user in users[frontier.pop().output]:
            if user not in region:
                region.add(user)
                if is_fusible(user) and user.output.size in sizes:
                    frontier.append(user)
    return {start} if frontier else region


def _halves(region: Sequence[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes from scores to probabilities, their late readers, and the backward products.

    The forward pass ends with the product by the values, unless nobody asked for its result.
    """
    softmax = next((i for i, node in enumerate(region) if node.op == "Exp"), len(region))
    inside = set(region)

    def is_backward(node: Node) -> bool:
        sources = [x for x in node.reads() if x.size == region[0].output.size]
        outside = _origins([x for x in sources if x.node not in inside])
        return node.op == "Transpose" or any(x not in inside and x.op == "MatMul" for x in outside)

    for end, node in enumerate(region[softmax:], softmax):
        if node.op == "MatMul" or is_backward(node):
            rest = region[end + 1 :] if node.op == "MatMul" else region[end:]
            made = {each.output for each in region[:end]}
            late = [each for each in rest if not made.isdisjoint(each.inputs)]
            return list(region[:end]), late, [each for each in rest if each.op == "MatMul"]
    return [], [], []


def _copied(forward: Sequence[Node], late: Sequence[Node]) -> list[Node]:
    """Twins of the forward nodes, which the late ones now read."""
    twin_of: dict[Tensor | None, Tensor] = {}
    twins = []
    for node in forward:
        y = twin_of[node.output] = Tensor(node.output.dtype, node.output.shape)
        y.node = replace(node, inputs=tuple(twin_of.get(x, x) for x in node.inputs), outputs=(y,))
        twins.append(y.node)
    for node in late:
        node.inputs = tuple(twin_of.get(x, x) for x in node.inputs)
    return twins


def _origins(tensors: Sequence[Tensor]) -> list[Node]:
    """What each comes from, behind any reshapes, scalings and casts."""
    sources = (x.behind(RESHAPES | {"Mul", "Cast"}) for x in tensors)
    return [x.node for x in sources if x.node]
