"""Conditions that concern one op, and that no word about an operand or an attribute can say."""

from collections.abc import Callable

import numpy as np

from legato.ir import Node, Tensor, dims, dtypes
from legato.ir.control import Subgraph, reads
from legato.legalize.targets.bounds import fits
from legato.legalize.targets.layouts import PACKING, resembles_packing, resembles_unpacking
from legato.legalize.targets.lookalikes import LOOKALIKES
from legato.legalize.targets.operands import (
    casts_truncated,
    decodes_vastly,
    divides_by_sizes,
    follows_channel_scale,
    follows_extreme,
    has_convolution_second,
    has_vast_scale,
    is_beyond_a_table,
    is_dequantized,
    is_input,
    is_led_by_weight,
    is_repeated,
    known_values,
    may_merge_states,
    operand_shape,
    resembles_bias,
    restores_shape,
    spreads_residual,
    strides_after,
    strides_after_reshape,
)
from legato.lowerings.opsets.differences import has_short_mask
from legato.lowerings.rules.images.resize import REPEATING

Conditions = dict[str, Callable[[Node], bool]]

_MOST_PICKS = 3839  # of TensorRT's TopK
_LONGEST_AXIS = 16384  # of Core ML's convolutions
_NIBBLES = ("float4_e2m1fn", "int4", "uint4")
_ENDLESS = 2**31 - 1  # steps: an exporter's count for a loop that only its condition ends


def pads_itself(node: Node) -> bool:
    return node.attrs.get("auto_pad", "").startswith("SAME")


def may_wrap(x: Tensor, to: int) -> bool:
    """Whether a cast of integers to 8 or 16 bits may drop some of theirs."""
    dtype = dtypes.from_onnx(to)
    is_narrow = dtype in dtypes.INTEGERS and dtype.itemsize <= 2
    return is_narrow and x.known_dtype in dtypes.INTEGERS and not fits(x, dtype)


def _has_column_bias(gemm: Node) -> bool:
    shape = operand_shape(gemm, 2)
    return len(shape) == 2 and shape[0] != 1 and shape[1] == 1


def _infers_heads(reshape: Node) -> bool:
    """Whether it splits a projection into heads, and leaves their number as -1."""
    is_projection = any(map(reshape.inputs[0].made_by, ("Add", "MatMul")))
    shape = known_values(reshape, 1)
    return (
        is_projection and shape.size == 4 and shape[2] == -1 and len(operand_shape(reshape, 0)) == 3
    )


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
    a, b = (dict(zip(term, operand_shape(einsum, index))) for index, term in enumerate(terms))
    shared = a.keys() & b.keys()
    is_aligned = all((a[letter] == 1) == (b[letter] == 1) for letter in shared)
    return is_aligned and bool(shared - set(result)) and a.keys() ^ b.keys() <= set(result)


def _may_have_crossed_bounds(clip: Node) -> bool:
    low, high = clip.input(1), clip.input(2)
    if low is None or high is None:
        return False
    return low.value is None or high.value is None or bool((low.value > high.value).any())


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


def _differ_on(axis: int) -> Callable[[Node], bool]:
    """Whether the first two inputs may have other sizes there."""
    return lambda node: operand_shape(node, 0)[axis:][:1] != operand_shape(node, 1)[axis:][:1]


def _broadcasts_batch(node: Node) -> bool:
    a, b = (operand_shape(node, index)[:-2] for index in (0, 1))
    return bool(a and b) and a != b


def _is_depthwise(node: Node) -> bool:
    return node.attrs.get("group", 1) > 1 and operand_shape(node, 0)[1:2] == (node.attrs["group"],)


def _has_square_groups(node: Node) -> bool:
    """Whether each group has as many channels in as out, and more than one."""
    shape = operand_shape(node, 1)
    return len(shape) > 1 and shape[1] != 1 and shape[0] == shape[1] * node.attrs.get("group", 1)


def _has_gaps(node: Node) -> bool:
    kernel = node.attrs.get("kernel_shape") or operand_shape(node, 1)[2:]
    return any(dims.at_least(s - 1, k) for s, k in zip(node.attrs.get("strides", ()), kernel))


def _has_bare_rim(node: Node) -> bool:
    """Whether `output_padding` adds places that no tap reaches."""
    extra = node.attrs.get("output_padding", ())
    ends = node.attrs.get("pads", ())[len(extra) :] or [0] * len(extra)
    return any(more > less for more, less in zip(extra, ends))


def _indexes_a_part(node: Node) -> bool:
    pairs = list(zip(operand_shape(node, 0), operand_shape(node, 1)))
    axis = node.attrs.get("axis", 0) % max(len(pairs), 1)
    return any(n != m for place, (n, m) in enumerate(pairs) if place != axis)


