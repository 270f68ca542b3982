"""A trainable twin of a quantized model, which computes what the written file will.

Its products take floats. Activations and the float32 copies of the trained weights are rounded on
the way forward, and gradients pass straight through the rounding.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from legato.autodiff.rules.quantization import STRAIGHT_THROUGH
from legato.autodiff.selection import Named
from legato.convert.dequantizing import Dequantizer
from legato.errors import UnsupportedError
from legato.ir import Graph, Module, Node, Tensor, inference, primitives, traits
from legato.ir.dtypes import FLOAT32
from legato.ir.graph import needed
from legato.lowerings.rules import quantization
from legato.lowerings.rules.microsoft.fused import DEQUANTIZE_BLOCKS
from legato.quantized.codes import Code, unpacked

# The inputs in which each op, of any domain, takes quantized weights.
_WEIGHTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("DequantizeLinear", "DequantizePacked", "GatherBlockQuantized"), (0,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat"), (0, 1)),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "QAttention"), (1,)),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), (1,)),
    **dict.fromkeys(("QLinearAdd", "QLinearMatMul", "QLinearMul"), (0, 3)),
    "QLinearConv": (3, 8),
    "QGemm": (3, 6),
    "DynamicQuantizeLSTM": (1, 2),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
    "QMoE": (2, 5, 8),
}
_GATHER = "com.microsoft::GatherBlockQuantized"


def is_quantized(graph: Graph) -> bool:
    return any(n.op_type in _WEIGHTS or n.op_type.startswith("QLinear") for n in graph.walk())


def quantized_weights(graph: Graph, results: Named) -> dict[Tensor, int]:
    """Those that reach the results, each with the number of weights that it holds."""
    found: dict[Tensor, int] = {}
    for node in Graph([], [], needed(graph.nodes, results.values())[0]).walk():
        operands = map(node.input, _WEIGHTS.get(node.op_type, ()))
        for x in (operand.behind(traits.MOVES) for operand in operands if operand is not None):
            if (value := x.stored) is not None and value.ndim and x.name and not x.is_float:
                is_packed = value.dtype == np.uint8 and "block_size" in node.attrs and node.domain
                found[x] = value.size * (8 // node.attrs.get("bits", 4) if is_packed else 1)
    return found


def with_copies(
    module: Module, trained: Container[str], seed: int
) -> tuple[Module, dict[str, Code]]:
    """Each copy has the name of its weight. One whose format has no way back gets none."""
    g = _Trainable(module, trained, seed)
    graph = g.rebuild(module.graph)
    used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
    for x in (x for x in used if x.name in g.codes and not x.is_float):
        remedy = "--freeze it, or `legato convert --dequantize` first"
        raise UnsupportedError(f"'{x.name}' is also read as plain integers; {remedy}")
    graph.inputs = [x for x in graph.inputs if x.name not in g.codes]
    return replace(module, graph=graph), g.codes


class _Trainable(Dequantizer):
    def __init__(self, module: Module, trained: Container[str], seed: int) -> None:
        super().__init__(module)
        self.trained, self.seed = trained, seed
        self.codes: dict[str, Code] = {}
        self._copies: dict[str, Tensor] = {}
        self._keeps = False  # whether the node that is being emitted stays as it is
        self._rules |= {"DynamicQuantizeLinear": self._dynamic, DEQUANTIZE_BLOCKS: self._blocks}

    def refuses(self, node: Node) -> str | None:
        is_packed = node.op in (_GATHER, DEQUANTIZE_BLOCKS) or node.op_type == "MatMulNBits"
        weight = node.input(1 if node.op_type == "MatMulNBits" else 0)
        if self._keeps or (is_packed and weight is not None and not self._trains(weight)):
            return None
        return super().refuses(node)

    def _trains(self, q: Tensor) -> bool:
        q = q.behind(traits.RESHAPES)
        is_integer = q.known_dtype is not None and quantization.is_integer(q.dtype)
        return is_integer and q.name in self.trained and q.stored is not None

    def _kept(self, op: str, *inputs: Tensor | None, **attrs: int) -> Tensor:
        self._keeps = True
        try:
            return self.op(op, *inputs, **attrs)
        finally:
            self._keeps = False

    def real(self, q: Tensor, scale: Tensor, zero: Tensor | None, **layout: int) -> Tensor:
        is_unscaled = scale is self.const(1.0)
        if self._trains(q) and not is_unscaled:
            step, offset = (quantization.spread(self, p, q, **layout) for p in (scale, zero))
            return self._rounded_copy(q, q.static_shape, _value(step), _value(offset))
        maker = q.node
        if maker is not None and maker.op in traits.MOVES | {"MaxPool", "Resize"}:
            return super().real(q, scale, zero, **layout)  # which comes back here for its input
        if zero is not None and zero.dtype != q.dtype:
            return quantization.dequantize_linear(self, q, scale.astype(FLOAT32), zero, **layout)
        return self._kept("DequantizeLinear", q, scale.astype(FLOAT32), zero, **layout)

    def _dynamic(self, node: Node) -> list[Tensor]:
        """The range follows the batch, but is not learned from."""
        x = node.inputs[0]
        _, scale, zero = quantization.dynamic_quantize_linear(self, self.stop_gradient(x))
        return [self.op("QuantizeLinear", x, scale, zero), scale, zero]

    def _blocks(self, node: Node) -> list[Tensor]:
        rows, depth, size, bits = (node.attrs[k] for k in ("N", "K", "block_size", "bits"))
        table = self._packed_copy(node.inputs[0], node.inputs[1], node.input(2), rows, size, bits)
        return [self.narrow(table, 1, 0, depth)]

    def _gather(self, node: Node) -> list[Tensor]:
        data, indices, scales = node.inputs[:3]
        size, axis = node.attrs.get("block_size", 128), node.attrs.get("quantize_axis", 1)
        if data.dtype != np.uint8:
            table = self.real(data, scales, node.input(3), axis=axis, block_size=size)
        elif data.rank == 2 and axis in (1, -1):
            bits, rows = node.attrs.get("bits", 4), int(data.shape[0])
            table = self._packed_copy(data, scales, node.input(3), rows, size, bits)
        else:
            return super()._gather(node)
        return [self.gather(table, indices, node.attrs.get("gather_axis", 0)).astype(scales.dtype)]

    def _packed_copy(
        self, q: Tensor, scales: Tensor, zeros: Tensor | None, rows: int, size: int, bits: int
    ) -> Tensor:
        """A matrix whose rows are packed bytes, in blocks of `size` weights."""
        scale = _value(scales).reshape(rows, -1)
        zero = np.full(scale.shape, 2 ** (bits - 1))
        if zeros is not None:
            zero = _value(zeros).reshape(rows, -1)
            zero = zero if zeros.is_float else unpacked(zero, bits)[:, : scale.shape[1]]
        depth = int(q.size) * (8 // bits) // rows
        if depth % size:  # the last block is short
            scale, zero = (np.repeat(p, size, 1)[:, :depth] for p in (scale, zero))
        shape = (rows, scale.shape[1], depth // scale.shape[1])
        weights = self._rounded_copy(q, shape, scale[..., None], zero[..., None], bits)
        return weights.reshape(rows, depth)

    def _rounded_copy(
        self,
        q: Tensor,
        shape: tuple[int, ...],
        scale: np.ndarray,
        zero: np.ndarray,
        bits: int | None = None,
    ) -> Tensor:
        q = q.behind(traits.RESHAPES)
        name = str(q.name)
        code = Code(np.asarray(q.stored), shape, scale.astype(FLOAT32), zero.astype(FLOAT32), bits)
        if name not in self.codes:
            self.codes[name] = code
            self._copies[name] = self.initializer(name, code.copy(name, self.seed))
        elif not np.array_equal(code.scale, self.codes[name].scale):
            raise UnsupportedError(f"'{name}' is read with two different scales; --freeze it")
        code, copy = self.codes[name], self._copies[name]
        low, high = (self.const(bound - code.zero, FLOAT32) for bound in code.bounds)
        steps = self.round(self.stop_gradient(copy) / self.const(code.step))
        rounded = self.minimum(self.maximum(steps, low), high) * self.const(code.scale)
        return self.op(STRAIGHT_THROUGH, rounded, copy)


def _value(x: Tensor) -> np.ndarray:
    """Of a scale or a zero point, which may be computed from stored ones."""
    if (known := x.stored) is not None:
        return known
    node = x.node
    if node is None or not primitives.is_primitive(node) or node.is_legacy:
        raise UnsupportedError("a trained weight needs a stored scale and zero point; --freeze it")
    arrays = (None if operand is None else _value(operand) for operand in node.inputs)
    return inference.compute(node, *arrays)[0]
