"""Which integers are never negative, and so index without being counted from the end."""

from collections.abc import Container

from legato.ir import Node, Tensor, dims

_DEEPEST = 12  # builtins, that are looked through
_POSITIONS = ("ARG_MAX", "ARG_MIN", "RANGE", "SHAPE", "WHERE")  # the table's RANGE starts at 0
# The inputs that decide the sign of a builtin's result.
_DECIDING = {
    **dict.fromkeys(("ADD", "CONCATENATION", "DIV", "MINIMUM", "MUL", "PACK"), slice(None)),
    **dict.fromkeys(("FLOOR_MOD", "SELECT_V2"), slice(1, None)),
    **dict.fromkeys(("BROADCAST_TO", "CAST", "CUMSUM", "EXPAND_DIMS", "GATHER"), slice(1)),
    **dict.fromkeys(("RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "SUM"), slice(1)),
    **dict.fromkeys(("TILE", "TRANSPOSE"), slice(1)),
}


def is_natural(x: Tensor, counters: Container[Tensor], depth: int = _DEEPEST) -> bool:
    """Of indices. If a sum of such numbers overflows, LiteRT reports the index."""
    if x.value is not None:
        return bool((x.value >= 0).all())
    if x.content is not None:
        return all(dims.at_least(n, 0) for n in x.content.flat)
    if x in counters or x.dtype.kind in "bu":
        return True
    if (node := x.node) is None or x.is_float or not depth:
        return False
    name = node.op_type
    if name in _POSITIONS or (name == "TOPK_V2" and x is node.outputs[1]) or _is_wrapped(node):
        return True
    operands = node.inputs[_DECIDING.get(name, slice(None))]
    found = (is_natural(y, counters, depth - 1) for y in operands)
    return any(found) if name == "MAXIMUM" else name in _DECIDING and all(found)


def _is_wrapped(node: Node) -> bool:
    """Whether it is `where(i < 0, i + size, i)`, by which a formula has counted from the end."""
    if node.op_type != "SELECT_V2" or (test := node.inputs[0].node) is None:
        return False
    if test.op_type != "LESS" or test.inputs[0] is not node.inputs[2]:
        return False
    if (total := node.inputs[1].node) is None or total.op_type != "ADD":
        return False
    return test.inputs[1].value is not None and not test.inputs[1].value.any()
