"""Conditions that concern one op, and that no word about an operand or an attribute can say."""

from collections.abc import Callable

import numpy as np

from legato.ir import Node, Tensor, dims, dtypes, traits
from legato.ir.control import Subgraph, reads
from legato.legalize.targets.bounds import fits
from legato.legalize.targets.layouts import PACKING, resembles_packing, resembles_unpacking
from legato.legalize.targets.lookalikes import LOOKALIKES
from legato.lowerings.opsets.differences import has_short_mask
from legato.lowerings.rules.images.resize import REPEATING

Conditions = dict[str, Callable[[Node], bool]]

_DEEPEST_DERIVATION = 12

_LONGEST_SIZE_FORMULA = 64  # tensors
_LONGEST_PULL = 6  # nodes, over which a stride is followed
_MOST_PICKS = 3839  # of TensorRT's TopK
_LONGEST_AXIS = 16384  # of Core ML's convolutions
_VAST = 100  # a scale, as a mask gets, at which a zero that is computed from the range is off
_NIBBLES = ("float4_e2m1fn", "int4", "uint4")
_MAY_BE_IDLE = traits.CASTS | {"Add", "Div", "Dropout", "Identity", "Mul", "Sub"}
_REPEATING = frozenset({"Expand", "Tile"})
_FOLDED_INTO_PRODUCTS = _MAY_BE_IDLE | traits.RESHAPES | {"BatchNormalization", "Clip", "Relu"}
_ENDLESS = 2**31 - 1  # steps: an exporter's count for a loop that only its condition ends


def pads_itself(node: Node) -> bool:
    return node.attrs.get("auto_pad", "").startswith("SAME")


def is_derived(x: Tensor, depth: int = _DEEPEST_DERIVATION) -> bool:
    """Whether its value follows from the weights alone."""
    node = x.node
    if x.value is not None or node is None or not depth:
        return x.value is not None
    if node.op in traits.RANDOM or node.subgraphs():
        return False
    return all(is_derived(source, depth - 1) for source in node.reads())


def is_repeated(x: Tensor) -> bool:
    """Whether it is an Expand or a Tile, or a view, a Concat or a function of one."""
    while x.node is not None and not x.is_stored:
        if x.node.op in _REPEATING:
            return True
        if x.node.op == "Concat":
            return any(map(is_repeated, set(x.node.inputs)))
        is_function = x.node.op in traits.ELEMENTWISE and len(x.node.inputs) == 1
        if not (is_function or x.node.op in traits.VIEWS):
            break
        x = x.node.inputs[0]
    return False


def _follows_channel_scale(node: Node) -> bool:
    """Whether its operand is a product with several stored numbers, which may be quantized."""
    product = node.inputs[0].made_by("Mul")
    return any(is_derived(x) and x.size != 1 for x in (product.inputs if product else ()))


def _follows_extreme(quantize: Node) -> bool:
    """An engine that fuses the two may hold the running maximum in bytes."""
    x = quantize.inputs[0].behind(traits.VIEWS | {"Flatten"})
    return any(map(x.made_by, ("GlobalMaxPool", "ReduceMax", "ReduceMin")))


def _is_beyond_a_table(quantize: Node) -> bool:
    """Whether unary nodes lead to it from a DequantizeLinear, and one of them is not elementwise.

    An engine may evaluate them all once, on the 256 levels.
    """
    ops, node = set(), quantize.inputs[0].node
    while node is not None and (len(node.inputs) == 1 or node.op in _REPEATING):
        ops.add(node.op)
        node = node.inputs[0].node
    is_decoded = node is not None and node.op == "DequantizeLinear"
    return is_decoded and bool(ops & (traits.SOFTMAXES | _REPEATING))


def is_dequantized(x: Tensor) -> bool:
    """Unlike `from`, it looks behind views, after which a pair may be put again."""
    return x.behind(traits.VIEWS).made_by("DequantizeLinear") is not None


