"""Named arrays with the samples along their first axis, whole or as a stream of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from legato.data.dataset import LABELS, Dataset, Order, Picked
from legato.data.reading import Reading
from legato.errors import InputError, about
from legato.inputs.tokens import TokenRole, Tokens
from legato.ir import Arrays, Tensor
from legato.ir.feeds import require_castable


class ArrayData(Dataset):
    """In pairs, each array has a second axis of size 2: a sample, and its positive."""

    def __init__(self, given: Mapping[str, Any], reading: Reading, start: int = 0) -> None:
        """`start` is the number of the first sample, if these are a piece of larger arrays."""
        super().__init__(reading)
        self._start = start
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

    def place(self, sample: int) -> str:
        return f"sample {self._start + sample}"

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
        if is_shared(x, array.shape, self.fixed_batch):
            self._require_usable(name, array[None], x)
            self._whole[name] = np.array(array, x.dtype, order="C")
            return
        if self._reading.in_pairs and array.shape[1:2] != (2,):
            raise InputError(f"'{name}' needs a second axis of size 2: a sample and its positive")
        self._require_fit(name, array[:, 0] if self._reading.in_pairs else array, x)
        self._sampled[x] = array
        self._require_usable(name, array, x)

    def _require_usable(self, name: str, array: np.ndarray, x: Tensor) -> None:
        self._require_in_range(name, array, x)
        if array.dtype.kind not in "biu" and x not in self._reading.non_finite_inputs:
            cause = "and the model does not test for that; drop the sample, or fill in a number"
            self._require_none(name, array, lambda chunk: ~np.isfinite(chunk), cause)
        if (size := self._reading.table_sizes.get(x)) is not None:
            cause = f"which is out of range: its table has {size} rows"
            self._require_none(name, array, lambda ids: (ids >= size) | (ids < -size), cause)

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens | None]:
        feeds = dict(self._whole)
        for x, array in self._sampled.items():
            rows = array[samples]
            if self._reading.in_pairs:
                rows = np.concatenate(rows.swapaxes(0, 1))
            feeds[str(x.name)] = np.ascontiguousarray(rows, x.dtype)
        if (tokens := self._reading.tokens.read(feeds)) is not None:
            feeds |= self._reading.tokens.filled(tokens, self._filled)
            if self._reading.is_version_1 and self._has_longer_mask(feeds, tokens):
                tokens = tokens._replace(mask=np.ones_like(tokens.mask))  # it scored the padding
        return feeds, tokens

    def _has_longer_mask(self, feeds: Arrays, tokens: Tokens) -> bool:
        mask = self._reading.tokens.mask
        return mask is not None and feeds.get(str(mask.name), tokens.ids).shape != tokens.ids.shape

    def _identity(self) -> str:
        labels = (self.labels[name] for name in self._expected if name in self.labels)
        return repr([(a.shape, a.dtype) for a in (*self._sampled.values(), *labels)])

    def _contents(self) -> Iterator[np.ndarray]:
        yield from self._sampled.values()
        yield from (array[None] for array in self._whole.values())

    def sample_digests(self) -> int:
        """The sum of a hash of each sample, which their order does not change."""
        arrays = [a for a in self.labels.values() if a.shape[:1] == (self.count,)]
        rows = zip(*(array for array in arrays if array.dtype.kind in "biuf"))
        return sum(xxhash.xxh3_64_intdigest(b"".join(a.tobytes() for a in row)) for row in rows)


def is_shared(x: Tensor, shape: tuple[int, ...], fixed_batch: int | None) -> bool:
    """Whether an array is the whole of an input that has no batch axis."""
    return x.is_static and x.shape[:1] != (fixed_batch,) and shape == x.shape


def _as_array(name: str, samples: Any) -> np.ndarray:
    try:
        return np.asarray(samples)
    except ValueError:
        raise InputError(f"the samples of '{name}' differ in shape; pad them") from None


class Stream:
    """A user's own batches, as from a DataLoader, in their order. Each is a `Dataset`."""

    def __init__(self, source: Iterable[Any], reading: Reading) -> None:
        if isinstance(source, Iterator):
            raise InputError("a generator can be read only once; pass a list or another iterable")
        self.source, self.reading = source, reading
        self.sizes: list[int] = []
        self._digests: list[int] = []  # of the first two passes
        for piece in self.pieces():
            if not self.sizes:
                self.first = piece
            self.sizes.append(piece.count)
        if not self.sizes:
            raise InputError("it holds no batches")
        self.count = sum(self.sizes)

    def pieces(self) -> Iterator[Dataset]:
        is_hashed, digest = len(self._digests) < 2, 0
        for number, given in enumerate(self.source):
            with about(f"batch {number}"):
                piece = ArrayData(self._by_name(given), self.reading)
            digest += piece.sample_digests() if is_hashed else 0
            yield piece
        self._digests += [digest] * is_hashed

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

    def contents(self) -> str:
        """A hash of all samples, unless they change from pass to pass, as by augmentation."""
        return f"{self._digests[0]:x}" if len(set(self._digests)) == 1 else "varying"
