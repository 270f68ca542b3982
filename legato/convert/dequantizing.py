"""`--dequantize`: float weights and float arithmetic in place of every quantized form.

A quantized tensor is followed back to the floats that it was made from. Of a QuantizeLinear, only
the clipping stays, since quantizers drop a Relu or a Clip that it makes needless.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from legato.convert.running import Trier
from legato.ir import Graph, Module, Node, Output, Tensor, dtypes, traits
from legato.ir.dtypes import FLOAT32
from legato.ir.graph import needed, users
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.rules import quantization

_MICROSOFT = "com.microsoft::"
# These are opened up, which leads to the forms that `Dequantizer` knows.
_OPENED = {"DequantizePacked", "DynamicQuantizeLinear"} | {
    _MICROSOFT + op
    for op in """DequantizeLinear DynamicQuantizeMatMul MatMulBnb4 MatMulIntegerToFloat MatMulNBits
    NhwcMaxPool QAttention QEmbedLayerNormalization QMoE QuantizeLinear""".split()  # noqa: SIM905
}
# These commute with a positive scale and a shift. Operands of the result's type are data.
_CARRYING = traits.MOVES | {"Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Resize", "Where"}
_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_AT_ONCE = 16  # weights that one run computes


def dequantized(module: Module, runner: Trier) -> Module:
    g = Dequantizer(module)
    module = replace(module, graph=g.rebuild(module.graph))
    return replace(module, graph=_with_float_weights(module, g.origins, runner))


class Dequantizer(Lowerer):
    verbatim = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.origins: set[str] = set()  # of the nodes that were quantized
        self._products: dict[Tensor, Node] = {}  # the integer product that each stands for
        self._rules = {
            "DequantizeLinear": self._dequantize,
            "QLinearConv": self._qlinear,
            "QLinearMatMul": self._qlinear,
            **dict.fromkeys(_PRODUCTS, self._integer_product),
            _MICROSOFT + "QGemm": self._gemm,
            _MICROSOFT + "DynamicQuantizeLSTM": self._lstm,
            _MICROSOFT + "GatherBlockQuantized": self._gather,
        }

    def refuses(self, node: Node) -> str | None:
        is_linear = node.op.startswith(_MICROSOFT + "QLinear")
        if node.op in self._rules or node.op in _OPENED or is_linear:
            return "it is quantized"
        return super().refuses(node)

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if self.refuses(node) == "it is quantized":
            self.origins.add(node.origin)
        return self._rules.get(node.op, super().lower)(node)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        for total, factor in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if (y := self._scaled_product(total, factor)) is not None:
                self.origins.add(node.origin)
                return [y]
        return super().add(node, verbatim)

    def real(self, q: Tensor, scale: Tensor, zero: Tensor | None, **layout: int) -> Tensor:
        """What a quantized tensor stands for, in float32 and without its rounding."""
        if maker := q.made_by("QuantizeLinear"):
            x, parameters = self._clipped(maker), (maker.inputs[1], maker.input(2))
            is_single = scale.size == 1 or _layout(maker) == layout
            if is_single and all(map(_equal, parameters, (scale, zero))):
                return x
            step, offset = (quantization.spread(self, p, x, **_layout(maker)) for p in parameters)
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
        return quantization.dequantize_linear(self, q, scale.astype(FLOAT32), zero, **layout)

    def _carries(self, node: Node, scale: Tensor, zero: Tensor | None) -> bool:
        is_single = all(p is None or p.size == 1 for p in (scale, zero))
        return is_single and not node.is_legacy and node.output.dtype.itemsize <= 2

    def _clipped(self, quantize: Node) -> Tensor:
        x, scale, zero = quantize.inputs[0].astype(FLOAT32), quantize.inputs[1], quantize.input(2)
        if scale.value is None:  # it was chosen to fit
            return x
        step, offset = (quantization.spread(self, p, x, **_layout(quantize)) for p in (scale, zero))
        low, high = ((end - offset) * step for end in quantization.limits(quantize.output.dtype))
        if low.rank or low.value is None or high.value is None:
            return self.minimum(self.maximum(x, low), high)
        bounds = self.const(low.value), self.const(high.value)
        earlier = x.behind(traits.VIEWS | {"Flatten", "MaxPool"}).made_by("Clip")
        return x if earlier and earlier.inputs[1:] == bounds else self.op("Clip", x, *bounds)

    def _dequantize(self, node: Node) -> list[Tensor]:
        q, scale, code = *node.inputs[:2], node.attrs.get("output_dtype")
        y = self.real(q, scale, node.input(2), **_layout(node))
        return [y.astype(dtypes.from_onnx(code) if code else scale.dtype)]

    def _product(
        self, op: str, a: Sequence[Tensor | None], b: Sequence[Tensor | None], **attrs: object
    ) -> Node:
        """Of two operands that are each a tensor, a scale and a zero point."""
        operands = []
        for (q, scale, zero), axis in zip((a, b), (1, 0) if op == "Conv" else (-2, -1)):
            assert q is not None and scale is not None
            if all(p is None or p.size == 1 or p.rank == 1 for p in (scale, zero)):
                operands.append(self.real(q, scale, zero, axis=axis))
            else:
                levels = self.real(q, self.const(1.0), None)
                operands.append((levels if zero is None else levels - zero.astype(FLOAT32)) * scale)
        return self.draft(op, 1, *operands, **attrs)

    def _emitted_with(self, product: Node, bias: Tensor | None) -> Tensor:
        return self.op(product.op, *product.inputs, bias, **product.attrs)

    def _qlinear(self, node: Node) -> list[Tensor]:
        x, op = node.inputs, node.op.removeprefix("QLinear")
        bias = self.real(x[8], x[1].reshape() * x[4], None, axis=0) if len(x) > 8 else None
        y = self._emitted_with(self._product(op, x[:3], x[3:6], **node.attrs), bias)
        return [self.op("QuantizeLinear", y, x[6].astype(FLOAT32), x[7], axis=-2)]

    def _gemm(self, node: Node) -> list[Tensor]:
        a, a_scale, a_zero, b, b_scale, b_zero = node.inputs[:6]
        c, y_scale, y_zero = map(node.input, (6, 7, 8))
        weights = self.real(b, b_scale, b_zero, axis=0 if node.attrs.get("transB") else 1)
        factor = a_scale.reshape() * b_scale * node.attrs.get("alpha", 1.0)
        bias = None if c is None else self.real(c, factor, None, axis=-1)
        y = self.op("Gemm", self.real(a, a_scale, a_zero), weights, bias, **node.attrs)
        return [y if y_scale is None else self.op("QuantizeLinear", y, y_scale, y_zero)]

    def _integer_product(self, node: Node) -> list[Tensor]:
        """This one dies if a scale follows."""
        one, (a, b), (a_zero, b_zero) = self.const(1.0), node.inputs[:2], map(node.input, (2, 3))
        product = self._product(
            _PRODUCTS[node.op], (a, one, a_zero), (b, one, b_zero), **node.attrs
        )
        total = self.round(self._emitted_with(product, None)).astype(dtypes.INT32)
        self._products[total] = node
        return [total]

    def _scaled_product(self, total: Tensor, factor: Tensor) -> Tensor | None:
        """An integer product, cast, times the product of its operands' scales."""
        cast = total.made_by("Cast")
        node = self._products.get(cast.inputs[0]) if cast and total.dtype == FLOAT32 else None
        if node is None:
            return None
        a, b = node.inputs[:2]
        quantize, scales = a.behind(_CARRYING).made_by("QuantizeLinear"), factor.made_by("Mul")
        a_scale, b_scale = self.const(1.0), factor
        if quantize and scales and quantize.inputs[1] in scales.inputs:
            a_scale = quantize.inputs[1]
            b_scale = scales.inputs[scales.inputs[0] is a_scale]
        is_by_column = node.op == "MatMulInteger" and b_scale.rank == 1 and b.rank > 1
        if a_scale.size != 1 or not (b_scale.size == 1 or is_by_column) or factor.rank > total.rank:
            return None
        operands = (a, a_scale, node.input(2)), (b, b_scale, node.input(3))
        return self._emitted_with(self._product(_PRODUCTS[node.op], *operands, **node.attrs), None)

    def _lstm(self, node: Node) -> list[Tensor]:
        def weights(q: Tensor, *parameters: Tensor) -> Tensor:
            scale, zero = (p.reshape(q.shape[0], 1, -1) for p in parameters)
            if scale.shape[2] == 1:
                return self.real(q, scale.reshape(-1), zero.reshape(-1), axis=0).mT
            return self.real(q, scale, zero, axis=1, block_size=int(q.shape[1])).mT

        x = node.inputs
        inputs = (x[0], weights(x[1], *x[8:10]), weights(x[2], *x[10:12]), *x[3:8])
        return self.ops("LSTM", len(node.outputs), *inputs, **node.attrs)

    def _gather(self, node: Node) -> list[Tensor]:
        data, indices, *others = node.inputs
        axis = node.attrs.get("gather_axis", 0)
        (table,) = super().lower(
            replace(node, inputs=(data, self.arange(data.shape[axis]), *others))
        )
        assert table is not None
        return [self.gather(table, indices, axis)]


