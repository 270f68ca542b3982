"""Gradients of pooling."""

from legato.autodiff.registry import gradient
from legato.ir import Builder, Node, Tensor, Window, dims, dtypes
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.pooling import divisors


@gradient("MaxPool")
def max_pool(g: Builder, node: Node, dy: Tensor, *_: Tensor | None) -> Tensor:
    """All of it goes to each window's first maximum."""
    x, indices = node.inputs[0], (*node.outputs, None)[1]
    if indices is None or node.attrs.get("storage_order"):
        indices = g.ops("MaxPool", 2, x, **node.attrs | {"storage_order": None})[1]
    dy = dy.astype(dtypes.accumulator(dy.dtype))
    # Plane by plane, which leaves a runtime free to lay the channels out as it likes.
    planes, area, count = x.shape[:2], dims.product(x.shape[2:]), dims.product(dy.shape[2:])
    starts = g.reshape(g.arange(dims.product(planes)) * area, (*planes, 1))
    places, zeros = indices.reshape(*planes, count) - starts, g.full((*planes, area), 0, dy.dtype)
    return g.reshape(g.scatter_add(zeros, places, dy.reshape(*planes, count), 2), x.shape)


@gradient("AveragePool")
def average_pool(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """Each position gathers from the windows that hold it, which is faster than scattering."""
    x = node.inputs[0]
    window = Window.for_pooling(x.shape[2:], **node.attrs)
    tables, valid = [], []
    for axis, (stride, extent) in enumerate(zip(window.strides, window.extents)):
        shape = (dims.ceil_div(extent, stride), x.shape[2 + axis])
        position = g.iota(shape, 1) + window.before[axis]
        tables.append(position / stride - g.iota(shape, 0))
        offset = position - tables[-1] * stride
        is_tap = (offset < extent) & g.equal(offset % window.dilations[axis], 0)
        valid.append(is_tap & taps.within(tables[-1], dy.shape[2 + axis]))
    dy = dy.astype(dtypes.accumulator(dy.dtype))
    return taps.sum_taps(g, dy / divisors(g, x.astype(dy.dtype), **node.attrs), tables, valid)
