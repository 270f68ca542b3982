"""A tensor of integers that carries its scales and zero points, as LiteRT's do."""

from collections.abc import Sequence

import numpy as np

from legato.ir import Dim, DType, Node, Tensor
from legato.legalize.quantized.grids import Grid
from legato.quantized.codes import limits

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


class Codes(Tensor):
    """With several scales, they run along `axis`."""

    __slots__ = ("axis", "scales", "zeros")

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        scales: np.ndarray,
        zeros: np.ndarray,
        axis: int = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype, shape, name)
        self.scales = np.asarray(scales, np.float32).ravel()
        self.zeros = np.broadcast_to(np.asarray(zeros, np.int64).ravel(), self.scales.shape)
        self.axis = axis if self.scales.size > 1 else 0

    @classmethod
    def on(cls, grid: Grid, like: Tensor) -> "Codes":
        scale, zero = np.array(grid.scale), np.array(grid.zero)
        return cls(grid.dtype, like.shape, scale, zero, name=like.name)

    @classmethod
    def encoding(cls, constant: np.ndarray, grid: Grid) -> "Codes":
        codes = cls.on(grid, Tensor.holding(constant))
        codes.value = grid.encoded(constant)
        return codes

    @property
    def grid(self) -> Grid | None:
        if self.scales.size > 1:
            return None
        return Grid(self.scales.item(), self.zeros.item(), self.dtype)

    def twin(self, value: np.ndarray, axis: int) -> "Codes":
        """Other stored codes with the same scales. In the other sign, the zero points shift."""
        shift = int(limits(value.dtype)[0] - limits(self.dtype)[0])
        codes = Codes(value.dtype, value.shape, self.scales, self.zeros + shift, axis, self.name)
        codes.value = value
        return codes

    def stored_as(self, dtype: DType) -> "Codes":
        if dtype == self.dtype:
            return self
        return self.twin(np.asarray(self.numpy().view(UINT8) ^ 128).view(dtype), self.axis)

    def decoded(self) -> np.ndarray:
        steps = (self.numpy() - self._spread(self.zeros)).astype(np.float32)
        return np.asarray(steps * self._spread(self.scales))

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """Values that lie within its range."""
        steps = np.rint(values / self._spread(self.scales))
        return np.asarray(steps + self._spread(self.zeros), self.dtype)

    def _spread(self, by_channel: np.ndarray) -> np.ndarray:
        return by_channel.reshape([-1 if axis == self.axis else 1 for axis in range(self.rank)])


def grid_named_by(node: Node) -> Grid:
    """A QUANTIZE or DEQUANTIZE has its scale and zero point as operands until it is rewritten."""
    _, scale, zero = node.inputs
    return Grid(scale.item(), zero.item(), zero.dtype)


def in_sign(grid: Grid, dtype: DType = INT8) -> Grid:
    """The same levels, with codes of a type of bytes."""
    return grid.within(dtype, is_symmetric=False)
