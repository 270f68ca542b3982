"""onnxruntime's ops on weights of a few bits, which have a scale for each block."""

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.microsoft.fused import MICROSOFT, unpacked
from legato.lowerings.rules.movement import from_the_front
from legato.lowerings.rules.quantization import is_integer, spread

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


@lowering("MatMulBnb4", domain=MICROSOFT)
@in_float32
def matmul_bnb4(
    g: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """The blocks run through the flattened (N, K) matrix. A byte's high half comes first."""
    if quant_type not in _CODE_BOOKS:
        raise ModelError(f"quant_type must be 0 or 1, not {quant_type}")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, not {block_size}")
    dims.same(packed.size, dims.ceil_div(N * K, 2), "the numbers of bytes given and needed")
    book = _CODE_BOOKS[quant_type]
    pairs = g.const([(high, low) for high in book for low in book], x.dtype)
    values = g.narrow(g.gather(pairs, packed.astype(dtypes.INT32)).reshape(-1), 0, 0, N * K)
    weights = (values * spread(g, scales.reshape(-1), values, 0, block_size)).reshape(N, K)
    return x @ (weights.mT if transB else weights)


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    g: Builder,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only what is gathered gets dequantized. An index that is out of range gives zeros."""
    axis, blocked = (dims.axis_index(a, data.rank) for a in (gather_axis, quantize_axis))
    is_bytes, size = data.dtype == np.uint8, data.shape[axis]
    is_packed = is_bytes and bits != 8
    if is_bytes and bits not in (2, 4, 8):
        raise ModelError(f"bits must be 2, 4 or 8, not {bits}")
    if is_packed and axis in (blocked, data.rank - 1):
        raise ModelError("packed bytes cannot be gathered along their blocks or their last axis")
    if block_size < 0:
        raise ModelError(f"block_size cannot be {block_size}")
    block_size = block_size or int(data.shape[blocked])
    places = from_the_front(g, indices, size)
    is_inside = (places > -1) & (places < size)
    places = g.where(is_inside, places, 0)
    block_places = places / block_size if axis == blocked else places

    def picked(table: Tensor, where: Tensor) -> Tensor:
        if table.dtype not in dtypes.ORDINARY:  # which Gather does not take
            table = table.astype(np.int8 if is_integer(table.dtype) else dtypes.FLOAT32)
        rows = g.gather(table, where, axis)
        return unpacked(g, rows, bits, dtypes.FLOAT32) if is_packed else rows.astype(dtypes.FLOAT32)

    levels = picked(data, places)
    is_shared = scales.shape_of_rank(data.rank)[axis] == 1
    steps = g.gather(scales, block_places * 0 if is_shared else block_places, axis)

    def by_element(per_block: Tensor) -> Tensor:
        if axis == blocked:
            return per_block.astype(dtypes.FLOAT32)
        along = blocked if blocked < axis else blocked + indices.rank - 1
        return spread(g, per_block, levels, along, block_size)

    if zeros is not None:
        levels -= by_element(g.narrow(picked(zeros, block_places), -1, 0, steps.shape[-1]))
    elif is_bytes:
        levels -= 1 << (bits - 1)
    is_inside = g.unsqueeze(is_inside, range(indices.rank, levels.rank - axis))
    return g.where(is_inside, levels * by_element(steps), 0).astype(scales.dtype)
