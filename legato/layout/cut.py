"""A minimum cut, by the shortest augmenting paths of Edmonds and Karp."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import pairwise

_SOURCE, _SINK = object(), object()


class Choice:
    """Items that each stay or move, and what that costs. Those that move end up by the source."""

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, int]] = defaultdict(lambda: defaultdict(int))

    # An item's link is wider than the one edge that feeds or drains it, so no cut takes it.
    def charge_if_any_stays(self, items: Iterable[Hashable], cost: int) -> None:
        gate = object()
        self._room[_SOURCE][gate] = cost
        self._room[gate].update(dict.fromkeys(items, cost + 1))

    def charge_if_any_moves(self, items: Iterable[Hashable], cost: int) -> None:
        gate = object()
        self._room[gate][_SINK] = cost
        for item in items:
            self._room[item][gate] = cost + 1

    def cheapest(self) -> set[Hashable]:
        """Holds the items that move: of all the cheapest choices, that with the fewest."""
        while _SINK in (reached := self._search()):
            path = [_SINK]
            while path[-1] is not _SOURCE:
                path.append(reached[path[-1]])
            edges = list(pairwise(reversed(path)))
            flow = min(self._room[a][b] for a, b in edges)
            for a, b in edges:
                self._room[a][b] -= flow
                self._room[b][a] += flow
        return set(reached)

    def _search(self) -> dict[Hashable, Hashable]:
        """From where each vertex is reached, until the sink is."""
        reached: dict[Hashable, Hashable] = {_SOURCE: None}
        queue = deque(reached)
        while queue and _SINK not in reached:
            here = queue.popleft()
            for there, room in self._room[here].items():
                if room and there not in reached:
                    reached[there] = here
                    queue.append(there)
        return reached
