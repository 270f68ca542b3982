"""Fields of 1, 2, 4 or 8 bits in bytes: along the last axis, and each byte's lowest first."""

import numpy as np

from legato.ir import Builder, Tensor, dtypes


def packed_array(fields: np.ndarray, bits: int) -> np.ndarray:
    """From one uint8 for each field. A row's last byte is filled up with zeros."""
    per_byte = 8 // bits
    packed = fields[..., ::per_byte].copy("K")
    for place in range(1, per_byte):
        higher = fields[..., place::per_byte]
        packed[..., : higher.shape[-1]] |= higher << bits * place
    return packed


def unpacked_array(packed: np.ndarray, bits: int) -> np.ndarray:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = (packed[..., None] >> shifts) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def unpacked(g: Builder, packed: Tensor, bits: int, dtype: dtypes.DType) -> Tensor:
    """As `unpacked_array`, in a graph. It divides, since few engines shift bits."""
    places = g.const([1 << shift for shift in range(0, 8, bits)], dtypes.INT32)
    fields = g.unsqueeze(packed, -1).astype(dtypes.INT32) / places % (1 << bits)
    return fields.astype(dtype).reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))
