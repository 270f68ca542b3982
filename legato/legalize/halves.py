"""A model's constants on a device that computes every float in float16.

There a mask such as -3.4e38 is infinite, and its product with 0 is NaN.
"""

from dataclasses import replace

import numpy as np

from legato.errors import UnsupportedError, warn
from legato.ir import Graph, Node, Tensor, lineage, traits
from legato.ir.dtypes import FLOAT16
from legato.legalize.legality import TargetBuilder
from legato.messages import some

LARGEST = float(np.finfo(FLOAT16).max)
_ENDLESS = 1e9  # a factor from here on is a mask's, as hardly a product with it would fit
# A toolchain folds the constants of other ops, such as a norm's variance, before it rounds them.
_READERS = traits.ALL_ELEMENTWISE | traits.MOVES


def within_range(g: TargetBuilder, graph: Graph) -> Graph:
    """With the masks and bounds clamped. A number that is meant as it stands is refused."""
    twins: dict[Tensor, Tensor] = {}
    results = {y.tensor for y in graph.outputs}
    for node in graph.walk():
        for x in node.inputs if node.op in _READERS else ():
            if x is None or not x.is_stored:
                continue
            if is_beyond := _is_beyond(x.numpy()):
                _require_mask(g, node, x)
            # RKNN puts a much smaller number in the place of a mask's infinity.
            is_masking = node.op in ("Add", "Where") and node.output not in results
            is_fill = is_masking and _is_infinite(x.numpy())
            if (is_beyond or is_fill) and x not in twins:
                twins[x] = Tensor.holding(_clamped(x.numpy(), is_fill), x.name)
    if not twins:
        return graph
    if names := [f"'{x.name}'" for x in twins if x.name]:
        warn(f"the target computes in float16, so these are clamped to {LARGEST:g}: {some(names)}")
    made: dict[Node, list[Node]] = {x.node: [] for x in twins if x.node is not None}
    graph = graph.substituted(twins, made)
    for node in graph.walk():  # a later pass must not walk back to the nodes as they were
        for y in node.results():
            y.node = node
    added = [twins[node.output] for node in made]
    return replace(graph, initializers=[*graph.initializers, *added])


def _is_beyond(value: np.ndarray) -> bool:
    if value.dtype.kind != "f" or value.dtype == FLOAT16:
        return False
    return bool((abs(value[np.isfinite(value)]) > LARGEST).any())


def _is_infinite(value: np.ndarray) -> bool:
    return value.dtype.kind == "f" and bool(np.isinf(value).any())


def _clamped(value: np.ndarray, infinities_too: bool) -> np.ndarray:
    clamped = np.where(
        np.isfinite(value) | infinities_too, np.clip(value, -LARGEST, LARGEST), value
    )
    return lineage.derived(clamped, value)


def _require_mask(g: TargetBuilder, node: Node, x: Tensor) -> None:
    value = x.numpy()
    if not g.retyper.may_move(node, x.dtype, FLOAT16):
        cause = g.retyper.obstacles[node.origin]
    elif node.op == "Mul" and (factors := value[(value > LARGEST) & (value < _ENDLESS)]).size:
        cause = f"the factor {factors[0]:g} does not fit that"
    else:
        return
    raise UnsupportedError(f"{node.label}: the target computes in float16, and {cause}")