def _has_vast_scale(node: Node) -> bool:
    return bool((_known_values(node, 1) > _VAST).any())


def _decodes_vastly(mul: Node) -> bool:
    """Whether it is the last node of the formula of a DequantizeLinear with a vast scale."""
    difference = mul.inputs[0].made_by("Sub")
    cast = difference.inputs[0].made_by("Cast") if difference else None
    return cast is not None and cast.inputs[0].dtype.kind in "iu" and _has_vast_scale(mul)


def _spreads_residual(add: Node) -> bool:
    """Whether one of its computed terms is a convolution, and one is broadcast."""
    sources = (x.behind({"BatchNormalization", "Identity"}) for x in add.inputs)
    if not any(x.made_by("Conv") for x in sources) or any(x.is_stored for x in add.inputs):
        return False
    a, b = ([n == 1 for n in _shape(add, index)] for index in (0, 1))
    return a != b


def _is_input(x: Tensor) -> bool:
    """Of the model, once an engine has dropped idle nodes."""
    while x.node is not None and x.node.op in _MAY_BE_IDLE:
        x = next((y for y in x.node.inputs if y is not None and y.value is None), x.node.inputs[0])
    return x.node is None and x.value is None and x.name is not None  # unlike a body's


def _casts_truncated(cast: Node) -> bool:
    """Whether its operand is a cast of floats to integers, which an engine may skip."""
    x, before = cast.inputs[0], cast.inputs[0].made_by("Cast")
    return before is not None and before.inputs[0].is_float and x.known_dtype in dtypes.INTEGERS


def may_wrap(x: Tensor, to: int) -> bool:
    """Whether a cast of integers to 8 or 16 bits may drop some of theirs."""
    dtype = dtypes.from_onnx(to)
    is_narrow = dtype in dtypes.INTEGERS and dtype.itemsize <= 2
    return is_narrow and x.known_dtype in dtypes.INTEGERS and not fits(x, dtype)


def _product_behind(x: Tensor) -> tuple[Node | None, set[str]]:
    """The product into which an engine may fold all up to this tensor, and the ops between."""
    passed = set()
    while x.node is not None and x.node.op in _FOLDED_INTO_PRODUCTS:
        passed.add(x.node.op)
        computed = [y for y in x.node.reads() if y.is_float and not is_derived(y)]
        if len(computed) != 1:
            break
        (x,) = computed
    is_product = x.node is not None and x.node.op in traits.PRODUCTS and x.known_shape
    return x.node if is_product else None, passed


def _resembles_bias(add: Node) -> bool:
    """Whether it adds one stored number for each channel of a product, and yet is not its bias.

    It is none if the numbers lie along another axis, add axes, or come after an activation.
    """
    term, x = max(add.inputs, key=is_derived), min(add.inputs, key=is_derived)
    if not is_derived(term) or is_derived(x) or not term.is_static or not x.known_shape:
        return False
    product, passed = _product_behind(x)
    if product is None:
        return False
    is_conv, shape = product.op in traits.CONVOLUTIONS, product.output.shape
    channels, axis = (shape[1], 1 - x.rank) if is_conv else (shape[-1], -1)
    if term.size != channels and (isinstance(channels, int) or term.size == 1):
        return False
    if passed & {"Clip", "Relu"} or (is_conv and "Reshape" in passed):
        return True
    return term.rank > x.rank or ((1,) * x.rank + term.shape)[axis] != term.size


def _has_convolution_second(node: Node) -> bool:
    """Whether its first operand has the shape of that convolution's bias."""
    if sum(n != 1 for n in _shape(node, 0)) > 1:
        return False
    product, passed = _product_behind(node.inputs[1])
    return product is not None and product.op == "Conv" and not passed & {"Clip", "Relu"}


def _is_led_by_weight(node: Node) -> bool:
    """Whether its operand is a weight, or elementwise in a first operand that is one.

    An engine may take the layout from that weight, and the data in the layout of a Conv.
    """
    x = node.inputs[0]
    while not is_derived(x) and x.node and x.node.op in traits.ELEMENTWISE | traits.RESHAPES:
        x = x.node.inputs[0]
    return is_derived(x) and len(x.known_shape or ()) > 2