def _has_more_indices(node: Node) -> bool:
    return not all(map(dims.at_least, operand_shape(node, 0), operand_shape(node, 1)))


def _resizes_leading_axes(node: Node) -> bool:
    """Whether the first two axes may change."""
    scales = node.input(1 if node.opset < 11 else 2)
    if scales is not None and scales.value is not None and scales.size:
        axes = node.attrs.get("axes", range(int(scales.size)))
        rank = max(len(operand_shape(node, 0)), 1)
        return any(s != 1 and axis % rank < 2 for axis, s in zip(axes, scales.value))
    pairs = zip(operand_shape(node, 0)[:2], node.output.known_shape or ())
    return any(dims.is_static(pair) and pair[0] != pair[1] for pair in pairs)


def _shrinks(node: Node) -> bool:
    pairs = zip(operand_shape(node, 0), node.output.known_shape or ())
    return not all(dims.at_least(after, before) for before, after in pairs)


def _rounds_fractions(node: Node) -> bool:
    """Whether it picks the nearest element at a scale that is no whole number, where ties occur."""
    scales = node.input(1 if node.opset < 11 else 2)
    if node.attrs.get("mode", "nearest") != "nearest":
        return False
    if scales is not None and scales.value is not None and scales.size:
        return bool((scales.value % 1).any())
    pairs = zip(operand_shape(node, 0), node.output.known_shape or ())
    return any(n != m and (n == 0 or dims.exact_quotient(m, n) is None) for n, m in pairs)


def _rounds_size(node: Node) -> bool:
    """Whether a size times its scale may be rounded, so that the sizes have another ratio."""
    scales = node.input(1 if node.opset < 11 else 2)
    if scales is None or scales.size == 0:
        return node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if scales.value is None or not (shape := operand_shape(node, 0)):
        return True
    sizes = (shape[axis] for axis in node.attrs.get("axes", range(len(shape))))
    return any((s * n if isinstance(n, int) else s) % 1 for s, n in zip(scales.value, sizes))


def _picks_without_repeating(node: Node) -> bool:
    """Whether it is a nearest Resize other than the usual one, which repeats each pixel."""
    transformation = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    settings = transformation, node.attrs.get("nearest_mode", "round_prefer_floor")
    is_nearest = node.attrs.get("mode", "nearest") == "nearest"
    return is_nearest and (settings not in REPEATING or _rounds_fractions(node))


def _pads_leading_axes(node: Node) -> bool:
    pads = node.input(1)
    if pads is None or not pads.is_known:
        return True
    amounts = pads.dims()
    half = len(amounts) // 2
    return any(n != 0 for n in (*amounts[:half][:2], *amounts[half:][:2]))


def _may_pad_far_corner(pad: Node) -> bool:
    """Whether the last axis grows only at its end, and another axis grows too."""
    pads = pad.input(1)
    if pads is None or pads.value is None or not pads.size:
        return True
    front, back = np.split(pads.value, 2)
    return bool(front[-1] <= 0 < back[-1] and (np.maximum(front, back)[:-1] > 0).any())


def _crops_an_axis_away(pad: Node) -> bool:
    cuts, shape = np.maximum(-known_values(pad, 1), 0), operand_shape(pad, 0)
    if cuts.size != 2 * len(shape):
        return False
    totals = cuts.reshape(2, -1).sum(0)
    return any(isinstance(n, int) and 0 < n <= cut for n, cut in zip(shape, totals))


def _may_wrap_twice(pad: Node) -> bool:
    pads, shape = pad.input(1), operand_shape(pad, 0)
    if pad.attrs.get("mode") != "wrap":
        return False
    if pads is None or pads.value is None or pads.size != 2 * len(shape):
        return True
    return not all(map(dims.at_least, shape * 2, pads.ints()))


def _has_round_threshold(node: Node) -> bool:
    """Whether the overlap of boxes with whole coordinates may well equal it."""
    threshold = node.input(3)
    if threshold is None or threshold.value is None:
        return True
    return bool(threshold.value == np.float32(round(threshold.value.item(), 4)))


def _reverses_a_part(node: Node) -> bool:
    steps = node.input(4)
    may_reverse = steps is not None and (steps.value is None or bool((steps.value < 0).any()))
    return may_reverse and node.output.known_shape != node.inputs[0].known_shape


def _may_have_one_class(softmax: Node) -> bool:
    shape = operand_shape(softmax, 0)
    return not (shape and dims.at_least(shape[softmax.attrs.get("axis", -1) % len(shape)], 2))


def _has_long_axis(node: Node) -> bool:
    return any(
        dims.at_least(n, _LONGEST_AXIS + 1)
        for n in (*operand_shape(node, 0), *operand_shape(node, 1))
    )


