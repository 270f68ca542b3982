"""Attention masks with a moderate fill value. No grid holds both the scores and -3e38."""

from collections.abc import Iterator

import numpy as np

from legato.editing.edits import edited
from legato.ir import Module, Node, Tensor, traits
from legato.quantizer.samples import Samples
from legato.quantizer.sweep import Sweep

_MASKING = traits.MOVES | {"Add", "Cast", "Max", "Min", "Mul", "Sub", "Where"}
_HUGE = 1e3  # the least magnitude of a fill value
# A fill value is this many times the spread of the scores, and so much more.
_SPREADS, _MARGIN = 1.5, 20


def with_moderate_fills(module: Module, samples: Samples) -> Module:
    sweep, fills = Sweep(module, samples), dict[Tensor, float]()
    for softmax in (node for node in module.graph.nodes if node.op == "Softmax"):
        found = [x for node, x in _huge_constants(softmax) if x in fills or _fills(sweep, node, x)]
        if found:
            fill = _SPREADS * _spread(sweep, softmax.inputs[0]) + _MARGIN
            fills |= {x: max(fill, fills.get(x, 0)) for x in found}
    twins = {}
    for x, fill in fills.items():
        array = np.asarray(x.stored)
        moderate = np.where(np.abs(array) < _HUGE, array, np.clip(array, -fill, fill))
        twins[x] = Tensor.holding(moderate.astype(array.dtype), x.name)
    if not twins:
        return module
    constants = {x.node: () for x in twins if x.node}
    return edited(module, twins, constants, [twins[x] for x in twins if x.node])


def _huge_constants(softmax: Node) -> Iterator[tuple[Node, Tensor]]:
    """Those between it and the products before it, each with its reader."""
    waiting, seen = [softmax], {softmax}
    while waiting:
        node = waiting.pop()
        for x in (x for x in node.reads() if x.is_float):
            if x.is_stored and (np.abs(np.asarray(x.stored)) >= _HUGE).any():
                yield node, x
            elif x.node and x.node.op in _MASKING and x.node not in seen:
                waiting.append(x.node)
                seen.add(x.node)


def _fills(sweep: Sweep, reader: Node, constant: Tensor) -> bool:
    """A huge factor is a fill value only if it multiplies zeros and ones."""
    if reader.op != "Mul":
        subtracts = reader.op == "Sub" and reader.inputs[1] is constant
        return subtracts or bool(np.asarray(constant.stored).max() < _HUGE)
    others = (x for x in reader.inputs if not x.is_stored)
    return all(np.isin(array, (-1, 0, 1)).all() for x in others for array in sweep.values(x))


def _spread(sweep: Sweep, scores: Tensor) -> float:
    """Of those that are not masked."""
    spread = 0.0
    for array in sweep.values(scores):
        seen = array[array > -_HUGE / 2]
        spread = max(spread, float(seen.max(initial=0) - seen.min(initial=0)))
    return spread
