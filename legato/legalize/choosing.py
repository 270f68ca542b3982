"""The search for the cheapest rewrite of a node that ends in legal nodes.

Each candidate is emitted into the graph, which rewrites its own refused nodes in turn. The nodes of
those that lose are never read, and are pruned with all other dead code.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from legato.errors import UnsupportedError
from legato.ir import Node, Tensor, needed, primitives, traits
from legato.ir.emitter import array_key
from legato.legalize.candidates import Candidate, alternatives, by_formula
from legato.legalize.costs import node_cost, rewrite_cost
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitutes_for
from legato.legalize.widening import Results

# These have no formula, so a refusal gives the limit that their substitute met.
_LIMITED = traits.CONTROL_FLOW | {"TopK"}
_DEEPEST = 8  # substitutes within each other
_MODEST = 12  # times the node's own cost; beyond that, another opset is preferred
_COSTLY = 50  # likewise; beyond that there is a warning, if the cost is also noticeable
_NOTICEABLE = 10**6
_ON_CPU = 12  # times its cost again, for a node that an NPU hands to the CPU
_LARGEST_SETTING = 16  # elements, of a constant whose value may decide the rewrite

Goal = tuple[str, str | None]  # an op to be replaced, and the target's objection to it


class Price(NamedTuple):
    """The lesser is the better, so an exact rewrite beats any that is not."""

    is_inexact: bool
    cost: float


class Chooser:
    def __init__(self, g: TargetBuilder) -> None:
        self.g = g
        self.inexact: dict[Node, str] = {}  # the warnings to give if these nodes are written
        self.costly: dict[Node, str] = {}
        self._goals: list[Goal] = []  # of the substitutes under way, outermost first
        self._winners: dict[Hashable, int] = {}  # for each kind of node, the candidate to try first
        self._hopeless: set[Hashable] = set()  # the searches that found nothing

    @property
    def is_trying(self) -> bool:
        """Whether a substitute is under way, which ends at its first illegal node."""
        return bool(self._goals)

    def rewritten(self, node: Node) -> Results:
        """If no rewrite is legal, it is the formula, whose illegal nodes tell the user why."""
        g, start = self.g, len(self.g.nodes)
        formula = _once(lambda: by_formula(g, node))
        if g.target.primitives_only and not primitives.is_primitive(node):
            # The formula goes first: it has the op's gradient, which a substitute need not have.
            if not substitutes_for(node.op):
                return formula()
            with contextlib.suppress(UnsupportedError):
                if self.price(formula(), start):
                    return formula()
        goal = (node.op, g.refuses(node))
        if goal in self._goals or len(self._goals) >= _DEEPEST:
            return formula()
        kind = (goal, _likeness(node))
        search = (kind, frozenset(self._goals))
        if search not in self._hopeless:
            if results := self._cheapest(node, formula, goal, kind):
                return results
            self._hopeless.add(search)
        return formula()

    def price(self, results: Results, start: int) -> Price | None:
        """Of the nodes from `start` on that the results need. None if one of them is illegal."""
        nodes, read = self._needed(results, start)
        nodes += [inner for node in nodes for body in node.subgraphs() for inner in body.walk()]
        if any(map(self.g.is_stuck, nodes)):
            return None
        on_cpu = filter(self.g.is_left_to_cpu, nodes)
        cost = rewrite_cost(nodes, read) + _ON_CPU * sum(node_cost(n, n.outputs) for n in on_cpu)
        return Price(any(node in self.inexact for node in nodes), cost)

    def beats_cpu(self, node: Node, results: Results, start: int) -> bool:
        """Whether a rewrite is exact, keeps off the CPU, and costs less than the node there."""
        price = self.price(results, start)
        if price is None or any(map(self.g.is_left_to_cpu, self._needed(results, start)[0])):
            return False
        return price < Price(False, _ON_CPU * node_cost(node, results))

    def is_cheap(self, node: Node, results: Results, start: int) -> bool:
        price = self.price(results, start)
        has_loop = any(each.op == "Loop" for each in self._needed(results, start)[0])
        if price is None or price.is_inexact or has_loop:
            return False
        return not _is_costly(node, results, price.cost)

    def _cheapest(
        self, node: Node, formula: Callable[[], Results], goal: Goal, kind: Hashable
    ) -> Results | None:
        """It stops early at the winner for an earlier node of this kind, or at a free rewrite."""
        candidates = [*alternatives(self.g, node), Candidate(formula)]
        start, winner, obstacle = len(self.g.nodes), self._winners.get(kind), None
        legal: list[tuple[Price, int, Results]] = []
        order = sorted(range(len(candidates)), key=lambda i: (candidates[i].widens, i != winner))
        for index in order:
            emit, inexact, widens = candidates[index]
            if (inexact or widens) and any(not price.is_inexact for price, _, _ in legal):
                continue
            try:
                results = formula() if emit is formula else self._substituted(emit, goal)
            except UnsupportedError as error:
                obstacle = obstacle if emit is formula else error
                continue
            if not results or not (price := self.price(results, start)):
                continue
            price = Price(price.is_inexact or bool(inexact), price.cost)
            own_cost = node_cost(node, results)
            if emit is not formula and self._prefers_other_opset(node, price, own_cost):
                continue
            legal.append((price, index, results))
            if index == winner or price <= Price(False, own_cost):
                break
        if legal:
            price, index, results = min(legal)
            self._winners[kind] = index
            self._note_losses(node, results, start, candidates[index].inexact, price.cost)
            return results
        if obstacle and node.op in _LIMITED:
            raise obstacle
        return None

    def _substituted(self, emit: Callable[[], Results | None], goal: Goal) -> Results | None:
        self._goals.append(goal)
        try:
            return emit()
        finally:
            self._goals.pop()

    def _prefers_other_opset(self, node: Node, price: Price, own_cost: float) -> bool:
        """Whether a rewrite is inexact or dear, and the driver can move to an opset without it."""
        is_drastic = price > Price(False, _MODEST * own_cost)
        return is_drastic and not self.g.opset_is_fixed and bool(self.g.opsets_for(node))

    def _note_losses(
        self, node: Node, results: Results, start: int, inexact: str, cost: float
    ) -> None:
        """Every node of the rewrite carries the warning, since any one of them may die later."""
        if inexact:
            warning = f"the rewrite of {node.op} is inexact {inexact}"
            self.inexact |= dict.fromkeys(self._needed(results, start)[0], warning)
        if _is_costly(node, results, cost):
            warning = f"the rewrite of {node.op} takes over {_COSTLY} times its work"
            self.costly |= dict.fromkeys(self._needed(results, start)[0], warning)

    def _needed(self, results: Results, start: int) -> tuple[list[Node], set[Tensor]]:
        return needed(self.g.nodes[start:], (y for y in results if y is not None))


def _is_costly(node: Node, results: Results, cost: float) -> bool:
    return cost > max(_COSTLY * node_cost(node, results), _NOTICEABLE)


def _once(emit: Callable[[], Results]) -> Callable[[], Results]:
    """Memoizes its results, or the error that it raises."""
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


def _likeness(node: Node) -> Hashable:
    """A key that is equal for nodes that the same rewrite serves. One with a body has no like."""
    if any(map(callable, node.attrs.values())):
        return node
    operands = tuple(None if x is None else _operand_likeness(x) for x in node.inputs)
    attrs = tuple(
        (name, value if isinstance(value, int | float | str) else repr(value))
        for name, value in sorted(node.attrs.items())
    )
    return operands, attrs, len(node.outputs)


def _operand_likeness(x: Tensor) -> Hashable:
    """Its type, its producer's op, and its value if that is small, or else whether it has one."""
    value: Hashable = x.value is not None
    if x.value is not None and x.value.size <= _LARGEST_SETTING:
        value = array_key(x.value)
    return x.known_dtype, x.known_shape, x.node.op if x.node else None, value