def _has_column_bias(gemm: Node) -> bool:
    shape = _shape(gemm, 2)
    return len(shape) == 2 and shape[0] != 1 and shape[1] == 1


def _restores_shape(node: Node) -> bool:
    """Whether it gives a product the shape that its operand had before a reshape."""
    product = node.inputs[0].made_by("MatMul")
    before = product.inputs[0].node if product else None
    if before is None or before.op not in traits.RESHAPES | {"Gather"}:
        return False
    shape = before.inputs[0].known_shape
    return shape is not None and shape == node.output.known_shape


def _infers_heads(reshape: Node) -> bool:
    """Whether it splits a projection into heads, and leaves their number as -1."""
    is_projection = any(map(reshape.inputs[0].made_by, ("Add", "MatMul")))
    shape = _known_values(reshape, 1)
    return is_projection and shape.size == 4 and shape[2] == -1 and len(_shape(reshape, 0)) == 3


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


def _has_bare_rim(node: Node) -> bool:
    """Whether `output_padding` adds places that no tap reaches."""
    extra = node.attrs.get("output_padding", ())
    ends = node.attrs.get("pads", ())[len(extra) :] or [0] * len(extra)
    return any(more > less for more, less in zip(extra, ends))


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


def _rounds_size(node: Node) -> bool:
    """Whether a size times its scale may be rounded, so that the sizes have another ratio."""
    scales = node.input(1 if node.opset < 11 else 2)
    if scales is None or scales.size == 0:
        return node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if scales.value is None or not (shape := _shape(node, 0)):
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
    if pads is None or (pads.value is None and pads.content is None):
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
    cuts, shape = np.maximum(-_known_values(pad, 1), 0), _shape(pad, 0)
    if cuts.size != 2 * len(shape):
        return False
    totals = cuts.reshape(2, -1).sum(0)
    return any(isinstance(n, int) and 0 < n <= cut for n, cut in zip(shape, totals))


def _may_wrap_twice(pad: Node) -> bool:
    pads, shape = pad.input(1), _shape(pad, 0)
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


def _follows_from_sizes(y: Tensor) -> bool:
    """Whether it is computed from shapes, and otherwise only from constants."""
    waiting, seen, has_size = [y], set(), False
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
    return has_size


def _divides_by_sizes(node: Node) -> bool:
    """As a mean does."""
    return node.inputs[1].is_float and _follows_from_sizes(node.inputs[1])


def _may_merge_states(lstm: Node) -> bool:
    """Whether its first states are one tensor, or may be equal constants and both are wanted."""
    states = [None if x is None else x.behind({"Identity"}) for x in map(lstm.input, (5, 6))]
    if all(x is None or is_derived(x) or _follows_from_sizes(x) for x in states):
        return any(y is not None for y in lstm.outputs[2:])
    return states[0] is states[1]


def _ops_before(x: Tensor, depth: int = _LONGEST_PULL) -> set[str]:
    """Those that an engine reaches when it moves a stride to the front."""
    node = x.node
    if node is None or not depth or is_derived(x):
        return set()
    if node.op in ("Conv", "Identity", "Slice", "Transpose"):
        return _ops_before(node.inputs[0], depth - 1)
    if node.op in traits.ELEMENTWISE | {"MatMul"}:
        return set().union(*(_ops_before(y, depth - 1) for y in node.reads()))
    return {node.op}


def _strides_after(*ops: str) -> Callable[[Node], bool]:
    """Of a Slice, or of a convolution that never reads some elements along an axis."""

    def holds(node: Node) -> bool:
        if node.op == "Slice":
            skips = bool((abs(_known_values(node, 4)) > 1).any())
        else:
            strides, kernel = node.attrs.get("strides", ()), _shape(node, 1)[2:]
            axes = zip(strides, kernel, node.attrs.get("dilations", [1] * len(strides)))
            skips = any(step > 1 and (taps == 1 or gap % step == 0) for step, taps, gap in axes)
        return skips and not _ops_before(node.inputs[0]).isdisjoint(ops)

    return holds


