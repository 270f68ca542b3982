"""Dimensions: an int, or a polynomial over symbols that stand for sizes.

A symbol is never negative, but may be 0 or 1 at run time. `a == b` means provably equal, so
`a != b` only means that no proof was found. Using a symbolic dimension where Python needs a number
(`range(n)`, `n < 3`, `if n`) raises an error instead of guessing.

The runtime plans with an `example`, which knows what its symbols are in one run. That settles every
question about them but `==`, and remembers its answers as the conditions of the plan.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from legato.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Symbol:
    """A named or unknown size, or "//", "max", "min" or "broadcast" of other dimensions."""

    kind: str
    args: tuple[Any, ...]

    @property
    def is_atom(self) -> bool:
        return self.kind in ("name", "unknown")

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def order(self) -> tuple[str, str]:
        """A key to sort by, which tells namesakes apart."""
        return self._text, repr([_order(x) if isinstance(x, Expr) else x for x in self.args])

    @functools.cached_property
    def _text(self) -> str:
        if self.is_atom:
            return str(self.args[0]) if self.kind == "name" else f"?{self.args[0]}"
        if self.kind == "//":
            return "(({})//({}))".format(*self.args)
        return f"{self.kind}({', '.join(map(str, self.args))})"


Monomial = tuple[Symbol, ...]
Terms = dict[Monomial, int]


class Expr:
    """A polynomial with integer coefficients and at least one symbol."""

    __slots__ = ("_hash", "atoms", "terms", "weight")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.atoms: set[Symbol] = set()
        self.weight = 0  # how many operations it takes to compute
        for symbol in itertools.chain.from_iterable(terms):
            inner = [arg for arg in symbol.args if isinstance(arg, Expr)]
            self.atoms.update([symbol] * symbol.is_atom, *(arg.atoms for arg in inner))
            self.weight += 1 + sum(arg.weight for arg in inner)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the polynomial is nothing more."""
        (monomial, factor), *rest = self.terms.items()
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if _is_dim(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def _example(self, other: Dim = 0) -> Example:
        if known := _example_of(self, other):
            return known
        raise UnsupportedError(f"it needs a fixed size where the model has {self}; set it by --dim")

    def __bool__(self) -> bool:
        return not self._example().equal(self, 0)

    def __index__(self) -> int:
        return self._example().pin(self)

    def __ge__(self, other: Any) -> bool:
        return self._example(other).is_not_negative(self - math.ceil(other))

    def __le__(self, other: Any) -> bool:
        return self._example(other).is_not_negative(math.floor(other) - self)

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __floor__(self) -> Expr:
        return self

    __ceil__ = __floor__

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join(map(str, monomial if monomial and factor == 1 else (factor, *monomial)))

        return "+".join(sorted(itertools.starmap(term, self.terms.items()), reverse=True))


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

_serials: Iterator[int] = itertools.count()


class Example(Protocol):
    def knows(self, dim: Dim) -> bool: ...

    def is_not_negative(self, dim: Dim) -> bool: ...

    def equal(self, a: Dim, b: Dim) -> bool: ...

    def pin(self, dim: Dim) -> int: ...


example: ContextVar[Example | None] = ContextVar("example", default=None)
_remembered = functools.lru_cache(maxsize=2**14)  # models repeat their layers, and so their sizes


def _example_of(a: Dim, b: Dim) -> Example | None:
    known = example.get()
    return known if known and known.knows(a) and known.knows(b) else None


def _is_dim(value: object) -> bool:
    return isinstance(value, Expr | int | np.integer)


def terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def polynomial(terms: Terms) -> Dim:
    kept = tuple((monomial, factor) for monomial, factor in terms.items() if factor)
    return _expression(kept) if any(monomial for monomial, _ in kept) else terms.get((), 0)


@_remembered
def _expression(terms: tuple[tuple[Monomial, int], ...]) -> Expr:
    return Expr(dict(terms))


@_remembered
def _sum(a: Expr, b: Dim) -> Dim:
    total = Counter(a.terms)
    total.update(terms(b))
    return polynomial(total)


@_remembered
def _product(a: Expr, b: Dim) -> Dim:
    total: Terms = Counter()
    for (x, p), (y, q) in itertools.product(a.terms.items(), terms(b).items()):
        total[tuple(sorted(x + y, key=lambda each: each.order)) if x and y else x + y] += p * q
    return polynomial(total)


def _symbol(kind: str, *args: Any) -> Expr:
    return Expr({(Symbol(kind, args),): 1})


@_remembered
def _divide(a: Dim, b: Dim) -> Dim:
    """Floor division by a positive `b`. A symbolic `b` also needs an `a` that is not negative."""
    if b == 0:
        raise ModelError("a size is divided by 0")
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        return _symbol("//", a, b) if quotient is None else quotient
    whole = polynomial({monomial: factor // b for monomial, factor in terms(a).items()})
    rest = a - whole * b  # its coefficients lie in [0, b), so truncating division is right for it
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.terms.items() if monomial))
    rest = polynomial({monomial: factor // common for monomial, factor in rest.terms.items()})
    return whole + _symbol("//", rest, int(b) // common)


def named(name: str, *place: str | int) -> Expr:
    """Sizes with one name are *namesakes*. They may differ, unless they have one `place`."""
    return _symbol("name", name, *place)


def by_name(dim: Dim) -> Dim:
    """What it is if all namesakes are equal."""
    atoms = dim.atoms if isinstance(dim, Expr) else ()
    return substituted(dim, {atom: named(atom.args[0]) for atom in atoms if atom.kind == "name"})


def name_of(dim: Dim) -> str | None:
    """What a file calls it, if it is a named size or a broadcast of namesakes."""
    merged = by_name(dim)
    symbol = merged.symbol if isinstance(merged, Expr) else None
    return symbol.args[0] if symbol and symbol.kind == "name" else None


def unknown() -> Expr:
    """A size that equals no other."""
    return _symbol("unknown", next(_serials))


def is_static(dims: Iterable[Dim]) -> bool:
    return Expr not in map(type, dims)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


@_remembered
def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if it provably leaves no remainder."""
    if b == 0:
        return None
    quotient: Dim = 0
    divisor, factor = max(terms(b).items(), key=_degree)
    while a != 0:
        monomial, coefficient = max(terms(a).items(), key=_degree)
        if coefficient % factor or Counter(divisor) - Counter(monomial):
            return None
        left = tuple((Counter(monomial) - Counter(divisor)).elements())
        term = polynomial({left: coefficient // factor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _degree(term: tuple[Monomial, int]) -> tuple[int, list[Any]]:
    return len(term[0]), [symbol.order for symbol in term[0]]


def _order(dim: Dim) -> tuple[str, list[Any]]:
    return str(dim), sorted((_degree(term), term[1]) for term in terms(dim).items())


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` can be proved."""
    difference = a - b
    if known := _example_of(difference, 0):
        return known.is_not_negative(difference)
    return all(factor >= 0 for factor in terms(difference).values())


def equal(a: Dim, b: Dim) -> bool | None:
    """None if only the run can tell."""
    if a == b or is_static((a, b)):
        return a == b
    if known := _example_of(a, b):
        return known.equal(a, b)
    return False if at_least(a, b + 1) or at_least(b, a + 1) else None


def pinned(dim: Dim) -> Dim:
    """Its value if there is an example, for a formula that is far better with a fixed size."""
    known = _example_of(dim, 0)
    return known.pin(dim) if known else dim


def substituted(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """With some of its atoms replaced."""
    if not isinstance(dim, Expr) or dim.atoms.isdisjoint(values):
        return dim

    def value(symbol: Symbol) -> Dim:
        if symbol.is_atom:
            return values.get(symbol, _symbol(symbol.kind, *symbol.args))
        combine = {"max": maximum, "min": minimum, "broadcast": broadcast_dim}.get(symbol.kind)
        return functools.reduce(combine or _divide, (substituted(x, values) for x in symbol.args))

    return sum(factor * product(map(value, monomial)) for monomial, factor in dim.terms.items())


def at_size(dim: Dim, size: int) -> int:
    """With every free size at one value, for an estimate."""
    atoms = dim.atoms if isinstance(dim, Expr) else ()
    return int(substituted(dim, dict.fromkeys(atoms, size)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_least(a, b) or at_least(b, a):
        return a if at_least(a, b) else b
    if b == 0 and (lowered := terms(a).get((), 0)) < 0 and 0 in _operands(a - lowered, "max"):
        return maximum(sum(_operands(a - lowered, "max")) + lowered, 0)  # a slice of a slice
    if at_least(a, 0) or at_least(b, 0):
        return _symbol("max", *sorted((a, b), key=_order))
    return b + maximum(a - b, 0)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_least(a, b) or at_least(b, a):
        return b if at_least(a, b) else a
    if at_least(a, 0) and at_least(b, 0):
        return _symbol("min", *sorted((a, b), key=_order))
    return a - maximum(a - b, 0)


def _operands(dim: Dim, kind: str) -> tuple[Dim, ...]:
    symbol = dim.symbol if isinstance(dim, Expr) else None
    return symbol.args if symbol and symbol.kind == kind else ()


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if is_static((a, b)) or _example_of(a, b):
        if equal(a, b):
            return b if isinstance(b, int) else a
        if equal(a, 1) or equal(b, 1):
            return b if equal(a, 1) else a
        raise ModelError(f"sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for size, other in ((a, b), (b, a)):  # a table cut to a length, as position embeddings are
        bounds = _operands(other, "min")
        if size in bounds and any(isinstance(bound, int) and bound > 1 for bound in bounds):
            return size
    parts = {part for dim in (a, b) for part in _operands(dim, "broadcast") or (dim,)}
    return _symbol("broadcast", *sorted(parts, key=_order))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        try:
            result = tuple(map(broadcast_dim, result, (*(1,) * (rank - len(shape)), *shape)))
        except ModelError:
            raise ModelError(f"shapes {' and '.join(map(show, shapes))} do not broadcast") from None
    return result


def same(a: Dim, b: Dim, what: str) -> Dim:
    """The better known of two sizes that a valid model keeps equal."""
    if (is_static((a, b)) or _example_of(a, b)) and not equal(a, b):
        raise ModelError(f"{what} differ: {a} and {b}")
    return b if isinstance(b, int) else a


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def replaced(shape: Sequence[Dim], axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in place of one axis."""
    axis = axis_index(axis, len(shape))
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def show(shape: Sequence[Dim]) -> str:
    return f"({', '.join(map(str, shape))})"
