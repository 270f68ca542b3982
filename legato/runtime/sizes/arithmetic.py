"""Arithmetic on sizes that records no guard."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from legato.ir import Expr, dims
from legato.ir.dims import Symbol

Size: TypeAlias = Any
T = TypeVar("T")

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "max": max,
    "min": min,
}


def _operator(op: str, swapped: bool = False) -> Callable[[Size, Size], Size]:
    return lambda a, b: _deferred(op, b, a) if swapped else _deferred(op, a, b)


class Deferred:
    """A number that is only ever computed, such as a tile's height. Nothing is proved of it."""

    __slots__ = ("args", "kind")

    def __init__(self, kind: str, a: Size, b: Size) -> None:
        self.kind, self.args = kind, (a, b)

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __bool__(self) -> bool:
        raise TypeError("a deferred size has no truth value")


_OPEN = frozenset({Expr, Deferred})
_COMPOSED = (Deferred, Expr, Symbol)


def is_fixed(*sizes: Size) -> bool:
    return _OPEN.isdisjoint(map(type, sizes))


@functools.lru_cache(maxsize=2**14)  # so that equal layers come to the same objects
def _deferred(kind: str, a: Size, b: Size) -> Size:
    if is_fixed(a, b):
        return OPERATIONS[kind](a, b)
    if (kind, b) in (("+", 0), ("*", 1), ("//", 1)) or (kind in ("max", "min") and a == b):
        return a
    return Deferred(kind, a, b)


def larger(*sizes: Size) -> Size:
    return functools.reduce(_operator("max"), sizes)


def smaller(*sizes: Size) -> Size:
    return functools.reduce(_operator("min"), sizes)


def floor_div(a: Size, b: Size) -> Size:
    return _deferred("//", a, b)


def ceil_div(a: Size, b: Size) -> Size:
    return a if b == 1 else _deferred("//", a + b - 1, b)


def round_up(size: Size, multiple: Size) -> Size:
    return size if divides(multiple, size) else ceil_div(size, multiple) * multiple


def quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if it provably leaves no remainder."""
    if type(a) is type(b) is int:
        return None if b == 0 or a % b else a // b
    return None if Deferred in (type(a), type(b)) else dims.exact_quotient(a, b)


def divides(a: Size, b: Size) -> bool:
    return quotient(b, a) is not None


def common_factor(*sizes: Size) -> Size:
    """A large size that provably divides them all."""
    return functools.reduce(_common_factor, sizes)


@functools.lru_cache(maxsize=2**12)
def _common_factor(a: Size, b: Size) -> Size:
    if is_fixed(a, b):
        return math.gcd(a, b)
    first, second = _common_term(a), _common_term(b)
    rests = sorted((a // first, b // second), key=lambda rest: -len(dims.terms(rest)))
    shared = next((x for x in rests if all(divides(x, rest) for rest in rests)), 1)
    return _common_term(first, second) * shared


def _common_term(*sizes: Size) -> Size:
    """The largest single term that divides every term of them."""
    terms = [term for size in sizes for term in dims.terms(size).items()]
    symbols = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    return dims.polynomial({tuple(symbols.elements()): math.gcd(*(factor for _, factor in terms))})


def fold(
    size: Size, known: dict[Any, T], constant: Callable[[int], T], apply: Callable[[str, T, T], T]
) -> T:
    """Work a size out by `OPERATIONS`. `known` holds its atoms, and gains all its parts."""
    waiting = [size]
    while size not in known:  # without recursion, as the offsets in an arena form long chains
        part = waiting[-1]
        if part in known:
            waiting.pop()
        elif not isinstance(part, _COMPOSED):
            known[part] = constant(int(part))
        elif missing := [each for each in _operands(part) if each not in known]:
            waiting += missing
        elif isinstance(part, Expr):
            terms = (
                functools.reduce(functools.partial(apply, "*"), map(known.__getitem__, factors))
                for factors in _products(part)
            )
            known[part] = functools.reduce(functools.partial(apply, "+"), terms)
        else:
            known[part] = apply(part.kind, *(known[each] for each in part.args))
    return known[size]


def _products(size: Expr) -> list[tuple[Any, ...]]:
    return [term if term and n == 1 else (n, *term) for term, n in size.terms.items()]


def _operands(part: Expr | Symbol | Deferred) -> list[Any]:
    if isinstance(part, Expr):
        return [factor for factors in _products(part) for factor in factors]
    return list(part.args)
