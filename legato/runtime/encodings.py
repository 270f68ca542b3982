"""Weights that a file stores in few bits, and their way to the kernel that decodes them.

A stored plan packs its weights anew at start-up, so what only some need is imported late.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx

from legato.ir import Graph, Module, Node, Tensor, dtypes, inference
from legato.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from legato.runtime.kernels import encoded

WEIGHT = "legato::Weight"  # an op that was not applied yet to its constant inputs
BLOCKS = "legato::DequantizeBlocks"  # the weights of a MatMulNBits
_GGUF_BLOCKS = 2**12  # that are decoded at a time


class EncodedWeight(NamedTuple):
    op: str
    attrs: tuple[tuple[str, Any], ...]
    is_transposed: bool
    inputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, x: Tensor | None) -> EncodedWeight | None:
        node = None if x is None else x.made_by(WEIGHT)
        return None if node is None else cls(**node.attrs, inputs=node.inputs)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x.numpy() for x in self.inputs]

    @property
    def scaled_axis(self) -> int | None:
        """Along which a DequantizeLinear's scales or zero points vary."""
        if all(x.size == 1 for x in self.inputs[1:]):
            return None
        return dict(self.attrs).get("axis", 1) % self.inputs[0].rank

    @property
    def block(self) -> int:
        """Of a DequantizeLinear: how many elements share a scale, or 0 for a whole slice."""
        return 0 if self.scaled_axis is None else dict(self.attrs).get("block_size", 0)

    @property
    def depth_axis(self) -> int:
        """The axis, of the matrix as it is stored, along which elements share a scale."""
        if self.op in (BLOCKS, "DequantizePacked"):
            return 1
        if (axis := self.scaled_axis) is None:
            return int(self.is_transposed)
        return axis if self.block else 1 - axis

    @property
    def is_packable(self) -> bool:
        block = dict(self.attrs)["block_size"] if self.op == BLOCKS else self.block
        return block % encoded.BLOCK_MULTIPLE == 0


def pack(op: str, attrs: Any, depth_axis: int, *arrays: np.ndarray) -> np.ndarray:
    if op in ("Cast", "DequantizeLinear"):
        arrays = tuple(x.T if depth_axis == 0 else x for x in arrays)
    return PACKERS[op](*arrays, **dict(attrs))


def pack_halves(b: np.ndarray) -> np.ndarray | None:
    """Also for float32, if every element is exactly a half, as in most language models."""
    for dtype in (BFLOAT16, FLOAT16) if b.dtype == FLOAT32 else ():
        if _is_exactly(b[:1], dtype) and _is_exactly(b[-1:], dtype):
            return _exact_halves(b.T, dtype)
    return _halves(b.T) if b.dtype in dtypes.HALVES else None


def _is_exactly(x: np.ndarray, dtype: dtypes.DType) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(x.astype(dtype).astype(FLOAT32), x)


def _exact_halves(columns: np.ndarray, dtype: dtypes.DType) -> np.ndarray | None:
    if dtype == FLOAT16:
        return _halves(columns.astype(dtype)) if _is_exactly(columns, dtype) else None
    bits = columns.view(np.uint32)
    if np.bitwise_or.reduce(bits, None) & 0xFFFF:
        return None
    depth = bits.shape[1]
    if depth % 2 == 0:  # the odd elements are in place already
        words = bits[:, ::2] >> 16
        words |= bits[:, 1::2]
        return encoded.pack(dtype.name, words, depth, [], depth)
    upper = np.empty_like(bits, np.uint16)
    return _halves(np.right_shift(bits, 16, upper, casting="unsafe").view(dtype))


def _halves(columns: np.ndarray, **_: int) -> np.ndarray:
    depth = columns.shape[1]
    return encoded.pack(columns.dtype.name, _words(columns.view(np.uint16)), depth, [], depth)


def _words(fields: np.ndarray) -> np.ndarray:
    """Each row's bytes, filled up to whole words. The rows may lie side by side in memory."""
    count = 4 // fields.itemsize
    if extra := -fields.shape[1] % count:
        fields = np.pad(fields, [(0, 0), (0, extra)])
    if fields.strides[1] == fields.itemsize:
        return fields.view(np.uint32)
    words = fields[:, ::count].astype(np.uint32)
    for index in range(1, count):
        shift = 8 * fields.itemsize * index
        words |= np.left_shift(fields[:, index::count], shift, dtype=np.uint32)
    return words


