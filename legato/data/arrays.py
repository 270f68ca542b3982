"""Named arrays with the samples along their first axis, whole or as a stream of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from legato.data.dataset import LABELS, Dataset, Order, Picked, chunks
from legato.data.reading import Reading
from legato.errors import InputError, about
from legato.inputs.tokens import TokenRole, Tokens
from legato.ir import Arrays, Tensor
from legato.ir.feeds import require_castable


class ArrayData(Dataset):
    """In pairs, each array has a second axis of size 2: a sample, and its positive."""

    def __init__(self, given: Mapping[str, Any], reading: Reading) -> None:
        super().__init__(reading)
        arrays = self.labels = {name: _as_array(name, samples) for name, samples in given.items()}
        self._reading, tokens = reading, reading.tokens
        self._sampled: dict[Tensor, np.ndarray] = {}
        self._whole: Arrays = {}  # what has no batch axis, and is the same for every batch
        self.has_tokens = tokens.ids is not None and tokens.ids.name in arrays
        self._filled = self._fillable() if self.has_tokens else []
        if roles := dict.fromkeys(tokens.roles[x].name.lower() for x in self._filled):
            self.notes.append(f"filled in to suit the tokens: {', '.join(roles)}")
        for x in reading.graph.inputs:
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

    def _fillable(self) -> list[Tensor]:
        """The missing inputs that follow from the tokens. A cache is given whole or not at all."""
        tokens = self._reading.tokens
        caches = tokens.of_role(TokenRole.CACHE)
        required = caches if any(x.name in self.labels for x in caches) else []
        missing = (x for x in self.inputs if x.name not in self.labels)
        return [x for x in missing if x in tokens.roles and x not in required]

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
        if self._reading.in_pairs and array.shape[1:2] != (2,):
            raise InputError(f"'{name}' needs a second axis of size 2: a sample and its positive")
        self._require_fit(name, array[:, 0] if self._reading.in_pairs else array, x)
        self._sampled[x] = array
        if (size := self._reading.table_sizes.get(x)) is not None:
            _require_within(name, array, size)

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens | None]:
        feeds = dict(self._whole)
        for x, array in self._sampled.items():
            rows = array[samples]
            if self._reading.in_pairs:
                rows = np.concatenate(rows.swapaxes(0, 1))
            feeds[str(x.name)] = np.ascontiguousarray(rows, x.dtype)
        if (tokens := self._reading.tokens.read(feeds)) is not None:
            feeds |= self._reading.tokens.filled(tokens, self._filled)
        return feeds, tokens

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


class Stream:
    """A user's own batches, as from a DataLoader, in their order. Each is a `Dataset`."""

    def __init__(self, source: Iterable[Any], reading: Reading) -> None:
        if isinstance(source, Iterator):
            raise InputError("a generator can be read only once; pass a list or another iterable")
        self.source, self.reading = source, reading
        self.sizes: list[int] = []
        for piece in self.pieces():
            if not self.sizes:
                self.first = piece
            self.sizes.append(piece.count)
        if not self.sizes:
            raise InputError("it holds no batches")
        self.count = sum(self.sizes)

    def pieces(self) -> Iterator[Dataset]:
        for number, given in enumerate(self.source):
            with about(f"batch {number}"):
                piece = ArrayData(self._by_name(given), self.reading)
            yield piece

    def _by_name(self, given: Any) -> Mapping[str, Any]:
        names = [*(str(x.name) for x in self.reading.inputs), LABELS]
        if isinstance(given, tuple | list) and len(given) in (len(names) - 1, len(names)):
            return dict(zip(names, given))
        if not isinstance(given, Mapping):
            wanted = f"a dict of arrays, or a tuple of {', '.join(names)}"
            raise InputError(f"it must be {wanted}, not this {type(given).__name__}")
        return given

    def batch_count(self, size: int) -> int:
        return len(self.sizes)

    def batches(self, size: int, order: Order | None = None, skip: int = 0) -> Iterator[Picked]:
        pieces = itertools.islice(self.pieces(), skip, None)
        for _ in self.sizes[skip:]:
            if (piece := next(pieces, None)) is None:
                raise InputError(f"the data gave {len(self.sizes)} batches at first, and now fewer")
            yield Picked(piece, np.arange(piece.count))

    def fingerprint(self) -> str:
        """Only the counts, since the samples may come in another order each time."""
        return f"{self.count} samples in {len(self.sizes)} batches"
