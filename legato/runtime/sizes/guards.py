"""What planning took for granted about the sizes, and so what later ones must satisfy.

Every answer is recorded, whether it was yes or no. So the sizes alone decide which plan serves
them, and a result never depends on what was run before.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from legato.errors import ModelError
from legato.ir import Dim, Expr, dims, shapes
from legato.ir.dims import Symbol
from legato.runtime.sizes.arithmetic import OPERATIONS, Size, fold, is_fixed

SMALLEST = 2  # 0 and 1 are not symbolic, since they decide what is empty and what is broadcast
# Ranges of sizes for which the same choices stay good: where each starts, and the size for which
# those choices are made.
_RANGES = {SMALLEST: 4, 16: 128, 1024: 2048, 2**15: 2**17}


class Guards:
    """`numbers` are those of the run at hand: its arrays' sizes, and values that decide shapes."""

    def __init__(self, numbers: Sequence[int], is_symbolic: bool = True) -> None:
        self.numbers, self.is_symbolic = numbers, is_symbolic
        self._places = [dims.unknown() for _ in numbers]
        self.atoms = [place.symbol for place in self._places]
        self.conditions: dict[tuple[Expr, str], None] = {}  # each is >=, == or != 0
        self.learned: dict[Symbol, Dim] = {}  # symbols that turned out to follow from others
        self._values: dict[Any, int] = dict(zip(self.atoms, numbers))
        self._typical: dict[Any, int] = {}
        self._atoms = frozenset(self.atoms)
        self._least: dict[Symbol | None, int] = {}
        self._free: list[Expr] = []  # the places that sizes are made of
        self._signs: dict[Dim, bool] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = dims.example.set(self)
        try:
            yield
        finally:
            dims.example.reset(token)

    def describe(self, declared: Sequence[Dim | None]) -> tuple[list[Dim], dict[Symbol, Dim]]:
        """Each number as a dimension, and what each declared symbol stands for.

        Numbers that are declared to be related, and are, come to be so by construction.
        """
        meanings: dict[Symbol, Dim] = {}
        found: dict[int, Dim] = {}
        self._free = []
        for index in sorted(range(len(declared)), key=lambda i: _atom(declared[i]) is None):
            found[index] = self._described(self._places[index], declared[index], meanings)
            if atom := _atom(declared[index]):
                meanings.setdefault(atom, found[index])
        return [found[index] for index in range(len(declared))], meanings

    def _described(self, place: Expr, declared: Dim | None, meanings: dict[Symbol, Dim]) -> Dim:
        is_free = self.is_symbolic and not isinstance(declared, int)
        if not is_free or not SMALLEST <= self.value(place) < shapes.FAR:
            return self.pin(place)
        if isinstance(declared, Expr) and declared.atoms <= meanings.keys():
            expected = dims.substituted(declared, meanings)
            if self._is_zero(place - expected):
                return expected
        self.conditions[place - SMALLEST, ">="] = None  # type: ignore[index]
        self.conditions[-place + (shapes.FAR - 1), ">="] = None  # type: ignore[index]
        self._least[place.symbol] = SMALLEST
        if place.symbol not in self.learned:
            self._free.append(place)
        return dims.substituted(place, self.learned)

    def knows(self, dim: Dim) -> bool:
        return not isinstance(dim, Expr) or dim.atoms <= self._atoms

    def value(self, size: Size) -> int:
        """In the run at hand. No decision may rest on it without a guard."""
        return fold(size, self._values, int, _exactly)

    def is_not_negative(self, dim: Dim) -> bool:
        if dim not in self._signs:
            holds = self._signs[dim] = self.value(dim) >= 0
            if not self._is_evident(condition := dim if holds else -dim - 1):
                self.conditions[condition, ">="] = None  # type: ignore[index]
        return self._signs[dim]

    def _is_evident(self, dim: Dim) -> bool:
        """Whether it cannot be negative, given how small its symbols can be."""
        least = 0
        for monomial, factor in dims.terms(dim).items():
            if monomial and (factor < 0 or not all(symbol.is_atom for symbol in monomial)):
                return False
            least += factor * dims.product(self._least.get(symbol, 0) for symbol in monomial)  # type: ignore[assignment]
        return least >= 0

    def _is_zero(self, dim: Dim) -> bool:
        holds = self.value(dim) == 0
        if isinstance(dim, Expr) and not self._is_evident(dim - 1):
            self.conditions[dim, "==" if holds else "!="] = None
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        if is_equal := self._is_zero(a - b):
            self._learn(dims.substituted(a - b, self.learned))
        return is_equal

    def _learn(self, zero: Dim) -> None:
        """Solve for the last symbol that allows it, so that a second pass can do without that."""
        for place in reversed(self._places) if isinstance(zero, Expr) else ():
            atom: Any = place.symbol
            factor = dims.terms(zero).get((atom,), 0)
            rest = zero - place * factor
            if not factor or (isinstance(rest, Expr) and atom in rest.atoms):
                continue
            if (solution := dims.exact_quotient(-rest, factor)) is not None:
                change = {atom: solution}
                self.learned = {x: dims.substituted(y, change) for x, y in self.learned.items()}
                self.learned |= change
                return

    def pin(self, dim: Dim) -> int:
        self._is_zero(dim - (value := self.value(dim)))
        return value

    def settled(self, dim: Dim) -> Dim:
        """An int, or an expression that is at least `SMALLEST`, unless only data can tell."""
        if not isinstance(dim, Expr) or not self.knows(dim) or self.is_not_negative(dim - SMALLEST):
            return dim
        return self.pin(dim)

    def typical(self, size: Size) -> int:
        if size not in self._typical:
            if not self._typical:
                self._choose_ranges()
            fold(size, self._typical, int, _loosely)
        return max(abs(self._typical[size]), 1)

    def _choose_ranges(self) -> None:
        for place in self._free:
            reached = [start for start in _RANGES if self.is_not_negative(place - start)]
            self._typical[place.symbol] = _RANGES[reached[-1]]


def typical(size: Size) -> int:
    """A number for heuristics to read: the same for all sizes of a wide range.

    That of a symbolic size or stride is at least 1.
    """
    if type(size) is int or is_fixed(size):
        return size
    guards = dims.example.get()
    assert isinstance(guards, Guards)
    return guards.typical(size)


def actual(size: Size) -> int:
    """In the run at hand, for display."""
    guards = dims.example.get()
    assert isinstance(guards, Guards)
    return guards.value(size)


def _atom(dim: Dim | None) -> Symbol | None:
    symbol = dim.symbol if isinstance(dim, Expr) else None
    return symbol if symbol and symbol.is_atom else None


def _exactly(kind: str, a: int, b: int) -> int:
    if kind == "//" and b < 1:
        raise ModelError(f"a size is divided by {b}")
    return OPERATIONS[kind](a, b)


def _loosely(kind: str, a: int, b: int) -> int:
    """Typical sizes need not pass the guards."""
    return OPERATIONS[kind](a, max(b, 1) if kind == "//" else b)
