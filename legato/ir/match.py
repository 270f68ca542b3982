"""Pattern matching on graphs. A pattern is written as the formula that it finds:

    x = var("x")
    SWISH = x * op("Sigmoid", x)
    if found := SWISH.match(y):
        return g.op("Swish", found["x"])

A name stands for one tensor wherever it occurs, `|` gives alternatives, and the operands of a
commutative op match in either order. A plain number matches a scalar of that value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from legato.ir import traits
from legato.ir.graph import Node
from legato.ir.tensor import Tensor


class Match(dict[str, Tensor]):
    """The tensors that a pattern's names stand for."""

    def node(self, name: str) -> Node:
        """The node that makes a named tensor."""
        node = self[name].node
        assert node is not None
        return node


def _binary(name: str, swapped: bool = False) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda a, b: op(name, b, a) if swapped else op(name, a, b)


@dataclass(frozen=True, eq=False)
class Pattern:
    # Every way in which a tensor matches, given the names that are bound already.
    search: Callable[[Tensor, Match], Iterator[Match]]
    is_scalar: bool = False

    def match(self, end: Tensor | Node) -> Match | None:
        """The first match that ends in a tensor, or in a node that is not yet in its graph."""
        if isinstance(end, Node):
            result = Tensor(end.output.known_dtype, end.output.known_shape)
            result.node, end = end, result
        return next(self.search(end, Match()), None)

    def named(self, name: str) -> Pattern:
        """The same, with a name for the tensor that it ends in."""

        def search(x: Tensor, bound: Match) -> Iterator[Match]:
            if bound.get(name, x) is x:
                yield from self.search(x, Match(bound, **{name: x}))

        return Pattern(search, self.is_scalar)

    def where(self, test: Callable[[Tensor], object]) -> Pattern:
        """The same, if the tensor that it ends in passes a test."""
        return Pattern(
            lambda x, bound: (found for found in self.search(x, bound) if test(x)), self.is_scalar
        )

    def given(self, test: Callable[[Match], object]) -> Pattern:
        """The same, if the tensors that are named so far pass a test together."""
        return Pattern(lambda x, bound: filter(test, self.search(x, bound)), self.is_scalar)

    def __or__(self, other: Pattern) -> Pattern:
        def search(x: Tensor, bound: Match) -> Iterator[Match]:
            yield from self.search(x, bound)
            yield from other.search(x, bound)

        return Pattern(search, self.is_scalar and other.is_scalar)

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __pow__, __matmul__ = _binary("Pow"), _binary("MatMul")


ANY = Pattern(lambda x, bound: iter([bound]))
# A tensor whose value is known now, be it a weight.
KNOWN = ANY.where(lambda x: x.value is not None)
# One known number. As an operand, it must not add axes to the result by broadcasting.
SCALAR = Pattern(KNOWN.where(lambda x: x.size == 1).search, is_scalar=True)


def var(name: str) -> Pattern:
    """Any tensor."""
    return ANY.named(name)


def number(value: float, rtol: float = 0) -> Pattern:
    return SCALAR.where(lambda x: math.isclose(x.item(), value, rel_tol=rtol))


def op(ops: str | Collection[str], /, *operands: Pattern | float, **attrs: Any) -> Pattern:
    """The first result of a node of one of `ops`, with these attributes written out.

    Inputs beyond `operands` may be anything, but a commutative op has exactly these or none.
    """
    names = (ops,) if isinstance(ops, str) else ops
    patterns = [each if isinstance(each, Pattern) else number(each) for each in operands]

    def search(y: Tensor, bound: Match) -> Iterator[Match]:
        node = y.node
        if node is None or node.op not in names or node.is_legacy or y in node.outputs[1:]:
            return
        if any(node.attrs.get(name) != value for name, value in attrs.items()):
            return
        if node.op not in traits.COMMUTATIVE or not patterns:
            yield from _each(patterns, [node.input(i) for i in range(len(patterns))], node, bound)
        elif len(node.inputs) == len(patterns):
            yield from _each(patterns, node.inputs, node, bound)
            yield from _each(patterns, node.inputs[::-1], node, bound)

    return Pattern(search)


def through(ops: Collection[str], source: Pattern) -> Pattern:
    """`source`, behind any number of such ops along their first inputs. The fewest match first."""

    def search(x: Tensor, bound: Match) -> Iterator[Match]:
        yield from source.search(x, bound)
        while x.node is not None and x.node.op in ops:
            x = x.node.inputs[0]
            yield from source.search(x, bound)

    return Pattern(search)


def _each(
    patterns: Sequence[Pattern], operands: Sequence[Tensor | None], node: Node, bound: Match
) -> Iterator[Match]:
    """Matches the operands in order, and backtracks where a later one fails."""
    if not patterns:
        yield bound
    elif (x := operands[0]) is not None and not (patterns[0].is_scalar and _adds_axes(x, node)):
        for found in patterns[0].search(x, bound):
            yield from _each(patterns[1:], operands[1:], node, found)


def _adds_axes(x: Tensor, node: Node) -> bool:
    others = [len(other.known_shape or ()) for other in node.inputs if other not in (x, None)]
    return node.op in traits.ELEMENTWISE and len(x.known_shape or ()) > max(others, default=0)
