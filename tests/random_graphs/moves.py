"""The ways in which a draft grows. Each adds a node or a few, to values that are already there."""

import math

import numpy as np

from legato.table import ROWS
from legato.table.row import Within
from tests import oracles
from tests.random_graphs.draft import Rejected
from tests.random_graphs.structures import structure

RANKED, MATRICES, IMAGES = range(1, 6), range(2, 6), (3, 4, 4, 4, 5)


def partner(g, shape, scale=1.0):
    """A value of that shape: an old one if there is one, or a new one, perhaps transposed."""
    if (old := [x for x in g.pool if x.shape == tuple(shape)]) and g.chance(0.6):
        return g.pick(old)
    if len(shape) < 2 or g.chance(0.7):
        return g.floats(shape, scale)
    order = g.rng.permutation(len(shape))
    return g.add("Transpose", g.floats([shape[i] for i in order], scale), perm=np.argsort(order))


def broadcastable(g, shape):
    if g.chance(0.5):
        return shape
    return [n if g.chance(0.6) else 1 for n in shape][g.between(0, len(shape)) :]


def some_axes(g, x):
    axes = g.rng.permutation(x.rank)[: g.pick([1, 1, g.between(1, x.rank)])]
    return [int(axis) - x.rank * g.chance(0.3) for axis in axes]


def filled(g, ranks):
    """For ops whose result on an empty tensor the oracle does not define."""
    x = g.operand(ranks)
    if not x.array.size:
        raise Rejected
    return x


def unary(g):
    g.add(g.pick(["Neg", "Relu", "Relu", "Abs", "Tanh", "Sigmoid", "Exp"]), g.operand())


