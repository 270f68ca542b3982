"""Encoding: the way from floats back to the codes of a stored weight, under its own scales."""

import zlib
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Tensor, inference, primitives
from legato.quantized.bits import packed_array, unpacked_array

_CELL = 0.98  # of a step: how far the copies are spread around their levels


def is_integer(dtype: DType) -> bool:
    """Of any width: NumPy does not count the 2-bit and 4-bit types."""
    return "int" in dtype.name


def limits(dtype: DType) -> tuple[float, float]:
    info: Any = ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def stored_value(x: Tensor) -> np.ndarray:
    """The value of a tensor that is stored, or computed from stored ones."""
    if (known := x.stored) is not None:
        return known
    node = x.node
    if node is None or not primitives.is_primitive(node) or node.is_legacy:
        raise UnsupportedError("a trained weight needs a stored scale and zero point; --freeze it")
    arrays = (None if operand is None else stored_value(operand) for operand in node.inputs)
    return inference.compute(node, *arrays)[0]


@dataclass(frozen=True)
class Code:
    """The weight is `(levels - zero) * scale`. Scales and zero points are never trained."""

    stored: np.ndarray  # the codes, whose shape and dtype `encoded` gives again
    shape: tuple[int, ...]  # of the levels, over which `scale` and `zero` broadcast
    scale: np.ndarray
    zero: np.ndarray
    bits: int | None = None  # of the fields that are packed into each byte, lowest first

    @property
    def step(self) -> np.ndarray:
        """The scale as a divisor: 1 where a block of zeros has the scale 0."""
        return np.where(self.scale == 0, np.float32(1), self.scale)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest level. An int8 weight that is symmetric or of 7 bits stays so,
        since quantizers choose that for kernels that would saturate.
        """
        if self.bits is not None:
            return 0, 2**self.bits - 1
        low, high = limits(self.stored.dtype)
        if self.stored.dtype == np.int8:
            largest = max(-int(self.stored.min()), int(self.stored.max()))
            return (-largest, largest) if largest in (63, 64, 127) else (low, high)
        return low, min(high, 2**31 - 128)  # which float32 holds

    def copy(self, name: str, seed: int) -> np.ndarray:
        """Floats that round to the stored levels, each from a random place between two borders.

        From the middle, no weight would change until an update passed half a step, and then all at
        once. This way, the share of them that changes grows with the update.
        """
        random = np.random.default_rng([seed % 2**64, zlib.crc32(name.encode())])
        levels = self.stored if self.bits is None else unpacked_array(self.stored, self.bits)
        spread = (random.random(self.shape, np.float32) - 0.5) * _CELL
        return (levels.reshape(self.shape).astype(np.float32) - self.zero + spread) * self.step

    def encoded(self, copy: np.ndarray) -> np.ndarray:
        levels = np.clip(np.round(copy / self.step) + self.zero, *self.bounds)
        if self.bits is None:
            return levels.astype(np.int32).astype(self.stored.dtype).reshape(self.stored.shape)
        return packed_array(levels.astype(np.uint8).ravel(), self.bits).reshape(self.stored.shape)
