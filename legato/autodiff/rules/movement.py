"""Gradients of the ops that move elements by a fixed pattern."""

import numpy as np

from legato.autodiff.driver import Differentiator, pull_back
from legato.autodiff.registry import gradient
from legato.ir import Builder, Dim, Node, Tensor, dims, dtypes, shapes
from legato.ir.builder import END
from legato.ir.simplify import permutation
from legato.lowerings.rules.movement import cut, split_lengths
from legato.lowerings.rules.padding import on_every_axis, with_borders


@gradient("Reshape", "Squeeze", "Unsqueeze")
def reshape(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.reshape(dy, node.inputs[0].shape)


@gradient("Transpose")
def transpose(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return dy.transpose(*np.argsort(permutation(node)).tolist())


@gradient("Concat")
def concat(g: Builder, node: Node, dy: Tensor) -> list[Tensor]:
    axis = node.attrs["axis"]
    parts = cut(g, dy, axis, [x.shape[axis] for x in node.inputs])
    return [g.assume(part, x.shape) for part, x in zip(parts, node.inputs)]


@gradient("Split")
def split(g: Builder, node: Node, *dys: Tensor | None) -> Tensor:
    x, axis = node.inputs[0], node.attrs.get("axis", 0)
    parts = [
        g.full(dims.replaced(x.shape, axis, length), 0, x.dtype) if dy is None else dy
        for dy, length in zip(dys, split_lengths(g, x.shape[axis], node.input(1), len(dys)))
    ]
    return g.assume(g.concat(parts, axis), x.shape)


@gradient("Slice")
def slice_(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """Zeros go between the elements and around them."""
    (x, starts), axes, steps = node.inputs[:2], node.input(3), node.input(4)
    if any(operand is not None and operand.value is None for operand in (axes, steps)):
        return _scattered_back(g, node, dy)
    chosen = shapes.distinct_axes(range(starts.size) if axes is None else axes.ints(), x.rank)
    strides = [1] * len(chosen) if steps is None else steps.ints()
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for i, (axis, stride) in enumerate(zip(chosen, strides)):
        size, tail = x.shape[axis], _tail(g, x.shape[axis], starts, i)
        before[axis] = size - tail if stride > 0 else dims.maximum(tail - 1, 0)
        taken = dy.shape[axis]
        spacing = 1 if taken == 1 or abs(stride) >= shapes.FAR else abs(stride)
        after[axis] = size - before[axis] - taken * spacing
        dy = _spaced(g, dy, axis, spacing)
    backwards = [axis for axis, stride in zip(chosen, strides) if stride < 0]
    return g.assume(g.flip(g.pad(dy, before, after), backwards), x.shape)


def _tail(g: Builder, size: Dim, starts: Tensor, index: int) -> Dim:
    """How much of an axis lies from one of a Slice's starts on."""
    if starts.value is not None and 0 <= (start := starts.ints()[index]) < shapes.FAR:
        return dims.maximum(size - start, 0)
    first = g.narrow(starts.astype(dtypes.INT64), 0, index, 1)
    return g.op("Slice", g.arange(size), first, g.const([END])).size


def _spaced(g: Builder, x: Tensor, axis: int, spacing: int) -> Tensor:
    """With `spacing - 1` zeros after each element."""
    if spacing == 1:
        return x
    gaps = dims.replaced([0] * x.rank, axis, 0, spacing - 1)
    padded = g.pad(g.unsqueeze(x, axis + 1), [0] * len(gaps), gaps)
    return g.reshape(padded, dims.replaced(x.shape, axis, x.shape[axis] * spacing))


def _scattered_back(g: Builder, node: Node, dy: Tensor) -> Tensor:
    """Slicing the positions says where each element came from, whatever the axes and steps."""
    x, *bounds = node.inputs
    taken = g.op("Slice", g.reshape(g.arange(x.size), x.shape), *bounds)
    zeros = g.full([x.size], 0, dy.dtype)
    return g.reshape(g.op("ScatterElements", zeros, taken.reshape(-1), dy.reshape(-1)), x.shape)


@gradient("Pad")
def pad(g: Differentiator, node: Node, dy: Tensor) -> list[Tensor | None]:
    x, pads = node.inputs[:2]
    if (axes := node.input(3)) is not None:
        pads = on_every_axis(g, pads, axes, x.rank)
    if (mode := node.attrs.get("mode", "constant")) != "constant":
        return [*pull_back(g, lambda x: [with_borders(g, x, pads, mode)], [x], [dy])]
    dx = g.assume(g.op("Pad", dy, -pads), x.shape)
    if node.input(2) not in g.varying:
        return [dx]
    is_inside = g.op("Pad", g.full(x.shape, 1, dtypes.FLOAT32), pads) > 0
    return [dx, None, g.sum(g.where(is_inside, 0, dy.astype(dtypes.accumulator(dy.dtype))))]
