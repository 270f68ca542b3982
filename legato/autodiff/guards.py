"""Keeping the zeros of a cotangent apart from infinite slopes, whose product would be NaN."""

from legato.autodiff import poles
from legato.ir import Node, Tensor, dtypes
from legato.ir.match import ANY, op, through, var

Gradients = list[tuple[Tensor, Tensor]]  # tensors, each with a term of its cotangent

_WITH_CONSTANT_SLOPES = ("Add", "Cast", "Neg", "Sub", "Where")

_MASK = op("Cast", var("passes").where(lambda x: x.known_dtype == dtypes.BOOL))
_CHOICE = op("Where", var("passes"), ANY, poles.ZERO) | op("Where", var("stops"), poles.ZERO, ANY)
_MASKED = through(("Cast", "Div", "Neg"), _CHOICE | _MASK | _MASK * ANY)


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
