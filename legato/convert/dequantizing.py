"""`--dequantize`: float weights and float arithmetic in place of every quantized form.

A quantized tensor is followed back to the floats that it was made from. Of a QuantizeLinear, only
the clipping stays, since quantizers drop a Relu or a Clip that it makes needless.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from legato.comparing.runners import Runtime
from legato.ir import Graph, Module, Node, Output, Tensor, dtypes, lineage, needed, traits, users
from legato.ir.dtypes import FLOAT32
from legato.ir.match import op, var
from legato.lowerings.lowerer import Lowerer
from legato.quantized import linear
from legato.quantized.codes import limits
from legato.quantized.formats import DEQUANTIZERS, FORMATS, INTEGER_PRODUCTS, ROUNDING, computing
from legato.quantized.operands import (
    QuantizedTensor,
    integer_bias,
    quantized_operands,
    result_encoding,
)

# One that has no rule here is lowered, which leads to ops that have. QuantizeLinear is left to die.
_REPLACED = {*FORMATS, "com.microsoft::NhwcMaxPool"} - {"QuantizeLinear"}
_ORDERING = traits.EXTREMA | {"Max", "MaxPool", "Min"}  # which a negative scale turns round
# These commute with a scale and a shift. Operands of the result's type are data. Trilu and
# CenterCropPad do not, since they fill in the code 0.
_CARRYING = (traits.MOVES - {"CenterCropPad", "Trilu"}) | _ORDERING | {"Resize", "Where"}
_AT_ONCE = 16  # weights that one run computes


def dequantized(module: Module) -> Module:
    g = Dequantizer(module)
    module = replace(module, graph=g.rebuild(module.graph))
    return replace(module, graph=_with_float_weights(module, g.origins))


class Dequantizer(Lowerer):
    verbatim = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.origins: set[str] = set()  # of the nodes that were quantized
        self._products: dict[Tensor, Node] = {}  # the integer product that each stands for
        self._dynamic_scales: set[Tensor | None] = set()
        self._rules = {
            "DynamicQuantizeLinear": self._quantize_dynamically,
            "DequantizeLinear": self._dequantize,
            "com.microsoft::DynamicQuantizeLSTM": self._lstm,
            **dict.fromkeys(("QLinearConv", "QLinearMatMul", "com.microsoft::QGemm"), self._layer),
            **dict.fromkeys(INTEGER_PRODUCTS, self._integer_product),
            **dict.fromkeys(DEQUANTIZERS - ROUNDING, self._unpack),
            **dict.fromkeys(computing("Gather"), self._gather),
        }
        total = var("total").where(self._products.__contains__)
        self._rescaled = op("Cast", total).where(lambda x: x.dtype == FLOAT32) * var("factor")

    def refuses(self, node: Node) -> str | None:
        return "it is quantized" if node.op in _REPLACED else super().refuses(node)

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.op in _REPLACED:
            self.origins.add(node.origin)
        return self._rules.get(node.op, super().lower)(node)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        found = self._rescaled.match(node) if node.op == "Mul" else None
        if found and (y := self._scaled_product(found["total"], found["factor"])) is not None:
            self.origins.add(node.origin)
            return [y]
        return super().add(node, verbatim)

    def unpacked(self, q: QuantizedTensor) -> Tensor:
        """What a tensor in a packed scheme stands for."""
        return q.decoded(self)

    def real(self, q: Tensor, scale: Tensor, zero: Tensor | None, **layout: int) -> Tensor:
        """What a quantized tensor stands for, in float32 and without its rounding."""
        if maker := q.made_by("QuantizeLinear"):
            x, parameters = self._clipped(maker), (maker.inputs[1], maker.input(2))
            is_single = scale.size == 1 or _layout(maker) == layout
            if is_single and all(map(_equal, parameters, (scale, zero))):
                return x
            step, offset = (linear.spread(self, p, x, **_layout(maker)) for p in parameters)
            q = x / step + offset
        elif (maker := q.node) and maker.op in _CARRYING and self._carries(maker, scale, zero):
            inputs = [
                self.real(x, scale, zero) if x is not None and x.known_dtype == q.dtype else x
                for x in maker.inputs
            ]
            if maker.op == "Pad" and maker.input(2) is None:
                inputs[2:3] = [self.real(self.const(0, q.dtype), scale, zero)]
            results = self.ops(maker.op, len(maker.outputs), *inputs, **maker.attrs)
            return results[maker.outputs.index(q)]
        return linear.decode(self, q, scale.astype(FLOAT32), zero, **layout)

    def _carries(self, node: Node, scale: Tensor, zero: Tensor | None) -> bool:
        """One scale holds wherever elements move. Codes of 32 bits look like indices."""
        is_single = all(p is None or p.size == 1 for p in (scale, zero))
        if node.op in _ORDERING and not self._is_positive(scale):
            return False
        return is_single and node.output.dtype.itemsize <= 2

    def _is_positive(self, scale: Tensor) -> bool:
        is_stored_so = scale.value is not None and bool((scale.value > 0).all())
        return is_stored_so or scale in self._dynamic_scales

    def _clipped(self, quantize: Node) -> Tensor:
        x, scale, zero = quantize.inputs[0].astype(FLOAT32), quantize.inputs[1], quantize.input(2)
        if scale in self._dynamic_scales:  # whose range holds all values
            return x
        step, offset = (linear.spread(self, p, x, **_layout(quantize)) for p in (scale, zero))
        low, high = ((end - offset) * step for end in limits(quantize.output.dtype))
        if not self._is_positive(scale):
            low, high = self.minimum(low, high), self.maximum(low, high)
        if low.rank or low.value is None or high.value is None:
            return self.minimum(self.maximum(x, low), high)
        bounds = self.const(low.value), self.const(high.value)
        earlier = x.behind(traits.VIEWS | {"Flatten", "MaxPool"}).made_by("Clip")
        return x if earlier and earlier.inputs[1:] == bounds else self.op("Clip", x, *bounds)

    def _quantize_dynamically(self, node: Node) -> Sequence[Tensor | None]:
        results = super().lower(node)
        self._dynamic_scales.add(results[1])
        return results

    def _dequantize(self, node: Node) -> list[Tensor]:
        q, scale, code = *node.inputs[:2], node.attrs.get("output_dtype")
        y = self.real(q, scale, node.input(2), **_layout(node))
        return [y.astype(dtypes.from_onnx(code) if code else scale.dtype)]

    def _factor(self, q: QuantizedTensor) -> Tensor:
        """An operand of a product, in floats. An integer product's has the scale 1."""
        one = self.const(1.0)
        scale = one if q.scale is None else q.scale
        if all(p is None or p.size == 1 or p.rank == 1 for p in (scale, q.zero)):
            return self.real(q.codes, scale, q.zero, **q.layout)
        levels = self.real(q.codes, one, None)  # a batch of matrices has scales that broadcast
        return (levels if q.zero is None else levels - q.zero.astype(FLOAT32)) * scale

    def _product(
        self, node: Node, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None = None
    ) -> Tensor:
        name = FORMATS[node.op].computes
        return self.op(name, self._factor(a), self._factor(b), bias, **node.attrs)

    def _layer(self, node: Node) -> list[Tensor]:
        self.give_types(node)  # which checks it
        a, b = quantized_operands(node)
        if (bias := integer_bias(node)) is not None:
            assert a.scale is not None and b.scale is not None
            step = a.scale.reshape() * b.scale * node.attrs.get("alpha", 1.0)
            bias = self.real(bias, step, None, axis=-1)
        y = self._product(node, a, b, bias)
        if not (encoding := result_encoding(node)):
            return [y]
        scale, zero = encoding
        return [self.op("QuantizeLinear", y, scale.astype(FLOAT32), zero, axis=-2)]

    def _integer_product(self, node: Node) -> list[Tensor]:
        """The sums as integers. Where a scale follows, `_scaled_product` takes their place."""
        a, b = quantized_operands(node)
        total = self.round(self._product(node, a, b)).astype(dtypes.INT32)
        self._products[total] = node
        return [total]

    def _scaled_product(self, total: Tensor, factor: Tensor) -> Tensor | None:
        """An integer product times its operands' scales, as the product of the scaled operands."""
        node = self._products[total]
        a, b = quantized_operands(node)
        quantize = a.codes.behind(_CARRYING).made_by("QuantizeLinear")
        a_scale, b_scale, scales = self.const(1.0), factor, factor.made_by("Mul")
        if quantize and scales and quantize.inputs[1] in scales.inputs:
            a_scale = quantize.inputs[1]
            b_scale = scales.inputs[1] if scales.inputs[0] is a_scale else scales.inputs[0]
        is_by_column = node.op == "MatMulInteger" and b_scale.rank == 1 and b.codes.rank > 1
        if a_scale.size != 1 or not (b_scale.size == 1 or is_by_column) or factor.rank > total.rank:
            return None
        return self._product(node, a._replace(scale=a_scale), b._replace(scale=b_scale))

    def _lstm(self, node: Node) -> list[Tensor]:
        def weights(q: Tensor, *parameters: Tensor) -> Tensor:
            shape = (q.shape[0], 1, q.shape[2])
            scale, zero = (self.expand(p.reshape(q.shape[0], 1, -1), shape) for p in parameters)
            return self.real(q, scale, zero, axis=1, block_size=int(q.shape[1])).mT

        self.give_types(node)  # which checks it
        x = node.inputs
        inputs = (x[0], weights(x[1], *x[8:10]), weights(x[2], *x[10:12]), *x[3:8])
        return self.ops("LSTM", len(node.outputs), *inputs, **node.attrs)

    def _unpack(self, node: Node) -> list[Tensor]:
        self.give_types(node)  # which checks it
        (q,) = quantized_operands(node)
        return [self.unpacked(q).astype(node.output.dtype)]

    def _gather(self, node: Node) -> list[Tensor]:
        (table,) = self._unpack(node)
        return [self.gather(table, node.inputs[1], node.attrs.get("gather_axis", 0))]


