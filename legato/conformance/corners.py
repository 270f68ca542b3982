"""Inputs with the values that generated ones leave out, for those inputs that may hold any.

To be valid whatever it means, a generated flag is false, and a short vector or an integer is small
and positive. A model that is wrong on the other side of 0, or of a threshold, would pass on those.
"""

from collections.abc import Iterator

import numpy as np

from legato.ir import Arrays, Graph, Node, Tensor, dtypes, traits, users
from legato.legalize.magnitudes import operands

_PARTIAL = frozenset(
    """Acos Acosh Asin Atanh BitCast BitShift Log Pow Reciprocal ReduceLogSum Sqrt
    Tan""".split()  # noqa: SIM905
)
_TOTAL = traits.ALL_ELEMENTWISE | traits.MOVES | traits.REDUCTIONS | traits.PRODUCTS
_TOTAL = (_TOTAL | traits.SOFTMAXES | traits.ORDERING) - _PARTIAL
_THRESHOLDING = traits.INEQUALITIES | {"Add", "Clip", "Equal", "Max", "Min", "Sub"}
_TESTED = {"IsInf": (np.inf, -np.inf), "IsNaN": (np.nan,)}
_TAME = (0.5, 4)  # the least and the most of what is generated to be harmless
_SIGNS = (-1, 1, -2, 0, 2)
_LARGEST_THRESHOLD = 6e4  # which every device can hold


def corners(graph: Graph, feeds: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Generated inputs with each flag turned over, and with the tame numbers of both signs."""
    flags = {name: np.asarray(~x) for name, x in feeds.items() if x.dtype == bool and x.size == 1}
    if flags:
        yield "with each flag turned over", feeds | flags
    signed = {
        name: np.asarray(x * np.resize(_SIGNS, x.shape), x.dtype)
        for name, x in _unconstrained(graph, feeds).items()
        if x.dtype.kind != "u" and _TAME[0] <= x.min() and x.max() <= _TAME[1]
    }
    if signed:
        yield "of both signs", feeds | signed


def at_thresholds(graph: Graph, other: Graph, feeds: Arrays) -> Iterator[Arrays]:
    """Generated inputs that hold what either graph compares with or tests for, and neighbours."""
    nodes, numbers = [*other.walk(), *graph.walk()], {0.0}
    for node in nodes:
        stored = (x.stored for x in operands(node) if node.op in _THRESHOLDING)
        numbers.update(float(x.item()) for x in stored if x is not None and x.size == 1)
    near = sorted((n for n in numbers if abs(n) < _LARGEST_THRESHOLD), key=abs, reverse=True)
    tested = {n: None for node in nodes for n in _TESTED.get(node.op, ())}
    values = [*tested, *(sign * n + step for n in near for sign in (1, -1) for step in (1, 0, -1))]
    changed = {}
    for name, x in _unconstrained(graph, feeds).items():
        low, high = dtypes.lowest(x.dtype), dtypes.highest(x.dtype)
        fitting = [n for n in values if x.dtype in dtypes.FLOATS or low <= n <= high]
        changed[name] = np.resize(fitting, x.shape).astype(x.dtype)
    if changed:
        yield feeds | changed


def _unconstrained(graph: Graph, feeds: Arrays) -> Arrays:
    """The inputs of numbers that lead to no index, size, branch or function with a domain."""
    bound = {y.tensor for node in graph.walk() for body in node.subgraphs() for y in body.outputs}
    readers = users(graph.walk())
    for x in reversed([*graph.inputs, *(y for node in graph.walk() for y in node.results())]):
        after = (node for node in readers[x] if node.op not in traits.SIZE_READERS)
        if any(not _takes_any(node, x) or not bound.isdisjoint(node.results()) for node in after):
            bound.add(x)
    names = (str(x.name) for x in graph.inputs if x not in bound and x.name in feeds)
    arrays = {name: feeds[name] for name in names if "mask" not in name.lower()}
    return {name: x for name, x in arrays.items() if x.size and x.dtype != bool}


def _takes_any(node: Node, x: Tensor) -> bool:
    if node.op == "Where":
        return True
    if node.op == "Cast":  # a negative float has no unsigned value
        return dtypes.from_onnx(node.attrs["to"]).kind != "u"
    is_divisor = node.op in traits.DIVISIONS and x is node.inputs[1]
    return node.op in _TOTAL and x in operands(node) and not is_divisor
