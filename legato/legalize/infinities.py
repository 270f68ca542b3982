"""Where a model itself makes or expects an infinity or NaN, which some substitutes would spread."""

from collections.abc import Iterator

import numpy as np

from legato.ir import Graph, Module, Node, Tensor, dtypes, traits
from legato.legalize.magnitudes import COPYING, operands, passed_on
from legato.lowerings.typed import typed

INFINITY, NAN = "an infinity", "NaN"
_PASSING = COPYING | {"Abs", "Add", "CumSum", "LogSoftmax", "Mul", "Neg", "ReduceSum", "Sub", "Sum"}
_POSITIVE = {"Add", "Clip", "Exp", "Max", "Softplus"}  # as what a Log reads is usually made


def _holds(value: np.ndarray | None, kind: str) -> bool:
    if value is None or value.dtype not in dtypes.FLOATS:
        return False
    return bool((np.isnan if kind == NAN else np.isinf)(value).any())


def _is_partial(node: Node) -> bool:
    """Whether some operands have no finite result, which is what a Where around it is for."""
    if node.op == "Pow" and (power := node.inputs[1].value) is not None:
        return bool(((power < 0) | (power % 1 != 0)).any())
    is_partial = node.op in ("Div", "Log", "Pow", "Reciprocal", "Sqrt")
    return is_partial and node.inputs[-1].value is None


def _shown_by(node: Node, kind: str) -> Iterator[tuple[Tensor, str]]:
    """The tensors that a node shows to hold such a value, each with the cause in words."""
    given = operands(node)
    for x in given:
        if node.op not in traits.ORDERING and _holds(x.value, kind):
            yield x, f"the constant '{x.name}' holds one" if x.name else "a constant holds one"
        if node.op == "Where" and x.node is not None and _is_partial(x.node):
            yield x, f"the {x.node.op} of {x.node.label} may make one"
    is_self_test = node.op == "Equal" and given[0] is given[1]
    if (node.op == "IsNaN" or is_self_test) if kind == NAN else node.op == "IsInf":
        yield given[0], f"{node.label} tests for one"
    if node.op == "ConstantOfShape" and _holds(node.attrs.get("value"), kind):
        yield node.output, f"{node.label} fills a tensor with one"
    is_bare_log = node.op == "Log" and not (given[0].node and given[0].node.op in _POSITIVE)
    if kind == INFINITY and is_bare_log and node.output.value is None:
        yield node.output, f"the Log of {node.label} makes one of 0"


def _readers(graph: Graph, kind: str) -> dict[str, str]:
    causes = {x: cause for node in graph.walk() for x, cause in _shown_by(node, kind)}
    sources, origins = passed_on(graph), {}
    for node in graph.walk():
        given = [each for x in operands(node) for each in (x, *sources[x])]
        if cause := next((causes[x] for x in given if x in causes), None):
            origins[node.origin] = cause
            if node.op in _PASSING:
                causes |= {y: cause for y in node.results() if y.is_float}
    return origins


def readers_of_infinities(module: Module) -> dict[str, dict[str, str]]:
    """For `INFINITY` and for `NAN`, the origins of the nodes that may read one, and why."""
    graph = typed(module, lowered=["Attention", "Scan"])
    return {kind: _readers(graph, kind) for kind in (INFINITY, NAN)}
