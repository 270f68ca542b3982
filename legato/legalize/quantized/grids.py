"""The levels to which a Q/DQ pair rounds a whole tensor."""

from typing import NamedTuple

import numpy as np

from legato.ir import DType, Node, Tensor, dtypes
from legato.quantized.codes import limits
from legato.quantized.formats import DEQUANTIZERS, ROUNDING

QUANTIZE = ROUNDING - DEQUANTIZERS - {"DynamicQuantizeLinear"}
DEQUANTIZE = ROUNDING & DEQUANTIZERS
_SMALLEST_STEP = 1e-30


class Grid(NamedTuple):
    """Code c stands for `(c - zero) * scale`."""

    scale: float
    zero: int
    dtype: DType

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType, is_symmetric: bool) -> "Grid":
        """The finest that holds a range and 0."""
        first, last = limits(dtype)
        low, high = min(low, 0), max(high, 0)
        span = max(-low, high) / last if is_symmetric else (high - low) / (last - first)
        scale = float(np.float32(max(span, _SMALLEST_STEP) if span else 1))
        return cls(scale, 0 if is_symmetric else round(first - low / scale), dtype)

    @property
    def ends(self) -> tuple[float, float]:
        first, last = limits(self.dtype)
        return (first - self.zero) * self.scale, (last - self.zero) * self.scale

    def within(self, dtype: DType, is_symmetric: bool) -> "Grid":
        """A grid of a dtype at least as wide, which has all of its levels."""
        finer = 256 ** (dtype.itemsize - self.dtype.itemsize)
        if is_symmetric and finer > 1:
            return Grid(self.scale / (finer // 2), 0, dtype)
        zero = limits(dtype)[0] + (self.zero - limits(self.dtype)[0]) * finer
        return Grid(self.scale / finer, int(zero), dtype)

    def times(self, factor: float) -> "Grid":
        return self._replace(scale=float(np.float32(self.scale * factor)))

    def holds(self, x: np.ndarray) -> bool:
        return bool(np.isclose(self.rounded(x), x, 1e-6, 0).all())

    def levels(self) -> np.ndarray:
        first, last = limits(self.dtype)
        return self.decoded(np.arange(first, last + 1))

    def encoded(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            count = np.rint(np.asarray(x, np.float32) / np.float32(self.scale))
            return np.asarray(np.clip(count + self.zero, *limits(self.dtype)), self.dtype)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(np.float32) - self.zero) * np.float32(self.scale))

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return self.decoded(self.encoded(x))


def grid_of(node: Node) -> Grid | None:
    """Of a QuantizeLinear or DequantizeLinear that has one stored scale, and 8 or 16 bits."""
    if node.op not in QUANTIZE | DEQUANTIZE:
        return None
    x, scale, zero = node.inputs[0], node.inputs[1], node.input(2)
    real, codes = (x, node.output) if node.op in QUANTIZE else (node.output, x)
    if real.known_dtype != dtypes.FLOAT32 or codes.known_dtype not in dtypes.INTEGERS:
        return None
    if not all(p is None or (p.value is not None and p.value.size == 1) for p in (scale, zero)):
        return None
    if codes.dtype.itemsize > 2 or not 0 < scale.item() < np.inf:
        return None
    return Grid(scale.item(), 0 if zero is None else zero.item(), codes.dtype)


def source_grid(x: Tensor) -> Grid | None:
    """That of the DequantizeLinear that makes a tensor."""
    return grid_of(x.node) if x.node is not None and x.node.op in DEQUANTIZE else None
