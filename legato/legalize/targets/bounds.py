"""The least and the greatest value of integers, as far as the nodes that make them tell."""

from legato.ir import Tensor, dtypes, traits

_DEEPEST = 8  # nodes
# Each element of their result is one of their first input.
SELECTING = (traits.MOVES - {"Concat", "Pad"}) | {"MaxPool"}


def fits(x: Tensor, dtype: dtypes.DType) -> bool:
    """Whether a dtype holds every value that these integers may have."""
    low, high = _bounds(x, _DEEPEST)
    return int(dtypes.lowest(dtype)) <= low and high <= int(dtypes.highest(dtype))


def _bounds(x: Tensor, depth: int) -> tuple[int, int]:
    if x.value is not None and x.value.size:
        return int(x.value.min()), int(x.value.max())
    whole = int(dtypes.lowest(x.dtype)), int(dtypes.highest(x.dtype))
    found = _of_result(x, depth - 1) if depth else None
    return found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole


def _of_result(y: Tensor, depth: int) -> tuple[int, int] | None:
    node = y.node
    if node is None or y is not node.outputs[0]:
        return None
    if node.op in SELECTING | traits.EXTREMA | traits.CASTS:
        x = node.inputs[0]
        return _bounds(x, depth) if x.known_dtype in dtypes.INTEGERS | {dtypes.BOOL} else None
    if node.op not in ("Add", "Clip", "Concat", "Max", "Min", "Mod", "Where"):
        return None
    operands = node.inputs[node.op == "Where" :]
    if any(x is None or x.known_dtype is None for x in operands):
        return None
    lows, highs = zip(*(_bounds(x, depth) for x in operands))
    match node.op:
        case "Add":
            return sum(lows), sum(highs)
        case "Max":
            return max(lows), max(highs)
        case "Min":
            return min(lows), min(highs)
        case "Clip":
            return (min(lows[1:]), max(highs[1:])) if len(operands) == 3 else None
        case "Mod":
            return (0, highs[1] - 1) if lows[1] > 0 and not node.attrs.get("fmod") else None
    return min(lows), max(highs)
