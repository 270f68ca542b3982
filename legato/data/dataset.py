"""What every kind of data has in common: numbered samples, their labels, and batches of them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from legato.data.ranges import unfit
from legato.data.reading import Reading
from legato.errors import InputError
from legato.inputs.tokens import Tokens
from legato.ir import Arrays, Dim, Tensor, dims
from legato.ir.feeds import require_castable, shape_fits

LABELS = "labels"
_CHUNK = 1 << 18  # elements that are looked at together

Order = Callable[[np.ndarray], np.ndarray]  # from places in an epoch to samples


class Batch(NamedTuple):
    feeds: Arrays
    labels: Arrays
    tokens: Tokens | None = None


class Picked(NamedTuple):
    """A batch that has not been read yet."""

    data: "Dataset"
    samples: np.ndarray


class Dataset:
    """A subclass sets `count` and `labels`, and gives `_read`."""

    def __init__(self, reading: Reading) -> None:
        self.inputs, self.count = reading.inputs, 0
        self.labels: Arrays = {}  # all that there are, by name
        self.classes: list[str] | None = None  # their names, if the labels were names
        self.notes: list[str] = []  # the choices that were made for the user
        self.preprocessing: dict[str, Any] = {}  # to be stored in the model
        self.has_tokens = False
        self.is_bound = False  # whether its labels have been checked against the loss
        self.lengths: np.ndarray | None = None  # of the texts, in tokens
        self.longest: int | None = None  # of a text, in tokens
        self.cut = 0  # the number of texts that were too long
        self.is_padded = False  # whether its texts differ in length
        self.fixed_batch = fixed_batch(self.inputs)
        self._expected: dict[str, Tensor] = {}
        self._padding_labels: dict[str, int] = {}  # for the labels that are the text itself
        self._sizes: dict[Dim, tuple[str, int]] = {}

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens | None]:
        raise NotImplementedError

    def _identity(self) -> str:
        """A summary of the whole, such as its shapes or its files, for the fingerprint."""
        raise NotImplementedError

    def _contents(self) -> Iterable[np.ndarray]:
        """The inputs of all samples, where `_identity` does not cover them."""
        return ()

    def describe(self, sample: int) -> dict[str, Any]:
        """The cells that stand for a sample in a table of results. Arrays have none."""
        return {}

    def cells(self, samples: np.ndarray, start: int) -> dict[str, list[Any]]:
        """Those by column, or else numbers for the samples, from `start` on."""
        rows = [self.describe(n) or {"sample": start + i} for i, n in enumerate(samples.tolist())]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def place(self, sample: int) -> str:
        """Where the user finds a sample."""
        return f"sample {sample}"

    def size_of(self, dim: Dim) -> int | None:
        """A size of the model's, if it is fixed or the arrays settle it."""
        return dim if isinstance(dim, int) else self._sizes.get(dims.by_name(dim), ("", None))[1]

    def require_labels(self, name: str) -> np.ndarray:
        if name not in self.labels:
            raise InputError(f"it has no '{name}'")
        return self.labels[name]

    @property
    def first(self) -> "Dataset":
        return self

    def pieces(self) -> Iterator["Dataset"]:
        yield self

    def batch_count(self, size: int) -> int:
        return -(-self.count // size)

    def batches(self, size: int, order: Order | None = None, skip: int = 0) -> Iterator[Picked]:
        """One epoch."""
        for start in range(skip * size, self.count, size):
            places = np.arange(start, min(start + size, self.count))
            yield Picked(self, places if order is None else order(places))

    def expect(self, name: str, labels: Tensor, padding: int | None = None) -> None:
        """Have batches bring these labels, once they are checked against this type.

        With `padding`, missing labels are the tokens themselves, and that value where none is.
        """
        self._expected[name] = labels
        if padding is not None and self.has_tokens and name not in self.labels:
            self._padding_labels[name] = padding
            return
        array = self.require_labels(name)
        require_castable(name, array, labels)
        if labels.known_shape and array.ndim in (1, 2) and _one_each(array.shape, labels.shape):
            array = array.reshape(-1, *map(int, labels.shape[1:]))  # (N,) for (N, 1), or back
        self._require_fit(name, array, labels)
        if len(array) != self.count:
            first = self.inputs[0].name
            raise InputError(f"'{name}' has {len(array)} samples, but '{first}' has {self.count}")
        self._require_in_range(name, array, labels)
        self.labels[name] = array

    def _require_in_range(self, name: str, array: np.ndarray, x: Tensor) -> None:
        if not np.can_cast(array.dtype, x.dtype):
            cause = f"which does not fit in {x.dtype}"
            self._require_none(name, array, lambda chunk: unfit(chunk, x.dtype), cause)

    def _require_none(
        self, name: str, array: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray], cause: str
    ) -> None:
        for start, chunk in chunks(array):
            if (bad := is_bad(chunk)).any():
                first = tuple(np.argwhere(bad)[0])
                place = self.place(start + int(first[0]))
                raise InputError(f"'{name}' holds {chunk[first]} at {place}, {cause}")

    def _require_fit(self, name: str, array: np.ndarray, x: Tensor) -> None:
        shape = x.known_shape if x.known_shape is not None else array.shape
        if not shape or not array.ndim or not shape_fits(array.shape[1:], shape[1:]):
            wanted = dims.show(("samples", *shape[1:]) if shape else ())  # type: ignore[arg-type]
            raise InputError(f"'{name}' has the shape {dims.show(array.shape)}, not {wanted}")
        for dim, size in zip(shape[1:], array.shape[1:]):
            other, known = self._sizes.setdefault(dims.by_name(dim), (name, size))
            if known != size:
                raise InputError(
                    f"the size '{dim}' is {size} in '{name}', but {known} in '{other}'"
                )

    def batch(self, samples: np.ndarray, among: np.ndarray | None = None) -> Batch:
        """Texts are padded to the longest of `among`, the batch of which this is a rank's shard.

        A model whose batch size is fixed gets a short batch filled up with repeats.
        """
        if self.fixed_batch is not None:
            samples = np.resize(samples, self.fixed_batch)
        feeds, tokens = self._read(samples, samples if among is None else among)
        labels = {}
        for name, x in self._expected.items():
            if name in self.labels or tokens is None:
                labels[name] = np.ascontiguousarray(self.labels[name][samples], x.dtype)
            else:
                padding = self._padding_labels[name]
                labels[name] = np.where(tokens.scored, tokens.ids.astype(x.dtype), padding)
        return Batch(feeds, labels, tokens)

    def fingerprint(self) -> str:
        """A hash by which a checkpoint knows its data. It reads at most 64 samples."""
        digest = hashlib.sha256(self._identity().encode(errors="backslashreplace"))
        for sample in np.linspace(0, self.count - 1, min(self.count, 64)).astype(np.int64):
            feeds, labels, _ = self.batch(sample[None])
            for array in (*feeds.values(), *labels.values()):
                digest.update(array.tobytes())
        return digest.hexdigest()

    def contents(self) -> str:
        """A hash of every sample and label, which tells a checkpoint of an edit to any of them."""
        digest = xxhash.xxh3_128()
        labels = (self.labels[name] for name in self._expected if name in self.labels)
        for array in (*self._contents(), *labels):
            for _, chunk in chunks(array):
                digest.update(chunk.tobytes())
        return digest.hexdigest()


def fixed_batch(inputs: Sequence[Tensor]) -> int | None:
    leading = [x.shape[0] for x in inputs if x.known_shape]
    return int(leading[0]) if leading and dims.is_static(leading) else None


def _one_each(*shapes: Sequence[Dim]) -> bool:
    return all(tuple(shape[1:]) in ((), (1,)) for shape in shapes)


def chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of samples, each with the number of its first."""
    rows = max(1, _CHUNK // max(1, array[:1].size))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))
