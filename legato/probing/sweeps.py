"""Seeded rows that vary what engines are sensitive to: ranks, dtypes, attributes and values.

The sample table has a few hard rows for every op. These have many, plain ones too, for the ops that
models are made of, so that the forms that fail can be told from those that work.
"""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from legato.ir import dtypes
from legato.table.row import Fed, Row, bools, floats, ints

Draw = Callable[["Dice", str], Row]
SIZES = [{f"s{n}": n for n in range(1, 65)}]
TRANSFORMATIONS = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")  # of Resize
ROUNDINGS = ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor")
SWEEPS: dict[str, tuple[int, Draw]] = {}  # by op: how many rows are tried at first, and their maker


class Dice(random.Random):
    def pick(self, *choices: Any) -> Any:
        return self.choice(choices)

    def maybe(self, value: Any, chance: float = 0.4) -> Any:
        return value if self.random() < chance else None

    def each(self, count: int, *choices: int) -> list[int]:
        """Often the same for all."""
        same = self.maybe([self.choice(choices)] * count)
        return same or [self.choice(choices) for _ in range(count)]

    def free(self, size: int, chance: float = 0.7) -> int | str:
        """A size that may be symbolic."""
        return self.maybe(f"s{size}", chance) or size

    def shape(self, least: int = 1, most: int = 5) -> list[Any]:
        rank = self.randint(least, most)
        return [self.free(self.pick(1, 2, 3, 3, 4, 5, 6)) for _ in range(rank)]

    def axis(self, rank: int) -> int:
        return self.randrange(-rank, rank)

    def dtype(self, *others: Any) -> Any:
        """Mostly float32."""
        return self.maybe(self.pick(*others or (np.int64, np.int64, np.int32, bool))) or np.float32

    def data(self, shape: Sequence[Any], dtype: Any = np.float32, scale: int = 3) -> Fed:
        if dtype is bool:
            return bools(*shape)
        if np.dtype(dtype).kind == "f":
            return floats(*shape, low=-scale, high=scale, dtype=dtype)
        return ints(*shape, low=self.pick(-9, 0), high=10, dtype=dtype)

    def broadcast(self, shape: Sequence[Any]) -> list[Any]:
        ones = [self.pick(n, n, 1) for n in shape]
        return list(self.pick(shape, shape, ones, ones[self.randint(0, len(shape)) :], []))

    def image(self, channels: int, rank: int, least: int = 7) -> Fed:
        sizes = (self.free(self.randint(least, least + 5)) for _ in range(rank))
        return floats(self.free(self.pick(1, 2, 3)), channels, *sizes)

    def indices(self, shape: Sequence[Any], size: Any) -> Fed:
        low, dtype = self.pick(0, -_int(size)), self.pick(np.int64, np.int64, np.int32)
        return ints(*shape, low=low, high=_int(size), dtype=dtype)


def _int(size: int | str) -> int:
    return int(str(size).removeprefix("s"))


def _row(op: str, *inputs: Any, **attributes: Any) -> Row:
    while inputs[-1] is None:
        inputs = inputs[:-1]
    given = {name: value for name, value in attributes.items() if value is not None}
    return Row(op, *inputs, sizes=SIZES, **given)


def sweep(count: int, ops: str) -> Callable[[Draw], Draw]:
    def register(draw: Draw) -> Draw:
        SWEEPS.update(dict.fromkeys(ops.split(), (count, draw)))
        return draw

    return register


def rows_of(op: str, start: int = 0, stop: int = sys.maxsize) -> Iterator[Row]:
    """A few are not valid, and get no result from the oracle."""
    for number in range(start, stop):
        row = SWEEPS[op][1](Dice(f"{op} {number}"), op)
        row.id = f"{op}-{number}"
        yield row


@sweep(6, """Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu
    Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tanh
    ThresholdedRelu""")  # fmt: skip
@sweep(4, "IsInf IsNaN Size")
def _unary(d: Dice, op: str) -> Row:
    shape = d.pick(d.shape(0), d.shape(0), [d.free(7), 9])
    if op in ("Log", "Reciprocal", "Sqrt"):
        return _row(op, floats(*shape, low=0.1, high=d.pick(3, 900)))
    dtype = d.dtype(np.int64, np.int32) if op in ("Abs", "Identity", "Neg", "Sign") else np.float32
    scale = 3 if op in ("Exp", "Sin", "Cos") else d.pick(4, 4, 200)
    approximate = d.maybe("tanh") if op == "Gelu" else None
    return _row(op, d.data(shape, dtype, scale), approximate=approximate)


