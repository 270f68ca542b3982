"""Sizes that depend on the number of past tokens."""

import functools
from collections.abc import Iterable

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Dim, Expr, Shape, Tensor, dims

# Of the past's length: the first so many, and as many over its whole range. Sizes are piecewise
# linear in it, with few pieces, or with a short period.
_SAMPLES = 129


class Lengths:
    def __init__(self, new: Dim, capacity: int) -> None:
        self.past, self.new, self.capacity = dims.unknown(), new, capacity
        self.total = self.past + new
        (self._past,) = self.past.atoms
        self.settled = functools.cache(self._settled)
        self.padded = functools.cache(self._padded)
        self._values = functools.cache(self._sampled)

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

    def with_sign(self, dim: Dim) -> Dim:
        """In a form that shows it, if the size is never negative: `32 - past` in a cache of 16."""
        if not self.grows(dim) or dims.at_least(dim, 0):
            return dim
        is_positive = all(dims.at_least(value, 0) for row in self._values(dim) for value in row)
        return dims.maximum(dim, 0) if is_positive else dim

    def too_long(self, symptom: str) -> UnsupportedError:
        cause = f"a cache of {self.capacity} may be longer than the model takes"
        return UnsupportedError(f"{symptom}; {cause}")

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
                raise self.too_long("one of its axes shrinks as the cache fills")
        return dims.substituted(dim, {self._past: self.capacity - self.new})

    def _sampled(self, dim: Dim) -> list[list[Dim]]:
        """For a few numbers of new tokens, as the cache fills."""
        most, rows = self.capacity, []
        is_open = isinstance(self.new, Expr)
        for new in sorted({1, min(2, most), -(-most // 2), most}) if is_open else [int(self.new)]:
            given = dict.fromkeys(self.new.atoms, new) if isinstance(self.new, Expr) else {}
            spread = np.linspace(0, most - new, _SAMPLES).round().astype(int).tolist()
            pasts = sorted({*range(min(_SAMPLES, most - new)), *spread})
            try:
                rows.append([dims.substituted(dim, given | {self._past: n}) for n in pasts])
            except ModelError as error:
                raise self.too_long(f"{error} as the cache fills") from None
        return rows
