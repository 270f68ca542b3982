"""Finds each softmax among the primitives, whether it was one node in the file or spelled out."""

from collections.abc import Sequence

from legato.ir import Node, Tensor, dtypes, graph, shapes
from legato.ir.match import op, through, var
from legato.ir.traits import RESHAPES

SOFTMAX = "legato::Softmax"  # of one input, along `axis`

_X = var("x")
_TOP = through(RESHAPES, op("ReduceMax", _X).named("top")).named("shift")
_POWERS = op("Exp", _X - _TOP).named("powers")
_SUM = through(RESHAPES, op("ReduceSum", var("powers")).named("sum")).named("divisor")
_PATTERN = _POWERS / _SUM


def with_softmaxes(nodes: Sequence[Node]) -> list[Node]:
    """With a `SOFTMAX` in the place of each one's last node. The others may have become dead."""
    users = graph.users(nodes)
    return [(node.op == "Div" and _softmax(node, users)) or node for node in nodes]


def _softmax(node: Node, users: dict[Tensor, list[Node]]) -> Node | None:
    found = _PATTERN.match(node)
    if not found or len(users[found["powers"]]) != 2:
        return None
    x, axes = found["x"], reduced_axes(found.node("top"))
    if x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or len(axes) != 1:
        return None
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_aligned = found["shift"].shape == found["divisor"].shape == kept
    if not is_aligned or reduced_axes(found.node("sum")) != axes:
        return None
    return Node(SOFTMAX, (x,), {"axis": axes[0]}, node.outputs, origin=node.origin)


def reduced_axes(node: Node) -> Sequence[int]:
    axes = node.input(1)
    given = None if axes is None or axes.size == 0 else axes.ints()
    return shapes.reduced_axes(
        node.inputs[0].rank, given, node.attrs.get("noop_with_empty_axes", 0)
    )
