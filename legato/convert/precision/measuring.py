"""`--dtype` with `--input`: the nodes that half precision does spoil, on sample inputs.

First, whatever overflows or vanishes is kept. Then the model is run with its roundings, and while
an output is too far off, nodes that magnify an error are kept, with ever more of what feeds them.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np

from legato.comparing.difference import MASKED, SHARES, Tolerance, difference, magnitude
from legato.comparing.runners import Runtime
from legato.convert.precision.converter import computes_floats
from legato.convert.precision.delicate import Reasons
from legato.convert.precision.rounding import in_real_halves
from legato.errors import warn
from legato.ir import Arrays, DType, Graph, Module, Node, Output, Tensor, dtypes, traits, users

# The error allowed in an output, as a share of its largest value: half of what `--check` allows.
ALLOWED = {dtype: SHARES[dtype] / 2 for dtype in dtypes.HALVES}
_HEADROOM = 4  # other inputs may give values so many times larger
_GAIN = 4  # a node whose result is so much further off than its operands has magnified the error
_ROUNDS = 12

Values = dict[Tensor, np.ndarray]
Narrowing = Callable[[Module, Reasons], Module]  # converts all but the wide nodes and the border


def measured(
    module: Module, dtype: DType, wide: Reasons, feeds: Arrays, narrowed: Narrowing
) -> Reasons:
    """`wide`, with the nodes that the inputs show to need float32 too."""
    graph = module.graph
    watched = _activations(graph)
    probed = replace(module, graph=replace(graph, outputs=_outputs(watched)))

    def run(variant: Module) -> Values:
        return dict(zip(watched, Runtime().run(variant, feeds).values()))

    exact = run(probed)
    fed = {x: feeds[str(x.name)] for x in graph.inputs if x.name in feeds}
    wide = _out_of_range(graph, exact | fed, dtype) | wide
    if any(node.op in traits.RANDOM - traits.DROPOUTS for node in graph.walk()):
        warn("it draws random numbers, so only ranges are measured, and no errors")
        return wide
    blamed = Counter[Node]()
    for _ in range(_ROUNDS):
        narrow = {node for node in graph.walk() if computes_floats(node) and node not in wide}
        rounded = run(in_real_halves(narrowed(probed, wide)))
        errors = {x: _error(rounded.pop(x), exact[x]) for x in watched}
        off = [y.tensor for y in graph.outputs if errors.get(y.tensor, 0) > ALLOWED[dtype]]
        if not off:
            return wide
        for node in _suspects(graph, off, errors, ALLOWED[dtype]):
            blamed[node] += 1
            worst = max(errors.get(y, 0) for y in node.results())
            reason = (
                f"{node.label} ({node.op_type}) would be off by {min(worst, 1):.1%} on the inputs"
            )
            wide = dict.fromkeys(_upstream(node, blamed[node], narrow), reason) | wide
    warn(f"on the given inputs, an output may still be off by over {ALLOWED[dtype]:.1%} in {dtype}")
    return wide


def _outputs(tensors: list[Tensor]) -> list[Output]:
    return [Output(f"measured {index}", x) for index, x in enumerate(tensors)]


def _activations(graph: Graph) -> list[Tensor]:
    """The main graph's numbers, less the large ones that depend on weights alone."""
    varying, found = set(graph.inputs), []
    for node in graph.nodes:
        is_varying = not varying.isdisjoint(node.reads())
        varying.update(node.results() if is_varying else ())
        for y in node.results():
            is_small = y.is_static and int(y.size) < 2**20 and node.op != "Constant"
            if y.known_dtype in dtypes.ORDINARY and (is_varying or is_small):
                found.append(y)
    return found


def _without_masks(array: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """With 0 where `exact` is a mask's infinity or huge value, which a half type may saturate."""
    is_ordinary = np.abs(exact.astype(np.float32, copy=False)) < MASKED
    return array if is_ordinary.all() else np.where(is_ordinary, array, np.zeros((), array.dtype))


def _out_of_range(graph: Graph, values: Values, dtype: DType) -> Reasons:
    info, readers, found = ml_dtypes.finfo(dtype), users(graph.walk()), Reasons()
    for x, array in values.items():
        size = magnitude(_without_masks(array, array)) if x.is_float else 0
        if size > float(info.max) / _HEADROOM or 0 < size < float(info.smallest_normal):
            reason = f"a value is too {'large' if size > 1 else 'small'} for {dtype} on the inputs"
            nodes = (node for node in (x.node, *readers[x]) if node and not node.subgraphs())
            found |= dict.fromkeys(nodes, reason)
    return found


def _error(got: np.ndarray, exact: np.ndarray) -> float:
    """The largest, as a share of the largest value. Of integers, the share that differ."""
    if got.shape != exact.shape or exact.dtype not in dtypes.FLOATS:
        found = difference("", got, exact, Tolerance())
        return math.inf if found.mismatch else found.share_off
    got, exact = _without_masks(got, exact), _without_masks(exact, exact)
    found = difference("", got, exact, Tolerance(), mixed=True)
    return found.relative if exact.any() else found.error


def _suspects(
    graph: Graph, off: list[Tensor], errors: dict[Tensor, float], allowed: float
) -> list[Node]:
    """Those that magnify an error, or else the first at which it has crept past what is allowed."""
    path = replace(graph, outputs=_outputs(off)).pruned().nodes
    after = {node: max(errors.get(y, 0) for y in node.results()) for node in path}
    before = {node: max((errors.get(x, 0) for x in node.reads()), default=0) for node in path}
    bad = [node for node in path if after[node] > allowed]
    magnifying = [node for node in bad if after[node] > _GAIN * before[node]]
    return magnifying or [node for node in bad if before[node] <= allowed]


def _upstream(node: Node, attempt: int, narrow: set[Node]) -> list[Node]:
    """The nearest narrow nodes at and before a node, twice as many steps back at each attempt."""
    found: list[Node] = []
    seen, front, steps = {node}, [node], 2 ** (attempt - 1) + 1
    while front and steps:
        met = [each for each in Graph([], [], front).walk() if each in narrow]
        found += met
        steps -= bool(met)
        sources = (x.node for each in front for x in each.reads() if x.node is not None)
        front = [each for each in dict.fromkeys(sources) if each not in seen]
        seen.update(front)
    return found
