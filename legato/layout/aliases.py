"""The tensors that are only another one transposed, or dequantized. They take no place in the cut.

So a Transpose goes on the integers, and never between a DequantizeLinear and its reader.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from legato.ir import Graph, Node, Shape, Tensor, dtypes
from legato.ir.simplify import permutation

# None adds an axis of size 1, for an operand that is broadcast.
Order = tuple[int | None, ...]


def plain(x: Tensor) -> Order:
    return tuple(range(len(x.known_shape or ())))


def composed(first: Order, second: Order) -> Order:
    return tuple(None if axis is None else first[axis] for axis in second)


def shape_in(x: Tensor, order: Order) -> Shape:
    return tuple(1 if axis is None else x.shape[axis] for axis in order)


def in_memory(x: Tensor, order: Iterable[int | None]) -> Order:
    """Without the axes of size 1. Orders that agree in this are a Reshape apart."""
    return tuple(axis for axis in order if axis is not None and x.shape[axis] != 1)


class Alias(NamedTuple):
    of: Tensor
    order: Order
    decoder: Node | None = None  # the DequantizeLinear, if it is one's result


class Aliases(dict[Tensor, Alias]):
    def __init__(self, graph: Graph, may_move: Callable[[Node], bool]) -> None:
        for node in filter(may_move, graph.walk()):
            if (alias := self._alias(node)) is not None:
                self[node.output] = alias

    def root(self, x: Tensor, order: Order) -> tuple[Tensor, Order]:
        """The tensor behind all aliases, and the same order in terms of its axes."""
        while x in self:
            x, order = self[x].of, composed(self[x].order, order)
        return x, order

    def _alias(self, node: Node) -> Alias | None:
        match node.op:
            case "Identity":
                return Alias(node.inputs[0], plain(node.output))
            case "Transpose":
                return Alias(node.inputs[0], permutation(node))
            case "DequantizeLinear":
                return Alias(node.inputs[0], plain(node.output), node)
            case "QuantizeLinear":
                return self._codes_again(node)
        return None

    def _codes_again(self, encoder: Node) -> Alias | None:
        """A quantized Transpose has a pair of its own, which goes away with it."""
        x, order = encoder.inputs[0], plain(encoder.output)
        while x in self:
            x, inner, decoder = self[x]
            order = composed(inner, order)
            if decoder is not None:
                return Alias(x, order) if _undoes(encoder, decoder) else None
        return None


def _undoes(encoder: Node, decoder: Node) -> bool:
    codes, scale = decoder.inputs[0], decoder.inputs[1].value
    is_exact = codes.dtype.kind in "iu" and codes.dtype.itemsize <= 2
    if not is_exact or codes.dtype != encoder.output.dtype or encoder.attrs.get("precision"):
        return False
    if scale is None or scale.size != 1 or not 0 < scale.item() < np.inf:
        return False
    is_wide = scale.dtype == decoder.output.dtype == dtypes.FLOAT32
    return is_wide and all(_same_number(encoder.input(i), decoder.input(i)) for i in (1, 2))


def _same_number(a: Tensor | None, b: Tensor | None) -> bool:
    first, second = (np.zeros(1) if x is None else x.value for x in (a, b))
    if first is None or second is None:
        return False
    return np.array_equal(first.ravel(), second.ravel())
