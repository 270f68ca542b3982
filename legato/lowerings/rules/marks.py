"""Marks that mean something only to differentiation, and vanish afterwards."""

from legato.ir import Builder, Tensor
from legato.lowerings.registry import lowering


@lowering("StopGradient", "Watch", domain="legato")
def unmark(g: Builder, x: Tensor) -> Tensor:
    return x


@lowering("StraightThrough", domain="legato")
def straight_through(g: Builder, y: Tensor, surrogate: Tensor) -> Tensor:
    return y
