"""Arrays of samples: read, checked against the graph that they feed, and cut into batches."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from legato.errors import InputError
from legato.frontends.arrays import Arrays, is_collection, read_arrays
from legato.ir import Dim, Tensor, dims
from legato.ir.feeds import require_castable, shape_fits

Source = str | os.PathLike[str] | Mapping[str, Any]

_CHUNK = 1 << 18  # elements that are looked at together


def read_data(source: Source) -> Arrays:
    """From a mapping, an .npz, or a folder of .npy files, which are mapped and not read."""
    if isinstance(source, Mapping):
        return {name: _as_array(name, samples) for name, samples in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"it must be a path or a dict of arrays, not a {type(source).__name__}")
    if not is_collection(Path(source)):
        raise InputError("it is neither an .npz file nor a folder of .npy files")
    return read_arrays(Path(source))


def _as_array(name: str, samples: Any) -> np.ndarray:
    try:
        return np.asarray(samples)
    except ValueError:
        raise InputError(f"the samples of '{name}' differ in shape; pad them") from None


def require_array(arrays: Arrays, name: str) -> np.ndarray:
    if name not in arrays:
        raise InputError(f"the array '{name}' is missing; there are: {', '.join(arrays) or 'none'}")
    return arrays[name]


def chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of samples, each with the number of its first."""
    rows = max(1, _CHUNK // max(1, array[:1].size))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


class Dataset:
    """The arrays that feed a model's inputs and its loss. Samples lie along the first axis."""

    def __init__(
        self, arrays: Arrays, inputs: list[Tensor], labels: Tensor | None, loss: str
    ) -> None:
        self.sampled: dict[Tensor, np.ndarray] = {}
        self.whole: Arrays = {}  # what has no batch axis, and is the same for every batch
        self._sizes: dict[Dim, tuple[str, int]] = {}
        leading = [x.shape[0] for x in inputs if x.known_shape]
        batch = next(
            (n for n in leading if not isinstance(n, int)), leading[0] if leading else None
        )
        self.fixed_batch = batch if isinstance(batch, int) else None
        lengths = {}
        for x in inputs if labels is None else [*inputs, labels]:
            name = "labels" if x is labels else str(x.name)
            try:
                self._take(name, require_array(arrays, name), x, batch)
            except InputError as error:
                if x is labels:
                    error.args = (f"{error} (the loss is {loss})",)
                raise
            if x in self.sampled:
                lengths[name] = len(self.sampled[x])
        self.labels = None if labels is None else self.sampled[labels]
        self.labels_input = None if labels is None else labels.name
        if not lengths:
            raise InputError("the model has no input with a batch axis")
        (first, self.count), *others = lengths.items()
        for name, length in others:
            if length != self.count:
                raise InputError(f"'{name}' has {length} samples, but '{first}' has {self.count}")
        if not self.count:
            raise InputError(f"'{first}' holds no samples")

    def _take(self, name: str, array: np.ndarray, x: Tensor, batch: Dim | None) -> None:
        require_castable(name, array, x)
        lacks_batch = name != "labels" and x.is_static and x.shape[:1] != (batch,)
        if lacks_batch and array.shape == x.shape:
            self.whole[name] = np.array(array, x.dtype, order="C")
        else:
            self.sampled[x] = self._fitted(name, array, x)

    def _fitted(self, name: str, array: np.ndarray, x: Tensor) -> np.ndarray:
        if name == "labels" and x.known_shape and array.ndim in (1, 2):  # (N,) for (N, 1), or back
            array = array.reshape(-1, *x.shape[1:]) if _one_each(array.shape, x.shape) else array
        shape = x.known_shape if x.known_shape is not None else array.shape
        if not shape or not array.ndim or not shape_fits(array.shape[1:], shape[1:]):
            wanted = dims.show(("samples", *shape[1:]) if shape else ())  # type: ignore[arg-type]
            raise InputError(f"'{name}' has the shape {dims.show(array.shape)}, not {wanted}")
        for dim, size in zip(shape[1:], array.shape[1:]):
            other, known = self._sizes.setdefault(dim, (name, size))
            if known != size:
                raise InputError(
                    f"the size '{dim}' is {size} in '{name}', but {known} in '{other}'"
                )
        return array

    def batch(self, samples: np.ndarray) -> Arrays:
        """A model whose batch size is fixed gets a short batch filled up with repeats."""
        if self.fixed_batch is not None:
            samples = np.resize(samples, self.fixed_batch)
        return self.whole | {
            str(x.name): np.ascontiguousarray(array[samples], x.dtype)
            for x, array in self.sampled.items()
        }

    def fingerprint(self) -> str:
        """Of the shapes, the types and up to 64 samples, since the whole may take long to read."""
        digest = hashlib.sha256(repr([(a.shape, a.dtype) for a in self.sampled.values()]).encode())
        for sample in np.linspace(0, self.count - 1, min(self.count, 64)).astype(np.int64):
            for array in self.batch(sample[None]).values():
                digest.update(array.tobytes())
        return digest.hexdigest()


def _one_each(*shapes: tuple[Dim, ...]) -> bool:
    return all(shape[1:] in ((), (1,)) for shape in shapes)
