"""Regions: the connected nodes that compute in floats, between DequantizeLinear and QuantizeLinear.

Engines run a region of one node in integers. A rewrite turns such a node into a larger region.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from legato.ir import Graph, Node, Tensor, dtypes, traits, users
from legato.legalize.quantized.grids import DEQUANTIZE, QUANTIZE, Grid, grid_of, source_grid

# Each element of their result is one of an operand, so they keep a tensor on its grid.
SELECTING = traits.MOVES | traits.EXTREMA | {"GlobalMaxPool", "Max", "MaxPool", "Min", "Where"}
# Rounding their operands, and then their result, is like rounding only their result.
MONOTONIC = SELECTING | {"Clip", "Relu"}
_POINTWISE = traits.ALL_ELEMENTWISE | {"Identity"}


@dataclass
class Region:
    nodes: list[Node]
    inputs: dict[Tensor, Grid | None]  # all that it reads, other than fixed tensors
    results: dict[Tensor, Grid | None]  # the floats that others read, and how they all round them

    @property
    def origin(self) -> str:
        return next(iter(self.computing), self.nodes[0]).origin

    @property
    def computing(self) -> list[Node]:
        """The nodes that make new values."""
        computing = (node for node in self.nodes if node.op not in MONOTONIC)
        return [node for node in computing if any(y.is_float for y in node.results())]

    @property
    def grids(self) -> list[Grid]:
        return [grid for grid in (*self.inputs.values(), *self.results.values()) if grid]

    @property
    def is_function(self) -> bool:
        """Whether each element of its results follows from the one at its place in one input."""
        if len(self.inputs) != 1 or not all(node.op in _POINTWISE for node in self.nodes):
            return False
        made = {y for node in self.nodes for y in node.results()}
        (x,) = self.inputs
        others = {each for node in self.nodes for each in node.reads()} - made - {x}
        has_its_shape = all(y.known_shape == x.known_shape for y in self.results)
        return has_its_shape and all(each.is_static and each.size == 1 for each in others)

    @property
    def is_unit(self) -> bool:
        """Whether it stands for one quantized op, and not for layers that were left in floats."""
        floats = [grid for x, grid in self.inputs.items() if x.is_float]
        if not self.results or not all(floats) or not all(self.results.values()):
            return False
        return len({node.origin for node in self.computing}) <= 1 or self.is_function


def find_regions(graph: Graph, fixed: set[Tensor], origins: Collection[str]) -> Iterator[Region]:
    """Those of one graph, without its subgraphs, that hold a node of one of these origins."""
    readers, ends = users(graph.nodes), {y.tensor for y in graph.outputs}
    places = {
        node: place
        for place, node in enumerate(graph.nodes)
        if node.op not in QUANTIZE | DEQUANTIZE | traits.SIZES_ONLY and not node.subgraphs()
        if not fixed.issuperset(node.results()) and any(map(_holds_numbers, _tensors(node)))
    }

    def neighbours(node: Node) -> Iterator[Node]:
        for x in _tensors(node):
            if x.node in places:
                others = (other for other in (x.node, *readers[x]) if other in places)
                yield from (other for other in others if x.is_float or other.origin == node.origin)

    def rounding(y: Tensor) -> Grid | None:
        reading = (node for node in readers[y] if node.op not in traits.SIZE_READERS)
        grids = {grid_of(node) if node.op in QUANTIZE else None for node in reading}
        return grids.pop() if len(grids) == 1 and y not in ends else None

    seen: set[Node] = set()
    for first in (node for node in places if node.origin in origins and node not in seen):
        members, pending = {first}, [first]
        while pending:
            found = set(neighbours(pending.pop())) - members
            members |= found
            pending += found
        seen |= members
        nodes = sorted(members, key=places.__getitem__)
        read = (x for node in nodes for x in node.reads() if x not in fixed)
        made = (y for node in nodes for y in node.results() if y.is_float)
        yield Region(
            nodes,
            {x: source_grid(x) for x in read if x.node not in members},
            {y: rounding(y) for y in made if y in ends or _leaves(readers[y], members)},
        )


def _tensors(node: Node) -> list[Tensor]:
    return [*node.reads(), *node.results()]


def _holds_numbers(x: Tensor) -> bool:
    """Floats or a mask, and neither sizes nor indices."""
    return x.is_float or x.known_dtype == dtypes.BOOL


def _leaves(readers: list[Node], members: set[Node]) -> bool:
    return any(node not in members and node.op not in traits.SIZE_READERS for node in readers)
