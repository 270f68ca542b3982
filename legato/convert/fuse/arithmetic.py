"""Patterns for products and polynomials, however they are ordered and bracketed."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import Polynomial

from legato.ir import Tensor
from legato.ir.match import SCALAR, Match, Pattern, op, var

_RTOL = 1e-4  # exporters write constants with as few as five digits
_PRODUCT_DEPTH, _POLYNOMIAL_DEPTH = 3, 6  # in nodes
_SCALED = op(("Mul", "Div"), var("x"), SCALAR.where(Tensor.item).named("by"))  # not by zero


def product(coefficient: float, first: Pattern, second: Pattern) -> Pattern:
    """`coefficient * first * second`. The coefficient may be in parts, or be a divisor."""

    def search(y: Tensor, bound: Match) -> Iterator[Match]:
        for number, factors in _factorings(y, _PRODUCT_DEPTH):
            if len(factors) == 2 and math.isclose(number, coefficient, rel_tol=_RTOL):
                for a, b in (factors, factors[::-1]):
                    for found in first.search(a, bound):
                        yield from second.search(b, found)

    return Pattern(search)


def _factorings(y: Tensor, depth: int) -> Iterator[tuple[float, list[Tensor]]]:
    """Each way to read a tensor as a number times factors, which may be products themselves."""
    yield 1, [y]
    if depth and (scaled := _SCALED.match(y)):
        by = scaled["by"].item()
        for number, factors in _factorings(scaled["x"], depth - 1):
            yield number * by if y.made_by("Mul") else number / by, factors
    elif depth and (node := y.made_by("Mul")):
        sides = (_factorings(x, depth - 1) for x in node.inputs)
        for (m, left), (n, right) in itertools.product(*sides):
            yield m * n, left + right


def polynomial(name: str, *coefficients: float) -> Pattern:
    """In a tensor that has been named before, with these coefficients from the constant term up."""

    def search(y: Tensor, bound: Match) -> Iterator[Match]:
        found = _expanded(y, bound[name], _POLYNOMIAL_DEPTH)
        terms = np.zeros(0) if found is None else found.coef
        if len(terms) == len(coefficients) and np.allclose(terms, coefficients, _RTOL, atol=0):
            yield bound

    return Pattern(search)


def _expanded(y: Tensor, x: Tensor, depth: int) -> Polynomial | None:
    """`y` as a polynomial in `x`, if it is one and has the same shape."""
    if y is x:
        return Polynomial([0, 1])
    if SCALAR.match(y) is not None:
        return Polynomial([y.item()]) if y.rank <= x.rank else None
    if not depth or y.node is None or y.node.op not in ("Add", "Mul", "Div", "Pow"):
        return None
    a, b = (_expanded(operand, x, depth - 1) for operand in y.node.inputs)
    if a is None or b is None:
        return None
    if y.node.op in ("Add", "Mul"):
        return a + b if y.node.op == "Add" else a * b
    number = b.coef[0] if b.degree() == 0 else 0
    if y.node.op == "Div":
        return a / number if number else None
    return a ** int(number) if number in (2, 3) else None