def _layout(node: Node) -> dict[str, int]:
    return {"axis": node.attrs.get("axis", 1), "block_size": node.attrs.get("block_size", 0)}


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    """As scales or zero points."""
    values = [np.zeros(()) if x is None else x.value for x in (a, b)]
    first, second = (None if v is None else v.astype(float).ravel() for v in values)
    return a is b or (first is not None and second is not None and np.array_equal(first, second))


def _with_float_weights(module: Module, origins: set[str], runner: Trier) -> Graph:
    """The floats that the quantized nodes compute from stored tensors alone become weights."""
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
        if y.is_float and node.op != "Constant"
        if y in ends or any(not fixed.issuperset(reader.results()) for reader in readers[y])
        if any(each.origin in origins for each in needed(fixed_nodes, [y])[0])
    ]
    twins = {}
    for start in range(0, len(wanted), _AT_ONCE):
        batch = wanted[start : start + _AT_ONCE]
        outputs = [Output(f"weight {index}", y) for index, y in enumerate(batch)]
        part = Graph([], outputs, fixed_nodes, graph.initializers).pruned()
        for y, value in zip(batch, runner.run(replace(module, graph=part), {}).values()):
            twins[y] = Tensor.holding(value, y.name or _stored_name(fixed_nodes, y))
    graph = graph.substituted(twins)
    return replace(graph, initializers=[*graph.initializers, *twins.values()]).pruned()


def _stored_name(nodes: list[Node], y: Tensor) -> str | None:
    """After the largest stored tensor that it comes from."""
    stored = (x for x in needed(nodes, [y])[1] if x.node is None and x.name)
    source = max(stored, key=lambda x: (x.numpy().size, not x.is_float, x.name), default=None)
    return None if source is None else f"{str(source.name).removesuffix('_quantized')}_float"
