"""Which tensors are rounded: the operands of products, and what keeps convolutions in integers.

Engines run a Conv, or a product before a Relu, in integers only if its result is rounded too.
Sums and maxima of a Conv's results then stay in integers. All else computes in float.
"""

from typing import NamedTuple

from legato.ir import Node, Tensor
from legato.quantizer.integer.layers import Layer, Readers, find_layers
from legato.quantizer.rewrite import Rewrite


class Site(NamedTuple):
    """A tensor that is rounded, and the axis of its channels if they may have factors."""

    tensor: Tensor
    axis: int | None


class Unit(NamedTuple):
    """Nodes that run as one integer op: a layer, or else any one node, such as a sum."""

    nodes: list[Node]  # the last may be a Relu or a Clip, which the rounding of the result does
    layer: Layer | None
    operands: list[Site]
    results: list[Site]

    @property
    def sites(self) -> list[Site]:
        return [*self.operands, *self.results]

    @property
    def is_clamped(self) -> bool:
        return len(self.nodes) > (len(self.layer.nodes) if self.layer else 1)


def find_units(job: Rewrite, readers: Readers) -> list[Unit]:
    """In the order of their last nodes."""
    graph = job.module.graph
    layers = {layer.product: layer for layer in find_layers(graph, readers)}
    units, rounded = [], set[Tensor]()
    for node in filter(job.is_open, graph.nodes):
        layer = layers.get(node)
        if layer and not layer.is_conv:
            clamp = list(filter(job.is_open, clamp_after(node, readers)))
            last = clamp if job.target.scheme.float_sums else (layer.nodes + clamp)[-1:]
            results = [Site(each.output, -1) for each in last]
            units.append(Unit(layer.nodes + clamp, layer, [Site(node.inputs[0], -1)], results))
        elif layer or _stays_in_integers(node, rounded):
            nodes = [node, *filter(job.is_open, clamp_after(node, readers))]
            operands = [Site(x, 1) for x in (node.inputs[:1] if layer else node.inputs)]
            units.append(Unit(nodes, layer, operands, [Site(nodes[-1].output, 1)]))
            rounded.add(nodes[-1].output)
    places = {node: place for place, node in enumerate(graph.nodes)}
    return sorted(units, key=lambda unit: places[unit.nodes[-1]])


def _stays_in_integers(node: Node, rounded: set[Tensor]) -> bool:
    if node.op not in ("Add", "MaxPool") or len(node.results()) > 1:
        return False
    shapes = [x.known_shape for x in node.inputs if x in rounded]
    layouts = {(len(shape), shape[1]) for shape in shapes if shape}
    return len(layouts) == 1 and len(shapes) == len(node.inputs) and all(shapes)


def clamp_after(node: Node, readers: Readers) -> list[Node]:
    clamp = readers.only(node.output, "Relu", "Clip")
    if clamp is None or node.op == "MaxPool":
        return []
    return [clamp] if all(x is None or x.is_stored for x in clamp.inputs[1:]) else []
