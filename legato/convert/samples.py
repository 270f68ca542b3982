"""A user's sample inputs, which may be made for the source or for the converted model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from legato.convert.border import has_channels_last
from legato.convert.codes import coded_ends
from legato.convert.normalizing import Normalization
from legato.ir import Arrays, Graph, Tensor, dtypes
from legato.ir.feeds import shape_fits


@dataclass(frozen=True)
class Samples:
    """An array is for the source, unless only the new input takes its shape or its integers."""

    source: Graph
    given: Arrays
    rename: Mapping[str, str]
    channels_last: Collection[str]
    normalize: Mapping[str, Normalization]

    def for_source(self) -> Arrays:
        arrays = self._by_old_name()
        for x in (x for x in self.source.inputs if x.name in arrays):
            name = str(x.name)
            if self._is_new(x, arrays[name]):
                array = self._with_old_layout(x, arrays[name])
                if name in self.normalize:
                    mean, std = self.normalize[name].arrays(x)
                    array = (array - mean) / std
                arrays[name] = array.astype(x.dtype)
        return arrays

    def for_result(self, result: Graph, names: Mapping[str, str]) -> Arrays:
        """For a graph with the new border, whose inputs have been given these `names`."""
        old, new = ({str(x.name): x for x in graph.inputs} for graph in (self.source, result))
        arrays, grids = {}, coded_ends(result)
        for name, array in self.for_source().items():
            if (x := new.get(names.get(name, name))) is None:
                continue
            if name in self.normalize:
                mean, std = self.normalize[name].arrays(old[name])
                array = array * std + mean
                if x.dtype in dtypes.INTEGERS:
                    array = array.round().clip(dtypes.lowest(x.dtype), dtypes.highest(x.dtype))
            elif x.name in grids and array.dtype in dtypes.FLOATS:
                array = grids[x.name].encoded(array)
            array = np.moveaxis(array, 1, -1) if self._moves(name) else array
            arrays[str(x.name)] = array.astype(x.dtype)
        return arrays

    def _by_old_name(self) -> Arrays:
        known = {x.name for x in self.source.inputs}
        before = {new: old for old, new in self.rename.items() if new not in known}
        return {before.get(name, name): np.asarray(x) for name, x in self.given.items()}

    def _moves(self, name: str) -> bool:
        return name in self.channels_last and not has_channels_last(self.source, name)

    def _has_new_layout(self, x: Tensor, array: np.ndarray) -> bool:
        if not self._moves(str(x.name)) or array.ndim < 3:
            return False
        moved = np.moveaxis(array, -1, 1)
        return shape_fits(moved.shape, x.known_shape) and not shape_fits(array.shape, x.known_shape)

    def _is_new(self, x: Tensor, array: np.ndarray) -> bool:
        is_raw = x.name in self.normalize and array.dtype in dtypes.INTEGERS
        return is_raw or self._has_new_layout(x, array)

    def _with_old_layout(self, x: Tensor, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if self._has_new_layout(x, array) else array
