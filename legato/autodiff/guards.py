"""Keeping the zeros of a cotangent apart from infinite slopes, whose product would be NaN."""

from collections.abc import Iterable, Sequence

from legato.autodiff import poles
from legato.ir import Node, Tensor, dtypes, traits
from legato.ir.match import ANY, op, through, var

Gradients = list[tuple[Tensor, Tensor]]  # tensors, each with a term of its cotangent

_REACH = 8  # nodes, moves aside, across which a Relu or a Clip is guarded against a pole
_WITH_CONSTANT_SLOPES = ("Add", "Cast", "Neg", "Sub", "Where")

_MASK = op("Cast", var("passes").where(lambda x: x.known_dtype == dtypes.BOOL))
_CHOICE = op("Where", var("passes"), ANY, poles.ZERO) | op("Where", var("stops"), poles.ZERO, ANY)
_MASKED = through(("Cast", "Div", "Neg"), _CHOICE | _MASK | _MASK * ANY)


class Infinities:
    """Which cotangents may be infinite, because they have just passed a pole."""

    def __init__(self) -> None:
        self._reach: dict[Tensor, int] = {}  # for how many more nodes that is so

    def __contains__(self, dy: Tensor) -> bool:
        return dy in self._reach

    def reach(self, dys: Iterable[Tensor | None]) -> int:
        return max((self._reach.get(dy, 0) for dy in dys if dy is not None), default=0)

    def reach_behind(self, node: Node, dys: Sequence[Tensor | None]) -> int:
        """That of the gradients of a node's inputs."""
        if poles.has_pole(node):
            return _REACH
        if node.op in traits.MOVES or node.op == "legato::Watch":
            return self.reach(dys)
        return max(self.reach(dys) - 1, 0) if poles.carries_pole(node) else 0

    def note(self, dx: Tensor, reach: int) -> None:
        if reach:
            self._reach[dx] = max(reach, self.reach([dx]))


def with_zeros_kept(node: Node, dy: Tensor | None, gradients: Gradients) -> Gradients:
    """What a Where or a Clip has discarded stays zero, whatever the slopes on the way to it."""
    if dy is None or node.op in _WITH_CONSTANT_SLOPES:
        return gradients
    found = _MASKED.match(dy)
    if found is None or not poles.follows_pole(node):
        return gradients

    def masked(dx: Tensor) -> Tensor:
        if dx.known_shape != dy.known_shape:  # a user's rule may have summed it already
            return dx
        if "passes" in found:
            return dx.g.where(found["passes"], dx, 0)
        return dx.g.where(found["stops"], 0, dx)

    return [(x, masked(dx)) for x, dx in gradients]
