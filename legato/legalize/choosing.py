"""Choosing among the rewrites of a node the cheapest that ends in legal nodes.

Each rewrite is emitted in earnest, and those that lose are left to die with the other unread nodes.
A node that is like an earlier one gets that one's rewrite, without a search.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from legato.errors import UnsupportedError
from legato.ir import Node, Tensor, dtypes, primitives, traits
from legato.ir.emitter import array_key
from legato.ir.graph import needed
from legato.legalize import storing
from legato.legalize.substitutes.registry import substitutes_for
from legato.legalize.widening import recast

if TYPE_CHECKING:
    from legato.legalize.legalizer import Legalizer

Results = Sequence[Tensor | None]

_LIMITED = {*traits.CONTROL_FLOW, "TopK"}  # no formula, and a substitute that names its limit
_DEEPEST = 8  # substitutes within each other
_SYMBOLIC_SIZE = 32  # that an axis is taken to have
_CALL = 500  # the cost of a node, beside one for each element that it writes
_PRODUCTS_AT_ONCE = 16
_MODEST, _COSTLY = 12, 50  # times the node's own cost
_NOTICEABLE = 10**6
# A dtype in which to compute what a target cannot in another, and what is lost.
_DETOURS = (
    (dtypes.INT32, dtypes.INT64, ""),
    (dtypes.INT64, dtypes.INT32, "for integers beyond 2^31"),
    (dtypes.INT32, dtypes.FLOAT32, "for integers beyond 2^24"),
    (dtypes.INT64, dtypes.FLOAT32, "for integers beyond 2^24"),
    (dtypes.FLOAT64, dtypes.FLOAT32, "beyond the precision of float32"),
)
_ALIKE_IN_FLOATS = traits.MOVES | {
    "Abs", "Add", "ArgMax", "CumSum", "Equal", "Greater", "Less", "MatMul", "Max", "Min", "Mul",
    "Neg", "NonZero", "Range", "ReduceMax", "ReduceProd", "ReduceSum", "ScatterElements",
    "ScatterND", "Sub", "TopK", "Where",
}  # fmt: skip


class Price(NamedTuple):
    """In the order of preference."""

    is_inexact: bool
    cost: float


class Candidate(NamedTuple):
    emit: Callable[[], Results | None]
    inexact: str = ""


class Chooser:
    def __init__(self, g: Legalizer) -> None:
        self.g = g
        self.inexact: dict[Node, str] = {}  # and what to say if they stay
        self.costly: dict[Node, str] = {}
        self._open: list[tuple[str, str | None]] = []  # the ops being substituted, and why
        self._winners: dict[Hashable, int] = {}
        self._hopeless: set[Hashable] = set()
        self._obstacle: UnsupportedError | None = None  # that the last substitute met

    @property
    def is_trying(self) -> bool:
        """Whether a substitute is under way, which ends at its first illegal node."""
        return bool(self._open)

    def rewritten(self, node: Node) -> Results:
        """If no rewrite ends well, it is the formula, whose illegal nodes tell the user why."""
        g, start = self.g, len(self.g.nodes)
        is_meant = g.target.primitives_only and not primitives.is_primitive(node)
        if is_meant and not substitutes_for(node.op):
            return g.by_formula(node)
        formula = _once(functools.partial(g.by_formula, node))
        if is_meant:  # the formula has the op's slopes, which a substitute need not have
            with contextlib.suppress(UnsupportedError):
                if self.outcome(formula(), start):
                    return formula()
        question = (node.op, g.refuses(node))
        if question in self._open or len(self._open) >= _DEEPEST:
            return formula()
        likeness = (question, _likeness(node))
        context = (likeness, frozenset(self._open))
        if context not in self._hopeless:
            self._obstacle = None
            if results := self._cheapest(node, formula, question, likeness):
                return results
            if node.op in _LIMITED and self._obstacle:
                raise self._obstacle
            self._hopeless.add(context)
        return formula()

    def _cheapest(
        self,
        node: Node,
        formula: Callable[[], Results],
        question: tuple[str, str | None],
        likeness: Hashable,
    ) -> Results | None:
        rewrites, start = [*self._rewrites(node), Candidate(formula)], len(self.g.nodes)
        known = self._winners.get(likeness)
        found: list[tuple[Price, int, Results]] = []
        for index in sorted(range(len(rewrites)), key=lambda index: index != known):
            emit, inexact = rewrites[index]
            if inexact and any(not outcome.is_inexact for outcome, *_ in found):
                continue
            results = self._attempt(emit, None if emit is formula else question)
            if not results or not (outcome := self.outcome(results, start)):
                continue
            outcome = Price(outcome.is_inexact or bool(inexact), outcome.cost)
            own = _cost(node, results)
            is_drastic = outcome.is_inexact or outcome.cost > _MODEST * own
            if is_drastic and emit is not formula and self.g.waits_for_opset(node):
                continue
            found.append((outcome, index, results))
            if index == known or (not outcome.is_inexact and outcome.cost <= own):
                break
        if not found:
            return None
        outcome, index, results = min(found, key=lambda entry: entry[:2])
        self._winners[likeness] = index
        self._note(node, results, start, rewrites[index].inexact, outcome.cost)
        return results

    def _attempt(
        self, emit: Callable[[], Results | None], question: tuple[str, str | None] | None
    ) -> Results | None:
        depth = len(self._open)
        self._open += [question] if question else []
        try:
            return emit()
        except UnsupportedError as error:
            self._obstacle = error if question else self._obstacle
            return None
        finally:
            del self._open[depth:]

    def _note(self, node: Node, results: Results, start: int, inexact: str, cost: float) -> None:
        """On all of the rewrite's nodes, as the last may give way to another."""
        is_costly = cost > max(_COSTLY * _cost(node, results), _NOTICEABLE)
        for made in self._nodes(results, start)[0] if inexact or is_costly else ():
            if inexact:
                self.inexact[made] = f"the rewrite of {node.op} is inexact {inexact}"
            if is_costly:
                self.costly[made] = f"the rewrite of {node.op} takes over {_COSTLY} times its work"

    def _nodes(self, results: Results, start: int) -> tuple[list[Node], set[Tensor]]:
        return needed(self.g.nodes[start:], (y for y in results if y is not None))

    def _rewrites(self, node: Node) -> Iterator[Candidate]:
        g = self.g
        if primitives.is_primitive(node):
            yield Candidate(lambda: storing.stored_results(g, node))
        if node.op in g.target.operands or node.op in g.target.faults:
            yield Candidate(lambda: self._if_legal(storing.with_stored_operands(g, node)))
        rules = substitutes_for(node.op)
        for rule in sorted(rules, key=lambda rule: bool(rule.inexact)):
            yield Candidate(functools.partial(rule, g, node), rule.inexact)
        given = {x.known_dtype for x in node.inputs if x is not None}
        is_picky = node.op in g.target.operands or node.op in g.target.faults
        for dtype, other, inexact in _DETOURS if is_picky else ():
            is_alike = dtype.kind == other.kind or node.op in _ALIKE_IN_FLOATS
            if dtype in given and is_alike and node.op not in ("BitCast", "Cast", "If", "Loop"):
                yield Candidate(functools.partial(self._detour, node, dtype, other), inexact)

    def _if_legal(self, twin: Node | None) -> Results | None:
        return None if twin is None or self.g.refuses(twin) else self.g.add(twin)

    def _detour(self, node: Node, dtype: dtypes.DType, other: dtypes.DType) -> Results | None:
        twin, former = recast(node, {dtype: other}, Tensor.astype)
        if twin.inputs == node.inputs or not (results := self._if_legal(twin)):
            return None
        return [y if y is None or was is None else y.astype(was) for y, was in zip(results, former)]

    def outcome(self, results: Results, start: int) -> Price | None:
        """Of the nodes from `start` on that the results need. None if one of them is illegal."""
        g = self.g
        nodes, used = self._nodes(results, start)
        nodes += [inner for node in nodes for body in node.subgraphs() for inner in body.walk()]
        if any(node in g.objections and not g.is_passing(node) for node in nodes):
            return None
        is_inexact = any(node in self.inexact for node in nodes)
        stored = sum(_size(x) for x in used if x.node is None and x.name is None and x.is_stored)
        return Price(is_inexact, stored + sum(_cost(node, node.outputs) for node in nodes))


