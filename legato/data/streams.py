"""Batches that the user's own code makes, such as those of a PyTorch DataLoader."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from legato.data.arrays import ArrayData
from legato.data.dataset import LABELS, Dataset, Order, Picked
from legato.data.reading import Reading
from legato.errors import InputError, about


class Stream:
    """Each batch is a `Dataset` of its own. The sizes and the order are the user's."""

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
