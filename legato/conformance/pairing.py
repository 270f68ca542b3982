"""Which inner tensors of two models are twins, whatever they are called."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from legato.comparing.case import Case
from legato.comparing.cutting import Piece
from legato.comparing.difference import difference
from legato.errors import LegatoError
from legato.ir import Arrays, Node, Tensor, dtypes
from legato.ir.graph import fresh_name

_SAMPLED = 256  # elements by which the nearest tensor is found


def with_twins_named_alike(case: Case) -> Case | None:
    """With our names on the other model's tensors. None if they have them already."""
    pairing = _Pairing(case)
    pairing.forward()
    pairing.backward()
    names = {theirs: ours for ours, theirs in pairing.twins.items()}
    if all(ours == theirs for theirs, ours in names.items()):
        return None
    copy = case.theirs.cut(case.theirs.outputs)
    taken = {*case.ours.tensors, *case.theirs.tensors}
    for y in copy.module.graph.tensors():
        if y.name in names:
            y.name = names[y.name]
        elif y.name in pairing.twins:
            y.name = fresh_name(y.name, taken)
    return replace(case, theirs=Piece(copy.module, copy.feeds))


class _Pairing:
    def __init__(self, case: Case) -> None:
        self.case, self.ours, self.theirs = case, case.ours, case.theirs
        ends = [*self.ours.feeds, *self.ours.outputs]
        self.twins = {name: name for name in ends}  # their name by ours
        self.taken = set(ends)

    def _pair(self, ours: Tensor | None, theirs: str | None) -> None:
        if ours is not None and theirs and ours.name not in self.twins and theirs not in self.taken:
            self.twins[str(ours.name)] = theirs
            self.taken.add(theirs)

    def forward(self) -> None:
        """The same op on twins gives twins. Where a rewrite hides that, equal values tell."""
        alike = defaultdict(list)
        for node in dict.fromkeys(self.theirs.makers.values()):
            alike[node.op, *_operands(node)].append(node)
        mine, yours = self._values(self.ours), _Values(self._values(self.theirs), self.case)
        equal: dict[str | None, str | None] = {None: None}
        for node in dict.fromkeys(self.ours.makers.values()):
            operands = (self.twins.get(x or "") or equal.get(x, "") for x in _operands(node))
            if others := alike[node.op, *operands]:
                others.remove(twin := min(others, key=lambda other: _unlikeness(node, other)))
                for y, other in zip(node.outputs, twin.outputs):
                    self._pair(y, None if other is None else other.name)
            for y in (y for y in node.results() if y.name in mine and y.name not in self.twins):
                if name := yours.equal_to(str(y.name), mine[str(y.name)]):
                    equal[y.name] = name
                    self._pair(y, name)

    def backward(self) -> None:
        """Twins that one op makes have twin operands. This reaches a node whose op was changed."""
        for name, node in reversed(self.ours.makers.items()):
            twin = self.theirs.makers.get(self.twins.get(name, ""))
            if twin is None or twin.op != node.op:
                continue
            mine = [x for x in _operands(node) if x in self.ours.makers and x not in self.twins]
            yours = [x for x in _operands(twin) if x in self.theirs.makers and x not in self.taken]
            for x, other in zip(mine, yours) if len(mine) == len(yours) else ():
                if len(mine) == 1 or self.ours.makers[x].op == self.theirs.makers[other].op:
                    self._pair(self.ours.tensors[x], other)

    def _values(self, piece: Piece) -> Arrays:
        names = [name for name in piece.makers if piece.dtypes.get(name) in dtypes.ORDINARY]
        with contextlib.suppress(LegatoError):
            return self.case.expected(piece.cut(names))
        return {}


class _Values:
    """A model's tensors, to be found by what they hold."""

    def __init__(self, arrays: Arrays, case: Case) -> None:
        self.arrays, self.tolerance = arrays, case.tolerance
        self.names = defaultdict(list)
        for name, x in arrays.items():
            self.names[x.shape].append(name)
        self.samples = {
            shape: np.stack([_sample(arrays[name]) for name in names])
            for shape, names in self.names.items()
        }

    def equal_to(self, name: str, value: np.ndarray) -> str | None:
        """The one of that name if it agrees, or else the nearest if that does."""
        if value.shape not in self.samples:
            return None
        distances = np.abs(self.samples[value.shape] - _sample(value)).sum(axis=1)
        for other in (name, self.names[value.shape][distances.argmin()]):
            y = self.arrays.get(other)
            if y is not None and difference(name, value, y, self.tolerance, mixed=True).agrees:
                return other
        return None


def _sample(x: np.ndarray) -> np.ndarray:
    """A few elements from all over it."""
    return np.nan_to_num(x.flat[:: x.size // _SAMPLED + 1].astype(float), posinf=0, neginf=0)


def _operands(node: Node) -> list[str | None]:
    """None stands for a weight, or for an input that is left out."""
    return [None if x is None or x.stored is not None else x.name for x in node.inputs]


def _unlikeness(node: Node, other: Node) -> tuple[int, bool]:
    """How many of their weights and attributes differ, and whether their results' names do."""
    operands = zip(node.inputs, other.inputs)
    settings: list[Any] = [(getattr(x, "stored", 0), getattr(y, "stored", 0)) for x, y in operands]
    settings += [(value, other.attrs.get(key)) for key, value in node.attrs.items()]
    is_renamed = [y.name for y in node.results()] != [y.name for y in other.results()]
    return sum(not np.array_equal(a, b) for a, b in settings), is_renamed
