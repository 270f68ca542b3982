"""A model's linear layers, however its file spells and stores them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from legato.ir import DType, Graph, Node, Tensor, dtypes, traits, users
from legato.quantized.formats import DEQUANTIZERS, FORMATS, QUANTIZERS, ROUNDING, computing
from legato.quantized.operands import QuantizedTensor, quantized_operands, result_encoding

_TOWARD_STORED = ROUNDING | {"Identity", "Cast", "Transpose"}
_FUSED = {
    f"com.microsoft::{op}" for op in ("Attention", "FusedGemm", "FusedMatMul", "GemmFastGelu")
}
_QUANTIZED_PRODUCTS = computing(*traits.MATRIX_PRODUCTS)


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
            if node.op in DEQUANTIZERS:
                return self._dtype(node.inputs[1])
        stored = source.stored
        return dtypes.FLOAT32 if stored is None else stored.dtype

    def _layer(self, node: Node) -> Layer | None:
        if node.op in _QUANTIZED_PRODUCTS:
            return self._quantized_layer(node)
        is_product = node.op in traits.MATRIX_PRODUCTS or node.op in _FUSED
        operand = node.input(1) if is_product else None
        if operand is None or (layer := self._with_matrix(node, operand)) is None:
            return None
        is_quantized = any(each.op in ROUNDING for each in self._source(operand)[1])
        is_stored_float = self._dtype(layer.weight) in dtypes.FLOATS
        layer = replace(layer, dtype=self._dtype(operand), is_quantized=is_quantized)
        is_float = layer.dtype in dtypes.FLOATS and (is_quantized or is_stored_float)
        return layer if is_float and not (layer.is_fused and is_quantized) else None

    def _with_matrix(
        self, node: Node, operand: Tensor, packed: QuantizedTensor | None = None
    ) -> Layer | None:
        """The layer in float32, if its right operand is made of a stored matrix."""
        weight, way = self._source(operand)
        stored = weight.stored
        if stored is None or not weight.name or not stored.size or node.attrs.get("transA"):
            return None
        shape = packed.scheme.shape(stored, **packed.layout) if packed else stored.shape
        if len(shape) != 2:
            return None
        turns = sum(n.op == "Transpose" and n.attrs.get("perm") != (0, 1) for n in way)
        turns += node.attrs.get("transB", packed is not None)  # packed rows are outputs
        depth, width = shape[::-1] if turns % 2 else shape
        layer = Layer(node, node, node.inputs[0], weight, depth, width, dtypes.FLOAT32)
        return replace(layer, is_transposed=turns % 2 == 1, gain=node.attrs.get("alpha", 1))

    def _quantized_layer(self, node: Node) -> Layer | None:
        *activation, w = quantized_operands(node)
        layer = self._with_matrix(node, w.codes, w if w.is_packed else None)
        if layer is None:
            return None
        if w.scale is None:
            scaled = self._rescaling(node)
            return self._unquantized(replace(layer, last=scaled)) if scaled else None
        layer = replace(layer, dtype=self._dtype(w.scale))
        if not activation:
            return layer
        if not FORMATS[node.op].result:
            return self._unquantized(layer)
        x_encoding = tuple(p for p in (activation[0].scale, activation[0].zero) if p is not None)
        return replace(layer, x_encoding=x_encoding, y_encoding=result_encoding(node))

    def _unquantized(self, layer: Layer) -> Layer | None:
        """The same layer, reading the floats that its input was quantized from."""
        quantizer = self.makers.get(layer.x)
        if quantizer is None or quantizer.op not in QUANTIZERS:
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
