"""Which weights an array was computed from, so that constant folding does not hide it.

It goes by the arrays' identity, which every pass keeps. Outside `tracing`, nothing is noted.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import numpy as np

# By an array's id. The entry goes when the array does, since its id may be used again.
_Table = dict[int, tuple[weakref.ref[np.ndarray], frozenset[str]]]
_TABLE: ContextVar[_Table | None] = ContextVar("lineage", default=None)


@contextlib.contextmanager
def tracing(weights: Mapping[str, np.ndarray]) -> Iterator[None]:
    table: _Table = {}
    for name, array in weights.items():
        _note(table, array, frozenset({name}))
    token = _TABLE.set(table)
    try:
        yield
    finally:
        _TABLE.reset(token)


def sources(array: object) -> frozenset[str]:
    entry = (_TABLE.get() or {}).get(id(array))
    return frozenset() if entry is None else entry[1]


def derived(array: np.ndarray, *operands: np.ndarray | None) -> np.ndarray:
    """The array itself, noted as computed from these."""
    if (table := _TABLE.get()) and (names := frozenset().union(*map(sources, operands))):
        _note(table, array, names | sources(array))
    return array


def _note(table: _Table, array: np.ndarray, names: frozenset[str]) -> None:
    key = id(array)
    table[key] = weakref.ref(array, lambda _: table.pop(key, None)), names
