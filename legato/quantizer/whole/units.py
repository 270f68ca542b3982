"""Every node that computes on floats as a unit, and the tensors that must share a grid."""

from collections.abc import Iterable

import numpy as np

from legato.ir import Node, Tensor, dtypes, traits
from legato.ir.graph import computed_from_inputs
from legato.quantizer.integer.layers import Readers, find_layers
from legato.quantizer.integer.placement import Site, Unit, clamp_after
from legato.quantizer.rewrite import Rewrite

# For ops whose later inputs are settings, such as bounds, the number of those that hold data.
_DATA_INPUTS = {"Clip": 1, "Pad": 1, "Resize": 1, "Upsample": 1, "NonMaxSuppression": 2}
_SELECTING = (traits.MOVES | {"MaxPool", "TopK"}) - {"Concat"}
_WITHOUT_PAIRS = traits.RECURRENT | traits.SIZES_ONLY | traits.RANDOM


def every_unit(job: Rewrite, readers: Readers) -> list[Unit]:
    """In the order of their last nodes. Their sites have no axis yet."""
    graph = job.module.graph
    varying, units, taken = computed_from_inputs(graph), [], set[Node]()
    layers = {each.product: each for each in find_layers(graph, readers, takes_adds=False)}
    for node in graph.nodes:
        if node in taken or not job.is_open(node) or not _takes_pairs(node, varying):
            continue
        layer, nodes = layers.get(node), [node]
        if layer or node.op in ("Add", "ConvTranspose"):
            nodes += filter(job.is_open, clamp_after(node, readers))
        read = node.inputs[:1] if layer else [node.inputs[i] for i in data_inputs(node)]
        operands = [Site(x, None) for x in read if not x.is_stored]
        results = [Site(y, None) for y in nodes[-1].results() if _is_single(y)]
        units.append(Unit(nodes, layer, operands, results))
        taken.update(nodes)
    places = {node: place for place, node in enumerate(graph.nodes)}
    return sorted(units, key=lambda unit: places[unit.nodes[-1]])


def computes_on_floats(node: Node, varying: set[Tensor]) -> bool:
    tensors = (*node.reads(), *node.results())
    is_fed = not varying.isdisjoint(node.results())
    return is_fed and any(x.is_float for x in tensors)


def _takes_pairs(node: Node, varying: set[Tensor]) -> bool:
    if not computes_on_floats(node, varying) or node.subgraphs() or node.op in _WITHOUT_PAIRS:
        return False
    tensors = [*(node.inputs[i] for i in data_inputs(node)), *node.results()]
    if any(x.known_dtype is None or x.is_float != _is_single(x) for x in (*tensors, *node.reads())):
        return False  # a list, or a float of another width
    return all(np.isfinite(array).all() for array in constants_of(node))


def _is_single(x: Tensor | None) -> bool:
    return x is not None and x.known_dtype is not None and x.dtype == dtypes.FLOAT32


def data_inputs(node: Node) -> list[int]:
    return [i for i, x in enumerate(node.inputs[: _DATA_INPUTS.get(node.op)]) if _is_single(x)]


def constants_of(node: Node) -> list[np.ndarray]:
    """Those among its data."""
    data = (node.inputs[i] for i in data_inputs(node))
    return [np.asarray(x.stored) for x in data if x.is_stored]


def only_selects(node: Node) -> bool:
    """Whether its results hold only elements of its first input, and zeros."""
    fill = node.input(2) if node.op == "Pad" else None
    is_zero = fill is None or (fill.is_stored and not np.any(fill.stored))
    return node.op in _SELECTING and is_zero


def connected(links: Iterable[Iterable[Tensor]]) -> list[list[Tensor]]:
    """The groups that arise when the tensors of each link are joined, in a repeatable order."""
    group_of: dict[Tensor, list[Tensor]] = {}
    for link in links:
        joined = list(dict.fromkeys(y for x in link for y in group_of.get(x, [x])))
        group_of |= dict.fromkeys(joined, joined)
    return list({id(group): group for group in group_of.values()}.values())
