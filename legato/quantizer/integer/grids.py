"""The levels of an activation, and the Q/DQ pair that rounds to them."""

from typing import NamedTuple

import numpy as np

from legato.ir import DType, Tensor
from legato.quantizer.rewrite import Draft, Rewrite

NO_FACTORS = np.ones(1, np.float32)
_SMALLEST_STEP = 1e-12


class Grid(NamedTuple):
    """Code c of a channel stands for `(c - zero) * step * factor`."""

    step: np.float32
    zero: np.integer
    factors: np.ndarray = NO_FACTORS

    @property
    def has_factors(self) -> bool:
        return bool((self.factors != 1).any())

    @property
    def outliers(self) -> np.ndarray:
        """The channels that it leaves out, by an infinite factor. Their codes are those of 0."""
        return np.flatnonzero(np.isinf(self.factors))

    def _levels(self, x: np.ndarray) -> np.ndarray:
        ends, zero = np.iinfo(self.zero.dtype), int(self.zero)
        return np.clip(np.rint(x / self.step), ends.min - zero, ends.max - zero)

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """What the pair gives for an array with its channels last. The factors stay divided out."""
        return self._levels(x * (1 / self.factors)) * self.step

    def pair(self, draft: Draft, x: Tensor, into: Tensor | None = None) -> Tensor:
        step, zero = draft.stored(self.step), draft.stored(self.zero)
        codes = draft.op("QuantizeLinear", x, step, zero)
        return draft.op("DequantizeLinear", codes, step, zero, into=into)

    def encoded(self, array: np.ndarray) -> np.ndarray:
        return (self._levels(array) + int(self.zero)).astype(self.zero.dtype)

    def decoded(self, draft: Draft, codes: Tensor) -> Tensor:
        return draft.op("DequantizeLinear", codes, self.step, self.zero)


class Coding(NamedTuple):
    """The dtype of codes, and whether 0 must lie in the middle of them."""

    dtype: DType
    is_symmetric: bool

    @property
    def levels(self) -> int:
        return 256**self.dtype.itemsize

    def _grid(self, step: float, below_zero: int) -> Grid:
        below_zero = self.levels // 2 if self.is_symmetric else below_zero
        zero = self.dtype.type(np.iinfo(self.dtype).min + below_zero)
        return Grid(np.float32(max(step, _SMALLEST_STEP)), zero)

    def covering(self, low: float, high: float) -> Grid:
        """The range is widened to hold 0."""
        low, high = min(float(low), 0), max(float(high), 0)
        high = high if high > low else 1
        if self.is_symmetric:
            return self._grid(max(-low, high) / (self.levels // 2 - 1), 0)
        step = (high - low) / (self.levels - 1)
        return self._grid(step, round(-low / step))

    def fixed(self, low: float, high: float) -> Grid:
        """As kernels of Sigmoid and the like ask for: the last level is a step short of `high`."""
        step = (2 * max(-low, high) if self.is_symmetric else high - low) / self.levels
        return self._grid(step, min(round(-low / step), self.levels - 1))

    def holding(self, array: np.ndarray) -> Grid:
        """For a constant. One of a single magnitude, such as an exponent, is held exactly."""
        magnitudes = np.abs(array[array != 0])
        if magnitudes.size and magnitudes.min() == magnitudes.max():
            return self._grid(magnitudes[0] / (self.levels // 4), self.levels // 2)
        return self.covering(array.min(initial=0), array.max(initial=0))


def coding_of(job: Rewrite, bits: int) -> Coding:
    """A target without activations of so many bits gives that of signed weights."""
    scheme = job.target.scheme
    dtype = scheme.widths.get(bits)
    if dtype is None:
        return Coding(np.dtype(f"int{bits}"), True)
    return Coding(dtype, dtype in scheme.symmetric)