def _strides_after_reshape(node: Node) -> bool:
    """A reversal counts only if elements are merely moved or joined in between."""
    moves, reshapes = {"Identity", "Slice", "Transpose"}, traits.RESHAPES | {"Flatten"}
    x = node.inputs[0].behind(moves)
    joined = x.made_by("Concat")
    sources = (y.behind(moves).node for y in (joined.inputs if joined else [x]))
    if any(source is not None and source.op in reshapes for source in sources):
        return bool((_known_values(node, 4) != 1).any())
    return _strides_after(*reshapes)(node)


def _reverses_a_part(node: Node) -> bool:
    steps = node.input(4)
    may_reverse = steps is not None and (steps.value is None or bool((steps.value < 0).any()))
    return may_reverse and node.output.known_shape != node.inputs[0].known_shape


def _known_values(node: Node, index: int) -> np.ndarray:
    """Of an operand, or none."""
    x = node.input(index)
    return np.zeros(0) if x is None or x.value is None else x.value.astype(np.float64)


def _may_have_one_class(softmax: Node) -> bool:
    shape = _shape(softmax, 0)
    return not (shape and dims.at_least(shape[softmax.attrs.get("axis", -1) % len(shape)], 2))


def _has_long_axis(node: Node) -> bool:
    return any(dims.at_least(n, _LONGEST_AXIS + 1) for n in (*_shape(node, 0), *_shape(node, 1)))


def _has_short_block(node: Node) -> bool:
    shape, block = _shape(node, 0), node.attrs.get("block_size", 0)
    size = shape[node.attrs.get("axis", 1) % len(shape)] if shape and block else None
    return isinstance(size, int) and size % block != 0


def _leaves_half_a_byte(node: Node) -> bool:
    """Whether it has an odd number of 4-bit codes."""
    codes = node.output if node.op == "QuantizeLinear" else node.inputs[0]
    size = dims.product(_shape(node, 0))
    return str(codes.known_dtype) in _NIBBLES and isinstance(size, int) and size % 2 == 1


def _blocks(n_bits: Node) -> float:
    """How many there are in a row of MatMulNBits' weight."""
    return n_bits.attrs.get("K", 0) / (n_bits.attrs.get("block_size") or 1)


def _has_uneven_slopes(prelu: Node) -> bool:
    """Whether the slope is other than one number for each channel of an image."""
    channels, slope = _shape(prelu, 0)[1:2], _shape(prelu, 1)
    return slope != (*channels, 1, 1) and (dims.product(slope) != 1 or channels == (1,))


def _holds_an_if(node: Node) -> bool:
    """Its branches are graphs only once it has been emitted."""
    pending = (body.graph for body in node.attrs.values() if isinstance(body, Subgraph))
    return any(inner.op == "If" for body in (*node.subgraphs(), *pending) for inner in body.nodes)


def _stacks_without_count(loop: Node) -> bool:
    """Whether it has scan outputs, and only its condition can end it."""
    is_endless = loop.input(0) is None or bool((_known_values(loop, 0) >= _ENDLESS).any())
    return is_endless and len(loop.outputs) > len(loop.inputs[2:])


