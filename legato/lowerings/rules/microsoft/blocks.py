"""onnxruntime's ops on weights of a few bits, which have a scale for each block."""

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.microsoft.fused import MICROSOFT, plus
from legato.lowerings.rules.movement import from_the_front
from legato.quantized import blocks
from legato.quantized.formats import DEQUANTIZE_BLOCKS


@lowering("MatMulNBits", domain=MICROSOFT)
@in_float32
def matmul_n_bits(
    g: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    block_ids: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` allows rounding `x`, which is never done here."""
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for a GPU are not supported")
    if bits not in (2, 4, 8):
        raise ModelError(f"bits must be 2, 4 or 8, not {bits}")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, not {block_size}")
    if packed.size == 0:  # a projection that was left out
        return plus(g.full((*x.shape[:-1], N), 0, x.dtype), bias)
    layout = {"K": K, "N": N, "block_size": block_size, "bits": bits}
    if block_ids is None:  # as an op of their own, the weights reach the runtime still packed
        weights = g.op(DEQUANTIZE_BLOCKS, packed, scales, zeros, **layout)
    else:
        weights = blocks.decode_n_bits(g, packed, scales, zeros, block_ids=block_ids, **layout)
    return plus(x @ weights.astype(x.dtype).mT, bias)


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
    layout = {"K": K, "N": N, "block_size": block_size, "quant_type": quant_type}
    weights = blocks.decode_bnb4(g, packed, scales, **layout)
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
    axis = dims.axis_index(gather_axis, data.rank)
    places = from_the_front(g, indices, data.shape[axis])
    is_inside = (places > -1) & (places < data.shape[axis])
    layout = {"bits": bits, "block_size": block_size, "quantize_axis": quantize_axis}
    places = g.where(is_inside, places, 0)
    rows = blocks.decode_rows(g, data, places, scales, zeros, gather_axis=axis, **layout)
    is_inside = g.unsqueeze(is_inside, range(indices.rank, rows.rank - axis))
    return g.where(is_inside, rows, 0).astype(scales.dtype)