def _once(emit: Callable[[], Results]) -> Callable[[], Results]:
    """It gives the same results, or raises the same error, when it is called again."""
    memory: list[Results | UnsupportedError] = []

    def again() -> Results:
        if not memory:
            try:
                memory.append(emit())
            except UnsupportedError as error:
                memory.append(error)
        if isinstance(memory[0], UnsupportedError):
            raise memory[0]
        return memory[0]

    return again


def _size(x: Tensor | None, first_axis: int = 0) -> int:
    shape = () if x is None else x.known_shape or ()
    return math.prod(n if isinstance(n, int) else _SYMBOLIC_SIZE for n in shape[first_axis:])


def _cost(node: Node, results: Results) -> float:
    """A rough measure of the time that a node takes."""
    if node.op in traits.RESHAPES:
        return 1
    written = sum(map(_size, results))
    if node.op in traits.MATRIX_PRODUCTS:
        return _CALL + written * (1 + _size(node.inputs[0], -1) / _PRODUCTS_AT_ONCE)
    if node.op in traits.CONVOLUTIONS:
        return _CALL + written * (1 + _size(node.inputs[1], 1) / _PRODUCTS_AT_ONCE)
    read = 0 if node.op in traits.MOVES else max(map(_size, node.inputs), default=0)
    return _CALL + max(written, read)


def _likeness(node: Node) -> Hashable:
    """Equal for nodes that the same rewrite serves."""
    operands = tuple(
        None
        if x is None
        else (x.known_dtype, x.known_shape, x.node.op if x.node else None, _settings(x))
        for x in node.inputs
    )
    attrs = tuple(
        (name, value if isinstance(value, int | float | str) else repr(value))
        for name, value in sorted(node.attrs.items())
        if not callable(value)
    )
    has_body = any(map(callable, node.attrs.values()))
    return operands, attrs, len(node.outputs), node if has_body else None


def _settings(x: Tensor) -> Hashable:
    return None if x.value is None else array_key(x.value) if x.value.size <= 16 else True
