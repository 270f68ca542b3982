"""Decides which elementwise results are stored, and which are computed where they are read."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from legato.ir import Node, Tensor, traits
from legato.ir.dtypes import INT32
from legato.runtime.kernels import pointwise
from legato.runtime.kernels.dots import LEFT_BYTES
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.short_loops import SHORT_LOOP
from legato.runtime.sizes import typical
from legato.runtime.translating.softmax import SOFTMAX

ELEMENTWISE = {op.partition(".")[0] for op in pointwise.OPS} | {"Cast", "BitCast", "Pow"}
_FORMULA_READERS = {*ELEMENTWISE, *traits.FOLDS, *traits.GATHERS, *traits.SCATTERS}
_FORMULA_READERS |= {"Pad", "Concat", SOFTMAX}

CHEAP = 3  # a cost that is less than a trip through the cache
_MODEST = 4 * CHEAP
_CHEAPER_THAN_MEMORY = 64
NEAR = 48  # nodes: a reader so close may well find the value in the cache
_LARGEST_FORMULA = 48  # parts
_MANY = 4  # loops: to know of more would change nothing


@dataclass
class Demand:
    """The loops that would each compute a tensor, and the position at which each first reads it."""

    loops: dict[int, int] = field(default_factory=dict)
    in_memory: bool = False  # whether any reader needs it there

    def prefers_memory(self, formula: Formula, position: int) -> bool:
        if formula.op == "Load" or len(formula.parts) > _LARGEST_FORMULA:
            return formula.op != "Load"
        if len(self.loops) < 2 or self.in_memory:
            return len(self.loops) > 1
        if is_cheap_outer_product(formula):
            return False
        size = math.prod(formula.shape)
        streams = sum(view.footprint == size for view in formula.views)
        near = sum(first - position < NEAR for first in self.loops.values())
        return streams > 1 or formula.cost > (CHEAP if near > 1 else _CHEAPER_THAN_MEMORY)


def demands(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> dict[Tensor, Demand]:
    found: dict[Tensor, Demand] = defaultdict(Demand)
    leaving = set(outputs)
    for position, node in reversed(list(enumerate(nodes))):
        own = found[node.output]
        if node.output in leaving:
            own.loops[position] = position
        is_lazy = node.op in ELEMENTWISE or node.op in traits.GATHERS
        if node.op in traits.VIEWS:
            passed = Demand(dict(list(own.loops.items())[-_MANY:]), own.in_memory)
        elif is_lazy and len(own.loops) == 1 and not own.in_memory:
            passed = Demand(dict.fromkeys(own.loops, position))
        else:
            passed = Demand({position: position}, node.op not in _FORMULA_READERS)
        for x in node.reads():
            found[x].loops |= passed.loops
            found[x].in_memory |= passed.in_memory
        if node.op in traits.GATHERS:
            found[node.inputs[0]].in_memory = True
    return found


def is_fusible(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in traits.VIEWS or node.op in traits.FOLDS


def is_cheap_outer_product(formula: Formula) -> bool:
    """Such as a causal mask, which is quadratic only if it is stored."""
    size = math.prod(formula.shape)
    picked = (part.view for part in formula.parts if part.op == "Pick" and part.view)
    if formula.cost > _MODEST or any(typical(view.footprint) < SHORT_LOOP for view in picked):
        return False  # so short a row is gathered lane by lane
    return all(view.footprint != size for view in formula.views)


def is_activation(formula: Formula) -> bool:
    """Such as Gelu. Its gradient keeps its input, so a late reader had better compute it again."""
    if not _MODEST < formula.cost <= _CHEAPER_THAN_MEMORY:
        return False
    size = math.prod(formula.shape)
    return sum(view.footprint == size for view in formula.views) == 1


def is_requantization(formula: Formula) -> bool:
    """Bytes that are made of sums, whose kernel may be able to store them in their place."""
    if formula.op != "Cast" or formula.dtype != LEFT_BYTES:
        return False
    computed = [view.buffer.dtype for view in formula.views if view.buffer.is_computed]
    return computed == [INT32]
