"""Gradients of reductions."""

import numpy as np

from legato.autodiff.cuts import SECOND_ORDER
from legato.autodiff.driver import Differentiator
from legato.autodiff.registry import gradient
from legato.ir import Builder, Node, Tensor, dims
from legato.lowerings.rules.arithmetic import widened
from legato.lowerings.rules.reductions import reduced_axes

_FEW = 8  # factors, for each of which all others are multiplied anew


def _axes(node: Node) -> list[int]:
    return reduced_axes(node.inputs[0], node.input(1), node.attrs.get("noop_with_empty_axes", 0))


def _kept(g: Builder, node: Node, y: Tensor) -> Tensor:
    """A tensor of the result's shape, with the reduced axes in place."""
    return y if node.attrs.get("keepdims", 1) else g.unsqueeze(y, _axes(node))


@gradient("ReduceSum")
def reduce_sum(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x, axes = node.inputs[0], node.input(1)
    if axes is None or axes.value is not None or axes.size == 0:
        return _kept(g, node, dy)
    return g.expand(dy if node.attrs.get("keepdims", 1) else g.op("Unsqueeze", dy, axes), x.shape)


@gradient("ReduceMean")
def reduce_mean(g: Builder, node: Node, dy: Tensor) -> Tensor:
    count = dims.product(node.inputs[0].shape[axis] for axis in _axes(node))
    return (widened(_kept(g, node, dy)) / count).astype(dy.dtype)


@gradient("ReduceMax", "ReduceMin")
def reduce_extreme(g: Differentiator, node: Node, dy: Tensor) -> Tensor:
    whole = widened(_kept(g, node, dy))
    wins = g.equal(node.inputs[0], _kept(g, node, node.output))
    share = whole / g.sum(wins.astype(whole.dtype), _axes(node), keepdims=True)
    return g.gated(share, wins, like=dy)


@gradient("ReduceProd")
def reduce_prod(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """The product of the other elements: of those that are not 0, times that of those that are."""
    x, axes, dy = widened(node.inputs[0]), _axes(node), widened(_kept(g, node, dy))
    count = dims.product(x.shape[axis] for axis in axes)
    if isinstance(count, int) and 0 < count <= _FEW:
        return dy * _product_of_others(g, x, axes, count)

    def others(terms: Tensor) -> Tensor:
        return g.sum(terms, axes, keepdims=True) - terms

    is_zero = g.equal(x, 0)
    factors = g.where(is_zero, 1, x)
    zeros = product_of_zeros(g, others(is_zero.astype(x.dtype)), others(g.where(is_zero, x, 0)))
    return dy * zeros * (g.prod(factors, axes, keepdims=True) / factors)


def _product_of_others(g: Builder, x: Tensor, axes: list[int], count: int) -> Tensor:
    """Exact to any order, in `count` times the memory."""
    sizes = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    is_own = g.const(np.eye(count, dtype=bool).reshape(count, *map(int, sizes)))
    products = g.prod(g.where(is_own, 1, x), [axis + 1 for axis in axes], keepdims=True)
    return g.sum(g.where(is_own, products, 0), [0])


def product_of_zeros(g: Builder, count: Tensor, total: Tensor) -> Tensor:
    """Of `count` zeros whose sum is `total`. A lone one keeps the slope that second order needs."""
    with g.on_behalf_of(f"{g.origin}/{SECOND_ORDER}"):
        return g.where(count < 1, 1, g.where(count < 2, total, 0))


@gradient("CumSum")
def cum_sum(g: Builder, node: Node, dy: Tensor) -> Tensor:
    attrs = node.attrs | {"reverse": int(not node.attrs.get("reverse"))}
    return g.op("CumSum", dy, node.inputs[1], **attrs)


@gradient("TopK")
def top_k(g: Builder, node: Node, dy: Tensor, _: None = None) -> Tensor:
    zeros, axis = g.zeros_like(node.inputs[0]), node.attrs.get("axis", -1)
    return g.op("ScatterElements", zeros, node.outputs[1], dy, axis=axis)


@gradient("Range")
def range_(g: Builder, node: Node, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dy = widened(dy)
    return g.sum(dy), g.const(0, dy.dtype), g.sum(dy * g.arange(dy.size, dy.dtype))
