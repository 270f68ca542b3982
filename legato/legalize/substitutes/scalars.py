"""Scalars, for a target whose ops need an axis."""

from legato.ir import Builder, Tensor, shapes
from legato.legalize.substitutes.registry import substitute


@substitute("Reshape")
def reshape_of_scalar(g: Builder, x: Tensor, shape: Tensor, **attrs: int) -> Tensor | None:
    rank = len(shapes.reshape(x, shape, **attrs))
    if x.rank == 0:
        return g.unsqueeze(x, range(rank))
    return g.squeeze(x, range(x.rank)) if rank == 0 else None
