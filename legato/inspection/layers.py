"""What each node holds and costs, for `inspect --layers`."""

from collections import Counter
from collections.abc import Container
from typing import Any

from legato.inspection.costs import Cost, parameter_counts
from legato.inspection.overview import type_of
from legato.ir import Graph, Module, Node, Tensor
from legato.lowerings.typed import typed_tensors


def layer_costs(module: Module, cost: Cost, refused: Container[str] | None) -> list[dict[str, Any]]:
    """As `inspect --json` prints them. `refused` holds the origins of what a target refuses."""
    twins, parameters = typed_tensors(module, cost.shapes), _parameters(module.graph)
    flops, uncounted = Counter[str](), {origin for origin, count in cost.flops if count is None}
    for origin, count in cost.flops:
        flops[origin] += count or 0
    layers = []
    for node in (node for node in module.graph.nodes if node.op != "Constant"):
        results = [twins.get(str(y.name), y) for y in node.results()]
        is_counted = cost.sizes is not None and node.origin not in uncounted
        layer = {
            "name": node.origin,
            "op": node.op,
            "results": list(map(type_of, results)),
            "parameters": parameters[node],
            "flops": flops.pop(node.origin, 0) if is_counted else None,
            "bytes": _bytes(results),
        }
        if refused is not None:
            inner = (each for body in node.subgraphs() for each in body.walk())
            layer["is_legal"] = not any(each.origin in refused for each in (node, *inner))
        layers.append(layer)
    return layers


def _parameters(graph: Graph) -> Counter[Node]:
    """Each counts once, for the first node in which it meets data, and not one that decodes it."""
    left, counts = parameter_counts(graph), Counter[Node]()
    # For what follows from stored tensors alone: those tensors.
    sources = {x: {x} for x in graph.tensors() if x.stored is not None}
    for node in (node for node in graph.nodes if node.op != "Constant"):
        inner = (each for body in node.subgraphs() for each in body.graphs())
        used = {x for body in inner for x in body.tensors() if x.stored is not None}
        used = used.union(*(sources.get(x, ()) for x in node.reads()))
        if all(x in sources for x in node.reads()):
            sources |= dict.fromkeys(node.results(), used)
        elif node.op != "Shape":
            counts[node] = sum(left.pop(x, 0) for x in used)
    return counts


def _bytes(results: list[Tensor]) -> int | None:
    total = 0
    for y in results:
        if not y.is_static or y.dtype == object:
            return None
        total += int(y.size) * y.dtype.itemsize
    return total