@sweep(5, "Acos Asin Asinh Atanh Cosh Sinh Tan")
def _within_one(d: Dice, op: str) -> Row:
    return _row(op, floats(*d.shape(0), low=-0.95, high=0.95))


@sweep(20, "Add Sub Mul Div Max Min Less Equal Mod Pow And")
@sweep(8, "Greater GreaterOrEqual LessOrEqual Or Sum Xor")
def _binary(d: Dice, op: str) -> Row:
    shape = d.shape(0)
    first, second = d.sample([shape, d.broadcast(shape)], 2)
    dtype = bool if op in ("And", "Or", "Xor") else d.dtype(np.int64, np.int64, np.int32)
    if op in ("Pow", "Sum"):
        exponent = d.pick(floats(*second), np.float32(2), np.float32(3), np.float32(-0.5))
        return _row(op, floats(*first, low=0.5), exponent)
    if op == "Mod" or (op == "Div" and dtype != np.float32):
        dtype, low = d.pick(np.int64, np.int64, np.int32), d.pick(2, 2, -7)
        divisor = ints(*second, low=low, high=low + 5, dtype=dtype)
        return _row(op, d.data(first, dtype), divisor, fmod=d.maybe(1) if op == "Mod" else None)
    other = floats(*second, low=0.5) if op == "Div" else d.data(second, dtype)
    return _row(op, d.data(first, dtype), other)


@sweep(4, "Not NonZero")
def _logical(d: Dice, op: str) -> Row:
    return _row(op, bools(*d.shape(int(op == "NonZero"), 4)))


@sweep(24, "Where")
def _where(d: Dice, op: str) -> Row:
    shape, dtype = d.shape(0), d.dtype(np.int64, np.int32)
    a, b, c = d.sample([shape, d.broadcast(shape), d.broadcast(shape)], 3)
    return _row(op, bools(*a), d.data(b, dtype), d.data(c, dtype))


@sweep(40, "Cast")
def _cast(d: Dice, op: str) -> Row:
    common = (np.float32, np.int64, bool, np.int32)
    source, to = d.sample(d.pick(common, (*common, np.float16, np.float64, np.uint8, np.int8)), 2)
    if np.uint8 in (source, to):
        return _row(op, ints(*d.shape(0), high=100, dtype=source), to=dtypes.to_onnx(to))
    return _row(op, d.data(d.pick(d.shape(0), [d.free(5), 7]), source), to=dtypes.to_onnx(to))


@sweep(10, "Clip")
def _clip(d: Dice, op: str) -> Row:
    bounds = (d.pick(None, np.float32(n), floats(low=n, high=n + 0.5)) for n in (-1, 1))
    return _row(op, d.data(d.shape()), *bounds)


@sweep(12, "PRelu")
def _prelu(d: Dice, op: str) -> Row:
    shape = [d.free(2), 3, *d.shape(0, 3)]
    per_channel = [3] + [1] * (len(shape) - 2)
    return _row(op, floats(*shape), floats(*d.pick(per_channel, d.broadcast(shape))))


