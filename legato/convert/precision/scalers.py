"""Nodes whose constants show that what they read is too large, or too fine, for half precision.

A model that standardizes its features holds their means and deviations, whichever way it spells
that. `legalize/narrowing.py` finds what no narrower type can hold; this adds what leaves no room.
"""

from collections.abc import Iterator

import numpy as np

from legato.ir import Node, Tensor, dtypes, traits, users

_HALF = np.finfo(dtypes.FLOAT16)
ROOMY = float(_HALF.max) / 4  # data goes a few times beyond its mean or its deviation
_FAR = 16  # a mean of so many deviations leaves a half only 7 bits for what varies
_VANISHING = 64 * float(_HALF.smallest_subnormal)  # below it, rounding is off by about 1%
_SINGULAR = frozenset({"Log", "Pow", "Reciprocal", "Sqrt"})  # at 0, as is a divisor


def scalers(nodes: list[Node], deep: set[Tensor]) -> Iterator[Node]:
    """`deep` holds the tensors that come after a learned layer."""
    readers = users(nodes)
    for node in nodes:
        data = [x for x in node.inputs if x is not None and x.is_float and x.value is None]
        if len(data) != 1:
            continue
        mean, deviation = _statistics(node)
        is_large = max(np.max(mean, initial=0), np.max(deviation, initial=0)) > ROOMY
        if node.op in ("Add", "Sub"):  # with its deviation right behind it, `narrowing` can judge
            is_divided = any(_divides(reader) for reader in readers[node.output])
            is_fine = not is_divided and _is_measured(mean)
        else:
            is_fine = bool(np.any(mean > _FAR * deviation))
        if (data[0] not in deep and (is_large or is_fine)) or _shifts_far(node, data[0], deep):
            yield node


def _divides(node: Node) -> bool:
    return node.op in ("Div", "Mul") and any(x.value is not None for x in node.inputs)


def _is_measured(offsets: np.ndarray) -> bool:
    """Whether one is far from 0 and has more digits than a half, as the data near it may have."""
    far = offsets[(offsets > _FAR) & (offsets <= ROOMY)]
    return bool((far.astype(dtypes.FLOAT16) != far).any())


def _sizes(x: Tensor | None) -> np.ndarray:
    """Of a constant's elements, with 0 for what is not finite or not known."""
    if x is None or x.value is None or not x.is_float:
        return np.zeros(())
    return np.nan_to_num(np.abs(x.value.astype(float)), posinf=0)


def _inverse(sizes: np.ndarray) -> np.ndarray:
    return 1 / np.where(sizes > 0, sizes, np.inf)


def _statistics(node: Node) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of its data, if the node standardizes it."""
    a, b, none = node.input(0), node.input(1), np.zeros(())
    match node.op:
        case "Add" | "Sub":
            return np.maximum(_sizes(a), _sizes(b)), none
        case "Div":
            return none, _sizes(b)
        case "Mul":
            return none, _inverse(np.maximum(_sizes(a), _sizes(b)))
        case "Gemm" | "MatMul" if (weights := _sizes(b)).ndim == 2:
            return none, _inverse(weights.max(0 if node.attrs.get("transB") else 1, initial=0))
        case "BatchNormalization":
            variance = _sizes(node.input(4)) + node.attrs.get("epsilon", 1e-5)
            return _sizes(node.input(3)), np.sqrt(variance)
        case "ai.onnx.ml::Scaler":
            offset, scale = (np.abs(node.attrs.get(name, 0.0)) for name in ("offset", "scale"))
            return offset, _inverse(scale)
    return none, none


def _shifts_far(node: Node, x: Tensor, deep: set[Tensor]) -> bool:
    """As `x * scale + shift` does, where a scaler was folded, or is undone for the result."""
    if node.op == "Gemm":
        return x not in deep and _sizes(node.input(2)).max(initial=0) > _FAR
    if node.op not in ("Add", "Sub") or x.node is None:
        return False
    is_scaled = x.node.op in ("Div", "Mul") and any(y.value is not None for y in x.node.inputs)
    is_first_layer = x.node.op in traits.MATRIX_PRODUCTS and deep.isdisjoint(x.node.inputs)
    shifts = _statistics(node)[0]
    is_mask = shifts.size > 1 and shifts.min() == 0 and len(np.unique(shifts)) == 2
    return (is_scaled or is_first_layer) and not is_mask and shifts.max(initial=0) > _FAR


def keeping_zero_away(nodes: list[Node]) -> Iterator[Node]:
    """Those with a variance, a divisor or an epsilon, perhaps one of many, that would vanish."""
    readers = users(nodes)
    for node in nodes:
        if node.op == "BatchNormalization":
            sizes = [_statistics(node)[1] ** 2] if node.inputs[4].value is not None else []
        elif node.op in ("Add", "Clip", "Max"):
            y = node.output
            is_guard = any(y in _singular_inputs(reader) for reader in readers[y])
            sizes = list(map(_sizes, node.inputs)) if is_guard else []
        else:
            sizes = list(map(_sizes, _singular_inputs(node)))
        if any(((size > 0) & (size < _VANISHING)).any() for size in sizes):
            yield node


def _singular_inputs(node: Node) -> tuple[Tensor, ...]:
    return node.inputs[1:] if node.op == "Div" else node.inputs[:1] * (node.op in _SINGULAR)
