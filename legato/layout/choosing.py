"""Chooses an order for each mover, so that the fewest Transposes are needed.

A tensor costs a Transpose for each order in which it is held, but one. Wherever it is held in
several, each of them is spread over the movers around, and a minimum cut decides which of those
take it (the expansion moves of Boykov, Veksler and Zabih). Between two orders, such as channels
first and last, that finds the best choice. Among more it goes on until no such move gains.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from legato.errors import ModelError
from legato.ir import Graph, Tensor, dims, traits
from legato.layout.aliases import Aliases, Order, in_memory, plain
from legato.layout.cut import Choice
from legato.layout.movers import Labels, Mover, Port, Slot

# What counts, each before all that follow. Last comes that a Transpose stands late in the graph,
# which keeps it from parting a layer and its activation.
_TRANSPOSE, _BYTE, _RESHAPE = 1 << 192, 1 << 64, 1 << 40
_TYPICAL_SIZE = 64  # of a symbolic axis

Proposal = Mapping[Mover, Labels]


class Holder(NamedTuple):
    """What makes or reads a tensor, through any aliases. Without a mover, its order is fixed."""

    axes: Order  # of the tensor, in the order in which the holder has them in the source
    port: Port
    mover: Mover | None

    def order(self, proposal: Proposal) -> Order:
        if self.mover is None:
            return self.axes
        own = self.port.order(proposal.get(self.mover, self.mover.labels))
        return tuple(None if axis is None else self.axes[axis] for axis in own)


def choose_orders(graph: Graph, aliases: Aliases, movers: Sequence[Mover]) -> dict[Slot, Order]:
    _Search(graph, aliases, movers).run()
    return {slot: port.order(each.labels) for each in movers for slot, port in each.ports.items()}


def _slots(graph: Graph, aliases: Aliases) -> Iterator[tuple[Slot, Tensor | None]]:
    """Those that care for an order, in the order of running."""
    yield from ((Slot(graph, index, True), x) for index, x in enumerate(graph.inputs))
    for node in graph.nodes:
        if node.outputs and node.outputs[0] in aliases:
            continue
        if node.op not in traits.SIZE_READERS:
            yield from ((Slot(node, index, False), x) for index, x in enumerate(node.inputs))
        for body in node.subgraphs():
            yield from _slots(body, aliases)
        yield from ((Slot(node, index, True), y) for index, y in enumerate(node.outputs))
    yield from ((Slot(graph, index, False), y.tensor) for index, y in enumerate(graph.outputs))


class _Search:
    def __init__(self, graph: Graph, aliases: Aliases, movers: Sequence[Mover]) -> None:
        self.holders: dict[Tensor, list[Holder]] = defaultdict(list)
        self.held: dict[Mover, list[tuple[Tensor, Holder]]] = defaultdict(list)
        owners = {slot: mover for mover in movers for slot in mover.ports}
        for slot, x in _slots(graph, aliases):
            if x is None or not x.known_shape:
                continue
            root, axes = aliases.root(x, plain(x))
            if not root.is_stored:  # which is permuted for nothing
                mover = owners.get(slot)
                holder = Holder(axes, mover.ports[slot] if mover else Port(x, ()), mover)
                self.holders[root].append(holder)
                if mover:
                    self.held[mover].append((root, holder))
        self.prices = {
            x: _TRANSPOSE + _BYTE * _bytes(x) + len(self.holders) - position
            for position, x in enumerate(self.holders)
        }

    def run(self) -> None:
        """Each move lowers the cost, so it ends."""
        has_gained = True
        while has_gained:
            has_gained = False
            tried = set[tuple[Tensor, Order]]()
            for x, holders in self.holders.items():
                orders = dict.fromkeys(_without_added(holder.order({})) for holder in holders)
                for order in orders if len(orders) > 1 else ():
                    if (x, order) not in tried:
                        has_gained |= self._move(self._spread(x, order, tried))

    def _spread(self, start: Tensor, order: Order, tried: set[tuple[Tensor, Order]]) -> Proposal:
        """New labels for the movers that can pass an order on from a tensor."""
        proposal: dict[Mover, Labels] = {}
        queue, seen = deque([(start, order)]), {start}
        while queue:
            x, order = queue.popleft()
            tried.add((x, order))
            for holder in self.holders[x]:
                if (mover := holder.mover) is None or mover in proposal:
                    continue
                labels = mover.labels_for(holder.port, [holder.axes.index(axis) for axis in order])
                fits = in_memory(x, holder.order({mover: labels})) == in_memory(x, order)
                if not fits or holder.order({mover: labels}) == holder.order({}):
                    continue
                proposal[mover] = labels
                for other, beside in self.held[mover]:
                    if other not in seen:
                        seen.add(other)
                        queue.append((other, _without_added(beside.order(proposal))))
        return proposal

    def _move(self, proposal: Proposal) -> bool:
        """Gives their new labels to those movers for which it pays. Returns whether any did."""
        choice = Choice()
        for x in dict.fromkeys(x for mover in proposal for x, _ in self.held[mover]):
            options = [(h.mover, h.order({}), h.order(proposal)) for h in self.holders[x]]
            moved = [(mover, in_memory(x, old), in_memory(x, new)) for mover, old, new in options]
            _charge(choice, moved, self.prices[x])
            _charge(choice, [o for o in options if not (o[0] and o[0].reshapes)], _RESHAPE)
        moving = choice.cheapest().intersection(proposal)
        for mover in filter(moving.__contains__, proposal):
            mover.labels = proposal[mover]
        return bool(moving)


def _charge(
    choice: Choice, options: Sequence[tuple[Mover | None, Order, Order]], price: int
) -> None:
    """For each order that is held afterwards. An option is a holder's old order and its new one.

    An order that one mover leaves and another takes may be charged twice, which no cut can avoid.
    """
    certain = {old for _, old, new in options if old == new}
    leaving, taking = defaultdict(list), defaultdict(list)
    for mover, old, new in options:
        if old not in certain:
            leaving[old].append(mover)
        if new not in certain:
            taking[new].append(mover)
    for movers in leaving.values():
        choice.charge_if_any_stays(movers, price)
    for movers in taking.values():
        choice.charge_if_any_moves(movers, price)


def _without_added(order: Order) -> Order:
    return tuple(axis for axis in order if axis is not None)


def _bytes(x: Tensor) -> int:
    try:
        elements = max(dims.at_size(x.size, _TYPICAL_SIZE), 0)
    except ModelError:  # its sizes cannot all be equal
        elements = _TYPICAL_SIZE**x.rank
    return min(elements, 1 << 64) * (1 if x.known_dtype is None else x.dtype.itemsize)
