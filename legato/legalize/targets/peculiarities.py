"""Conditions that concern one op, and that no word about an operand or an attribute can say."""

from collections.abc import Callable

from legato.ir import Node, dims, traits
from legato.lowerings.opsets.differences import has_short_mask

Conditions = dict[str, Callable[[Node], bool]]

_LONGEST_SIZE_FORMULA = 64  # tensors


def pads_itself(node: Node) -> bool:
    return node.attrs.get("auto_pad", "").startswith("SAME")


def _pads_beyond_kernel(node: Node) -> bool:
    pads, kernel = node.attrs.get("pads", ()), node.attrs["kernel_shape"]
    return any(pad >= taps for pad, taps in zip(pads, kernel * 2))


def _mixes_signs(node: Node) -> bool:
    x, w, y = (node.inputs[index].known_dtype for index in (0, 3, 7))
    return x != y or (x == "int8" and w != "int8")


def _has_uneven_ellipses(node: Node) -> bool:
    terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    operands = ((term, x) for term, x in zip(terms, node.inputs) if x.known_shape is not None)
    return len({x.rank - len(term) for term, x in operands if "..." in term}) > 1


def _is_contraction(einsum: Node) -> bool:
    """Whether it is a product of two operands, with no diagonal, lone sum or broadcast."""
    given, arrow, result = einsum.attrs["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        return False
    a, b = (dict(zip(term, _shape(einsum, index))) for index, term in enumerate(terms))
    shared = a.keys() & b.keys()
    is_aligned = all((a[letter] == 1) == (b[letter] == 1) for letter in shared)
    return is_aligned and bool(shared - set(result)) and a.keys() ^ b.keys() <= set(result)


def _spreads_mask(attention: Node) -> bool:
    queries, mask = attention.inputs[0], attention.input(3)
    if mask is None or mask.known_shape is None or not queries.known_shape:
        return False
    keys = (attention.inputs[1].known_shape or (1, 1))[-2]
    pairs = zip(mask.shape[-2:], (queries.shape[-2], keys))
    return mask.rank < 2 or any(given == 1 and wanted != 1 for given, wanted in pairs)


def _shares_angles(rotary: Node) -> bool:
    x, by_sample = rotary.inputs[0], rotary.inputs[1 if rotary.input(3) is None else 3]
    return (by_sample.known_shape or ())[:1] == (1,) and (x.known_shape or (1,))[0] != 1


def _shape(node: Node, index: int) -> dims.Shape:
    x = node.input(index)
    return () if x is None else x.known_shape or ()


def _differ_on(axis: int) -> Callable[[Node], bool]:
    """Whether the first two inputs may have other sizes there."""
    return lambda node: _shape(node, 0)[axis:][:1] != _shape(node, 1)[axis:][:1]


def _broadcasts_batch(node: Node) -> bool:
    a, b = (_shape(node, index)[:-2] for index in (0, 1))
    return bool(a and b) and a != b


def _is_depthwise(node: Node) -> bool:
    return node.attrs.get("group", 1) > 1 and _shape(node, 0)[1:2] == (node.attrs["group"],)


def _has_square_groups(node: Node) -> bool:
    """Whether each group has as many channels in as out, and more than one."""
    shape = _shape(node, 1)
    return len(shape) > 1 and shape[1] != 1 and shape[0] == shape[1] * node.attrs.get("group", 1)


def _has_gaps(node: Node) -> bool:
    kernel = node.attrs.get("kernel_shape") or _shape(node, 1)[2:]
    return any(dims.at_least(s - 1, k) for s, k in zip(node.attrs.get("strides", ()), kernel))


def _indexes_a_part(node: Node) -> bool:
    pairs = list(zip(_shape(node, 0), _shape(node, 1)))
    axis = node.attrs.get("axis", 0) % max(len(pairs), 1)
    return any(n != m for place, (n, m) in enumerate(pairs) if place != axis)


def _has_more_indices(node: Node) -> bool:
    return not all(map(dims.at_least, _shape(node, 0), _shape(node, 1)))


def _resizes_leading_axes(node: Node) -> bool:
    """Whether the first two axes may change."""
    scales = node.input(1 if node.opset < 11 else 2)
    if scales is not None and scales.value is not None and scales.size:
        axes = node.attrs.get("axes", range(int(scales.size)))
        rank = max(len(_shape(node, 0)), 1)
        return any(s != 1 and axis % rank < 2 for axis, s in zip(axes, scales.value))
    pairs = zip(_shape(node, 0)[:2], node.output.known_shape or ())
    return any(dims.is_static(pair) and pair[0] != pair[1] for pair in pairs)


def _shrinks(node: Node) -> bool:
    pairs = zip(_shape(node, 0), node.output.known_shape or ())
    return not all(dims.at_least(after, before) for before, after in pairs)


def _rounds_fractions(node: Node) -> bool:
    """Whether it picks the nearest element at a scale that is no whole number, where ties occur."""
    scales = node.input(1 if node.opset < 11 else 2)
    if node.attrs.get("mode", "nearest") != "nearest":
        return False
    if scales is not None and scales.value is not None and scales.size:
        return bool((scales.value % 1).any())
    pairs = zip(_shape(node, 0), node.output.known_shape or ())
    return any(n != m and (n == 0 or dims.exact_quotient(m, n) is None) for n, m in pairs)


def _pads_leading_axes(node: Node) -> bool:
    pads = node.input(1)
    if pads is None or (pads.value is None and pads.content is None):
        return True
    amounts = pads.dims()
    half = len(amounts) // 2
    return any(n != 0 for n in (*amounts[:half][:2], *amounts[half:][:2]))


def _divides_by_sizes(node: Node) -> bool:
    """Whether the divisor is a float that follows from shapes and constants, as a mean's does."""
    waiting, seen, has_size = [node.inputs[1]], set(), False
    while waiting:
        x = waiting.pop()
        if x.value is not None or x in seen:
            continue
        seen.add(x)
        if x.node is None or len(seen) > _LONGEST_SIZE_FORMULA:
            return False
        if x.node.op in traits.SIZE_READERS:
            has_size = True
        else:
            waiting += x.node.reads()
    return has_size and node.inputs[1].is_float


_WINDOW: Conditions = {
    "volumetric": lambda node: len(_shape(node, 0)) > 4,
    "same-padding": pads_itself,
    "stride-over-kernel": _has_gaps,
}
_CONV: Conditions = _WINDOW | {
    "depthwise": _is_depthwise,
    "equal-channels": _has_square_groups,
}
_FILTERS: Conditions = {
    "single-filter": lambda node: _shape(node, 1)[:1] == (1,),
    "symbolic-filters": lambda node: not dims.is_static(_shape(node, 1)[:1]),
}
_POOL: Conditions = _WINDOW | {
    "implied-strides": lambda node: "strides" not in node.attrs,
    "pads-reach-kernel": _pads_beyond_kernel,
}
_SOFTMAX: Conditions = {"implied-axis": lambda node: "axis" not in node.attrs}
_NORM: Conditions = {"implied-epsilon": lambda node: "epsilon" not in node.attrs}
_ELEMENTS: Conditions = {"partial-indices": _indexes_a_part, "more-indices": _has_more_indices}
_VARIADIC: Conditions = {"one-input": lambda node: len(node.inputs) == 1}
PECULIARITIES: dict[str, Conditions] = {
    **dict.fromkeys(("Concat", "Max", "Mean", "Min", "Sum"), _VARIADIC),
    "Attention": {
        "short-mask": has_short_mask,
        "spread-mask": _spreads_mask,
        "grouped-heads": _differ_on(1),
        "rectangular": _differ_on(-2),
    },
    "AveragePool": _POOL,
    "BatchNormalization": _NORM,
    "Conv": _CONV | _FILTERS,
    "ConvInteger": _CONV,
    "ConvTranspose": _CONV,
    "Div": {"by-sizes": _divides_by_sizes},
    "Einsum": {
        "ellipsis": lambda node: "..." in node.attrs["equation"],
        "uneven-ellipses": _has_uneven_ellipses,
        "no-contraction": lambda node: not _is_contraction(node),
    },
    "GatherElements": _ELEMENTS,
    "GroupNormalization": _NORM,
    "InstanceNormalization": _NORM,
    "LayerNormalization": _NORM,
    "LogSoftmax": _SOFTMAX,
    "LpPool": _POOL,
    "LRN": {"even-size": lambda node: node.attrs["size"] % 2 == 0},
    "MatMul": {"broadcast-batch": _broadcasts_batch},
    "MaxPool": _POOL,
    "Pad": {"leading-axes": _pads_leading_axes},
    "QLinearConv": _CONV | {"mixed-signs": _mixes_signs},
    "QLinearMatMul": {"mixed-signs": _mixes_signs},
    "Resize": {
        "leading-axes": _resizes_leading_axes,
        "shrinks": _shrinks,
        "fractional-nearest": _rounds_fractions,
    },
    "RMSNormalization": _NORM,
    "RotaryEmbedding": {"shared-angles": _shares_angles},
    "ScatterElements": _ELEMENTS,
    "Slice": {"several-axes": lambda node: _shape(node, 1) != (1,)},
    "Softmax": _SOFTMAX,
}
