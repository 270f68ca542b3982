"""Quantized ops that a target lacks, said with the QuantizeLinear and DequantizeLinear that it has.

Their formulas compute in floats that are wide enough to be exact. These rewrites keep the codes
instead, in the form that engines run in integers. A value at a tie may round the other way.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Module, Node, Tensor, dims, dtypes, lineage, traits
from legato.ir.match import op, var
from legato.legalize.legality import TargetBuilder
from legato.legalize.widening import Results
from legato.quantized import linear
from legato.quantized.bits import unpacked_array
from legato.quantized.codes import limits
from legato.quantized.formats import FORMATS, INTEGER_PRODUCTS
from legato.quantized.operands import (
    QuantizedTensor,
    integer_bias,
    quantized_operands,
    result_encoding,
)

PAIR = frozenset({"QuantizeLinear", "DequantizeLinear"})
_LAYERS = ("QLinearConv", "QLinearMatMul", "com.microsoft::QGemm")
_SIGNED = {4: np.dtype(ml_dtypes.int4), 8: np.dtype(np.int8)}
_OTHER_SIGN = {
    np.dtype(a): np.dtype(b)
    for pair in (("uint8", "int8"), ("uint16", "int16"), (ml_dtypes.uint4, ml_dtypes.int4))
    for a, b in (pair, pair[::-1])
}
_ON_CODES = (traits.MOVES - {"CenterCropPad", "Pad", "Trilu"}) | {"MaxPool"}

Otherwise = Callable[[Node], Results]  # a node's usual replacement


def _gives_codes(module: Module) -> bool:
    declared = (y.declared.type.tensor_type.elem_type for y in module.graph.outputs if y.declared)
    return not set(declared).isdisjoint(map(dtypes.to_onnx, _OTHER_SIGN))


class QuantizedRewrites:
    def __init__(self, g: TargetBuilder, source: Module) -> None:
        self.g = g
        # Codes that are handed out show each tie, so only a chip's layers go through floats then.
        self._keeps_integers = _gives_codes(source) and not g.target.scheme.covers_all
        self._products: dict[Tensor, Node] = {}  # the refused integer product that each stands for
        self._twins: dict[Tensor, Tensor] = {}  # the same codes, shifted into the other sign
        total = var("total").where(self._products.__contains__)
        self._rescaled = op("Cast", total).where(lambda x: x.is_float) * var("factor")
        self._rules: dict[str, Callable[[Node, Otherwise], Results]] = {
            "QuantizeLinear": self._quantize,
            "DequantizeLinear": self._dequantize,
            "com.microsoft::MatMulNBits": self._block_product,
            **dict.fromkeys(_LAYERS, self._layer),
            **dict.fromkeys(INTEGER_PRODUCTS, self._integer_product),
            **dict.fromkeys(_ON_CODES, self._move),
        }

    def replacement(self, node: Node, otherwise: Otherwise) -> Results:
        if node.op in self._rules and self._has_pairs:
            with contextlib.suppress(UnsupportedError):
                return self._rules[node.op](node, otherwise)
        return otherwise(node)

    @property
    def _has_pairs(self) -> bool:
        target = self.g.target
        return target.has("DequantizeLinear") and not target.primitives_only

    def awaits_opset(self, node: Node) -> bool:
        """Whether it is half of a pair that a later opset has, to which the driver may move."""
        g = self.g
        if node.op not in PAIR or g.opset_is_fixed:
            return False
        return max(g.opsets_for(node), default=0) > g.opset

    def write_zero_point(self, node: Node) -> None:
        """Give a DequantizeLinear its zeros, in place, if the target takes it only with them.

        That is no rewrite, so the pairs around it stay as they are.
        """
        g, (x, scale) = self.g, node.inputs[:2]
        if node.input(2) is not None or node.is_legacy or not scale.is_static or g.is_legal(node):
            return
        zeros = np.zeros(scale.static_shape, x.dtype)
        if g.accepts(node.op, x, scale, g.const(zeros), **node.attrs):
            node.inputs = (x, scale, g.initializer(f"{x.name or 'codes'}_zero_point", zeros))

    def _takes(self, node: Node) -> bool:
        return self.g.is_legal(node) or self.awaits_opset(node)

    def _half(self, op: str, x: Tensor, scale: Tensor, zero: Tensor | None, **attrs: Any) -> Tensor:
        """A QuantizeLinear or DequantizeLinear. The target may still lower it in turn."""
        if scale.size == 1 and not attrs.get("block_size"):
            scale, attrs = self._shaped(scale, ()), {}
        if zero is not None and zero.known_shape != scale.known_shape:
            zero = self._shaped(zero, scale.shape)
        return self.g.op(op, x, scale, zero, **attrs)

    def _shaped(self, parameter: Tensor, shape: dims.Shape) -> Tensor:
        """A scale or a zero point. One that is stored stays so."""
        if parameter.known_shape == shape:
            return parameter
        if parameter.size != 1:
            raise UnsupportedError("its scales and zero points differ in shape")
        if parameter.value is None:
            return self.g.expand(parameter.reshape(), shape)
        return self.g.const(np.full(tuple(map(int, shape)), parameter.value.reshape(())))

    # Codes of the other sign

    def _shifted(self, codes: Tensor) -> Tensor:
        if codes not in self._twins:
            if codes.value is None or codes.dtype not in _OTHER_SIGN:
                raise UnsupportedError("its codes cannot change their sign")
            value = lineage.derived(_shifted(codes.value, codes.dtype), codes.value)
            is_weight = codes.node is None and value.size > 1
            twin = self.g.initializer(codes.name, value) if is_weight else self.g.const(value)
            self._twins[codes] = twin
        return self._twins[codes]

    def _in_other_sign(self, node: Node) -> Node:
        g, (x, scale), zero = self.g, node.inputs[:2], node.input(2)
        if zero is None:
            if node.op == "QuantizeLinear" or not scale.is_static:
                raise UnsupportedError("it has no zero point to shift")
            zero = g.const(np.zeros(scale.static_shape, x.dtype))
        attrs = dict(node.attrs)
        if node.op == "QuantizeLinear":
            attrs.pop("output_dtype", None)
        else:
            x = self._shifted(x)
        twin = g.draft(node.op, 1, x, scale, self._shifted(zero), **attrs)
        if not self._takes(twin):
            raise UnsupportedError("the target takes its codes in neither sign")
        return twin

    def _dequantize(self, node: Node, otherwise: Otherwise) -> Results:
        return self.g.add(self._in_other_sign(node))

    def _quantize(self, node: Node, otherwise: Otherwise) -> Results:
        """The codes in their own sign die, if all their readers take the twin."""
        (twin,) = self.g.add(self._in_other_sign(node))
        return self._with_twins(otherwise(node), [twin])

    def _move(self, node: Node, otherwise: Otherwise) -> Results:
        data = node.inputs if node.op == "Concat" else node.inputs[:1]
        if not all(x in self._twins for x in data) or len(node.outputs) > 1:
            raise UnsupportedError("it moves no codes")
        inputs = [self._twins[x] if x in data else x for x in node.inputs]
        twin = self.g.draft(node.op, 1, *inputs, **node.attrs)
        if not self.g.is_legal(twin):
            raise UnsupportedError("the target moves no codes")
        return self._with_twins(otherwise(node), self.g.add(twin))

    def _with_twins(self, results: Results, twins: Results) -> Results:
        for y, twin in zip(results, twins):
            if y is not None and twin is not None:
                self._twins[y] = twin
        return results

    # Products

    def _floats(self, q: QuantizedTensor) -> Tensor:
        if q.scale is None or not (q.scale.size == 1 or q.scale.rank == 1):
            raise UnsupportedError("its scales do not run along one axis")
        axis = dims.axis_index(q.layout.get("axis", 1), q.codes.rank) if q.scale.size != 1 else None
        return self._half("DequantizeLinear", q.codes, q.scale, q.zero, axis=axis)

    def _layer(self, node: Node, otherwise: Otherwise) -> Results:
        g = self.g
        if self._keeps_integers:
            return otherwise(node)
        g.give_types(node)  # which checks it
        (a, b), encoding = quantized_operands(node), result_encoding(node)
        if not all(p is not None and p.dtype == dtypes.FLOAT32 for p in (a.scale, b.scale)):
            raise UnsupportedError("its scales are not in float32")
        assert a.scale is not None and b.scale is not None
        if any(p.size != 1 for p in (a.scale, *encoding)) or len(encoding) == 1:
            raise UnsupportedError("its activations have several scales")
        operands = [self._floats(a), self._floats(b)]
        if (bias := integer_bias(node)) is not None:
            step = a.scale.numpy().reshape(()) * b.scale.numpy() * node.attrs.get("alpha", 1.0)
            if step.size != 1 and bias.shape[-1:] != step.shape:
                raise UnsupportedError("its bias has no axis for its scales")
            operands.append(self._floats(QuantizedTensor(bias, g.const(step), None, {"axis": -1})))
        y = g.op(FORMATS[node.op].computes, *operands, **node.attrs)
        return [self._half("QuantizeLinear", y, *encoding) if encoding else y]

    def _integer_product(self, node: Node, otherwise: Otherwise) -> Results:
        """Where a scale follows, `rescaled` takes the place of its sums."""
        return self.noted(node, otherwise(node))

    def noted(self, product: Node, sums: Results) -> Results:
        self._products.update((total, product) for total in sums if total is not None)
        return sums

    def rescaled(self, mul: Node) -> Tensor | None:
        """An integer product times its operands' scales, as the product of the scaled operands.

        Its sums then stay within the range of float16, too.
        """
        found = self._rescaled.match(mul) if self._products else None
        if not found or self._keeps_integers or found["factor"].known_dtype != dtypes.FLOAT32:
            return None
        with contextlib.suppress(UnsupportedError):
            return self._scaled_product(self._products[found["total"]], found["factor"])
        return None

    def _scaled_product(self, node: Node, factor: Tensor) -> Tensor | None:
        g, (a, b) = self.g, quantized_operands(node)
        both = factor.made_by("Mul") if factor.value is None else None
        a_scale, b_scale = both.inputs if both else (g.const(1.0), factor)
        if b_scale.value is None:
            a_scale, b_scale = b_scale, a_scale
        is_by_column = node.op == "MatMulInteger" and b_scale.rank == 1 and b.codes.rank > 1
        are_single = a_scale.size == 1 and (a.zero is None or a.zero.size == 1)
        if not are_single or not (b_scale.size == 1 or is_by_column) or factor.rank > 1:
            return None
        if min(a.codes.rank, b.codes.rank) < 2 or b.codes.value is None:
            return None
        weight = self._floats(b._replace(scale=b_scale))
        # Toolchains take only stored scales, and those of activations are computed as a rule.
        x = linear.decode(g, a.codes, a_scale, a.zero)
        return g.op(FORMATS[node.op].computes, x, weight, **node.attrs)

    def _block_product(self, node: Node, otherwise: Otherwise) -> Results:
        """MatMulNBits as a MatMul with ONNX's own blocks."""
        g, (q,), attrs = self.g, quantized_operands(node), node.attrs
        g.give_types(node)  # which checks it
        bits, zero, bias = attrs.get("bits", 4), q.zero, node.input(5)
        is_plain = bits in _SIGNED and node.input(4) is None and node.output.known_shape is not None
        if not is_plain or q.scale is None or q.codes.size == 0:
            raise UnsupportedError("ONNX has no such blocks")
        if zero is not None and zero.is_float:
            raise UnsupportedError("ONNX has no such zero points")
        shape, layout = (attrs["K"], attrs["N"]), {"axis": 0, "block_size": attrs["block_size"]}
        blocks = (dims.ceil_div(attrs["K"], attrs["block_size"]), attrs["N"])
        scale = self._by_column(q.scale, blocks, bits)
        zero = None if zero is None else self._by_column(zero, blocks, bits)
        stand_in = Tensor.holding(np.broadcast_to(np.zeros((), _SIGNED[bits]), shape))
        if not self._takes(g.draft("DequantizeLinear", 1, stand_in, scale, zero, **layout)):
            raise UnsupportedError("the target has no blocks")
        codes = self._by_column(q.codes, shape, bits)
        y = node.inputs[0] @ g.op("DequantizeLinear", codes, scale, zero, **layout)
        return [y if bias is None else y + bias]

    def _by_column(self, x: Tensor, shape: tuple[Any, int], bits: int) -> Tensor:
        """An array of MatMulNBits, transposed. Its integers are unpacked, and centred on 0."""
        if (known := self.g.recall(("columns", x, shape))) is not None:
            return known
        rows = x.numpy().reshape(shape[1], -1)
        if not x.is_float:
            fields = unpacked_array(rows, bits)[:, : shape[0]]
            rows = (fields.astype(np.int16) - 2 ** (bits - 1)).astype(_SIGNED[bits])
        columns = lineage.derived(np.ascontiguousarray(rows.T), x.value)
        return self.g.remember(("columns", x, shape), self.g.initializer(x.name, columns))


def _shifted(codes: np.ndarray, dtype: DType) -> np.ndarray:
    other = _OTHER_SIGN[dtype]
    shift = int(limits(other)[0] - limits(dtype)[0])
    return np.asarray(codes.astype(np.int32) + shift).astype(other)