_WINDOW: Conditions = {
    "volumetric": lambda node: len(_shape(node, 0)) > 4,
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
    "single-filter": lambda node: _shape(node, 1)[:1] == (1,),
    "symbolic-filters": lambda node: not dims.is_static(_shape(node, 1)[:1]),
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
_BY_CHANNEL: Conditions = {"weight-led": _is_led_by_weight}
_STRIDING: Conditions = {
    "strides-normalized": _strides_after("ReduceMean", "RMSNormalization", "Softmax")
}
_REVERSED: Conditions = {"convolution-second": _has_convolution_second}
_RESTORING: Conditions = {"around-product": _restores_shape}
_NAMED: Conditions = {"other-name": lambda node: not (node.name or "").endswith(node.op)}
_VARIADIC: Conditions = {"one-input": lambda node: len(node.inputs) == 1}
_LINEAR: Conditions = {
    "nonpositive-scale": lambda node: bool((_known_values(node, 1) <= 0).any()),
    "vast-scale": _has_vast_scale,
    "half-byte": _leaves_half_a_byte,
    "short-block": _has_short_block,
}
PECULIARITIES: dict[str, Conditions] = {
    **dict.fromkeys(("Max", "Mean", "Min"), _VARIADIC),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GridSample"), _BY_CHANNEL),
    "Add": {"false-bias": _resembles_bias, "spread-residual": _spreads_residual},
    "Attention": {
        "short-mask": has_short_mask,
        "spread-mask": _spreads_mask,
        "grouped-heads": _differ_on(1),
        "rectangular": _differ_on(-2),
    },
    "AveragePool": _POOL | _DEQUANTIZED,
    "BatchNormalization": _NORM | _BY_CHANNEL,
    "Cast": {
        "of-input": lambda node: _is_input(node.inputs[0]),
        "of-truncated": _casts_truncated,
        "wraps": lambda node: may_wrap(node.inputs[0], node.attrs["to"]),
    },
    "Concat": _VARIADIC | {"of-input": lambda node: any(map(_is_input, node.inputs))},
    "Conv": _CONV | _FILTERS | _PRODUCT | _DEQUANTIZED | _STRIDING,
    "ConvInteger": _CONV,
    "ConvTranspose": _CONV | {"bare-rim": _has_bare_rim},
    "DequantizeLinear": _LINEAR,
    "Div": _REVERSED | {"by-sizes": _divides_by_sizes},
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
    "LSTM": {"equal-states": _may_merge_states},
    "MatMul": _PRODUCT | {"broadcast-batch": _broadcasts_batch},
    "MaxPool": _POOL,
    "Mul": {"vast-scale": _decodes_vastly},
    "NonMaxSuppression": {"round-threshold": _has_round_threshold},
    "Pad": _DEQUANTIZED
    | {
        "crops-all": _crops_an_axis_away,
        "far-corner": _may_pad_far_corner,
        "leading-axes": _pads_leading_axes,
        "of-input": lambda node: _is_input(node.inputs[0]),
        "wraps-twice": _may_wrap_twice,
    },
    "Pow": {"no-square": lambda node: set(_known_values(node, 1).flat) != {2}},
    "PRelu": _BY_CHANNEL | {"uneven-slopes": _has_uneven_slopes},
    "QLinearConv": _CONV | {"mixed-signs": _mixes_signs},
    "QLinearMatMul": {"mixed-signs": _mixes_signs},
    "QuantizeLinear": _LINEAR
    | {
        "after-channel-scale": _follows_channel_scale,
        "beyond-a-table": _is_beyond_a_table,
        "after-extreme": _follows_extreme,
    },
    "RandomNormalLike": _NAMED,
    "RandomUniformLike": _NAMED,
    "ReduceMean": _DEQUANTIZED | _BY_CHANNEL,
    "ReduceSum": _DEQUANTIZED,
    "Reshape": _RESTORING
    | {"inferred-heads": _infers_heads, "zero-in-shape": lambda node: 0 in _known_values(node, 1)},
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
        "several-axes": lambda node: _shape(node, 1) != (1,),
        "strides-reshaped": _strides_after_reshape,
    },
    "Softmax": _SOFTMAX,
    "STFT": {"complex": lambda node: _shape(node, 0)[2:] not in ((), (1,))},
    "Sub": _REVERSED,
    "Sum": _VARIADIC | {"false-bias": _resembles_bias},
    "TopK": {"many-picks": lambda node: bool((_known_values(node, 1) > _MOST_PICKS).any())},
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
