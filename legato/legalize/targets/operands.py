"""What is known of a node's operands, and the conditions on which nodes make them."""

from collections.abc import Callable

import numpy as np

from legato.ir import Node, Tensor, dims, dtypes, traits

_DEEPEST_DERIVATION = 12
_LONGEST_SIZE_FORMULA = 64  # tensors
_LONGEST_PULL = 6  # nodes, over which a stride is followed
_VAST = 100  # a scale, as a mask gets, at which a zero that is computed from the range is off
_MAY_BE_IDLE = traits.CASTS | {"Add", "Div", "Dropout", "Identity", "Mul", "Sub"}
_REPEATING = frozenset({"Expand", "Tile"})
_FOLDED_INTO_PRODUCTS = _MAY_BE_IDLE | traits.RESHAPES | {"BatchNormalization", "Clip", "Relu"}


def operand_shape(node: Node, index: int) -> dims.Shape:
    x = node.input(index)
    return () if x is None else x.known_shape or ()


def known_values(node: Node, index: int) -> np.ndarray:
    """Of an operand, or none."""
    x = node.input(index)
    return np.zeros(0) if x is None or x.value is None else x.value.astype(np.float64)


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


def follows_channel_scale(node: Node) -> bool:
    """Whether its operand is a product with several stored numbers, which may be quantized."""
    product = node.inputs[0].made_by("Mul")
    return any(is_derived(x) and x.size != 1 for x in (product.inputs if product else ()))


def follows_extreme(quantize: Node) -> bool:
    """An engine that fuses the two may hold the running maximum in bytes."""
    x = quantize.inputs[0].behind(traits.VIEWS | {"Flatten"})
    return any(map(x.made_by, ("GlobalMaxPool", "ReduceMax", "ReduceMin")))


def is_beyond_a_table(quantize: Node) -> bool:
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


def has_vast_scale(node: Node) -> bool:
    return bool((known_values(node, 1) > _VAST).any())


def decodes_vastly(mul: Node) -> bool:
    """Whether it is the last node of the formula of a DequantizeLinear with a vast scale."""
    difference = mul.inputs[0].made_by("Sub")
    cast = difference.inputs[0].made_by("Cast") if difference else None
    return cast is not None and cast.inputs[0].dtype.kind in "iu" and has_vast_scale(mul)


def spreads_residual(add: Node) -> bool:
    """Whether one of its computed terms is a convolution, and one is broadcast."""
    sources = (x.behind({"BatchNormalization", "Identity"}) for x in add.inputs)
    if not any(x.made_by("Conv") for x in sources) or any(x.is_stored for x in add.inputs):
        return False
    a, b = ([n == 1 for n in operand_shape(add, index)] for index in (0, 1))
    return a != b


def is_input(x: Tensor) -> bool:
    """Of the model, once an engine has dropped idle nodes."""
    while x.node is not None and x.node.op in _MAY_BE_IDLE:
        x = next((y for y in x.node.inputs if y is not None and y.value is None), x.node.inputs[0])
    return x.node is None and x.value is None and x.name is not None  # unlike a body's


def casts_truncated(cast: Node) -> bool:
    """Whether its operand is a cast of floats to integers, which an engine may skip."""
    x, before = cast.inputs[0], cast.inputs[0].made_by("Cast")
    return before is not None and before.inputs[0].is_float and x.known_dtype in dtypes.INTEGERS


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


def resembles_bias(add: Node) -> bool:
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


def has_convolution_second(node: Node) -> bool:
    """Whether its first operand has the shape of that convolution's bias."""
    if sum(n != 1 for n in operand_shape(node, 0)) > 1:
        return False
    product, passed = _product_behind(node.inputs[1])
    return product is not None and product.op == "Conv" and not passed & {"Clip", "Relu"}


def is_led_by_weight(node: Node) -> bool:
    """Whether its operand is a weight, or elementwise in a first operand that is one.

    An engine may take the layout from that weight, and the data in the layout of a Conv.
    """
    x = node.inputs[0]
    while not is_derived(x) and x.node and x.node.op in traits.ELEMENTWISE | traits.RESHAPES:
        x = x.node.inputs[0]
    return is_derived(x) and len(x.known_shape or ()) > 2


def restores_shape(node: Node) -> bool:
    """Whether it gives a product the shape that its operand had before a reshape."""
    product = node.inputs[0].made_by("MatMul")
    before = product.inputs[0].node if product else None
    if before is None or before.op not in traits.RESHAPES | {"Gather"}:
        return False
    shape = before.inputs[0].known_shape
    return shape is not None and shape == node.output.known_shape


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


def divides_by_sizes(node: Node) -> bool:
    """As a mean does."""
    return node.inputs[1].is_float and _follows_from_sizes(node.inputs[1])


def may_merge_states(lstm: Node) -> bool:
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


def strides_after(*ops: str) -> Callable[[Node], bool]:
    """Of a Slice, or of a convolution that never reads some elements along an axis."""

    def holds(node: Node) -> bool:
        if node.op == "Slice":
            skips = bool((abs(known_values(node, 4)) > 1).any())
        else:
            strides, kernel = node.attrs.get("strides", ()), operand_shape(node, 1)[2:]
            axes = zip(strides, kernel, node.attrs.get("dilations", [1] * len(strides)))
            skips = any(step > 1 and (taps == 1 or gap % step == 0) for step, taps, gap in axes)
        return skips and not _ops_before(node.inputs[0]).isdisjoint(ops)

    return holds


def strides_after_reshape(node: Node) -> bool:
    """A reversal counts only if elements are merely moved or joined in between."""
    moves, reshapes = {"Identity", "Slice", "Transpose"}, traits.RESHAPES | {"Flatten"}
    x = node.inputs[0].behind(moves)
    joined = x.made_by("Concat")
    sources = (y.behind(moves).node for y in (joined.inputs if joined else [x]))
    if any(source is not None and source.op in reshapes for source in sources):
        return bool((known_values(node, 4) != 1).any())
    return strides_after(*reshapes)(node)
