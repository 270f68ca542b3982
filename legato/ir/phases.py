"""The phases of a transposed convolution, along one axis.

Taps that are a period apart write to the same output positions, modulo the stride. Each such set,
a phase, is an ordinary convolution of the input at stride 1.
"""

import math
from dataclasses import dataclass

from legato.ir.dims import Dim


@dataclass(frozen=True)
class Phases:
    """Step `u` of phase `r` is output position `u * stride + r * dilation - before`.

    It is the sum over `j` of input `u - j * spacing` times tap `r + j * period`.
    """

    inputs: Dim
    outputs: Dim
    kernel: Dim
    stride: int
    dilation: int
    before: Dim

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def spacing(self) -> int:
        """The dilation of a phase's kernel."""
        return self.dilation * self.period // self.stride

    @property
    def phases(self) -> int:
        return min(self.kernel, self.period) if isinstance(self.kernel, int) else self.period
