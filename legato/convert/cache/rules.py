"""How each op works on padded tensors. Any other is lowered to these first.

Padding must not reach a true element, and must not make a node fail.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from legato.convert.cache.padder import Padder, padding_rule
from legato.inputs.tokens import GROUPED_ATTENTION
from legato.ir import Dim, Node, Shape, Tensor, dims, dtypes, shapes, traits

Results = Sequence[Tensor | None]


def _require_alike(g: Padder, node: Node, sizes: Iterable[Dim]) -> None:
    found = set(map(g.lengths.settled, sizes))
    if len(found) > 1 and any(map(g.lengths.grows, found)):
        raise g.lengths.too_long(f"the operands of this {node.op} do not grow alike")


def _require_broadcast(g: Padder, node: Node, operands: Sequence[Shape]) -> None:
    for back in range(1, 1 + max(map(len, operands))):
        sizes = [g.lengths.settled(shape[-back]) for shape in operands if len(shape) >= back]
        _require_alike(g, node, [n for n in sizes if n != 1])


@padding_rule(*traits.ALL_ELEMENTWISE, "Identity", "Squeeze", "Transpose", "Unsqueeze")
def in_place(g: Padder, node: Node, *inputs: Tensor) -> Results:
    if node.op in traits.ALL_ELEMENTWISE:
        _require_broadcast(g, node, [x.shape for x in node.inputs if x is not None])
    if node.op in traits.DIVISIONS and not node.output.is_float:
        inputs = (inputs[0], g.filled(node.inputs[1], inputs[1], 1))
    if node.inputs[0] in g.zero_padded and node.op in traits.VIEWS | {"Cast"}:
        g.zero_padded.add(node.output)
    return g.again(node, *inputs)


@padding_rule("QuantizeLinear", "DequantizeLinear")
def quantizing(g: Padder, node: Node, *inputs: Tensor) -> Results:
    if g.lengths.touches(node.inputs[1:]):
        raise g.cannot(node)
    return g.again(node, *inputs)


@padding_rule("Expand")
def expand(g: Padder, node: Node, x: Tensor, _: Tensor) -> Tensor:
    _require_broadcast(g, node, [node.inputs[0].shape, node.output.shape])
    return g.expand(x, g.lengths.padded_shape(node.output))


@padding_rule("Range")
def range_(g: Padder, node: Node, start: Tensor, _: Tensor, step: Tensor) -> Tensor:
    return g.arange(g.lengths.padded(node.output.size), start.dtype) * step + start


@padding_rule("Reshape")
def reshape(g: Padder, node: Node, x: Tensor, _: Tensor) -> Tensor:
    before, after = g.lengths.shape(node.inputs[0]), g.lengths.shape(node.output)
    padded, is_in_place = g.lengths.padded, True
    groups = list(shapes.reshape_groups(before, after))
    sizes = [dims.product(map(padded, source)) for source, _ in groups]
    for index, (source, result) in enumerate(groups):
        if any(map(g.lengths.grows, (*source[1:], *result[1:]))):
            x = g.gather(g.reshape(x, sizes), _places(g, source, result), index)
            sizes[index], is_in_place = x.shape[index], False
    if is_in_place and node.inputs[0] in g.zero_padded:
        g.zero_padded.add(node.output)
    return g.reshape(x, g.lengths.padded_shape(node.output))


def _places(g: Padder, source: Shape, result: Shape) -> Tensor:
    """Where each element of a result lies in its source, if both are padded and then flattened."""
    padded = [g.lengths.padded(n) for n in result]
    number = g.const(0)  # its place without any padding
    for axis, n in enumerate(result):
        number = number * g.count(n) + g.iota(padded, axis)
    places, stride = g.const(0), dims.product(())
    for n in reversed(source):
        size = g.where(g.count(n) < 1, 1, g.count(n))
        places = places + number % size * stride
        number, stride = number / size, stride * g.lengths.padded(n)
    return g.reshape(g.expand(places, padded), [dims.product(padded)])


@padding_rule("Slice")
def slice_(g: Padder, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    old, starts, axes, steps = node.inputs[0], node.inputs[1].dims(), node.input(3), node.input(4)
    chosen = shapes.distinct_axes(range(len(starts)) if axes is None else axes.ints(), x.rank)
    strides = [1] * len(starts) if steps is None else steps.ints()
    for axis, start, step in zip(chosen, starts, strides):
        first = shapes.slice_bound(start, old.shape[axis])
        if first is None or step < 0:
            raise g.cannot(node)
        first, length = g.lengths.settled(first), g.lengths.padded(node.output.shape[axis])
        if g.lengths.grows(first):
            x = g.shifted(x, axis, first, length, step)
        else:
            x = g.narrow(x, axis, first, length, step)
    return x


@padding_rule("Concat")
def concat(g: Padder, node: Node, *parts: Tensor) -> Tensor | Results:
    axis = dims.axis_index(node.attrs["axis"], node.output.rank)
    for sizes in zip(*(dims.replaced(x.shape, axis) for x in node.inputs)):
        _require_alike(g, node, sizes)
    if not any(axis in g.growing_axes(x) for x in node.inputs[:-1]):
        return g.again(node, *parts)
    length, start = g.lengths.padded(node.output.shape[axis]), node.inputs[0].shape[axis]
    y = g.stretched(node.inputs[0], parts[0], axis, length)
    for old, part in zip(node.inputs[1:], parts[1:]):
        y, start = _written(g, y, part, axis, start, old.shape[axis]), start + old.shape[axis]
    return y


def _written(g: Padder, y: Tensor, part: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """`y` with a part in it. By a Where, since few NPUs scatter."""
    if part.shape[axis] == 0:
        return y
    places = g.iota(y.shape, axis)
    if count == 1:
        return g.assume(g.where(g.equal(places, g.count(start)), part, y), y.shape)
    is_new = ~(places < g.count(start)) & (places < g.count(start + count))
    return g.assume(g.where(is_new, g.shifted(part, axis, -start, y.shape[axis]), y), y.shape)


@padding_rule("Pad")
def pad(g: Padder, node: Node, x: Tensor, _: Tensor, value: Tensor | None = None) -> Tensor:
    old, shape = node.inputs[0], g.lengths.padded_shape(node.output)
    amounts = node.inputs[1].dims()
    for axis, (before, after) in enumerate(zip(amounts, amounts[x.rank :])):
        if (g.lengths.settled(before), g.lengths.settled(after)) != (0, 0):
            filler = g.tensor(0 if value is None else value, x.dtype)
            blank = g.expand(filler, dims.replaced(x.shape, axis, shape[axis]))
            x = _written(g, blank, x, axis, before, old.shape[axis])
    return x


def _indices(g: Padder, node: Node, indices: Tensor) -> Tensor:
    """Those that count from the end count from the true end. Those in the padding are 0."""
    data = node.inputs[0]
    indices = g.filled(node.inputs[1], indices, 0)
    axis = dims.axis_index(node.attrs.get("axis", 0), data.rank)
    if axis not in g.growing_axes(data):
        return indices
    return g.where(indices < 0, indices + g.count(data.shape[axis], indices.dtype), indices)


@padding_rule("Gather", "GatherElements")
def gather(g: Padder, node: Node, x: Tensor, indices: Tensor) -> Results:
    return g.again(node, x, _indices(g, node, indices))


@padding_rule("ScatterElements")
def scatter(g: Padder, node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Updates in the padding go to a spare place."""
    axis = dims.axis_index(node.attrs.get("axis", 0), x.rank)
    size, indices = x.shape[axis], _indices(g, node, indices)
    indices = g.where(indices < 0, indices + size, indices)
    indices = g.filled(node.inputs[1], indices, g.tensor(size, indices.dtype))
    wider = g.stretched(node.inputs[0], x, axis, size + 1)
    return g.narrow(g.op(node.op, wider, indices, updates, **node.attrs), axis, 0, size)


