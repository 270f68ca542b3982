"""Named arrays, with the samples along their first axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from legato.data.dataset import Dataset, Reading, chunks
from legato.data.tokens import TokenInputs, Tokens
from legato.errors import InputError
from legato.frontends.arrays import Arrays
from legato.ir import Tensor
from legato.ir.feeds import require_castable


class ArrayData(Dataset):
    """In pairs, each array has a second axis of size 2: a sample, and its positive."""

    def __init__(self, given: Mapping[str, Any], reading: Reading, tokens: TokenInputs) -> None:
        super().__init__(reading)
        arrays = self.labels = {name: _as_array(name, samples) for name, samples in given.items()}
        self._tokens, self._in_pairs = tokens, reading.in_pairs
        self._sampled: dict[Tensor, np.ndarray] = {}
        self._whole: Arrays = {}  # what has no batch axis, and is the same for every batch
        self.has_tokens = tokens.ids is not None and tokens.ids.name in arrays
        missing = [x for x in self.inputs if x in tokens.others and x.name not in arrays]
        has_past = any(x.name in arrays for x, kind in tokens.others.items() if kind == "cache")
        self._filled = missing if self.has_tokens and not has_past else []
        if kinds := dict.fromkeys(tokens.others[x] for x in self._filled):
            self.notes.append(f"filled in, as for a prompt without padding: {', '.join(kinds)}")
        for x in reading.model.graph.inputs:
            is_offered = x.name in arrays and arrays[str(x.name)].dtype.kind not in "OSU"
            if is_offered or (x in self.inputs and x not in self._filled):
                self._take(str(x.name), x)
        if not self._sampled:
            raise InputError("the model has no input with a batch axis")
        (first, self.count), *others = ((x.name, len(a)) for x, a in self._sampled.items())
        for name, length in others:
            if length != self.count:
                raise InputError(f"'{name}' has {length} samples, but '{first}' has {self.count}")
        if not self.count:
            raise InputError(f"'{first}' holds no samples")

    def require_labels(self, name: str) -> np.ndarray:
        if name not in self.labels:
            known = ", ".join(self.labels) or "none"
            raise InputError(f"the array '{name}' is missing; there are: {known}")
        return self.labels[name]

    def _take(self, name: str, x: Tensor) -> None:
        array = self.require_labels(name)
        require_castable(name, array, x)
        lacks_batch = x.is_static and x.shape[:1] != (self.fixed_batch,)
        if lacks_batch and array.shape == x.shape:
            self._whole[name] = np.array(array, x.dtype, order="C")
            return
        if self._in_pairs and array.shape[1:2] != (2,):
            raise InputError(f"'{name}' needs a second axis of size 2: a sample and its positive")
        self._require_fit(name, array[:, 0] if self._in_pairs else array, x)
        self._sampled[x] = array
        if (size := self._tokens.table_size(x)) is not None:
            _require_within(name, array, size)

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens | None]:
        feeds = dict(self._whole)
        for x, array in self._sampled.items():
            rows = (
                np.concatenate(array[samples].swapaxes(0, 1)) if self._in_pairs else array[samples]
            )
            feeds[str(x.name)] = np.ascontiguousarray(rows, x.dtype)
        if not self.has_tokens or self._tokens.ids is None:
            return feeds, None
        ids = feeds[str(self._tokens.ids.name)]
        given = {kind: feeds.get(str(x.name)) for x, kind in self._tokens.others.items()}
        mask, types = given.get("mask"), given.get("types")
        is_plain = mask is not None and mask.shape == ids.shape
        tokens = Tokens(
            ids,
            np.asarray(mask, bool) if is_plain else np.ones(ids.shape, bool),
            np.zeros_like(ids) if types is None else types,
        )
        return feeds | self._tokens.filled(tokens, self._filled), tokens

    def _identity(self) -> str:
        labels = (self.labels[name] for name in self._expected if name in self.labels)
        return repr([(a.shape, a.dtype) for a in (*self._sampled.values(), *labels)])


def _as_array(name: str, samples: Any) -> np.ndarray:
    try:
        return np.asarray(samples)
    except ValueError:
        raise InputError(f"the samples of '{name}' differ in shape; pad them") from None


def _require_within(name: str, array: np.ndarray, size: int) -> None:
    for start, chunk in chunks(array):
        if len(bad := np.argwhere((chunk >= size) | (chunk < -size))):
            found = f"'{name}' holds {chunk[tuple(bad[0])]} at sample {start + bad[0][0]}"
            raise InputError(f"{found}, which is out of range: its table has {size} rows")
