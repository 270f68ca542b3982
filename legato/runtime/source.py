"""What a routine is made from, and what tells one of its calls from another."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from legato.ir import Dim, DType, Graph, Tensor, dims, dtypes
from legato.runtime.parameters import LARGEST_PARAMETER


@dataclass
class Source:
    graph: Graph
    constants: Mapping[Tensor, np.ndarray]  # the outer tensors that it uses
    decisive: tuple[int, ...] = ()  # the inputs whose values decide shapes
    updates: Mapping[int, int] = field(default_factory=dict)  # the input that receives an output
    hold: object = None  # on what the constants were made from


class Kind(NamedTuple):
    """All that a stage must match exactly of an input."""

    dtype: DType
    rank: int
    sizes: int | None = None  # how many of the numbers are its elements, if it holds sizes
    value: bytes | None = None  # of any other that decides shapes


_plain_kind = functools.cache(Kind)


class Signature(NamedTuple):
    kinds: tuple[Kind, ...]
    numbers: np.ndarray  # every input's shape, and then the elements of those that hold sizes

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], decisive: Sequence[int]) -> "Signature":
        kinds = [_plain_kind(array.dtype, array.ndim) for array in arrays]
        numbers = [n for array in arrays for n in array.shape]
        for index in decisive:
            array = arrays[index]
            if array.dtype in (dtypes.INT32, dtypes.INT64) and array.size <= LARGEST_PARAMETER:
                kinds[index] = Kind(array.dtype, array.ndim, sizes=array.size)
                numbers += array.ravel().tolist()
            else:
                kinds[index] = Kind(array.dtype, array.ndim, value=array.tobytes())
        return cls(tuple(kinds), np.array(numbers, np.int64))

    @classmethod
    def resized(cls, kinds: tuple[Kind, ...], shapes: Sequence[Sequence[int]]) -> "Signature":
        """Of arrays that are known to be of these kinds, and of which none is decisive."""
        return cls(kinds, np.fromiter(itertools.chain(*shapes), np.int64))

    def declared(self, inputs: Sequence[Tensor]) -> list[Dim | None]:
        """What the graph says of each number. An int stands for any size that is not symbolic.

        Namesakes are expected to be equal, which a guard checks.
        """
        shapes: list[Dim | None] = []
        elements: list[Dim | None] = []
        for x, kind in zip(inputs, self.kinds):
            if kind.value is not None or kind.sizes is not None:
                shapes += [0] * kind.rank
            else:
                shapes += x.shape if x.known_shape and x.rank == kind.rank else [None] * kind.rank
            if kind.sizes:
                elements += [None] * kind.sizes if x.content is None else x.dims()
        return [None if n is None else dims.by_name(n) for n in shapes + elements]

    def split(self, described: Sequence[Dim]) -> list[tuple[list[Dim], list[Dim]]]:
        """Each input's shape and elements, from one dimension for each number."""
        rest = iter(described)
        shapes = [list(itertools.islice(rest, kind.rank)) for kind in self.kinds]
        counts = (kind.sizes or 0 for kind in self.kinds)
        return [(shape, list(itertools.islice(rest, n))) for shape, n in zip(shapes, counts)]