def _has_short_block(node: Node) -> bool:
    shape, block = operand_shape(node, 0), node.attrs.get("block_size", 0)
    size = shape[node.attrs.get("axis", 1) % len(shape)] if shape and block else None
    return isinstance(size, int) and size % block != 0


def _leaves_half_a_byte(node: Node) -> bool:
    """Whether it has an odd number of 4-bit codes."""
    codes = node.output if node.op == "QuantizeLinear" else node.inputs[0]
    size = dims.product(operand_shape(node, 0))
    return str(codes.known_dtype) in _NIBBLES and isinstance(size, int) and size % 2 == 1


def _blocks(n_bits: Node) -> float:
    """How many there are in a row of MatMulNBits' weight."""
    return n_bits.attrs.get("K", 0) / (n_bits.attrs.get("block_size") or 1)


def _has_uneven_slopes(prelu: Node) -> bool:
    """Whether the slope is other than one number for each channel of an image."""
    channels, slope = operand_shape(prelu, 0)[1:2], operand_shape(prelu, 1)
    return slope != (*channels, 1, 1) and (dims.product(slope) != 1 or channels == (1,))


def _holds_an_if(node: Node) -> bool:
    """Its branches are graphs only once it has been emitted."""
    pending = (body.graph for body in node.attrs.values() if isinstance(body, Subgraph))
    return any(inner.op == "If" for body in (*node.subgraphs(), *pending) for inner in body.nodes)


def _stacks_without_count(loop: Node) -> bool:
    """Whether it has scan outputs, and only its condition can end it."""
    is_endless = loop.input(0) is None or bool((known_values(loop, 0) >= _ENDLESS).any())
    return is_endless and len(loop.outputs) > len(loop.inputs[2:])