def _layout(node: Node) -> dict[str, int]:
    return {"axis": node.attrs.get("axis", 1), "block_size": node.attrs.get("block_size", 0)}


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two scales or zero points are known to be equal. An absent one is 0."""
    values = [np.zeros(()) if x is None else x.value for x in (a, b)]
    first, second = (None if v is None else v.astype(float).ravel() for v in values)
    return a is b or (first is not None and second is not None and np.array_equal(first, second))


def _with_float_weights(module: Module, origins: set[str]) -> Graph:
    """What the quantized nodes compute from stored tensors alone becomes a weight."""
    graph = module.graph
    fixed, fixed_nodes = set(graph.initializers), []
    for node in graph.walk():
        is_ours = node.origin in origins or node.op in traits.VIEWS | traits.CASTS
        if node.op == "Constant" or (is_ours and fixed.issuperset(node.reads())):
            fixed.update(node.results())
            fixed_nodes.append(node)
    readers, ends = users(graph.walk()), {y.tensor for y in graph.outputs}
    wanted = [
        y
        for node in fixed_nodes
        for y in node.results()
        if node.op != "Constant"
        if y in ends or any(not fixed.issuperset(reader.results()) for reader in readers[y])
        if any(each.origin in origins for each in needed(fixed_nodes, [y])[0])
    ]
    twins = {}
    for start in range(0, len(wanted), _AT_ONCE):
        batch = wanted[start : start + _AT_ONCE]
        outputs = [Output(f"weight {index}", y) for index, y in enumerate(batch)]
        part = Graph([], outputs, fixed_nodes, graph.initializers).pruned()
        for y, value in zip(batch, Runtime().run(replace(module, graph=part), {}).values()):
            lineage.derived(value, *(x.stored for x in needed(fixed_nodes, [y])[1]))
            twins[y] = Tensor.holding(value, y.name or _stored_name(fixed_nodes, y))
    graph = graph.substituted(twins)
    return replace(graph, initializers=[*graph.initializers, *twins.values()]).pruned()


def _stored_name(nodes: list[Node], y: Tensor) -> str | None:
    """A name for a float weight, after the largest stored tensor that it comes from."""
    stored = (x for x in needed(nodes, [y])[1] if x.node is None and x.name)
    source = max(stored, key=lambda x: (x.numpy().size, not x.is_float, x.name), default=None)
    return None if source is None else f"{str(source.name).removesuffix('_quantized')}_float"
