"""Where channels can have factors although no float op is there to apply them.

A region is a set of tensors with the same factors. Layers and norms take them into their weights,
and the ops between let them pass. A gate, such as the Sigmoid of `x * Sigmoid(x)`, gets the true
values from an integer Mul, whose result needs only the narrow range in which the gate has a slope.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from legato.ir import Node, Tensor
from legato.quantizer.integer.layers import Layer, Readers
from legato.quantizer.integer.placement import Unit
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.whole.units import connected

GATES = {"HardSigmoid", "Sigmoid", "Tanh"}
_ELEMENTWISE = {"Add", "HardSwish", "LeakyRelu", "Max", "Min", "Relu", "Sub"}
_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Region(NamedTuple):
    tensors: list[Tensor]
    axis: int  # of the channels: 1 or -1
    layers: list[Layer]  # those that read it
    has_gate: bool
    has_sum: bool


def find_regions(job: Rewrite, units: list[Unit], readers: Readers) -> Iterator[Region]:
    made = {site.tensor for unit in units for site in unit.results}
    within = {node for unit in units for node in unit.nodes}
    free = {x for x in made if x.known_shape and within.issuperset(readers.of(x))}
    for axis in (-1, 1):
        links, blocked = [], set[Tensor]()
        for unit in units:
            link, ends = _passed(unit, axis), _ends(job, unit, axis)
            links += [link, *([x] for x in ends)]
            blocked |= {site.tensor for site in unit.sites} - {*link, *ends}
        for tensors in connected(links):
            if tensors and free.issuperset(tensors) and blocked.isdisjoint(tensors):
                free -= set(tensors)
                reading = [u for u in units if any(x.tensor in tensors for x in u.operands)]
                ops = {unit.nodes[0].op for unit in reading}
                layers = [unit.layer for unit in reading if unit.layer]
                has_gate = not ops.isdisjoint({"HardSwish", *GATES})
                yield Region(tensors, axis, layers, has_gate, "Add" in ops)


def _ends(job: Rewrite, unit: Unit, axis: int) -> list[Tensor]:
    """The tensors that may have any factors, as far as this unit is concerned."""
    node, layer, scheme = unit.nodes[0], unit.layer, job.target.scheme
    if layer and not layer.is_tied and (node.op == "Gemm" or layer.is_conv == (axis == 1)):
        scales_result = node.op in scheme.by_channel and unit.nodes[-1].op != "Clip"
        return [site.tensor for site in (unit.sites if scales_result else unit.operands)]
    if node.op in GATES:
        return [site.tensor for site in unit.operands]
    if node.op == "LayerNormalization" and axis == -1 and len(unit.operands) == 1:
        is_by_channel = all(x is None or x.shape == node.output.shape[-1:] for x in node.inputs[1:])
        return node.results() if is_by_channel and len(node.results()) == 1 else []
    return []


def _passed(unit: Unit, axis: int) -> list[Tensor]:
    """The operands and the result, if dividing those by factors divides this by them too."""
    node, operands = unit.nodes[0], [site.tensor for site in unit.operands]
    if len(unit.results) != 1 or not operands or unit.nodes[-1].op == "Clip":
        return []
    y = unit.results[0].tensor
    if node.op == "Mul" and len(set(operands)) == len(operands):
        operands = [x for x in operands if not _is_gate(x)][:1]
    elif not _is_by_channel(node, y, axis) or (node.op in _ELEMENTWISE and _has_constant(node)):
        return []
    fits = operands and all(_have_same_channels(x, y, axis, node) for x in operands)
    return [*operands, y] if fits else []


def _is_gate(x: Tensor) -> bool:
    return x.node is not None and x.node.op in GATES


def _has_constant(node: Node) -> bool:
    return any(x.is_stored for x in node.inputs)


def _is_by_channel(node: Node, y: Tensor, axis: int) -> bool:
    x = node.inputs[0]
    if x.known_shape is None or y.known_shape is None:
        return False
    if node.op in _RESHAPES:
        return axis == -1 or x.shape[:1] == y.shape[:1]
    if node.op == "ReduceMean":
        return axis == 1 and x.shape[:2] == y.shape[:2] and math.prod(y.shape[2:]) == 1
    return node.op in _ELEMENTWISE or (axis == 1 and node.op in {"Resize", *_POOLS})


def _have_same_channels(x: Tensor, y: Tensor, axis: int, node: Node) -> bool:
    if len(x.known_shape or ()) < 2 or len(y.known_shape or ()) < 2:
        return False
    is_aligned = axis == -1 or x.rank == y.rank or node.op in {"ReduceMean", *_RESHAPES}
    return is_aligned and isinstance(x.shape[axis], int) and x.shape[axis] == y.shape[axis]
