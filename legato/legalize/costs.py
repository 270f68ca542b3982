"""The cost model by which rewrites are compared. Its unit is the time to write one element."""

import math
from collections.abc import Iterable

from legato.ir import Node, Tensor, traits

_SYMBOLIC_SIZE = 32  # the length that a symbolic axis is taken to have
_CALL = 500  # what any node costs, whatever its size
_PRODUCTS_AT_ONCE = 16  # multiply-adds in one unit


def _size(x: Tensor | None, first_axis: int = 0) -> int:
    shape = () if x is None else x.known_shape or ()
    return math.prod(n if isinstance(n, int) else _SYMBOLIC_SIZE for n in shape[first_axis:])


def node_cost(node: Node, results: Iterable[Tensor | None]) -> float:
    """The results are given apart, since a refused node's own outputs may have no shapes."""
    if node.op in traits.RESHAPES:
        return 1
    written = sum(map(_size, results))
    if node.op in traits.MATRIX_PRODUCTS:
        return _CALL + written * (1 + _size(node.inputs[0], -1) / _PRODUCTS_AT_ONCE)
    if node.op in traits.CONVOLUTIONS:
        return _CALL + written * (1 + _size(node.inputs[1], 1) / _PRODUCTS_AT_ONCE)
    read = 0 if node.op in traits.MOVES else max(map(_size, node.inputs), default=0)
    return _CALL + max(written, read)


def rewrite_cost(nodes: Iterable[Node], read: Iterable[Tensor]) -> float:
    """The cost of its nodes, and the size of the initializers that it adds, which have no names."""
    stored = sum(_size(x) for x in read if x.is_stored and x.node is None and x.name is None)
    return stored + sum(node_cost(node, node.outputs) for node in nodes)
