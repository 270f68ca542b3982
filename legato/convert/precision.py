"""`--dtype`: another floating-point type, but float32 where a half would overflow."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from legato.ir import Graph, Module, Node, Output, Tensor, dtypes, primitives, schemas, traits
from legato.ir.dtypes import FLOAT16, FLOAT32, DType
from legato.legalize.legalizer import Job, Legalizer
from legato.legalize.retyping import saturated
from legato.legalize.signatures import named_dtype, operand_dtypes, signature

_SUMS = frozenset(
    """CumProd CumSum GlobalAveragePool GlobalLpPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMean ReduceProd ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
# Norms, losses, and ops whose operands are coordinates or scales.
_DELICATE = frozenset(
    """DFT DequantizeLinear Det DynamicQuantizeLinear GroupNormalization InstanceNormalization LRN
    LayerNormalization LpNormalization MeanVarianceNormalization NegativeLogLikelihoodLoss
    QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RoiAlign STFT
    SoftmaxCrossEntropyLoss""".split()  # noqa: SIM905
)
# What a sum's terms go through in an exported norm or softmax.
_GROWING = frozenset({"Abs", "Exp", "Mul", "Pow"})
# Beside the elementwise primitives, the ops whose results are as large as their operands.
_PASSING = traits.MOVES | {"Abs", "Ceil", "Clip", "Reciprocal", "ReduceMax", "ReduceMin", "Sum"}
_UNMOVABLE = frozenset({"BitCast", "CastLike", "Constant", "If", "Loop", "Scan"})


def lowest_opset(module: Module, dtype: DType) -> int:
    """The first opset, from the model's own on, at which its ops take the dtype if any does."""
    needed = module.opset
    moved = set(module.graph.walk()) - needing_float32(module.graph)
    for op in {node.op for node in moved if any(y.is_float for y in node.results())}:
        for opset in range(module.opset, schemas.NEWEST + 1):
            if any(dtype in formal.allowed for formal in signature(op, opset)[1]):
                needed = max(needed, opset)
                break
    return needed


class Converter(Legalizer):
    """It replays a graph that has its types."""

    def __init__(self, module: Module, job: Job, dtype: DType, io_dtype: bool) -> None:
        super().__init__(module, job)
        self.dtype, self.io_dtype = dtype, io_dtype
        self._wide = needing_float32(module.graph) if dtype in dtypes.HALVES else set()

        self._moving: Node | None = None  # the source node whose twin is being emitted

    def _changes(self, node: Node) -> dict[DType, DType]:
        """The dtypes that a node of the model still has to give up."""
        source = self.source_node
        if node.op != source.op or node.op in _UNMOVABLE or self.retyper.is_casting:
            return {}
        wanted = FLOAT32 if source in self._wide else self.dtype
        operands = () if source is self._moving else operand_dtypes(node)
        held = {dtype for formal, dtype in operands if wanted in formal.allowed}
        return dict.fromkeys(held & dtypes.FLOATS - {wanted}, wanted)

    def refuses(self, node: Node) -> str | None:
        return "it has another dtype" if self._changes(node) else super().refuses(node)

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.is_legacy or not (changes := self._changes(node)):
            return super().lower(node)
        self._moving = self.source_node
        try:
            return self.retyper.retyped(node, changes, like=self.source_node)
        finally:
            self._moving = None

    def rebuild(self, graph: Graph, mapping: dict[Tensor, Tensor] | None = None) -> Graph:
        if not self.io_dtype:
            return super().rebuild(graph, mapping)
        mapping = self.adopt_inputs(graph)
        for old, new in mapping.items():
            if old.is_float and old.dtype != self.dtype:
                new.known_dtype, new.declared = self.dtype, self._redeclared(old.declared)
                new.default = None if old.default is None else saturated(old.default, self.dtype)
                mapping[old] = self.retyper.back(new, old.dtype)
        outputs = [
            Output(name, self.retyper.forth(y, self.dtype), self._redeclared(declared))
            if y.is_float
            else Output(name, y, declared)
            for (name, _, declared), y in zip(graph.outputs, self.replay(graph, mapping))
        ]
        return self.finish(outputs, graph)

    def _redeclared(self, declared: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto | None:
        if (info := copy.deepcopy(declared)) is not None:
            info.type.tensor_type.elem_type = dtypes.to_onnx(self.dtype)
        return info


def needing_float32(graph: Graph) -> set[Node]:
    """The nodes that half precision would spoil.

    A sum, a count or an epsilon needs the range until it meets ordinary data, as in the division
    that ends a norm. A mask's huge value stays huge whatever it is combined with, until a softmax.
    """
    wide: set[Node] = set()
    large: set[Tensor] = set()
    huge: set[Tensor] = set()
    for node in _inner_first(graph):
        floats = [x for x in node.inputs if x is not None and x.is_float]
        data = [x for x in floats if x.value is None]
        extremes = [x.value for x in floats if x.value is not None and _is_extreme(x.value)]
        if node.op == "ConstantOfShape" and _is_extreme(node.attrs.get("value", np.zeros(1))):
            extremes.append(node.attrs["value"])
        ends = {output.tensor for body in node.subgraphs() for output in body.outputs}
        is_huge = not huge.isdisjoint([*floats, *ends]) or any(map(_is_huge, extremes))
        takes_large = _passes(node) and not large.isdisjoint(floats)
        makes_large = node.op in _SUMS or _counts(node)
        if makes_large or takes_large or is_huge or extremes or node.op in _DELICATE:
            wide.add(node)
        if makes_large or (takes_large and large.issuperset(data)) or (extremes and _passes(node)):
            large.update(node.results())
        if is_huge and (ends or _passes(node)) and node.op not in ("Clip", "Max", "Min"):
            huge.update(node.results())
        term = node.inputs[0].node if node.op in _SUMS else None
        while term is not None and term.op in _GROWING:
            wide.add(term)
            term = term.inputs[0].node
    return wide


def _inner_first(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for body in node.subgraphs():
            yield from _inner_first(body)
        yield node


def _passes(node: Node) -> bool:
    if node.op == "MatMul":  # an outer product, as of positions and frequencies
        return (node.inputs[0].known_shape or ())[-1:] == (1,)
    record = primitives.PRIMITIVES.get(node.op)
    return node.op in (*_PASSING, "ConstantOfShape") or bool(record and record.is_elementwise)


def _counts(node: Node) -> bool:
    """Whether it makes floats of sizes, positions or integer sums, which halves cannot hold."""
    if node.op == "Cast" and named_dtype(node) in dtypes.FLOATS:
        return node.inputs[0].known_dtype in (dtypes.INT32, dtypes.INT64)
    return node.op == "Range" and node.inputs[0].is_float


def _is_huge(array: np.ndarray) -> bool:
    """Whether a finite element is beyond float16. In bfloat16, float32's largest overflows too."""
    largest = float(np.finfo(FLOAT16).max)
    if not array.size or (-largest <= float(array.min()) and float(array.max()) <= largest):
        return False
    return bool((np.isfinite(array) & (np.abs(array.astype(np.float64)) > largest)).any())


def _is_extreme(array: np.ndarray) -> bool:
    """Whether it is huge, or is an epsilon that float16 would round away."""
    if array.dtype not in dtypes.FLOATS:
        return False
    is_tiny = array.size == 1 and 0 < abs(array.item()) < float(np.finfo(FLOAT16).smallest_normal)
    return bool(is_tiny) or _is_huge(array)
