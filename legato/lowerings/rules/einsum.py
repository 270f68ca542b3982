"""Einsum, as a chain of batched matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dims
from legato.lowerings.registry import in_float32, lowering

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Labelled(NamedTuple):
    """A tensor with a name for each axis."""

    x: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        """1 for a label that it lacks."""
        return [self.x.shape[self.labels.index(k)] if k in self.labels else 1 for k in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With its axes in that order, and one of size 1 for each label that it lacks."""
        order = [self.labels.index(k) for k in labels if k in self.labels]
        moved = self.x.transpose(*order) if order else self.x
        return moved.g.unsqueeze(moved, [i for i, k in enumerate(labels) if k not in self.labels])

    def summed_to(self, kept: Collection[str]) -> Labelled:
        axes = [axis for axis, k in enumerate(self.labels) if k not in kept]
        return Labelled(self.x.g.sum(self.x, axes), [k for k in self.labels if k in kept])


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are named by their distance from its end, as they broadcast."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ModelError(f"'{term}' is not a term of an Einsum equation")
    head, ellipsis, tail = match.groups()
    hidden = rank - len(head) - len(tail)
    if hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"the term '{term}' does not fit rank {rank}")
    return [*head, *(f".{i}" for i in reversed(range(hidden))), *tail]


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[Labelled], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise ModelError(f"'{equation}' has {len(terms)} terms for {len(inputs)} inputs")
    operands = [Labelled(x, _labels(term, x.rank)) for x, term in zip(inputs, terms)]
    known = {k for operand in operands for k in operand.labels}
    if not arrow:
        right = "..." + "".join(sorted(k for k in known if k.isalpha() and left.count(k) == 1))
    hidden = sum(not k.isalpha() for k in known) if "..." in right else 0
    result = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(result)) < len(result) or not known.issuperset(result):
        raise ModelError(f"the result of '{equation}' repeats a label or has one that no input has")
    return operands, result


def _diagonal(g: Builder, operand: Labelled) -> Labelled:
    """With one axis for each label."""
    x, labels = operand
    repeated = next((k for k in labels if labels.count(k) > 1), None)
    if repeated is None:
        return operand
    i, j = [axis for axis, k in enumerate(labels) if k == repeated][:2]
    others = [axis for axis in range(x.rank) if axis not in (i, j)]
    n = dims.same(x.shape[i], x.shape[j], f"the sizes of label '{repeated}'")
    flat = x.transpose(i, j, *others).reshape(n * n, *(x.shape[axis] for axis in others))
    taken = g.gather(flat, g.arange(n) * (n + 1))
    return _diagonal(g, Labelled(taken, [repeated, *(labels[axis] for axis in others)]))


def _contract(g: Builder, a: Labelled, b: Labelled, kept: Collection[str]) -> Labelled:
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [k for k in a.labels if k in b.labels and k in kept]
    inner = [k for k in a.labels if k not in kept]
    rows = [k for k in a.labels if k not in b.labels]
    columns = [k for k in b.labels if k not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return Labelled(a.arranged(labels) * b.arranged(labels), labels)
    depths = dims.broadcast(a.sizes(inner), b.sizes(inner))

    def matrices(operand: Labelled, first: list[str], second: list[str]) -> Tensor:
        sides = [depths if side is inner else operand.sizes(side) for side in (first, second)]
        leading = operand.sizes(batch)
        full = g.expand(operand.arranged(batch + first + second), [*leading, *sides[0], *sides[1]])
        return full.reshape(*leading, *map(dims.product, sides))

    y = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return Labelled(y.reshape(*y.shape[:-2], *a.sizes(rows), *b.sizes(columns)), labels)


@lowering("Einsum")
@in_float32
def einsum(g: Builder, *inputs: Tensor, equation: str) -> Tensor:
    operands, result = _parse(equation, inputs)
    y, *waiting = (_diagonal(g, operand) for operand in operands)
    while waiting:  # the operand that shares most labels goes next, which avoids outer products
        shared = [len({*y.labels} & {*other.labels}) for other in waiting]
        partner = waiting.pop(shared.index(max(shared)))
        y = _contract(g, y, partner, {*result, *(k for other in waiting for k in other.labels)})
    return y.summed_to(result).arranged(result)
