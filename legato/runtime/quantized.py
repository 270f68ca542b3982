"""Finds the products of quantized tensors, however a file spells them, as it is specialized.

A large weight is not decoded where the file says so, but becomes a `WEIGHT` node. Products and
lookups read it as it is stored. For any other reader it is decoded after all.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from legato.ir import Node, Tensor, Window, dims, dtypes, inference, shapes, traits
from legato.ir.dtypes import FLOAT32, INT32
from legato.ir.simplify import permutation
from legato.quantized import gguf
from legato.quantized.codes import is_integer
from legato.quantized.linear import along
from legato.runtime import recipes
from legato.runtime.encodings import BLOCKS, PACKERS, WEIGHT, EncodedWeight
from legato.runtime.kernels.dots import LEFT_BYTES, bias_of, per_word
from legato.runtime.translating.integers import CONV, MATMUL

if TYPE_CHECKING:
    from legato.runtime.specialize import Specializer

OPS = {WEIGHT, MATMUL, CONV}
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_MANY_CHANNELS = 16
_DEEPEST = 2**31 // 255**2  # so many products of bytes cannot overflow
_BOUNDS = {"Relu", "Max", "Min"}
_MOVES = {*traits.VIEWS, "Gather"}
_ARITHMETIC = {*_BOUNDS, *_MOVES, "Add", "Sub", "Mul", "Cast", "Concat"}
_SMALLEST_SCALE = 2.0**-64  # from it to its reciprocal, dequantizing stays far within float32
_FARTHEST = 12  # ops between integers and the next quantizer


class _Sums(NamedTuple):
    total: Tensor
    factor: Tensor
    bias: Tensor

    def scaled(self) -> Tensor:
        return self.total.astype(FLOAT32) * self.factor + self.bias


def describe(g: Specializer, node: Node) -> None:
    """Type one of the `OPS`."""
    y = node.output
    if node.op == WEIGHT:
        weight = EncodedWeight(**node.attrs, inputs=node.inputs)
        y.learn(_typed(g, weight))
        y.known_shape = y.shape[::-1] if weight.is_transposed else y.shape
    else:
        shape: Any = shapes.matmul if node.op == MATMUL else shapes.conv
        y.known_dtype, y.known_shape = INT32, shape(*node.inputs[:2], **node.attrs)


def rewritten(g: Specializer, node: Node) -> Tensor | None:
    """The node's result, if there is a narrower way to it."""
    if node.op not in (*PACKERS, *_REWRITES) or None in node.inputs[:2] or g.module.function(node):
        return None
    if not all(map(g.is_sized, node.reads())) or not g.waiting.isdisjoint(node.inputs):
        return None
    if _is_encoded(node):
        weight = EncodedWeight(node.op, tuple(sorted(node.attrs.items())), False, node.inputs)
        return _emitted(g, weight) if _typed(g, weight).is_static else None
    rewrite = _REWRITES.get(node.op)
    return None if rewrite is None else rewrite(g, *node.inputs, node=node)


def is_read_encoded(node: Node, index: int) -> bool:
    """Whether an input of a node that stays may be a `WEIGHT`."""
    x, weight = node.inputs[index], EncodedWeight.of(node.inputs[index])
    if weight is None or (node.op, index) != ("MatMul", 1):
        return False
    return x.rank == 2 and weight.is_packable and dtypes.accumulator(x.dtype) == FLOAT32


def _emitted(g: Specializer, weight: EncodedWeight) -> Tensor:
    op, attrs, is_transposed, inputs = weight
    return g.op(WEIGHT, *inputs, op=op, attrs=attrs, is_transposed=is_transposed)


def _typed(g: Specializer, weight: EncodedWeight) -> Tensor:
    """By the op's own rule, which also checks it, but on inputs that have no values to fold."""
    key = (weight.op, weight.attrs, *((x.dtype, x.shape) for x in weight.inputs))
    if (y := g.recall(key)) is None:
        blanks = (Tensor(x.dtype, x.shape) for x in weight.inputs)
        node = g.draft(weight.op, 1, *blanks, **dict(weight.attrs))
        g.give_types(node)
        y = g.remember(key, node.output)
    return y


