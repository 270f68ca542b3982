"""The 256 levels of an activation, and the Q/DQ pair that rounds to them."""

from typing import NamedTuple

import numpy as np

from legato.ir import Tensor
from legato.quantizer.integer.ranges import Range
from legato.quantizer.rewrite import Draft

_TOP = 255
_SMALLEST_STEP = 1e-12


class Grid(NamedTuple):
    """Code c of a channel stands for `(c - zero) * step * factor`."""

    factors: np.ndarray
    step: np.float32
    zero: np.uint8

    @classmethod
    def covering(cls, span: Range, factors: np.ndarray) -> "Grid":
        low, high = (span.low / factors).min(), (span.high / factors).max()
        step = max((high - low) / _TOP, _SMALLEST_STEP) if high > low else 1 / _TOP
        return cls(factors, np.float32(step), np.uint8(np.rint(-low / step)))

    @property
    def has_factors(self) -> bool:
        return bool((self.factors != 1).any())

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """What the pair gives for an array with its channels last. The factors stay divided out."""
        levels = np.rint(x * (1 / self.factors) / self.step)
        return np.clip(levels, -int(self.zero), _TOP - int(self.zero)) * self.step

    def pair(self, draft: Draft, x: Tensor, into: Tensor | None = None) -> Tensor:
        step, zero = draft.stored(self.step), draft.stored(self.zero)
        codes = draft.op("QuantizeLinear", x, step, zero)
        return draft.op("DequantizeLinear", codes, step, zero, into=into)
