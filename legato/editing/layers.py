"""A model's linear layers, however its file spells and stores them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from legato.ir import Graph, Node, Tensor, dtypes, traits
from legato.ir.dtypes import DType
from legato.ir.graph import users

_MICROSOFT = "com.microsoft::"
_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", _MICROSOFT + "QuantizeLinear"}
_DEQUANTIZERS = {"DequantizeLinear", _MICROSOFT + "DequantizeLinear"}
_TOWARD_STORED = {"Identity", "Cast", "Transpose", *_QUANTIZERS, *_DEQUANTIZERS}
_FUSED = {_MICROSOFT + op for op in ("Attention", "FusedGemm", "FusedMatMul", "GemmFastGelu")}
ROUNDING = frozenset(_QUANTIZERS | _DEQUANTIZERS)


@dataclass(frozen=True)
class Layer:
    """`last` makes `gain * x @ weight`, perhaps with a bias, from `depth` features to `width`."""

    node: Node  # which reads the weight
    last: Node
    x: Tensor
    weight: Tensor  # as it is stored
    depth: int
    width: int
    dtype: DType  # of the arithmetic
    is_quantized: bool = True
    is_transposed: bool = False  # whether it is stored as (width, depth)
    gain: float = 1
    x_encoding: tuple[Tensor, ...] = ()  # the scale and the zero point of an integer `x`
    y_encoding: tuple[Tensor, ...] = ()

    @property
    def is_fused(self) -> bool:
        """Whether the node goes on to compute more, so that the product cannot be had."""
        return self.node.op in _FUSED


class Layers:
    def __init__(self, graph: Graph) -> None:
        self.makers = {y: node for node in graph.walk() for y in node.results()}
        self._readers = users(graph.walk())
        self.all = [layer for node in graph.walk() if (layer := self._layer(node))]

    def is_stored(self, x: Tensor) -> bool:
        """Be it behind a cast or a decoding."""
        return self._source(x)[0].stored is not None

    def by_weight(self) -> dict[Tensor, list[Layer]]:
        """Without the weights that serve for anything else too, such as an embedding."""
        found: dict[Tensor, list[Layer]] = {}
        for layer in self.all:
            found.setdefault(layer.weight, []).append(layer)
        return {
            weight: layers
            for weight, layers in found.items()
            if set(self._ends(weight)) <= {layer.node for layer in layers}
            if len({(layer.is_transposed, layer.is_quantized) for layer in layers}) == 1
        }

    def _ends(self, x: Tensor) -> Iterator[Node]:
        for node in self._readers[x]:
            if node.op in _TOWARD_STORED:
                yield from self._ends(node.output)
            elif node.op != "Shape" and x in node.inputs:
                yield node

    def _source(self, x: Tensor) -> tuple[Tensor, list[Node]]:
        """The tensor behind an operand, and the nodes on the way there."""
        way = []
        while (node := self.makers.get(x)) and node.op in _TOWARD_STORED:
            way.append(node)
            x = node.inputs[0]
        return x, way

    def _dtype(self, x: Tensor) -> DType:
        """Of a stored tensor or an operand that is made of one."""
        source, way = self._source(x)
        for node in way:
            if code := node.attrs.get("to") or node.attrs.get("output_dtype"):
                return dtypes.from_onnx(code)
            if node.op in _DEQUANTIZERS:
                return self._dtype(node.inputs[1])
        stored = source.stored
        return dtypes.FLOAT32 if stored is None else stored.dtype

    def _layer(self, node: Node) -> Layer | None:
        op, x = node.op.removeprefix(_MICROSOFT), node.inputs
        position = 3 if op in ("QLinearMatMul", "QGemm") else 1
        if (operand := node.input(position)) is None or node.attrs.get("transA"):
            return None
        weight, way = self._source(operand)
        if (stored := weight.stored) is None or not weight.name or not stored.size:
            return None
        if op in ("MatMulNBits", "MatMulBnb4"):
            sizes = node.attrs["K"], node.attrs["N"]
            return Layer(node, node, x[0], weight, *sizes, self._dtype(x[2]))
        if stored.ndim != 2:
            return None
        turns = sum(n.op == "Transpose" and n.attrs.get("perm") != (0, 1) for n in way)
        is_transposed = (turns + node.attrs.get("transB", 0)) % 2 == 1
        depth, width = stored.shape[::-1] if is_transposed else stored.shape
        layer = Layer(node, node, x[0], weight, depth, width, dtypes.FLOAT32)
        layer = replace(layer, is_transposed=is_transposed, gain=node.attrs.get("alpha", 1))
        if op in traits.MATRIX_PRODUCTS or node.op in _FUSED:
            is_quantized = any(each.op in ROUNDING for each in way)
            layer = replace(layer, dtype=self._dtype(operand), is_quantized=is_quantized)
            is_float = layer.dtype in dtypes.FLOATS and (is_quantized or weight.is_float)
            return layer if is_float and not (layer.is_fused and is_quantized) else None
        if op in ("QLinearMatMul", "QGemm"):
            result = x[6:8] if op == "QLinearMatMul" else x[7:9]
            return replace(layer, dtype=self._dtype(x[1]), x_encoding=x[1:3], y_encoding=result)
        if op == "MatMulIntegerToFloat":
            return self._unquantized(replace(layer, dtype=self._dtype(x[3])))
        if op == "MatMulInteger" and (scaled := self._rescaling(node)):
            return self._unquantized(replace(layer, last=scaled))
        return layer if op == "DynamicQuantizeMatMul" else None

    def _unquantized(self, layer: Layer) -> Layer | None:
        quantizer = self.makers.get(layer.x)
        if quantizer is None or quantizer.op not in _QUANTIZERS:
            return None
        return replace(layer, x=quantizer.inputs[0])

    def _rescaling(self, node: Node) -> Node | None:
        """The Mul that follows an integer product, after a Cast."""
        for op in ("Cast", "Mul"):
            readers = self._readers[node.output]
            if len(readers) != 1 or readers[0].op != op:
                return None
            node = readers[0]
        return node