def _is_encoded(node: Node) -> bool:
    if node.op not in PACKERS:
        return False
    x = node.inputs[0]
    if not all(x is not None and x.is_constant for x in node.inputs):
        return False
    # Few filters may still meet large images, which as floats would outgrow the caches.
    may_be_filters = node.op == "DequantizeLinear" and x.rank > 2 and x.size > 0
    if x.size <= inference.SMALL and not may_be_filters:
        return False
    if node.op == "Cast":
        is_widening = x.dtype in dtypes.HALVES and dtypes.from_onnx(node.attrs["to"]) == FLOAT32
        return is_widening and x.rank == 2
    if node.op == "DequantizeLinear":
        return x.rank >= 2 and is_integer(x.dtype) and x.dtype.itemsize == 1
    return x.dtype == np.uint8


def _transposed(g: Specializer, x: Tensor, node: Node) -> Tensor | None:
    weight = EncodedWeight.of(x)
    if weight is None or list(permutation(node)) != [1, 0]:
        return None
    return _emitted(g, weight._replace(is_transposed=not weight.is_transposed))


def _looked_up(g: Specializer, table: Tensor, indices: Tensor, node: Node) -> Tensor | None:
    """Rows are decoded after they are gathered."""
    weight = EncodedWeight.of(table)
    if weight is None or weight.is_transposed or node.attrs.get("axis", 0) % table.rank:
        return None
    (x, *parameters), attrs, flat = weight.inputs, dict(weight.attrs), indices.reshape(-1)

    def picked(stored: Tensor) -> Tensor:
        return g.gather(stored if stored.dtype in dtypes.ORDINARY else stored.astype(np.int8), flat)

    if weight.op == "DequantizePacked":
        attrs["shape"] = (flat.size, *table.shape[1:])
        rows = gguf.decode(g, picked(x.reshape(table.shape[0], -1)), **attrs)
    elif (
        weight.op == BLOCKS
        or (weight.block and weight.scaled_axis == 0)
        or not all(p.dtype in dtypes.ORDINARY or is_integer(p.dtype) for p in parameters)
    ):
        return None
    else:
        if weight.block or weight.scaled_axis == 0:
            parameters = [p if p.size == 1 else picked(p) for p in parameters]
        rows = g.op(weight.op, picked(x), *parameters, **attrs)
    return rows.reshape(*indices.shape, *table.shape[1:])