def _window(d: Dice, op: str, rank: int) -> dict[str, Any]:
    kernel = d.each(rank, 1, 2, 3, 3, 4, 5) if rank < 3 else d.each(rank, 1, 2, 3)
    pads = [d.randrange(k) for k in kernel * 2]
    centred = [k // 2 for k in kernel] * 2
    auto_pad = d.maybe(d.pick("SAME_UPPER", "SAME_LOWER", "VALID"), 0.25)
    return {
        "kernel_shape": kernel,
        "strides": d.maybe(d.each(rank, 1, 2, 2, 3, 4), 0.7),
        "dilations": d.maybe(d.each(rank, 1, 2, 2, 3), 0.3),
        "auto_pad": auto_pad,
        "pads": None if auto_pad else d.pick(None, pads, pads[:rank] * 2, centred),
    }


@sweep(70, "Conv ConvTranspose")
def _convolution(d: Dice, op: str) -> Row:
    rank, group = d.pick(1, 1, 2, 2, 2, 2, 3), d.pick(1, 1, 1, 2, 3)
    inputs, outputs = d.pick(1, 2, 3, 8), d.pick(1, 2, 3, 8)
    attributes = _window(d, op, rank)
    kernel, bias = attributes["kernel_shape"], d.maybe(floats(group * outputs), 0.6)
    attributes |= {"group": group, "kernel_shape": d.maybe(kernel, 0.6)}
    if op == "Conv":
        w = floats(group * outputs, inputs, *kernel)
        return _row(op, d.image(group * inputs, rank, 13 if rank < 3 else 7), w, bias, **attributes)
    x, strides = d.image(group * inputs, rank, 4), attributes["strides"] or [1] * rank
    if not attributes["auto_pad"] and not attributes["pads"] and d.maybe(True, 0.5):
        axes = zip(x.shape[2:], strides, kernel, attributes["dilations"] or [1] * rank)
        full = [(_int(n) - 1) * s + (k - 1) * gap + 1 for n, s, k, gap in axes]
        attributes["output_shape"] = [n - d.randrange(3) for n in full]
    elif not attributes["auto_pad"]:
        attributes["output_padding"] = d.maybe([d.randrange(s) for s in strides])
    return _row(op, x, floats(group * inputs, outputs, *kernel), bias, **attributes)


@sweep(70, "AveragePool MaxPool")
@sweep(12, "LpPool")
def _pool(d: Dice, op: str) -> Row:
    rank = d.pick(1, 2, 2, 2, 3)
    attributes = _window(d, op, rank)
    attributes["ceil_mode"] = None if attributes["auto_pad"] else d.maybe(1)
    if op == "AveragePool":
        attributes["count_include_pad"] = d.maybe(1, 0.5)
    if op == "MaxPool":
        attributes["outputs"] = d.maybe(2, 0.2)
    return _row(op, d.image(d.pick(2, 5), rank, 13 if rank < 3 else 7), **attributes)


@sweep(6, "GlobalAveragePool GlobalMaxPool")
def _global_pool(d: Dice, op: str) -> Row:
    return _row(op, d.image(3, d.pick(1, 2, 2, 3, 4), 2))


@sweep(60, "Resize")
def _resize(d: Dice, op: str) -> Row:
    rank, mode = d.pick(-1, 0, 1, 2, 2, 2, 2, 3), d.pick("nearest", "linear", "linear", "cubic")
    x = d.image(2, rank, 3) if rank >= 0 else floats(d.free(5))
    fixed = 0 if rank < 1 else d.pick(2, 2, 2, 2, 1)
    factors = [1] * fixed + d.each(len(x.shape) - fixed, 4, 4, 8, 6, 3, 1)
    scales = np.array([1 if axis < fixed else n / 2 for axis, n in enumerate(factors)], np.float32)
    sizes = [max(int(_int(n) * scale), 1) + (scale != 1) for n, scale in zip(x.shape, scales)]
    return _row(
        op, x, None, *d.pick([scales], [None, np.array(sizes, np.int64)]), mode=mode,
        coordinate_transformation_mode=d.pick(*TRANSFORMATIONS),
        nearest_mode=d.pick(*ROUNDINGS) if mode == "nearest" else None,
    )  # fmt: skip


@sweep(10, "GridSample")
def _grid_sample(d: Dice, op: str) -> Row:
    rank = d.pick(1, 2, 2, 2, 3)
    x = d.image(2, rank, 3)
    return _row(
        op, x, floats(x.shape[0], *[3] * rank, rank, low=-1.3, high=1.3),
        mode=d.pick("linear", "nearest", "cubic"), align_corners=d.maybe(1),
        padding_mode=d.pick("zeros", "border", "reflection"),
    )  # fmt: skip


@sweep(50, "Pad")
def _pad(d: Dice, op: str) -> Row:
    shape = [d.free(d.randint(4, 6)) for _ in range(d.pick(1, 2, 3, 4, 4, 4, 5, 6))]
    mode = d.pick("constant", "constant", "constant", "reflect", "edge", "wrap")
    first, low = d.pick(0, min(2, len(shape) - 1)), d.pick(0, 0, -1)
    pads = [d.randint(low, 2) if axis >= first else 0 for _ in "ab" for axis in range(len(shape))]
    dtype = d.dtype(np.int64)
    value = d.pick(None, dtype(0), dtype(3), d.data([], dtype)) if mode == "constant" else None
    return _row(op, d.data(shape, dtype), pads, value, mode=mode, opset=19)


@sweep(24, "ReduceSum ReduceMax")
@sweep(12, "ReduceMean ReduceMin ReduceProd")
@sweep(6, "ReduceL1 ReduceL2 ReduceLogSumExp ReduceSumSquare")
def _reduction(d: Dice, op: str) -> Row:
    shape = d.shape(1, 3 if op == "ReduceProd" else 6)
    axes = d.sample(range(len(shape)), d.randint(1, min(len(shape), 3)))
    axes = d.pick(sorted(axes), sorted(axes), [axis - len(shape) for axis in axes], [-1], None)
    dtype = d.dtype(np.int64, np.int32) if op in ("ReduceSum", "ReduceMax") else np.float32
    return _row(op, d.data(shape, dtype, 2), axes, keepdims=d.pick(0, 1))


@sweep(14, "ArgMax Softmax LogSoftmax CumSum")
@sweep(8, "ArgMin Flatten LpNormalization TopK")
def _along_an_axis(d: Dice, op: str) -> Row:
    shape = d.shape()
    x, axis = d.data(shape, scale=d.pick(3, 3, 300)), d.axis(len(shape))
    if op == "CumSum":
        x = d.data(shape, d.dtype(np.int64, np.int32))
        return _row(op, x, axis, exclusive=d.maybe(1), reverse=d.maybe(1))
    if op == "TopK":
        return _row(op, x, [min(2, _int(shape[axis]))], axis=axis, outputs=2, largest=d.maybe(0))
    if op.startswith("Arg"):  # with ties
        x = Fed(x.shape, x.dtype, lambda rng, sizes: rng.integers(-2, 2, sizes))
        return _row(op, x, axis=axis, keepdims=d.pick(0, 1))
    return _row(op, x, axis=axis)


@sweep(16, "LayerNormalization RMSNormalization")
def _layer_norm(d: Dice, op: str) -> Row:
    shape, mean = [*d.shape(1, 3), d.pick(6, 16)], d.pick(0, 0, 300)
    axis = d.pick(-1, -1, len(shape) - 1, d.axis(len(shape)))
    weights = floats(*shape[axis:])
    bias = d.maybe(weights, 0.7) if op == "LayerNormalization" else None
    x = floats(*shape, low=mean - 2, high=mean + 2)
    return _row(op, x, weights, bias, axis=axis, epsilon=d.maybe(0.1))


@sweep(14, "BatchNormalization GroupNormalization InstanceNormalization")
def _channel_norm(d: Dice, op: str) -> Row:
    x, vector, epsilon = d.image(6, d.pick(0, 1, 2, 2, 3), 2), floats(6), d.maybe(0.1)
    if op != "BatchNormalization":
        groups = d.pick(1, 2, 3) if op == "GroupNormalization" else None
        return _row(op, x, vector, vector, epsilon=epsilon, num_groups=groups)
    mode = d.maybe({"training_mode": 1, "outputs": 3}, 0.25) or {}
    return _row(op, x, *[vector] * 3, floats(6, low=0.5), epsilon=epsilon, **mode)


@sweep(16, "Gemm")
def _gemm(d: Dice, op: str) -> Row:
    n, k, m, flips = d.free(3), d.pick(4, 5), d.pick(4, 6), (d.maybe(1), d.maybe(1))
    a, b = ([p, q][:: -1 if flip else 1] for (p, q), flip in zip([(n, k), (k, m)], flips))
    bias = d.maybe(floats(*d.pick([m], [m], [n, m], [n, 1], [1, m], [])), 0.8)
    return _row(
        op, floats(*a), floats(*b), bias, transA=flips[0], transB=flips[1],
        alpha=d.maybe(0.5, 0.25), beta=d.maybe(2.0, 0.25),
    )  # fmt: skip


@sweep(40, "MatMul")
def _matmul(d: Dice, op: str) -> Row:
    batch, (n, k, m) = d.shape(0, 3), (d.free(d.pick(1, 3, 4, 5, 8), 0.5) for _ in "nkm")
    first, second = d.sample([batch, d.broadcast(batch)], 2)
    a, b = d.maybe([k], 0.12) or [*first, n, k], d.maybe([k], 0.12) or [*second, k, m]
    dtype = d.maybe(np.int32, 0.1) or np.float32
    return _row(op, d.data(a, dtype), d.data(b, dtype))


@sweep(40, "Gather")
def _gather(d: Dice, op: str) -> Row:
    shape = d.shape()
    axis = d.axis(len(shape))
    return _row(op, d.data(shape, d.dtype()), d.indices(d.shape(0, 2), shape[axis]), axis=axis)


@sweep(30, "GatherElements ScatterElements")
def _elements(d: Dice, op: str) -> Row:
    shape, dtype = d.shape(1, 4), d.dtype(np.int64)
    axis = d.axis(len(shape))
    places = list(d.pick(shape, shape, shape, [d.pick(n, 1) for n in shape]))
    reduction = d.pick("none", "add", "add", "add", "max") if op == "ScatterElements" else None
    places[axis] = 1 if reduction == "none" else d.free(d.pick(1, 2, 7))
    operands = d.data(shape, dtype), d.indices(places, shape[axis])
    updates = d.data(places, dtype) if reduction else None
    return _row(op, *operands, updates, axis=axis, reduction=reduction)


@sweep(12, "GatherND")
@sweep(36, "ScatterND")
def _tuples(d: Dice, op: str) -> Row:
    depth, rest, dtype = d.pick(1, 1, 2), d.shape(0, 2), d.dtype()
    reduction = d.pick("none", "none", "add", "add", "max", "min") if op == "ScatterND" else None
    count = [1] if reduction == "none" else d.shape(1, 2)
    indices = ints(*count, depth, low=d.pick(0, 0, -3))
    updates = d.data([*count, *rest], dtype) if reduction else None
    return _row(op, d.data([3] * depth + rest, dtype), indices, updates, reduction=reduction)


@sweep(36, "Slice")
def _slice(d: Dice, op: str) -> Row:
    shape, end = [d.free(d.randint(4, 7)) for _ in range(d.randint(1, 5))], 2**63 - 1
    axes = d.sample(range(len(shape)), d.pick(1, 1, min(2, len(shape))))
    cuts = (
        (1, 3, 1), (0, -1, 1), (-3, end, 1), (1, 99, 1), (1, end, 2), (0, 9, 3), (-1, -end, -1),
        (3, 0, -2),
    )  # fmt: skip
    starts, ends, steps = map(list, zip(*(d.choice(cuts) for _ in axes)))
    axes = d.pick(axes, axes, [axis - len(shape) for axis in axes])
    return _row(op, d.data(shape, d.dtype()), starts, ends, axes, steps)


@sweep(12, "Concat Expand Reshape Squeeze Transpose Unsqueeze")
@sweep(6, "Shape Split Tile")
def _movement(d: Dice, op: str) -> Row:
    least = 0 if op in ("Expand", "Reshape", "Squeeze", "Unsqueeze") else 1
    shape, dtype = d.shape(least, 6), d.dtype()
    x, rank = d.data(shape, dtype), len(shape)
    if op == "Concat":
        return _row(op, *[x] * d.pick(2, 3), axis=d.axis(rank))
    if op == "Expand":
        return _row(op, d.data(d.broadcast(shape), dtype), [2, *map(_int, shape)])
    if op == "Reshape":
        return _row(op, x, d.pick([-1], [1, -1, 1], [0, -1] if rank else [1]))
    if op == "Squeeze":
        axis = d.randint(0, rank)
        x = d.data([*shape[:axis], 1, *shape[axis:]], dtype)
        return _row(op, x, [d.pick(axis, axis - rank - 1)])
    if op == "Split":
        x = d.data([*shape[1:], 6], dtype)
        return _row(op, x, d.pick([2, 4], [3, 3]), axis=d.pick(-1, rank - 1), outputs=2)
    if op == "Transpose":
        return _row(op, x, perm=d.sample(range(rank), rank))
    return _row(op, x, {"Unsqueeze": [d.axis(rank + 1)], "Tile": d.each(rank, 1, 2)}.get(op))


@sweep(6, "DepthToSpace SpaceToDepth")
def _blocks(d: Dice, op: str) -> Row:
    if op == "SpaceToDepth":
        return _row(op, floats(d.free(2), 3, d.free(4), d.free(6)), blocksize=2)
    return _row(op, d.image(8, 2, 2), blocksize=2, mode=d.pick("DCR", "CRD"))


@sweep(6, "ConstantOfShape Range")
def _generator(d: Dice, op: str) -> Row:
    dtype = d.pick(np.int64, np.int64, np.float32)
    if op == "Range":
        return _row(op, dtype(d.pick(0, 2)), ints(low=5, high=9, dtype=dtype), dtype(d.pick(1, 2)))
    return _row(op, ints(3, low=1), value=numpy_helper.from_array(np.full(1, 2, dtype)))


@sweep(16, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(d: Dice, op: str) -> Row:
    n, rest = d.free(6), d.shape(0, 2)
    return _row(
        op, d.data([n, 4, *rest], scale=d.pick(3, 3, 300)),
        ints(n, *rest, high=4, dtype=d.pick(np.int64, np.int32)), d.maybe(floats(4, low=0.5)),
        reduction=d.pick("none", "sum", "mean"), ignore_index=d.maybe(1),
        outputs=d.maybe(2) if op.startswith("Softmax") else None,
    )  # fmt: skip


@sweep(24, "LSTM GRU RNN")
def _recurrent(d: Dice, op: str) -> Row:
    direction = d.pick("forward", "forward", "reverse", "bidirectional")
    count, width = 1 + (direction == "bidirectional"), 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    batch, states = d.free(d.pick(1, 2)), 2 if op == "LSTM" else 1
    weights = (floats(count, width, n, low=-1, high=1) for n in (2, 3))
    lengths = d.maybe(ints(batch, low=2, high=6, dtype=np.int32), 0.2)
    peepholes = d.maybe(floats(count, 9), 0.2) if op == "LSTM" else None
    is_batch_first = d.maybe(1, 0.15)
    x, state = ([n, batch][:: -1 if is_batch_first else 1] for n in (d.free(5), count))
    return _row(
        op, floats(*x, 2), *weights, d.maybe(floats(count, 2 * width), 0.8), lengths,
        *[d.maybe(floats(*state, 3), 0.6)] * states, peepholes, direction=direction,
        outputs=d.pick(1, 1 + states), layout=is_batch_first,
        linear_before_reset=d.maybe(1) if op == "GRU" else None, hidden_size=d.maybe(3, 0.85),
    )  # fmt: skip


@sweep(50, "Attention")
def _attention(d: Dice, op: str) -> Row:
    n, heads, queries = d.free(2), d.pick(4, 4, 2), d.free(3)
    keys, extra = d.pick(queries, d.free(5)), d.pick(None, None, "mask", "mask", "past", "lengths")
    inputs: list[Any] = [floats(n, 4, queries, 4), *[floats(n, heads, keys, 4)] * 2]
    attributes = {"is_causal": d.maybe(1), "scale": d.maybe(0.3), "softcap": d.maybe(1.5, 0.15)}
    if d.maybe(True, 0.25):
        inputs = [floats(n, queries, 16), *[floats(n, keys, 4 * heads)] * 2]
        attributes |= {"q_num_heads": 4, "kv_num_heads": heads}
    if extra == "mask":  # a sparse one leaves some queries without a key
        shape = (*d.pick([], [n, 1], [n, 4]), d.pick(queries, queries, 1), keys)
        sparse = Fed(shape, np.dtype(bool), lambda rng, sizes: rng.random(sizes) < 0.2)
        inputs.append(d.pick(floats(*shape), sparse))
    elif extra == "past":
        inputs += [None, *[floats(n, heads, d.free(6), 4)] * 2]
        attributes["outputs"] = 3
    elif extra == "lengths":
        inputs += [None, None, None, ints(n, low=1, high=4)]
    sides = {f"{side}_window_size": d.maybe(1, 0.1) for side in ("left", "right")}
    return _row(op, *inputs, **attributes, **sides, opset=25)


@sweep(30, "ConvInteger QLinearConv")
def _integer_convolution(d: Dice, op: str) -> Row:
    first, second, last = (d.pick(np.uint8, np.uint8, np.int8) for _ in range(3))
    x, w = ints(d.free(2), 2, 13, 13, high=100, dtype=first), ints(3, 2, 3, 3, high=9, dtype=second)
    zeros = ints(high=9, dtype=first), ints(*d.pick([], [3]), high=9, dtype=second)
    attributes = _window(d, op, 2) | {"kernel_shape": None, "pads": None}
    if op == "ConvInteger":
        return _row(op, x, w, *zeros, **attributes)
    one, scales = np.float32(1), np.ones(zeros[1].shape, np.float32)
    return _row(op, x, one, zeros[0], w, scales, zeros[1], np.float32(33), last(60), **attributes)


@sweep(8, "QLinearMatMul")
def _quantized_product(d: Dice, op: str) -> Row:
    first, second, last = (d.pick(np.uint8, np.int8) for _ in range(3))
    a, b, one = ints(d.free(3), 4, dtype=first), ints(4, 5, dtype=second), np.float32(1)
    return _row(op, a, one, first(1), b, one, second(0), one, last(20))


@sweep(8, "LRN")
def _response_norm(d: Dice, op: str) -> Row:
    return _row(op, d.image(6, d.pick(1, 2, 2, 3), 2), size=d.pick(3, 4, 5), alpha=0.5)


@sweep(10, "MatMulInteger")
def _integer_product(d: Dice, op: str) -> Row:
    dtype = d.pick(np.int8, np.uint8)
    a = ints(*d.shape(0, 1), 3, 8, high=128, dtype=np.uint8)
    zeros = (ints(*d.pick([], [], [n]), high=99, dtype=t) for n, t in ((3, np.uint8), (5, dtype)))
    return _row(op, a, ints(8, 5, high=100, dtype=dtype), *d.pick(list(zeros), []))


@sweep(8, "QuantizeLinear DequantizeLinear")
def _quantization(d: Dice, op: str) -> Row:
    dtype, channels, shape = d.pick(np.int8, np.uint8), d.pick([], [], [3]), [d.free(4), 3]
    x = floats(*shape) if op == "QuantizeLinear" else ints(*shape, high=127, dtype=dtype)
    scale = floats(*channels, low=0.01, high=0.05, differentiable=False)
    return _row(op, x, scale, ints(*channels, high=99, dtype=dtype), opset=21)


@sweep(14, "Einsum")
def _contraction(d: Dice, op: str) -> Row:
    """Of two operands, as in attention and linear layers."""
    letters = d.sample("abcdefg", 6)
    batch, left, right, summed = letters[: d.randint(0, 2)], letters[2], letters[3], letters[4]
    terms = [batch + d.sample([own, summed], 2) for own in (left, right)]
    sizes = {letter: d.free(d.pick(2, 3, 4)) for letter in letters}
    result = d.pick([*batch, left, right], d.sample([*batch, left, right], len(batch) + 2))
    equation = "{},{}->{}".format(*map("".join, (*terms, result)))
    return _row(op, *(floats(*map(sizes.get, term)) for term in terms), equation=equation)


@sweep(8, "Trilu")
def _triangle(d: Dice, op: str) -> Row:
    return _row(op, d.data(d.shape(2, 4), d.dtype()), d.pick(None, 0, 1, -1), upper=d.maybe(0))


@sweep(12, "DFT")
def _fourier(d: Dice, op: str) -> Row:
    shape, parts = [d.free(2), *d.each(d.pick(1, 2), 4, 5, 8)], d.pick(1, 2)
    flag = d.maybe({"onesided" if parts == 1 else "inverse": 1}) or {}
    return _row(op, floats(*shape, parts), None, d.randrange(1, len(shape)), opset=20, **flag)


@sweep(6, "DynamicQuantizeLinear")
def _dynamic_quantization(d: Dice, op: str) -> Row:
    return _row(op, floats(*d.shape(1, 4), differentiable=False), outputs=3)


@sweep(8, "Unique")
def _unique(d: Dice, op: str) -> Row:
    x = ints(d.free(9), high=5, dtype=d.pick(np.int64, np.float32))
    return _row(op, x, outputs=d.pick(1, 4), sorted=d.maybe(0))
