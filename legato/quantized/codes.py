"""How a quantized weight stands for floats, and the way back from a trained float32 copy."""

import zlib
from dataclasses import dataclass

import numpy as np

from legato.lowerings.rules.quantization import limits

_CELL = 0.98  # of a step: how far the copies are spread around their levels


@dataclass(frozen=True)
class Code:
    """The weight is `(levels - zero) * scale`. Scales and zero points are never trained."""

    stored: np.ndarray
    shape: tuple[int, ...]  # of the levels, over which `scale` and `zero` broadcast
    scale: np.ndarray
    zero: np.ndarray
    bits: int | None = None  # of the fields that are packed into each byte, lowest first

    @property
    def step(self) -> np.ndarray:
        """A block of zeros may have the scale 0, by which nothing can be divided."""
        return np.where(self.scale == 0, np.float32(1), self.scale)

    @property
    def bounds(self) -> tuple[float, float]:
        """Quantizers keep int8 symmetric, or within 7 bits, for kernels that would saturate."""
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
        levels = self.stored if self.bits is None else unpacked(self.stored, self.bits)
        spread = (random.random(self.shape, np.float32) - 0.5) * _CELL
        return (levels.reshape(self.shape).astype(np.float32) - self.zero + spread) * self.step

    def encoded(self, copy: np.ndarray) -> np.ndarray:
        levels = np.clip(np.round(copy / self.step) + self.zero, *self.bounds)
        if self.bits is None:
            return levels.astype(np.int32).astype(self.stored.dtype).reshape(self.stored.shape)
        fields = levels.astype(np.uint8).reshape(*self.stored.shape, 8 // self.bits)
        return np.bitwise_or.reduce(fields << _shifts(self.bits), -1)


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    fields = packed[..., None] >> _shifts(bits) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def _shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=np.uint8)
