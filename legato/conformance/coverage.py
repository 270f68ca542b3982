"""Whether the inputs made each output show enough to tell a wrong model from a right one."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from legato.comparing.cutting import Piece
from legato.comparing.difference import as_array
from legato.errors import InputError
from legato.inputs.generate import Draw
from legato.ir import Arrays, dtypes, traits
from legato.lowerings.typed import typed_tensors
from legato.messages import some

_SPANS = ((-4, 4), (0, 1), (-16, 16), (0, 16), (-16, 0))
_WIDE_SPANS = ((0, 255), (-256, 256), (-256, 0))  # at which a right model may overflow in halves
_LEAST_LABELS = 16  # fewer may all agree by chance
_MOST_REDRAWS = 7


class Coverage:
    """Of the outputs that the values of the inputs decide."""

    def __init__(self) -> None:
        self._values: dict[str, set[Any]] = {}  # by output, a few that differ, and never NaN
        self._counts = Counter[str]()  # of the elements that were seen
        self._floats: set[str] = set()

    def see(self, piece: Piece, results: Arrays) -> None:
        for name in _decided(piece, results):
            y = as_array(results[name])
            self._values.setdefault(name, set()).update(_two_values(y))
            self._counts[name] += y.size
            if y.dtype in dtypes.FLOATS:
                self._floats.add(name)

    def gains_by(self, results: Arrays) -> bool:
        """Whether they hold a new value for a dull output, and no NaN in any other."""
        dull = self.dull()
        arrays = {name: as_array(results[name]) for name in self._values if name in results}
        if any(holds_nan(y) for name, y in arrays.items() if name not in dull):
            return False
        return any(_two_values(arrays[name]) - self._values[name] for name in dull & arrays.keys())

    def draws(self, is_half: bool) -> Iterator[Draw]:
        """Ways to draw further inputs, for as long as there is a need."""
        for seed in range(1, _MOST_REDRAWS + 1):
            if not self._floats and 0 < self._counts.total() < _LEAST_LABELS:
                yield Draw(seed)
        for seed, span in enumerate((*_SPANS, *_WIDE_SPANS), _MOST_REDRAWS + 1):
            if self._blank() or (self.dull() and not (is_half and span in _WIDE_SPANS)):
                yield Draw(seed, span)

    def unchecked(self, is_given: bool) -> list[str]:
        """The outputs that showed too little. Those that showed nothing are an error.

        A user's own inputs need only bring out one, since a model may never fill the others.
        """
        blank, dull = self._blank(), self.dull()
        said = {name: self._described(name) for name in self._values if name in dull}
        if blank and (not is_given or dull == self._values.keys()):
            causes = some([text for name, text in said.items() if name in blank])
            raise InputError(
                f"nothing can be compared in {causes} on the {'given' if is_given else 'generated'}"
                " inputs; give inputs that the model has results for, by --input"
            )
        return [text for name, text in said.items() if name in blank or self._counts[name] > 1]

    def _blank(self) -> set[str]:
        return {name for name, values in self._values.items() if not values}

    def dull(self) -> set[str]:
        """Those that were always the same, as a single number is unless it is a fraction."""
        return {
            name
            for name, values in self._values.items()
            if len(values) < 2 and not (self._counts[name] == 1 and any(map(_is_fraction, values)))
        }

    def _described(self, name: str) -> str:
        states = [f"always {value}" for value in self._values[name]]
        states.append("all NaN" if self._counts[name] else "empty")
        return f"output '{name}' ({states[0]})"


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and 0 < value % 1 < 1


def holds_nan(value: Any) -> bool:
    array = as_array(value)
    return array.dtype in dtypes.FLOATS and bool(np.isnan(array).any())


def _two_values(array: np.ndarray) -> set[Any]:
    """The first and one that differs from it, as far as there are such. NaN is no value."""
    values = array[~np.isnan(array)] if holds_nan(array) else array.ravel()
    if not values.size:
        return set()
    return {values.item(0), values.item(int(np.argmax(values != values[0])))}


def _decided(piece: Piece, results: Arrays) -> list[str]:
    """The outputs that depend on the values of inputs, but for those that are rightly blank.

    They are so if sizes alone make them empty, or if they come of an input that is empty or NaN.
    """
    graph = piece.module.graph
    fed = {x: as_array(piece.feeds[str(x.name)]) for x in graph.inputs if x.name in piece.feeds}
    varying = {x for x, array in fed.items() if _two_values(array)}
    poisoned = {x for x, array in fed.items() if holds_nan(array)}
    for node in (node for node in graph.nodes if node.op not in traits.SIZES_ONLY):
        reads = node.inputs[:1] if node.op == "CastLike" else node.reads()
        for reached in (varying,) if node.op == "IsNaN" else (varying, poisoned):
            reached.update(() if reached.isdisjoint(reads) else node.results())
    decided = varying - poisoned
    names = [name for name in piece.outputs if name in results and piece.tensors[name] in decided]
    if all(as_array(results[name]).size for name in names):
        return names
    typed = typed_tensors(piece.module, {str(x.name): array.shape for x, array in fed.items()})
    return [name for name in names if name not in typed or 0 not in (typed[name].known_shape or ())]
