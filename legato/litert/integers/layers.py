"""The weight and the bias of a layer that computes in integers."""

import numpy as np

from legato.ir.dtypes import INT32
from legato.legalize.quantized.grids import Grid
from legato.litert.integers import kernels
from legato.litert.integers.codes import INT8, UINT8, Codes

_LARGEST_BIAS = 2**30  # which leaves the sum room in 32 bits


def as_weight(codes: Codes, builtin: str) -> Codes | None:
    """In int8 if it is symmetric. Otherwise in uint8, whose kernels take only one scale."""
    axis = kernels.LAYERS[builtin][3]
    if codes.value is None or (codes.grid is None and codes.axis != axis):
        return None
    if not (signed := codes.stored_as(INT8)).zeros.any():
        return signed
    return codes.stored_as(UINT8) if codes.grid else None


def within_range(weight: Codes, bias: np.ndarray, operand: Grid, result: Grid) -> Codes | None:
    """With coarser steps where the bias would not fit 32 bits, or the gain would vanish.

    A pruned channel is such: its weights are too small to matter. None if they might move a
    result by half a step.
    """
    scales = weight.scales.astype(np.float64)
    finest = np.maximum(abs(bias) / _LARGEST_BIAS, 2 * kernels.SMALLEST_GAIN * result.scale)
    finest = finest / operand.scale if scales.size > 1 else finest.max() / operand.scale
    if (scales >= finest).all():
        return weight
    if not np.all(finest < np.finfo(np.float32).max):
        return None
    scales = np.maximum(scales, finest)
    coarse = Codes(weight.dtype, weight.shape, scales, weight.zeros, weight.axis, weight.name)
    coarse.value = coarse.encoded(values := weight.decoded())
    channels = np.moveaxis(abs(coarse.decoded() - values), weight.axis, 0)
    errors = channels.reshape(scales.size, -1).sum(1) * max(map(abs, operand.ends))
    return coarse if errors.max() < result.scale / 2 else None


def as_bias(bias: np.ndarray, operand: Grid, weight: Codes, name: str | None) -> Codes:
    """In steps of the layer's sums."""
    scales = np.float32(operand.scale) * weight.scales
    codes = Codes(INT32, bias.shape, scales, np.array(0), name=name)
    codes.value = np.rint(bias.astype(np.float64) / scales).astype(INT32)
    return codes


def moved(codes: Codes, builtin: str, operand: np.ndarray, shape: tuple[int, ...]) -> Codes | None:
    """Stored codes after a TRANSPOSE or a RESHAPE, unless that mixes their channels."""
    if builtin == "TRANSPOSE":
        order = operand.tolist()
        return codes.twin(codes.numpy().transpose(order), order.index(codes.axis))
    if codes.grid:
        return codes.twin(codes.numpy().reshape(shape), 0)
    before = np.prod(codes.static_shape[: codes.axis])
    for axis, size in enumerate(shape):
        if size == codes.scales.size and np.prod(shape[:axis]) == before:
            return codes.twin(codes.numpy().reshape(shape), axis)
    return None