def _quantized_parts(g: Specializer, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bytes, the scale and the zero point that an activation was made from."""
    if x.dtype != FLOAT32 or x not in g.dequantized:
        return None
    codes, scale, *zero = g.dequantized[x]
    if codes.dtype not in _BYTES or any(p.size != 1 for p in (scale, *zero)):
        return None
    point = zero[0].reshape() if zero else g.const(0, codes.dtype)
    return codes, scale.reshape().astype(FLOAT32), point


def _pooled(g: Specializer, x: Tensor, node: Node) -> Tensor | None:
    parts = _quantized_parts(g, x)
    if parts is None or len(node.outputs) > 1 or not parts[1].is_constant or parts[1].item() <= 0:
        return None
    window: Any = Window.for_pooling(x.shape[2:], **node.attrs)
    if set(window.dilations) != {1} or max(*window.before, *window.after) >= min(window.kernel):
        return None  # a window might hold nothing but the border
    return g.op("DequantizeLinear", g.op("MaxPool", parts[0], **node.attrs), *parts[1:])


def _between_quantizers(g: Specializer, x: Tensor, w: Tensor, *bias: Tensor, node: Node) -> Any:
    """A MatMul or a Conv, both of whose operands come from DequantizeLinear."""
    weight, parts, is_conv = EncodedWeight.of(w), _quantized_parts(g, x), node.op == "Conv"
    if weight is None or parts is None or weight.op != "DequantizeLinear" or weight.block:
        return None
    outputs = 0 if is_conv else 1
    codes, scale, *zero = weight.inputs
    if weight.scaled_axis not in (None, outputs ^ weight.is_transposed):
        return None
    if codes.dtype not in _BYTES or w.dtype != FLOAT32 or w.size > _DEEPEST * w.shape[outputs]:
        return None
    if w.size <= inference.SMALL and not (is_conv and _fills_vectors(w, node)):
        return None
    codes = codes.mT if weight.is_transposed else codes
    total = (_conv if is_conv else _matmul)(g, parts[0], codes, parts[2], *zero, node=node)
    if total is None:
        return None
    trailing = x.rank - 2 if is_conv else 0
    factor = parts[1] * along(g, scale, FLOAT32, trailing)
    sums = _Sums(total, factor, along(g, bias[0] if bias else None, FLOAT32, trailing))
    y = sums.scaled()
    g.remember((_Sums, y), sums)
    return y


def _fills_vectors(w: Tensor, conv: Node) -> bool:
    """Whether bytes are quicker than floats: it is depthwise, reads a picture or many channels."""
    (filters, channels), groups = w.static_shape[:2], conv.attrs.get("group", 1)
    is_picture = groups == 1 and channels <= per_word(LEFT_BYTES)
    return channels >= _MANY_CHANNELS or is_picture or (channels, groups) == (1, filters)


def _quantized(g: Specializer, x: Tensor, scale: Tensor, *zero: Tensor, node: Node) -> Any:
    """Between layers, bytes stay bytes, and have the sign that the CPU takes."""
    point = zero[0] if zero else None
    is_bytes = point is not None and point.dtype in _BYTES and point.size == 1
    has_options = any(node.attrs.get(name) for name in ("output_dtype", "precision", "block_size"))
    if x.is_constant or has_options or not (is_bytes and _is_plain_scale(scale)):
        return _requantized(g, x, scale, *zero, node=node)
    if zero[0].dtype != LEFT_BYTES and _is_made_of_integers(x):
        codes = g.op("QuantizeLinear", x, scale, _flipped(zero[0]))
        y = _flipped(codes)
        g.remember((_flipped, y), codes)  # for its readers, which look past the flip
        return y
    if concat := x.made_by("Concat"):
        parts = (g.op("QuantizeLinear", part, scale, zero[0]) for part in concat.inputs)
        return g.op("Concat", *parts, **concat.attrs)
    moved = _same_codes(g, x, scale, zero[0])
    return _requantized(g, x, scale, *zero, node=node) if moved is None else moved


def _same_codes(g: Specializer, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """Those that `x` was made from, if it was only moved since, and by that scale and zero."""
    if x.node and x.node.op in _MOVES:
        codes = _same_codes(g, x.node.inputs[0], scale, zero)
        return None if codes is None else g.op(x.node.op, codes, *x.node.inputs[1:], **x.node.attrs)
    if (parts := _quantized_parts(g, x)) is None:
        return None
    codes, old_scale, old_zero = parts
    if codes.dtype != zero.dtype or not all(map(_is_number, (old_scale, old_zero, zero))):
        return None
    return codes if (old_scale.item(), old_zero.item()) == (scale.item(), zero.item()) else None


def _dequantized(g: Specializer, x: Tensor, scale: Tensor, *zero: Tensor, node: Node) -> Any:
    """Bytes whose sign `_quantized` flipped are read as they were before that."""
    codes = g.recall((_flipped, x))
    if codes is None or not zero or zero[0] is None or zero[0].dtype != x.dtype:
        return None
    return g.op("DequantizeLinear", codes, scale, _flipped(zero[0]), **node.attrs)


def _is_made_of_integers(x: Tensor, depth: int = _FARTHEST) -> bool:
    """By a little arithmetic, so that it holds no NaN, whose code would depend on the sign."""
    if x.known_dtype is not None and not x.is_float:
        return True
    if x.is_constant:
        return bool(np.isfinite(x.numpy()).all())
    if x.node is None or x.node.op not in _ARITHMETIC or not depth:
        return False
    return all(_is_made_of_integers(each, depth - 1) for each in x.node.reads())


def _requantized(g: Specializer, x: Tensor, scale: Tensor, *zero: Tensor, node: Node) -> Any:
    """A product's sums reach the next scale by one factor, and not by a division as well."""
    bounding: list[Node] = []
    while x.node and x.node.op in _BOUNDS and all(map(_is_number, x.node.inputs[1:])):
        bounding.insert(0, x.node)
        x = x.node.inputs[0]
    sums = g.recall((_Sums, x))
    if sums is None or not _is_number(scale) or scale.dtype != FLOAT32:
        return None
    if not 0 < scale.item() < math.inf or scale.item() == 1 or node.attrs.get("precision"):
        return None
    step = scale.reshape()
    steps = _Sums(sums.total, sums.factor / step, sums.bias / step).scaled()
    for each in bounding:
        steps = g.op(each.op, steps, *(bound / step for bound in each.inputs[1:]))
    return g.op("QuantizeLinear", steps, g.const(1.0), *zero, **node.attrs)


def _is_number(x: Tensor) -> bool:
    return x.is_constant and x.size == 1


def _is_plain_scale(x: Tensor) -> bool:
    is_float = _is_number(x) and x.dtype == FLOAT32
    return is_float and _SMALLEST_SCALE < x.item() < 1 / _SMALLEST_SCALE


def _flipped(x: Tensor) -> Tensor:
    """Bytes of the other sign, with the same differences between them."""
    return (x.astype(INT32) + _flip_offset(x)).astype(_BYTES[x.dtype == np.int8])


def _flip_offset(x: Tensor) -> int:
    return 128 if x.dtype == np.int8 else -128


def _as_left(g: Specializer, x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The same differences, between bytes of the sign that the CPU takes and an int32."""
    if x.dtype == LEFT_BYTES:
        return x, zero
    codes = g.recall((_flipped, x))
    return _flipped(x) if codes is None else codes, zero + _flip_offset(x)


def _is_zero(x: Tensor) -> bool:
    return x.is_constant and not x.numpy().any()


def _sums(g: Specializer, w: Tensor, outputs: int) -> Tensor:
    return g.initializer(None, g.shared(recipes.summed, w.numpy(), outputs))


def _takes_bytes(x: Tensor, w: Tensor) -> bool:
    is_computed = not x.is_constant and x.size != 0
    return is_computed and w.is_constant and w.size != 0 and {x.dtype, w.dtype} <= set(_BYTES)


def _matmul(
    g: Specializer, a: Tensor, b: Tensor, a_zero: Tensor | None = None,
    b_zero: Tensor | None = None, *, node: Node,
) -> Tensor | None:  # fmt: skip
    """The sum of (a - za)(b - zb) is that of a(b - zb), less za times that of b - zb."""
    if not _takes_bytes(a, b) or b.rank != 2 or a.rank < 2:
        return None
    a, a_zero = _as_left(g, a, along(g, a_zero, INT32, 1))
    b_zero = along(g, b_zero, INT32, 0)
    total, excess = g.op(MATMUL, a, b), b_zero - bias_of(b.dtype)
    if not _is_zero(excess):
        total -= g.sum(a.astype(INT32), -1, keepdims=True) * excess
    return total if _is_zero(a_zero) else total - a_zero * (_sums(g, b, 1) - b_zero * b.shape[0])


def _conv(
    g: Specializer, x: Tensor, w: Tensor, x_zero: Tensor | None = None,
    w_zero: Tensor | None = None, *, node: Node,
) -> Tensor | None:  # fmt: skip
    if not _takes_bytes(x, w) or (x_zero is not None and x_zero.size != 1):
        return None
    attrs, trailing = {"group": 1} | node.attrs, x.rank - 2
    if attrs.get("auto_pad", "NOTSET") != "NOTSET":
        window = Window.for_conv(x.shape[2:], w.shape[2:], **attrs)
        if not dims.is_static((*window.before, *window.after)):
            return None
        attrs |= {"auto_pad": "NOTSET", "pads": (*window.before, *window.after)}
    x, x_zero = _as_left(g, x, along(g, x_zero, INT32, 0))
    w_zero, border = along(g, w_zero, INT32, trailing), x_zero.astype(LEFT_BYTES)
    total, excess = g.op(CONV, x, w, border, **attrs), w_zero - bias_of(w.dtype)
    if not _is_zero(excess):
        groups, (batch, filters, *sizes) = attrs["group"], total.shape
        ones = g.const(np.ones((groups, *w.static_shape[1:]), np.int8))
        sums = g.unsqueeze(g.op(CONV, x, ones, border, **attrs), 2)
        sums = g.expand(sums, (batch, groups, filters // groups, *sizes))
        total -= sums.reshape(*total.shape) * excess
    if _is_zero(x_zero):
        return total
    depth = math.prod(w.static_shape[1:])
    return total - x_zero * (along(g, _sums(g, w, 0), INT32, trailing) - w_zero * depth)


_REWRITES: dict[str, Any] = {
    "Transpose": _transposed,
    "Gather": _looked_up,
    "MaxPool": _pooled,
    "QuantizeLinear": _quantized,
    "DequantizeLinear": _dequantized,
    "MatMul": _between_quantizers,
    "Conv": _between_quantizers,
    "MatMulInteger": _matmul,
    "ConvInteger": _conv,
}