def _codes(
    codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None, block: int
) -> np.ndarray:
    """`codes * scales + offsets`, in 4 bits if the codes' range allows it."""
    low, high, depth = int(codes.min()), int(codes.max()), codes.shape[1]
    bits = 4 if high - low < 16 and (offsets is not None or -8 <= low <= high < 8) else 8
    half = 1 << bits - 1
    centre = 0 if -half <= low <= high < half else low + half
    if centre:
        offsets = centre * scales + (0 if offsets is None else offsets)
    fields = (codes.astype(np.uint8) - np.uint8(centre % 256)) & np.uint8(2 * half - 1)
    if bits == 4:
        from legato.quantized.bits import packed_array

        fields = packed_array(fields, bits)
    return encoded.pack(f"int{bits}", _words(fields), depth, _factors(scales, offsets), block)


def _factors(scales: np.ndarray, offsets: np.ndarray | None) -> list[np.ndarray]:
    """As halves if they are exactly that, which spares a tenth of a 4-bit matrix."""
    factors = [x.astype(FLOAT32, copy=False) for x in (scales, offsets) if x is not None]
    for dtype in (BFLOAT16, FLOAT16):
        if all(_is_exactly(x[:1], dtype) and _is_exactly(x, dtype) for x in factors):
            return [x.astype(dtype) for x in factors]
    return factors


def _linear(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, block_size: int = 0, **_: int
) -> np.ndarray:
    is_blocked = block_size and max(scale.size, 0 if zero is None else zero.size) > 1
    block = block_size if is_blocked else x.shape[1]

    def by_block(values: np.ndarray) -> np.ndarray:
        rows = values if values.ndim == 2 else values.reshape(-1, 1)
        return np.broadcast_to(rows.astype(FLOAT32), (len(x), math.ceil(x.shape[1] / block)))

    scales, zeros = by_block(scale), by_block(np.zeros(1) if zero is None else zero)
    codes, first = x.astype(np.int16), int(zeros[0, 0])
    info = ml_dtypes.iinfo(x.dtype)
    if (zeros == first).all() and first == (info.min + info.max + 1) // 2:
        return _codes(codes - first, scales, None, block)
    return _codes(codes, scales, -zeros * scales, block)


def _unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    from legato.quantized.bits import unpacked_array

    return unpacked_array(packed, bits)[:, :count]


def _blocks(
    packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None, *,
    K: int, N: int, block_size: int, bits: int,
) -> np.ndarray:  # fmt: skip
    packed, scales = packed.reshape(N, -1), scales.reshape(N, -1).astype(FLOAT32, copy=False)
    middle, offsets = 1 << bits - 1, None
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        levels = _unpacked(zeros, bits, scales.shape[1]) if zeros.dtype == np.uint8 else zeros
        offsets = (middle - levels.astype(FLOAT32)) * scales
    if bits == 2:
        codes = _unpacked(packed, bits, K).astype(np.int8) - middle
        return _codes(codes, scales, offsets, block_size)
    signed = packed ^ np.uint8(0x88 if bits == 4 else 0x80)
    return encoded.pack(f"int{bits}", _words(signed), K, _factors(scales, offsets), block_size)


def _gguf(x: np.ndarray, *, format: str, shape: tuple[int, int], **_: int) -> np.ndarray:
    from legato.lowerings.lowerer import ToPrimitives
    from legato.quantized import gguf

    class Evaluator(ToPrimitives):
        def infer(self, node: Node) -> None:
            super().infer(node)
            if node.output.value is None:
                (value,) = inference.compute(node, *(x.value for x in node.inputs))
                node.output.learn(Tensor.holding(value))

    def decoded(blocks: np.ndarray) -> list[Any]:
        g = Evaluator(Module(Graph([], [], []), {}, {}, onnx.ModelProto()))
        parts = decode(gguf.Fields(g, g.const(blocks)))
        scales, codes, offsets = (None if part is None else part.value for part in parts)
        return [scales, np.asarray(codes, np.int8), offsets]

    size, decode = gguf.BLOCK_TYPES[format][1:]
    blocks = x.reshape(-1, size)
    pieces = [decoded(blocks[i : i + _GGUF_BLOCKS]) for i in range(0, len(blocks), _GGUF_BLOCKS)]
    scales, codes, offsets = (
        None if each[0] is None else np.concatenate(each).reshape(shape[0], -1)
        for each in zip(*pieces)
    )
    assert codes is not None and scales is not None
    return _codes(codes, scales, offsets, shape[1] // scales.shape[1])


PACKERS: dict[str, Callable[..., np.ndarray]] = {
    "Cast": _halves,
    "DequantizeLinear": _linear,
    "DequantizePacked": _gguf,
    BLOCKS: _blocks,
}
