"""onnxruntime's weights of a few bits, which have a scale for each block.

Integers are packed into bytes along each row, and so are their zero points. A zero point that is
left out is the middle of the range.
"""

from typing import Any

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims, dtypes, traits
from legato.ir.dtypes import FLOAT32
from legato.quantized import linear
from legato.quantized.bits import unpacked, unpacked_array
from legato.quantized.codes import Code, is_integer, stored_value
from legato.quantized.linear import spread

_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
# What the 16 codes of bitsandbytes stand for, by `quant_type`: FP4, and QLoRA's NormalFloat.
_CODE_BOOKS = {
    0: [*_FP4, *(-value for value in _FP4)],
    1: [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}  # fmt: skip


def matrix_shape(stored: np.ndarray, *, N: int = 0, K: int = 0, **_: object) -> tuple[int, ...]:
    """Without the padding of the last block. A projection that was left out has no bytes."""
    return (N if stored.size else 0), K


def unpacked_shape(stored: np.ndarray, *, bits: int = 4, **_: int) -> tuple[int, ...]:
    """Only uint8 is packed: the other types hold one weight in each element."""
    per_element = 8 // bits if stored.dtype == np.uint8 and bits > 0 else 1
    return *stored.shape[:-1], stored.shape[-1] * per_element


def _packed_code(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, rows: int, block_size: int, bits: int
) -> Code:
    """Its levels are (rows, blocks, block_size), or (rows, depth, 1) if the last block is short."""
    scale = stored_value(scales).reshape(rows, -1)
    zero = np.full(scale.shape, 2 ** (bits - 1))
    if zeros is not None:
        zero = stored_value(zeros).reshape(rows, -1)
        zero = zero if zeros.is_float else unpacked_array(zero, bits)[:, : scale.shape[1]]
    depth = int(packed.size) * (8 // bits) // rows
    if depth % block_size:
        scale, zero = (np.repeat(p, block_size, 1)[:, :depth] for p in (scale, zero))
    shape = (rows, scale.shape[1], depth // scale.shape[1])
    scale, zero = (p[..., None].astype(FLOAT32) for p in (scale, zero))
    return Code(stored_value(packed.behind(traits.RESHAPES)), shape, scale, zero, bits)


def decode_n_bits(
    g: Builder,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    block_ids: Tensor | None = None,
) -> Tensor:
    """The (N, K) weights of MatMulNBits. `block_ids` may give each column another block."""
    blocks = dims.ceil_div(K, block_size)

    def by_column(per_block: Tensor) -> Tensor:
        ids = g.arange(K) / block_size if block_ids is None else g.narrow(block_ids, 0, 0, K)
        return g.gather(per_block, ids, 1)

    levels = g.narrow(unpacked(g, packed.reshape(N, -1), bits, scales.dtype), 1, 0, K)
    if zeros is None:
        levels -= 1 << (bits - 1)
    elif zeros.is_float:
        levels -= by_column(zeros.reshape(N, blocks))
    else:
        levels -= by_column(unpacked(g, zeros.reshape(N, -1), bits, scales.dtype))
    return levels * by_column(scales.reshape(N, blocks))


def n_bits_code(
    g: Builder, packed: Tensor, scales: Tensor, zeros: Tensor | None, **layout: Any
) -> Code | None:
    if layout.get("block_ids") is not None:
        return None
    rows, block_size, bits = layout["N"], layout["block_size"], layout.get("bits", 4)
    return _packed_code(packed, scales, zeros, rows, block_size, bits)


def decode_bnb4(
    g: Builder, packed: Tensor, scales: Tensor, *, K: int, N: int, block_size: int, quant_type: int
) -> Tensor:
    """MatMulBnb4's (N, K) weights. Blocks run across rows, and a byte's high half comes first."""
    if quant_type not in _CODE_BOOKS:
        raise ModelError(f"quant_type must be 0 or 1, not {quant_type}")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, not {block_size}")
    dims.same(packed.size, dims.ceil_div(N * K, 2), "the numbers of bytes given and needed")
    book = _CODE_BOOKS[quant_type]
    pairs = g.const([(high, low) for high in book for low in book], scales.dtype)
    values = g.narrow(g.gather(pairs, packed.astype(dtypes.INT32)).reshape(-1), 0, 0, N * K)
    return (values * spread(g, scales.reshape(-1), values, 0, block_size)).reshape(N, K)


def decode_rows(
    g: Builder,
    data: Tensor,
    places: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The slices at `places` of GatherBlockQuantized's table, in float32."""
    axis, blocked = (dims.axis_index(a, data.rank) for a in (gather_axis, quantize_axis))
    is_bytes = data.dtype == np.uint8
    is_packed = is_bytes and bits != 8
    if is_bytes and bits not in (2, 4, 8):
        raise ModelError(f"bits must be 2, 4 or 8, not {bits}")
    if is_packed and axis in (blocked, data.rank - 1):
        raise ModelError("packed bytes cannot be gathered along their blocks or their last axis")
    if block_size < 0:
        raise ModelError(f"block_size cannot be {block_size}")
    block_size = block_size or int(data.shape[blocked])
    block_places = places / block_size if axis == blocked else places

    def picked(table: Tensor, where: Tensor) -> Tensor:
        if table.dtype not in dtypes.ORDINARY:  # which Gather does not take
            table = table.astype(np.int8 if is_integer(table.dtype) else FLOAT32)
        rows = g.gather(table, where, axis)
        return unpacked(g, rows, bits, FLOAT32) if is_packed else rows.astype(FLOAT32)

    levels = picked(data, places)
    is_shared = scales.shape_of_rank(data.rank)[axis] == 1
    steps = g.gather(scales, block_places * 0 if is_shared else block_places, axis)

    def by_element(per_block: Tensor) -> Tensor:
        if axis == blocked:
            return per_block.astype(FLOAT32)
        along = blocked if blocked < axis else blocked + places.rank - 1
        return spread(g, per_block, levels, along, block_size)

    if zeros is not None:
        levels -= by_element(g.narrow(picked(zeros, block_places), -1, 0, steps.shape[-1]))
    elif is_bytes:
        levels -= 1 << (bits - 1)
    return levels * by_element(steps)


def decode_table(
    g: Builder, data: Tensor, scales: Tensor, zeros: Tensor | None = None, **layout: int
) -> Tensor:
    places = g.arange(data.shape[layout.get("gather_axis", 0)])
    return decode_rows(g, data, places, scales, zeros, **layout).astype(scales.dtype)


def table_code(
    g: Builder, data: Tensor, scales: Tensor, zeros: Tensor | None, **layout: int
) -> Code | None:
    block_size, axis = layout.get("block_size", 128), layout.get("quantize_axis", 1)
    if data.dtype != np.uint8:
        return linear.code(g, data, scales, zeros, axis=axis, block_size=block_size)
    is_in_blocks = data.rank == 3 and zeros is None and scales.shape[-1] == 1  # as in MatMulNBits
    if not (data.rank == 2 or is_in_blocks) or axis not in (data.rank - 1, -1):
        return None
    bits = layout.get("bits", 4)
    block_size = int(data.shape[2]) * 8 // bits if is_in_blocks else block_size
    return _packed_code(data, scales, zeros, int(data.shape[0]), block_size, bits)


def decode_experts(
    g: Builder, packed: Tensor, scales: Tensor | None, zeros: Tensor | None, *, bits: int
) -> Tensor:
    """QMoE's (experts, rows, width) weights, with a scale for each row or each block of a row."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"experts of {bits} bits are not supported")
    if scales is None:
        raise ModelError("its weights have no scales")
    levels = unpacked(g, packed, bits, FLOAT32)
    experts, rows, width = levels.shape_of_rank(3)
    blocks = scales.shape[2] if scales.rank == 3 else 1
    if blocks == 0:
        raise ModelError("its weights have no scales")
    zero = g.const(2.0 ** (bits - 1))
    if zeros is not None:
        zero = g.narrow(unpacked(g, zeros, bits, FLOAT32), -1, 0, scales.shape[-1])
        zero = zero.reshape(experts, rows, blocks)
    scales = scales.astype(FLOAT32).reshape(experts, rows, blocks)
    return linear.decode(g, levels, scales, zero, axis=2, block_size=int(width // blocks))
