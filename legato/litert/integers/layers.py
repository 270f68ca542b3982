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


def as_bias(bias: np.ndarray, operand: Grid, weight: Codes, name: str | None) -> Codes | None:
    """In steps of the layer's sums."""
    scales = np.float32(operand.scale) * weight.scales
    with np.errstate(all="ignore"):
        steps = np.rint(bias.astype(np.float64) / scales)
    if not (abs(steps) < _LARGEST_BIAS).all():
        return None
    codes = Codes(INT32, bias.shape, scales, np.array(0), name=name)
    codes.value = steps.astype(INT32)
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
