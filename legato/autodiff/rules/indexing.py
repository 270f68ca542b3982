"""Gradients of the ops that read or write at indices. Halves are summed in float32."""

from functools import partial

from legato.autodiff.registry import gradient
from legato.autodiff.rules.reductions import product_of_zeros
from legato.ir import Builder, Node, Tensor, dims, dtypes
from legato.lowerings.rules.indexing import group_sizes
from legato.lowerings.rules.movement import from_the_front


def _wide(x: Tensor) -> Tensor:
    return x.astype(dtypes.accumulator(x.dtype))


def _added_up(g: Builder, x: Tensor, indices: Tensor, dy: Tensor, axis: int) -> Tensor:
    dy = _wide(dy)
    return g.scatter_add(g.full(x.shape, 0, dy.dtype), indices, dy, axis)


@gradient("Gather")
def gather(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x, indices = node.inputs
    axis = node.attrs.get("axis", 0)
    rows = g.reshape(dy, dims.replaced(x.shape, axis, indices.size))
    if indices.size != 1:
        places = g.reshape(indices, dims.replaced((1,) * x.rank, axis, indices.size))
        return _added_up(g, x, places, rows, axis)
    size, none = x.shape[axis], (0,) * x.rank
    if indices.value is None:
        place = from_the_front(g, indices.reshape(), size)
        return g.where(g.equal(g.iota(x.shape, axis), place), rows, 0)
    index = indices.item()
    before = size + index if index < 0 else index
    return g.pad(
        rows, dims.replaced(none, axis, before), dims.replaced(none, axis, size - before - 1)
    )


@gradient("GatherElements")
def gather_elements(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x, indices = node.inputs
    return _added_up(g, x, indices, dy, node.attrs.get("axis", 0))


@gradient("ScatterElements")
def scatter_elements(g: Builder, node: Node, dy: Tensor) -> tuple[Tensor, None, Tensor]:
    x, indices, updates = node.inputs
    axis, reduction = node.attrs.get("axis", 0), node.attrs.get("reduction", "none")
    scatter = partial(g.op, "ScatterElements", axis=axis)

    def at_indices(values: Tensor) -> Tensor:
        return g.assume(g.op("GatherElements", values, indices, axis=axis), updates.shape)

    if reduction == "none":
        return scatter(dy, indices, g.zeros_like(updates)), None, at_indices(dy)
    if reduction == "add":
        return dy, None, at_indices(dy)
    x, updates, y, dy = map(_wide, (x, updates, node.output, dy))
    if reduction == "mean":
        share = dy / group_sizes(g, x.shape, indices, axis, dy.dtype)
        return share, None, at_indices(share)
    if reduction == "mul":  # the product of the others, without dividing by a zero
        is_zero = g.equal(updates, 0)
        divisor = g.where(is_zero, 1, updates)

        def of_other_zeros(values: Tensor) -> Tensor:
            own = g.where(is_zero, values, 0)
            return at_indices(_added_up(g, x, indices, own, axis)) - own

        zeros = product_of_zeros(g, of_other_zeros(divisor), of_other_zeros(updates))
        at_zero = at_indices(scatter(x * dy, indices, divisor, reduction="mul")) * zeros
        dx = scatter(dy, indices, updates, reduction="mul")
        return dx, None, g.where(is_zero, at_zero, at_indices(x * dx) / divisor)
    stays, wins = (g.equal(a, b).astype(dy.dtype) for a, b in ((x, y), (updates, at_indices(y))))
    share = dy / g.scatter_add(stays, indices, wins, axis)  # a tie is shared equally
    return share * stays, None, at_indices(share) * wins
