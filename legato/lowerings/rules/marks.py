"""Marks that mean something only to differentiation, and vanish afterwards."""

from legato.ir import Builder, Tensor
from legato.lowerings.registry import lowering


@lowering("StopGradient", "Watch", "StraightThrough", domain="legato")
def unmark(g: Builder, x: Tensor, surrogate: Tensor | None = None) -> Tensor:
    return x