_WINDOW: Conditions = {
    "volumetric": lambda node: len(operand_shape(node, 0)) > 4,
    "same-padding": pads_itself,
    "stride-over-kernel": _has_gaps,
    # The formula for SAME may then give less than 0.
    "negative-padding": lambda node: pads_itself(node) and _has_gaps(node),
}
_CONV: Conditions = _WINDOW | {
    "depthwise": _is_depthwise,
    "equal-channels": _has_square_groups,
    "long-axis": _has_long_axis,
}
_FILTERS: Conditions = {
    "single-filter": lambda node: operand_shape(node, 1)[:1] == (1,),
    "symbolic-filters": lambda node: not dims.is_static(operand_shape(node, 1)[:1]),
}
_POOL: Conditions = _WINDOW | {
    "implied-strides": lambda node: "strides" not in node.attrs,
    "pads-reach-kernel": _pads_beyond_kernel,
}
_PRODUCT: Conditions = {"repeated-operand": lambda node: any(map(is_repeated, node.inputs[:2]))}
_DEQUANTIZED: Conditions = {"dequantized": lambda node: is_dequantized(node.inputs[0])}
_SOFTMAX: Conditions = {
    "implied-axis": lambda node: "axis" not in node.attrs,
    "one-class": _may_have_one_class,
}
_NORM: Conditions = {"implied-epsilon": lambda node: "epsilon" not in node.attrs}
_ELEMENTS: Conditions = {"partial-indices": _indexes_a_part, "more-indices": _has_more_indices}
_BY_CHANNEL: Conditions = {"weight-led": is_led_by_weight}
_STRIDING: Conditions = {
    "strides-normalized": strides_after("ReduceMean", "RMSNormalization", "Softmax")
}
_REVERSED: Conditions = {"convolution-second": has_convolution_second}
_RESTORING: Conditions = {"around-product": restores_shape}
_NAMED: Conditions = {"other-name": lambda node: not (node.name or "").endswith(node.op)}
_VARIADIC: Conditions = {"one-input": lambda node: len(node.inputs) == 1}
_LINEAR: Conditions = {
    "nonpositive-scale": lambda node: bool((known_values(node, 1) <= 0).any()),
    "vast-scale": has_vast_scale,
    "half-byte": _leaves_half_a_byte,
    "short-block": _has_short_block,
}
PECULIARITIES: dict[str, Conditions] = {
    **dict.fromkeys(("Max", "Mean", "Min"), _VARIADIC),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GridSample"), _BY_CHANNEL),
    "Add": {"false-bias": resembles_bias, "spread-residual": spreads_residual},
    "Attention": {
        "short-mask": has_short_mask,
        "spread-mask": _spreads_mask,
        "grouped-heads": _differ_on(1),
        "rectangular": _differ_on(-2),
    },
    "AveragePool": _POOL | _DEQUANTIZED,
    "BatchNormalization": _NORM | _BY_CHANNEL,
    "Cast": {
        "of-input": lambda node: is_input(node.inputs[0]),
        "of-truncated": casts_truncated,
        "wraps": lambda node: may_wrap(node.inputs[0], node.attrs["to"]),
    },
    "Concat": _VARIADIC | {"of-input": lambda node: any(map(is_input, node.inputs))},
    "Conv": _CONV | _FILTERS | _PRODUCT | _DEQUANTIZED | _STRIDING,
    "ConvInteger": _CONV,
    "ConvTranspose": _CONV | {"bare-rim": _has_bare_rim},
    "DequantizeLinear": _LINEAR,
    "Div": _REVERSED | {"by-sizes": divides_by_sizes},
    "Clip": {"crossed-bounds": _may_have_crossed_bounds},
    "Einsum": _PRODUCT
    | {
        "capitals": lambda node: any(map(str.isupper, node.attrs["equation"])),
        "ellipsis": lambda node: "..." in node.attrs["equation"],
        "uneven-ellipses": _has_uneven_ellipses,
        "no-contraction": lambda node: not _is_contraction(node),
    },
    "GatherElements": _ELEMENTS,
    "Gemm": _PRODUCT | _DEQUANTIZED | {"column-bias": _has_column_bias},
    "GroupNormalization": _NORM,
    "If": {
        "nested": _holds_an_if,
        "reads-symbolic": lambda node: not all(x.is_static for x in reads(node)),
    },
    "InstanceNormalization": _NORM | _BY_CHANNEL,
    "LayerNormalization": _NORM,
    "LogSoftmax": _SOFTMAX,
    "Loop": {"uncounted-scan": _stacks_without_count},
    "LpPool": _POOL,
    "LRN": {"even-size": lambda node: node.attrs["size"] % 2 == 0},
    "LSTM": {"equal-states": may_merge_states},
    "MatMul": _PRODUCT | {"broadcast-batch": _broadcasts_batch},
    "MaxPool": _POOL,
    "Mul": {"vast-scale": decodes_vastly},
    "NonMaxSuppression": {"round-threshold": _has_round_threshold},
    "Pad": _DEQUANTIZED
    | {
        "crops-all": _crops_an_axis_away,
        "far-corner": _may_pad_far_corner,
        "leading-axes": _pads_leading_axes,
        "of-input": lambda node: is_input(node.inputs[0]),
        "wraps-twice": _may_wrap_twice,
    },
    "Pow": {"no-square": lambda node: set(known_values(node, 1).flat) != {2}},
    "PRelu": _BY_CHANNEL | {"uneven-slopes": _has_uneven_slopes},
    "QLinearConv": _CONV | {"mixed-signs": _mixes_signs},
    "QLinearMatMul": {"mixed-signs": _mixes_signs},
    "QuantizeLinear": _LINEAR
    | {
        "after-channel-scale": follows_channel_scale,
        "beyond-a-table": is_beyond_a_table,
        "after-extreme": follows_extreme,
    },
    "RandomNormalLike": _NAMED,
    "RandomUniformLike": _NAMED,
    "ReduceMean": _DEQUANTIZED | _BY_CHANNEL,
    "ReduceSum": _DEQUANTIZED,
    "Reshape": _RESTORING
    | {"inferred-heads": _infers_heads, "zero-in-shape": lambda node: 0 in known_values(node, 1)},
    "Resize": {
        "leading-axes": _resizes_leading_axes,
        "shrinks": _shrinks,
        "fractional-nearest": _rounds_fractions,
        "no-repetition": _picks_without_repeating,
        "rounded-size": _rounds_size,
    },
    "RMSNormalization": _NORM,
    "RotaryEmbedding": {"shared-angles": _shares_angles},
    "Scan": {"stateless": lambda node: len(node.inputs) == node.attrs["num_scan_inputs"]},
    "ScatterElements": _ELEMENTS,
    "Slice": _STRIDING
    | {
        "reverses-part": _reverses_a_part,
        "several-axes": lambda node: operand_shape(node, 1) != (1,),
        "strides-reshaped": strides_after_reshape,
    },
    "Softmax": _SOFTMAX,
    "STFT": {"complex": lambda node: operand_shape(node, 0)[2:] not in ((), (1,))},
    "Sub": _REVERSED,
    "Sum": _VARIADIC | {"false-bias": resembles_bias},
    "TopK": {"many-picks": lambda node: bool((known_values(node, 1) > _MOST_PICKS).any())},
    "Transpose": {"near-layout": resembles_unpacking},
    "Unsqueeze": _RESTORING,
    "com.microsoft::MatMulNBits": {
        "short-block": lambda node: _blocks(node) % 1 != 0,
        "half-byte": lambda node: node.input(3) is not None and _blocks(node) % 2 == 1,
    },
}
PECULIARITIES |= {op: PECULIARITIES.get(op, {}) | near for op, near in LOOKALIKES.items()}
PECULIARITIES |= {
    op: PECULIARITIES.get(op, {}) | {"near-layout": resembles_packing} for op in PACKING
}
