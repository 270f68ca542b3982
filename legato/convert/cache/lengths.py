"""Sizes that depend on the number of past tokens."""

import functools
from collections.abc import Iterable

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Dim, Expr, Shape, Tensor, dims

_SAMPLES = 257  # of the past's length. Sizes are piecewise linear in it, with few pieces.


class Lengths:
    def __init__(self, new: Dim, capacity: int) -> None:
        self.past, self.new, self.capacity = dims.unknown(), new, capacity
        self.total = self.past + new
        (self._past,) = self.past.atoms
        self.settled = functools.cache(self._settled)
        self.padded = functools.cache(self._padded)

    def grows(self, dim: Dim) -> bool:
        """Whether it is written in terms of the past."""
        return isinstance(dim, Expr) and self._past in dim.atoms

    def has_padding(self, x: Tensor | None) -> bool:
        return x is not None and any(map(self.grows, x.known_shape or ()))

    def touches(self, tensors: Iterable[Tensor | None]) -> bool:
        """Whether the past is in the shape of one, or among the sizes that it holds."""
        return any(
            self.has_padding(x) or (x.content is not None and any(map(self.grows, x.content.flat)))
            for x in tensors
            if x is not None
        )

    def shape(self, x: Tensor) -> Shape:
        return tuple(map(self.settled, x.shape))

    def padded_shape(self, x: Tensor) -> Shape:
        return tuple(map(self.padded, x.shape))

    def _settled(self, dim: Dim) -> Dim:
        """In its simplest form. `min(past + 1, 1024)` is `past + 1` in a cache of 256."""
        if not self.grows(dim):
            return dim
        values = self._values(dim)
        simple = (values[0][0], self.new, self.past, self.total)
        return next((each for each in simple if self._values(each) == values), dim)

    def _padded(self, dim: Dim) -> Dim:
        """What it is when the cache is full."""
        if not self.grows(dim := self.settled(dim)):
            return dim
        for row in self._values(dim):
            if not all(dims.at_least(row[-1], value) for value in row):
                limit = f"a cache of {self.capacity} may be longer than the model takes"
                raise UnsupportedError(f"one of its axes shrinks as the cache fills; {limit}")
        return dims.substituted(dim, {self._past: self.capacity - self.new})

    def _values(self, dim: Dim) -> list[list[Dim]]:
        """For a few numbers of new tokens, as the cache fills."""
        most, rows = self.capacity, []
        is_open = isinstance(self.new, Expr)
        for new in sorted({1, min(2, most), -(-most // 2), most}) if is_open else [int(self.new)]:
            given = dict.fromkeys(self.new.atoms, new) if isinstance(self.new, Expr) else {}
            pasts = np.unique(np.linspace(0, most - new, _SAMPLES).round().astype(int)).tolist()
            rows.append([dims.substituted(dim, given | {self._past: n}) for n in pasts])
        return rows
