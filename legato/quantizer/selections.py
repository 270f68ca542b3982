"""Rows that a model picks by their scores for later layers, as a two-stage detector does.

The least error changes which are picked, and in what order. Behind a selection, a row of the
quantized model therefore cannot be compared with the float model's row at the same place.
"""

from legato.ir import Graph, Node, Tensor, needed, traits
from legato.quantizer.sweep import downstream

LAYERS = traits.PRODUCTS | traits.RECURRENT


def selections(graph: Graph) -> list[Tensor]:
    """The indices and conditions that follow from one layer's values, and pick rows for another."""
    layers = [node for node in graph.nodes if node.op in LAYERS]
    of_values = [node for node in graph.nodes if node.op not in traits.SIZES_ONLY]
    scored = downstream(of_values, {y for node in layers for y in node.results()})
    read = needed(graph.nodes, [x for node in layers for x in node.reads()])[1]
    picks = dict.fromkeys(map(_picks, graph.nodes))
    return [x for x in picks if x is not None and x in scored and x in read]


def _picks(node: Node) -> Tensor | None:
    if node.op == "Compress":
        return node.inputs[1]
    if node.op in ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"):
        return node.outputs[-1]
    return None