def binary(g):
    x = g.operand()
    others = [y for y in g.pool if all(1 in p or p[0] == p[1] for p in _pairs(x.shape, y.shape))]
    y = g.pick(others) if g.chance(0.4) else partner(g, broadcastable(g, x.shape))
    if math.prod(np.broadcast_shapes(x.shape, y.shape)) < 10**6:
        g.add(g.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max"]), *g.pick([(x, y), (y, x)]))


def _pairs(a, b):
    return zip(a[::-1], b[::-1])


def where(g):
    x = g.operand()
    mask = g.leaf(np.asarray(g.rng.random(broadcastable(g, x.shape)) < 0.5), g.chance(0.3))
    g.add("Where", mask, x, partner(g, broadcastable(g, x.shape)))


def mixed_types(g):
    """Whole numbers of another width are combined, turned, and cast into the graph."""
    x, dtype = g.operand(), g.pick([np.int8, np.uint8, np.int32, np.int64, np.float16, np.float64])
    shape = list(broadcastable(g, x.shape))
    a, b = (g.leaf(np.array(n, dtype), False) for n in g.rng.integers(0, 3, [2, *shape[::-1]]))
    y = g.add("Transpose", g.add(g.pick(["Max", "Min", "Less", "Equal"]), a, b))
    if y.rank and g.chance(0.4):
        y = g.add("Concat", g.add("Slice", y, [1], [2**31]), g.add("Slice", y, [0], [1]), axis=0)
    g.add(g.pick(["Add", "Mul"]), x, g.add("CastLike", y, x))


def sized_by_data(g):
    """The runtime must end one plan here, and make another."""
    x = filled(g, RANKED)
    axis = g.between(0, x.rank - 1)
    if g.chance(0.5):
        g.add("Compress", x, g.leaf(g.rng.random(x.shape[axis]) < 0.7, False), axis=axis)
    else:
        g.add("Slice", x, g.leaf(np.array([g.between(0, 1)]), False), [2**31], [axis])


def sized_like(g):
    x = filled(g, RANKED)
    other = g.pick([y for y in g.pool if y.array.size == x.array.size])
    g.add("Reshape", x, g.add("Shape", other))


def transpose(g):
    x = g.operand(MATRICES)
    g.add("Transpose", x, perm=g.rng.permutation(x.rank))


def reshape(g):
    x = filled(g, RANKED)
    kept = g.between(0, min(x.rank - 1, 2))
    rest, shape = math.prod(x.shape[kept:]), []
    for _ in range(g.between(0, 2)):
        shape.append(g.pick([n for n in range(1, min(rest, 200) + 1) if rest % n == 0]))
        rest //= shape[-1]
    shape.insert(g.between(0, len(shape)), -1)
    g.add("Reshape", x, [0] * kept + shape)


def regroup(g):
    x = g.operand(range(5))
    if g.chance(0.5):
        g.add("Flatten", x, axis=g.between(0, x.rank))
    else:
        g.add("Unsqueeze", x, [g.between(0, x.rank)])


def expand(g):
    x = g.operand(range(5))
    if x.rank and g.chance(0.3):
        g.add("Tile", x, [g.pick([1, 1, 2, 3]) for _ in x.shape])
    else:
        lead = [g.between(1, 3)] * g.chance(0.5)
        g.add("Expand", x, lead + [g.between(1, 5) if n == 1 else 1 for n in x.shape])


def cut(g):
    x = filled(g, RANKED)
    axes, bounds = some_axes(g, x), []
    for n in (x.shape[axis] for axis in axes):
        step = g.pick([1, 1, 1, 2, 3, -1, -1, -2])
        low, high = (g.pick([0, g.between(0, n // 2)]), g.pick([n + 9, g.between(n // 2, n)]))
        bounds.append((low, high, step) if step > 0 else (high, low - n - 1, step))
    starts, ends, steps = map(list, zip(*bounds))
    g.add("Slice", x, starts, ends, axes, steps)


def split(g):
    x = filled(g, RANKED)
    g.add("Split", x, axis=some_axes(g, x)[0], num_outputs=2, outputs=2)


def concat(g):
    x = g.operand(RANKED)
    axis, parts = g.between(0, x.rank - 1), [x]
    for _ in range(g.between(1, 2)):
        shape = (*x.shape[:axis], g.pick([x.shape[axis], g.size()]), *x.shape[axis + 1 :])
        parts.insert(g.between(0, len(parts)), partner(g, shape))
    g.add("Concat", *parts, axis=axis)


def pad(g):
    x, mode = filled(g, RANKED), g.pick(["constant"] * 4 + ["edge", "reflect"])
    crops = mode == "constant" and min(x.shape) > 2
    widths = [min(g.pick([0, 0, 1, 2, -crops]), n - (mode == "reflect")) for n in x.shape * 2]
    g.add("Pad", x, widths, g.floats([]) if g.chance(0.3) else None, mode=mode)


def _indices(g, size, shape):
    return g.leaf(np.asarray(g.rng.integers(-size, size, shape)), g.chance(0.4))


def gather(g):
    x = filled(g, range(1, 5))
    axis = some_axes(g, x)[0]
    shape = g.pick([[], [g.size()], [g.between(1, 3), g.between(1, 5)]])
    g.add("Gather", x, _indices(g, x.shape[axis], shape), axis=axis)


def elements(g):
    x = filled(g, RANKED)
    axis, shape = some_axes(g, x)[0], [g.pick([n, n, g.between(1, n)]) for n in x.shape]
    indices = _indices(g, x.shape[axis], shape)
    if g.chance(0.5):
        g.add("GatherElements", x, indices, axis=axis)
    else:
        g.add("ScatterElements", x, indices, partner(g, shape), axis=axis, reduction="add")


def reduce(g):
    x, kind = g.operand(RANKED), g.pick(["Sum", "Sum", "Mean", "Mean", "Max", "Min"])
    axes = [axis % x.rank for axis in some_axes(g, x)]
    y = g.add(f"Reduce{kind if x.array.size else 'Sum'}", x, axes, keepdims=g.chance(0.6))
    if y.rank == x.rank and g.chance(0.5):
        g.add(g.pick(["Sub", "Mul"]), x, y)


def normalize(g):
    x = filled(g, RANKED)
    axis = g.pick([-1, some_axes(g, x)[0]])
    if g.chance(0.6):
        g.add("Softmax", x, axis=axis)
    else:
        g.add("LayerNormalization", x, g.floats(x.shape[axis:]), axis=axis, epsilon=0.1)


def running_sum(g):
    x = g.operand(RANKED)
    g.add("CumSum", x, some_axes(g, x)[0], reverse=g.chance(0.5))


def product(g):
    x, on_right = filled(g, RANKED), g.chance(0.3)
    depth = x.shape[-2 if on_right and x.rank > 1 else -1]
    stack = broadcastable(g, x.shape[:-2]) if g.chance(0.5) else []
    matrix = [depth, g.size() or 1][:: -1 if on_right else 1] if g.chance(0.9) else None
    other = partner(g, [*stack, *matrix] if matrix else [depth], 2 / math.sqrt(depth))
    g.add("MatMul", *((other, x) if on_right else (x, other)))


def dense_layer(g):
    """Its result is wide enough for column tiles, or its input tall enough for partial sums."""
    x = filled(g, (2, 2, 3))
    depth = x.shape[-1]
    weight = partner(g, [depth, g.pick([3, 65, 70, 128, 140])], 2 / math.sqrt(depth))
    y = g.add("MatMul", x, weight)
    g.add(g.pick(["Add", "Mul"]), y, partner(g, broadcastable(g, y.shape)))


def attention(g):
    query = filled(g, (3, 4))
    *stack, length, width = query.shape
    count = g.pick([length, g.size() or 1])
    key, value = (partner(g, [*stack, count, n]) for n in (width, g.pick([width, 5])))
    turned = g.add("Transpose", key, perm=[*range(len(stack)), len(stack) + 1, len(stack)])
    scores = g.add("MatMul", query, turned)
    if g.chance(0.5):
        scores = g.add(g.pick(["Add", "Mul"]), scores, g.floats(broadcastable(g, scores.shape)))
    g.add("MatMul", g.add("Softmax", scores), value)


def _window(g, sizes):
    if g.chance(0.35) and min(sizes) > 2:
        return {"kernel_shape": [3] * len(sizes), "pads": [g.between(0, 1) for _ in sizes * 2]}
    kernel = [g.between(1, min(n, 4)) for n in sizes]
    return {
        "kernel_shape": kernel,
        "strides": [g.pick([1, 1, 2, 3]) for _ in sizes],
        "dilations": [g.pick([1, 1, 2]) if 2 * k <= n else 1 for k, n in zip(kernel, sizes)],
        "pads": [g.between(0, k - 1) for k in kernel * 2],
    }


def convolution(g):
    x, op = filled(g, IMAGES), g.pick(["Conv", "Conv", "ConvTranspose"])
    channels, window = x.shape[1], _window(g, x.shape[2:])
    groups = g.pick([1, 1, channels, g.pick([n for n in (1, 2, 3) if channels % n == 0])])
    each = g.pick([1, 2, 5]) if groups > 3 else g.size() or 1
    ends = [groups * each, channels // groups] if op == "Conv" else [channels, each]
    depth = math.prod(window["kernel_shape"]) * channels // groups
    if x.array.size // channels * groups * each > 10**6:
        raise Rejected
    weight = partner(g, ends + window["kernel_shape"], 2 / math.sqrt(depth))
    bias = g.floats([groups * each]) if g.chance(0.5) else None
    g.add(op, x, weight, bias, group=groups, **window)


def three_by_three(g):
    """The convolution that Winograd's algorithm takes."""
    x = filled(g, [4])
    weight = partner(g, [g.pick([x.shape[1], g.size() or 1]), x.shape[1], 3, 3], x.shape[1] ** -0.5)
    pads = g.pick([[1] * 4, [g.between(0, 2) for _ in range(4)]])
    if x.array.size // x.shape[1] * weight.shape[0] < 10**6:
        g.add("Conv", x, weight, pads=pads)


def pool(g):
    x = filled(g, IMAGES)
    g.add(g.pick(["MaxPool", "AveragePool"]), x, **_window(g, x.shape[2:]))


def _is_current(row):
    """Whether its spelling still holds in the newest opset."""
    return row.opset > 10 and not (row.op in ("DFT", "HammingWindow") and row.opset == 17)


# onnxruntime's own kernel for a long DFT, which its target keeps, is off by 1e-4.
_ROWS = [
    row
    for row in ROWS
    if row.fed and not isinstance(row, Within)
    if _is_current(row) and not row.id.startswith("DFT-long")
]


def sample(g):
    """A row of the sample table, with a value of the graph for one of its inputs."""
    row = g.pick(_ROWS)
    feeds = row.feeds(g.pick(row.sizes), seed=g.between(0, 999))
    inputs = {f"x{i}": x for i, x in enumerate(row.inputs)}
    free = [name for name in row.wrt if feeds[name].dtype == np.float32 and feeds[name].size]
    joined = g.pick(free) if free else None
    for name, array in feeds.items():
        if name == joined:
            inputs[name] = _fitted(g, array)
        else:
            x = inputs[name] = g.leaf(array, g.chance(0.3), name in row.wrt)
            declared = zip(row.fed[name].shape, g.dims[x.name])  # what the row fixes stays fixed
            g.dims[x.name] = [n if isinstance(n, int) else dim for n, dim in declared]

    def oracle(arrays):
        return oracles.truth(row, {name: a for name, a in zip(inputs, arrays) if name in feeds})

    options = {"outputs": row.outputs, "domain": row.domain, "oracle": oracle}
    g.add(row.op, *inputs.values(), **options, **row.attributes)
    g.rows.append(row)


def _fitted(g, example):
    """A value of the graph, brought to the shape and the range of an example."""
    x = filled(g, range(6))
    if x.shape != example.shape:
        x = g.add("Reshape", x, [-1])
        if x.array.size < example.size:
            x = g.add("Tile", x, [-(-example.size // x.array.size)])
        x = g.add("Reshape", g.add("Slice", x, [0], [example.size]), list(example.shape))
    low, high = example.min(), example.max()
    if low <= x.array.min() and x.array.max() <= high:
        return x
    span, start = (g.leaf(np.asarray(value), constant=True) for value in (high - low, low))
    return g.add("Add", g.add("Mul", g.add("Sigmoid", x), span), start)


MOVES = {
    move.__name__: move
    for move in (
        unary, binary, where, transpose, reshape, regroup, expand, cut, split, concat, pad, gather,
        elements, reduce, normalize, running_sum, product, attention, convolution, pool, sample,
        mixed_types, sized_by_data, sized_like, dense_layer, three_by_three, structure,
    )
}  # fmt: skip
# A graph takes its moves from one of these. The narrow ones make the chains that get fused.
_GLUE = ["unary", "binary", "reduce", "transpose"]
THEMES = [
    [*MOVES],
    [*_GLUE, "structure", "structure", "structure", "reshape", "dense_layer", "cut"],
    [*MOVES, *["sample"] * 20],
    [*_GLUE, "reshape", "reshape", "transpose", "cut", "concat", "pad", "gather", "expand"],
    [*_GLUE, "dense_layer", "dense_layer", "product", "normalize", "reshape", "concat"],
    [*_GLUE, "attention", "attention", "attention", "product", "normalize", "cut"],
    [*_GLUE, "three_by_three", "three_by_three", "convolution", "convolution", "pool", "concat"],
]
