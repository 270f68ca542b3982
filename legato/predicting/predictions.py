"""A model's outputs for a run of samples, beside what those samples were."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from legato.data.row_files import Columns, with_results
from legato.ir import Arrays
from legato.predicting.answers import answers
from legato.predicting.meaning import Meaning


@dataclass
class Samples:
    cells: Columns  # the user's own columns, the files of images, or else the samples' numbers
    tokens: list[list[str]]  # where each of them gets a class


class Predictions(dict[str, np.ndarray]):
    """The outputs by name, with the samples along their first axis.

    An axis whose size varies, such as that of the tokens, is filled up with zeros.
    """

    def __init__(self, outputs: Arrays, samples: Samples, meaning: Callable[[], Meaning]) -> None:
        super().__init__(outputs)
        self.samples, self.meaning = samples, meaning

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled or copied, it is a plain dict, which does not hold on to the model."""
        return dict, (dict(self),)

    @property
    def count(self) -> int:
        return len(next(iter(self.values())))

    @cached_property
    def table(self) -> dict[str, list[Any]]:
        """The columns that the command shows: the data's, `prediction` and `probability`."""
        return with_results(self.samples.cells, answers(self.meaning(), self, self.samples.tokens))


def joined(parts: Sequence[Predictions]) -> Predictions:
    first = parts[0]
    outputs = {name: concatenated([part[name] for part in parts]) for name in first}
    cells = {
        name: [cell for part in parts for cell in part.samples.cells[name]]
        for name in first.samples.cells
    }
    tokens = [row for part in parts for row in part.samples.tokens]
    return Predictions(outputs, Samples(cells, tokens), first.meaning)


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    largest = np.max([array.shape for array in arrays], 0)[1:]
    return np.concatenate([filled_up(array, largest) for array in arrays])


def filled_up(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """With zeros, until each sample has this shape."""
    lacking = [most - size for most, size in zip(shape, array.shape[1:])]
    return np.pad(array, [(0, 0), *((0, n) for n in lacking)]) if any(lacking) else array
