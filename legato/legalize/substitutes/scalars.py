"""Scalars with axes and without, for a target that takes only one of the two."""

from legato.ir import Builder, Tensor, shapes
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.operands import is_derived


@substitute("Reshape")
def reshape_of_scalar(g: Builder, x: Tensor, shape: Tensor, **attrs: int) -> Tensor | None:
    rank = len(shapes.reshape(x, shape, **attrs))
    if x.rank == 0:
        return g.unsqueeze(x, range(rank))
    return g.squeeze(x, range(x.rank)) if rank == 0 else None


@substitute("Add", "Div", "Greater", "Max", "Min", "Mul", "Pow", "Sub")
def with_plain_scalars(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    """Engines drop the axes of a stored number, or take them for another operand's layout."""
    plain = [x.reshape() if x.size == 1 and is_derived(x) else x for x in inputs]
    if all(x.rank == y.rank for x, y in zip(inputs, plain)):
        return None
    y = g.op(op_type, *plain)
    return g.unsqueeze(y, range(max(x.rank for x in inputs) - y.rank))
