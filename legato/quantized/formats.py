"""The table of quantized ops. Every pass learns from it what a node stores, and how.

A new op is one entry of `FORMATS`, and a new way to store a tensor is one `Scheme` above it. An op
that only decodes, or that is a float op between codes, gets its lowering from its entry. A product
or a fused op, such as MatMulNBits, also needs a lowering, which calls its scheme's `decode`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from legato.ir import Node, Tensor
from legato.quantized import blocks, gguf, linear
from legato.quantized.codes import Code

DEQUANTIZE_BLOCKS = "legato::DequantizeBlocks"  # the weights of a MatMulNBits
_MS = "com.microsoft::"

# The keywords that a scheme's functions take for one of a node's tensors.
Layout = Callable[[Node], dict[str, Any]]


class Scheme(NamedTuple):
    """A way to store floats as codes."""

    # (stored array, **layout): the shape of the floats.
    shape: Callable[..., tuple[int, ...]]
    # (g, codes, scale, zero, **layout): the floats. Inputs that are absent at the end are left out.
    decode: Callable[..., Tensor]
    # (g, codes, scale, zero, **layout): what encodes other floats in their place, if that can be.
    code: Callable[..., Code | None] | None = None


LINEAR = Scheme(lambda stored, **_: stored.shape, linear.decode, linear.code)
N_BITS = Scheme(blocks.matrix_shape, blocks.decode_n_bits, blocks.n_bits_code)
BNB4 = Scheme(blocks.matrix_shape, blocks.decode_bnb4)
TABLE = Scheme(blocks.unpacked_shape, blocks.decode_table, blocks.table_code)
EXPERTS = Scheme(blocks.unpacked_shape, blocks.decode_experts)
GGUF = Scheme(lambda stored, shape=(), **_: tuple(shape), gguf.decode)


def _attributes(*names: str) -> Layout:
    return lambda node: {name: node.attrs[name] for name in names if name in node.attrs}


def _axis(axis: int) -> Layout:
    """Along which a vector of scales runs."""
    return lambda node: {"axis": axis}


class Slot(NamedTuple):
    """The inputs of an op that hold one quantized tensor."""

    codes: int
    scale: int | None = None
    zero: int | None = None
    layout: Layout = _attributes()
    scheme: Scheme = LINEAR


class QuantizedOp(NamedTuple):
    computes: str  # the op that it stands for on floats
    operands: tuple[Slot, ...] = ()  # of a product, the weight is the last
    result: tuple[int, ...] = ()  # the inputs that hold the result's scale and zero point
    bias: int | None = None  # an input of int32, whose scale is the product of the operands'
    repeats: bool = False  # whether any number of operands like the last follow it

    @property
    def scales(self) -> list[int]:
        return [slot.scale for slot in self.operands if slot.scale] + list(self.result[:1])


def _gemm_weight(node: Node) -> dict[str, Any]:
    return {"axis": 0 if node.attrs.get("transB") else 1}


def _n_bits(node: Node) -> dict[str, Any]:
    return _attributes("K", "N", "block_size", "bits")(node) | {"block_ids": node.input(4)}


def _experts(layer: int) -> Layout:
    def layout(node: Node) -> dict[str, Any]:
        own = node.attrs.get(f"fc{layer}_expert_weight_bits")
        return {"bits": own or node.attrs.get("expert_weight_bits", 4)}

    return layout


_ROWS, _COLUMNS, _FILTERS = _axis(-2), _axis(-1), _axis(0)
_LINEAR = _attributes("axis", "block_size", "output_dtype")
_GGUF = _attributes("format", "shape", "output_dtype")
_BNB4 = _attributes("K", "N", "block_size", "quant_type")
_TABLE = _attributes("bits", "block_size", "gather_axis", "quantize_axis")

_QUANTIZE = QuantizedOp("Identity", result=(1, 2))
_DEQUANTIZE = QuantizedOp("Identity", (Slot(0, 1, 2, _LINEAR),))
_CONV = QuantizedOp("Conv", (Slot(0, 1, 2), Slot(3, 4, 5, _FILTERS)), result=(6, 7), bias=8)
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")

FORMATS: dict[str, QuantizedOp] = {
    # From floats to codes, and back
    "QuantizeLinear": _QUANTIZE,
    _MS + "QuantizeLinear": _QUANTIZE,
    "DynamicQuantizeLinear": QuantizedOp("Identity"),
    "DequantizeLinear": _DEQUANTIZE,
    _MS + "DequantizeLinear": _DEQUANTIZE,
    "DequantizePacked": QuantizedOp("Identity", (Slot(0, layout=_GGUF, scheme=GGUF),)),
    DEQUANTIZE_BLOCKS: QuantizedOp("Identity", (Slot(0, 1, 2, _n_bits, N_BITS),)),
    # Quantized weights, in ops that take and give floats
    _MS + "MatMulNBits": QuantizedOp("MatMul", (Slot(1, 2, 3, _n_bits, N_BITS),)),
    _MS + "MatMulBnb4": QuantizedOp("MatMul", (Slot(1, 2, None, _BNB4, BNB4),)),
    _MS + "GatherBlockQuantized": QuantizedOp("Gather", (Slot(0, 2, 3, _TABLE, TABLE),)),
    _MS + "DynamicQuantizeMatMul": QuantizedOp("MatMul", (Slot(1, 2, 3, _COLUMNS),)),
    _MS + "DynamicQuantizeLSTM": QuantizedOp(
        "LSTM", (Slot(1, 8, 9, _axis(0)), Slot(2, 10, 11, _axis(0)))
    ),
    _MS + "QEmbedLayerNormalization": QuantizedOp(
        _MS + "EmbedLayerNormalization", tuple(Slot(2 + i, 8 + i, 13 + i) for i in range(5))
    ),
    _MS + "QMoE": QuantizedOp(
        _MS + "MoE",
        tuple(Slot(2 + 3 * i, 3 + 3 * i, 11 + i, _experts(1 + i), EXPERTS) for i in range(3)),
    ),
    # Products of codes. The first two give int32, which a later Mul scales
    "MatMulInteger": QuantizedOp("MatMul", (Slot(0, None, 2, _ROWS), Slot(1, None, 3, _COLUMNS))),
    "ConvInteger": QuantizedOp("Conv", (Slot(0, None, 2), Slot(1, None, 3, _FILTERS))),
    _MS + "MatMulIntegerToFloat": QuantizedOp(
        "MatMul", (Slot(0, 2, 4, _ROWS), Slot(1, 3, 5, _COLUMNS))
    ),
    _MS + "QAttention": QuantizedOp(_MS + "Attention", (Slot(0, 3, 6), Slot(1, 4, 7, _COLUMNS))),
    # From codes to codes
    "QLinearConv": _CONV,
    _MS + "QLinearConv": _CONV,
    "QLinearMatMul": QuantizedOp(
        "MatMul", (Slot(0, 1, 2, _ROWS), Slot(3, 4, 5, _COLUMNS)), result=(6, 7)
    ),
    _MS + "QGemm": QuantizedOp(
        "Gemm", (Slot(0, 1, 2), Slot(3, 4, 5, _gemm_weight)), result=(7, 8), bias=6
    ),
    _MS + "QLinearAdd": QuantizedOp("Add", (Slot(0, 1, 2), Slot(3, 4, 5)), result=(6, 7)),
    _MS + "QLinearMul": QuantizedOp("Mul", (Slot(0, 1, 2), Slot(3, 4, 5)), result=(6, 7)),
    _MS + "QLinearWhere": QuantizedOp("Where", (Slot(1, 2, 3), Slot(4, 5, 6)), result=(7, 8)),
    _MS + "QLinearConcat": QuantizedOp("Concat", (Slot(2, 3, 4),), result=(0, 1), repeats=True),
    **{f"{_MS}QLinear{op}": QuantizedOp(op, (Slot(0, 1, 2),), result=(3, 4)) for op in _UNARY},
}


def computing(*ops: str) -> frozenset[str]:
    """The quantized ops that stand for these float ops."""
    return frozenset(op for op, entry in FORMATS.items() if entry.computes in ops)


QUANTIZERS = frozenset(op for op in computing("Identity") if not FORMATS[op].operands)
DEQUANTIZERS = computing("Identity") - QUANTIZERS
# The ops of Q/DQ pairs: a tensor that passes them keeps its shape and, but for rounding, its value.
ROUNDING = QUANTIZERS | {op for op in DEQUANTIZERS if FORMATS[op].operands[0].scheme is LINEAR}
# They have no scales, and give the sums as int32.
INTEGER_PRODUCTS = frozenset(
    op for op in computing("Conv", "MatMul") if FORMATS[op].operands[0].scale is None
)