@padding_rule(*traits.SOFTMAXES)
def softmax(g: Padder, node: Node, x: Tensor) -> Results:
    old, axis = node.inputs[0], dims.axis_index(node.attrs.get("axis", -1), x.rank)
    if node.op == "Softmax" and g.growing_axes(old) == [axis]:
        g.zero_padded.add(node.output)
    return g.again(node, g.filled(old, x, -np.inf, [axis]))


@padding_rule("ReduceSum", "ReduceProd", "ReduceMax")
def reduce(g: Padder, node: Node, x: Tensor, *axes: Tensor) -> Results:
    listed = axes[0].ints() if node.input(1) is not None else None
    chosen = shapes.reduced_axes(x.rank, listed, node.attrs.get("noop_with_empty_axes", 0))
    neutral = {"ReduceSum": 0, "ReduceProd": 1}.get(node.op, dtypes.lowest(x.dtype))
    return g.again(node, g.filled(node.inputs[0], x, neutral, chosen), *axes)


@padding_rule("ArgMax")
def arg_max(g: Padder, node: Node, x: Tensor) -> Results:
    axes = [node.attrs.get("axis", 0)]
    return g.again(node, g.filled(node.inputs[0], x, dtypes.lowest(x.dtype), axes))


@padding_rule("CumSum")
def cumsum(g: Padder, node: Node, x: Tensor, axis: Tensor) -> Results:
    return g.again(node, g.filled(node.inputs[0], x, 0) if node.attrs.get("reverse") else x, axis)


@padding_rule("MatMul")
def matmul(g: Padder, node: Node, a: Tensor, b: Tensor) -> Results:
    left, right = node.inputs
    inner = max(b.rank - 2, 0)
    _require_alike(g, node, [left.shape[-1], right.shape[inner]])
    _require_broadcast(g, node, [left.shape[:-2], right.shape[:-2]])
    # A cache holds finite numbers, so zeros on the other side are enough.
    b = b if _is_cache(g, right) else g.filled(right, b, 0, [inner])
    return g.again(node, g.filled(left, a, 0, [-1]), b)


def _is_cache(g: Padder, x: Tensor) -> bool:
    moves = traits.VIEWS | {"Cast", "Concat", "DequantizeLinear", "QuantizeLinear"}
    return x.behind(moves) in g.caches


@padding_rule(GROUPED_ATTENTION)
def grouped_attention(g: Padder, node: Node, *inputs: Tensor) -> Results:
    """It works in place by itself, once its cache is as long as the total that it is told."""
    capacity, given = g.lengths.capacity, list(inputs)
    if node.attrs.get("sliding_window_cache") or any(map(g.lengths.has_padding, node.inputs[:3])):
        raise g.cannot(node)
    for index in traits.CACHES[node.op]:
        given[index] = g.stretched(node.inputs[index], inputs[index], 2, capacity)
    # onnxruntime takes several tokens of several samples only if the total shows a first prompt.
    if 1 in given[0].shape[:2]:
        given[6] = g.const(np.full(given[6].static_shape, capacity, given[6].dtype))
    return g.again(node, *given)
