"""Samples beyond the table and the sweeps: rare forms, control flow, and what engines fuse."""

import itertools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from legato.engines.process import PASSABLE
from legato.ir import dtypes
from legato.probing import near_misses
from legato.probing.sweeps import ROUNDINGS, TRANSFORMATIONS
from legato.table.row import Fed, Row, Within, bools, floats, given, ints
from legato.table.suppression import BOXES, SCORES

X, SQUARE = floats("n", "m", 6), floats(6, 6)
_RANDOM = np.random.default_rng(0)
WEIGHT, VECTOR = (_RANDOM.standard_normal(shape, np.float32) for shape in ((6, 6), (6,)))

_IMAGE, _FILTERS = ints("n", 2, 9, 9, dtype="uint8"), ints(3, 2, 3, 3, dtype="uint8")
_UNIT = np.float32(1), np.uint8(0)  # a scale and a zero point
_BYTE_CONVOLUTIONS = {
    "ConvInteger": (_IMAGE, _FILTERS),
    "QLinearConv": (_IMAGE, *_UNIT, _FILTERS, *_UNIT, *_UNIT),
}
_FAINT = floats("n", 6, 6, low=-0.005, high=0.005)
_NORMS = (  # with how many weights and groups they take
    ("GroupNormalization", 2, 2), ("InstanceNormalization", 2, None),
    ("LayerNormalization", 2, None), ("RMSNormalization", 1, None),
)  # fmt: skip


def _grid(dtype: DTypeLike, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points."""
    scales = np.random.default_rng(0).uniform(0.01, 0.05, shape).astype(np.float32)
    return scales, _codes(dtype, *shape)


def _weight(*shape: int) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def _signs(*shape: int | str) -> Fed:
    """Floats that stay exact if an engine rounds them to bytes."""
    return Fed(shape, dtypes.FLOAT32, lambda rng, sizes: rng.integers(-1, 2, sizes))


def _codes(dtype: DTypeLike, *shape: int) -> np.ndarray:
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(1).integers(limits.min, limits.max + 1, shape).astype(dtype)


# Rows whose values are the point, so that a failure is put down to no shape.
CORNERS = [
    # Their input is so faint that the epsilon matters.
    *(Row(op, _FAINT, *[VECTOR] * weights, epsilon=epsilon, num_groups=groups,
          tag=f"faint-{epsilon}") for op, weights, groups in _NORMS for epsilon in (None, 1e-6)),
    *(Row("BatchNormalization", _FAINT, VECTOR, VECTOR, 0 * VECTOR, 1e-5 * abs(VECTOR),
          epsilon=epsilon, tag=f"faint-{epsilon}") for epsilon in (None, 1e-6)),
    *(Row(op, floats(1, 2, 16, 16, low=998, high=1002), VECTOR[:2], VECTOR[:2], num_groups=groups,
          tag="large-mean") for op, _, groups in _NORMS[:2]),
    # Where the two forms of Gelu differ most.
    Row("Gelu", floats("n", 9, low=-3, high=-2.4), tag="tail"),
    Row("Equal", *[given([np.nan, np.inf, 1, 0])] * 2, tag="nan"),
    Row("Round", given(np.arange(-12, 12) / 2), tag="ties"),
    *(Row("QuantizeLinear", given(np.arange(-12, 12)), np.float32(2), dtype(3), opset=21,
          tag=f"ties-{dtype.__name__}") for dtype in (np.uint16, np.int16)),
    Row("DynamicQuantizeLinear", given([0, 0.5, 1.5, 2.5, 255]), outputs=3, tag="ties"),
    *(Row("TopK", ints(40, 40, dtype=dtype), [9], axis=axis, largest=largest, outputs=2,
          tag=f"ties-{dtype}-{axis}-{largest}")
      for dtype in ("float32", "int32", "int64") for axis in (0, 1) for largest in (0, 1)),
    # A grid that falls between pixels.
    *(Row("GridSample", floats(1, 1, 3, 3), given(np.reshape([-0.5, 0.5, 0.5, -0.5], (1, 1, 2, 2))),
          mode="nearest", align_corners=1, padding_mode=way, tag=f"ties-{way}")
      for way in ("zeros", "border")),
    # The overlap is exactly the threshold, which keeps both boxes.
    Row("NonMaxSuppression", given([[[0, 0, 1, 2], [0, 1, 1, 2]]]), given([[[0.9, 0.8]]]), [3],
        *np.array([[0.5], [0]], np.float32), opset=11, tag="at-the-threshold"),
    # Negative numbers, and shifts by the whole width or more.
    *(Row("BitShift", given(np.array([-7, 5, 100] * 3).astype(dtype), dtype),
          given(np.array([1, 3, 7, 8, 16, 32, 64, 65, -1]).astype(dtype), dtype), direction=way,
          tag=f"far-{way}-{dtype}")
      for way in ("LEFT", "RIGHT") for dtype in sorted(map(str, PASSABLE & dtypes.INTEGERS))),
    *(Row(op, floats(3, 2), ints(3, high=2), given([weight, weight]), tag=f"weights-of-{weight}")
      for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") for weight in (0.1, -1)),
    Row("Clip", floats("n", 9), np.float32(1), np.float32(-1), tag="crossed-bounds"),
]  # fmt: skip
# By dtype, a result that 32 bits get wrong.
BEYOND_32_BITS = {
    dtypes.INT64: Row("Mul", *[given([2**20 + 1, 3], np.int64)] * 2),
    dtypes.FLOAT64: Row("Sub", given([2**30 + 1, 3], np.float64), given([2**30, 1], np.float64)),
}

SINGLES = [
    *near_misses.SINGLES,
    # A matrix with a scale for each row, or for each block of a column. The last may be short.
    *(Row("DequantizeLinear", ints(depth, 6, high=127, dtype=dtype),
          *_grid(dtype, *((2, 6) if block else (depth,))), axis=0, block_size=block, opset=21,
          tag=f"matrix-{dtype}-{depth}-{block}")
      for dtype in ("int8", "uint8") for depth, block in ((32, None), (32, 16), (24, 16))),
    # Their results are all but constant.
    *(Row(op, floats("n", *[3] * (rank - 1)), **attributes, dtype=dtype, opset=18,
          tag=f"rank-{rank}-{dtype}")
      for op, attributes in (("RandomNormalLike", {"mean": -2.5, "scale": 1e-9}),
                             ("RandomUniformLike", {"low": 2.0, "high": 2.000001}))
      for rank in (1, 2, 3, 4) for dtype in (None, 1)),
    # Named for its op, as exporters do.
    *(Within("RandomNormalLike", f"""["RandomNormalLike"] y0 = RandomNormalLike
             <mean = -2.5, scale = 1e-9{dtype}> (x0)""", floats("n", *[3] * (rank - 1)), opset=18,
             tag=f"named-{rank}-{len(dtype)}")
      for rank in (1, 2, 3, 4) for dtype in ("", ", dtype = 1")),
    *(Row("MatMul", floats(n), floats(n), tag=f"vectors-{n}") for n in ("k", 7)),
    *(Row("MatMul", floats(*batch, 4, 5), floats(5), tag=f"by-a-vector-{len(batch)}")
      for batch in ((), ("n",), ("n", 3), ("n", 1, 3))),
    *(Row(op, *operands, auto_pad=way, dilations=[step, step], tag=f"{way}-dilation-{step}")
      for op, operands in _BYTE_CONVOLUTIONS.items()
      for way in ("NOTSET", "SAME_UPPER", "SAME_LOWER") for step in (1, 2, 3)),
    # The formula for their padding gives less than 0.
    *(Row(op, floats("n", 2, *[12] * rank), *filters, kernel_shape=[1] * rank,
          strides=[step] * rank, auto_pad=way, tag=f"sparse-{rank}-{step}-{way}")
      for rank in (1, 2, 3) for step in (4, 6) for way in ("SAME_UPPER", "SAME_LOWER")
      for op, *filters in (("Conv", floats(3, 2, *[1] * rank)), ("AveragePool",), ("LpPool",),
                           ("MaxPool",))),
    *(Row(op, *operands, auto_pad=way, strides=[9, 9], tag=f"sparse-{way}")
      for op, operands in _BYTE_CONVOLUTIONS.items() for way in ("SAME_UPPER", "SAME_LOWER")),
    # Their results fill the range of the last dtype, and none is a tie.
    *(Row("QLinearConv", ints("n", 2, 9, 9, high=100, dtype=x), np.float32(1), x(0),
          ints(3, 2, 3, 3, low=0, high=9, dtype=w), np.float32(1), w(0), np.float32(21), y(0),
          dilations=[1, step], tag=f"{x.__name__}-{w.__name__}-{y.__name__}-{step}")
      for x, w, y in itertools.product((np.uint8, np.int8), repeat=3) for step in (1, 2)),
    # What exporters write for the commonest layers.
    *(Row("LeakyRelu", floats("n", *[3] * rank), alpha=alpha, tag=f"slope-{alpha}")
      for rank, alpha in ((1, 0.3), (2, 0.1), (3, 0.2))),
    *(Within(op, f"y0 = {op} <axes = [-1]> (x0)", floats("n", *[3] * rank), opset=11,
             tag=f"last-axis-{rank}") for op in ("ReduceL2", "ReduceMean") for rank in (1, 2, 3)),
    *(Row("Split", floats("n", 6, *[3] * rank), lengths, axis=1, outputs=len(lengths),
          tag=f"channels-{rank}-{len(lengths)}")
      for rank in (1, 2) for lengths in ([3, 3], [1, 2, 3])),
    # A batch that is padded to a symbolic length.
    *(Row(op, floats("m", 3, 2), *(_weight(1, 2 * gates, 2),) * 2, None,
          given([2, 1, 2], np.int32), hidden_size=2, sizes=[{"m": 4}], tag="packed")
      for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))),
    # As they stand in for a MatMul of integers.
    *(Row("Gemm", ints("m", 5, dtype=dtype), ints(5, 4, dtype=dtype), tag=dtype)
      for dtype in ("int32", "int64")),
    *(Row("Einsum", *(ints(*batch, *shape, dtype=dtype) for shape in (("m", 5), (5, 4))),
          equation="...ij,...jk->...ik", tag=f"{dtype}-{len(batch)}")
      for dtype in ("int32", "int64") for batch in ((), ("n",), (2, "n"))),
    *(Row("MultiHeadAttention", floats("n", "m", 2, 3, width), domain="com.microsoft", num_heads=2,
          tag=f"packed-{width}") for width in (4, 8)),
    Row("MultiHeadAttention", floats("n", "m", 8), floats("n", "k", 2, 2, 4),
        domain="com.microsoft", num_heads=2, tag="packed-keys"),
    *(Row(op, bools(4, 2), ints(*shape), bools(3, 2), reduction=reduction, tag=f"bool-{reduction}")
      for op, shape in (("ScatterND", (3, 1)), ("ScatterElements", (3, 2)))
      for reduction in ("max", "min", "mul")),
    *(Row(op, *(floats(4, n, low=0.5, dtype=dtype) for n in widths), tag=f"{side}-column-{dtype}")
      for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Less", "Greater")
      for side, widths in (("left", (1, 5)), ("right", (5, 1)))
      for dtype in ("float16", "float64")),
    *(Row(op, floats(*a), floats(*b), tag=f"outer-{len(a)}")
      for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
      for a, b in (((5, 1), (1, 6)), ((2, 1, 5), (2, 5, 1)), ((6,), (5, 1)))),
    *(Row("Cast", ints("n", 4, high=9, dtype=source), to=dtypes.to_onnx(to), tag=f"{source}-{to}")
      for source, to in itertools.permutations(sorted(PASSABLE, key=str), 2)),
    *(Row("Pow", floats("n", 4, low=0.5), ints(4, dtype=dtype), tag=f"by-{dtype}")
      for dtype in ("int32", "int64", "uint8", "uint32", "uint64", "float64")),
    # A row or a number in each place, in each common dtype.
    *(Row("Where", bools(*a), ints(*b, high=99, dtype=dtype), ints(*c, high=99, dtype=dtype),
          tag=f"{dtype}-{len(a)}-{len(b)}-{len(c)}") for dtype in ("float32", "int32")
      for a, b, c in itertools.product(((4, 5), (5,), ()), repeat=3)),
    *(Row(op, ints("n", 5, high=99, dtype="uint32"), ints(*shape, high=7, dtype="uint32"),
          direction=way, tag=f"{way}-{len(shape)}") for shape in ((), (5,), ("n", 5), (3, 1, 5))
      for op, way in (("BitShift", "LEFT"), ("BitShift", "RIGHT"), ("BitwiseAnd", None),
                      ("BitwiseXor", None))),
    *(Row("Mod", floats(*a, low=2, high=9), floats(*b, low=0.5), fmod=1, tag=f"{a}-by-{b}")
      for a, b in itertools.permutations(((3, 4), (2, 3, 4), (2, 1, 4), (3, 1)), 2)),
    *(Row("Mod", floats(*shape, low=-9, high=9), floats(*shape, low=0.5), opset=28,
          tag=f"floored-{len(shape)}") for shape in ((5,), ("n", 5), (2, 3, 5))),
    *(Row("Einsum", floats(*shape), floats(*shape), equation=f"{axes},{axes}->", tag=f"dot-{axes}")
      for axes, shape in (("i", (5,)), ("ij", (2, 3)), ("ij", ("n", 4)))),
    # A fed scale, and no zero point.
    *(Row("DequantizeLinear", ints("n", 5, high=99, dtype=dtype), given(0.5), opset=19,
          tag=f"bare-{dtype}") for dtype in ("int8", "uint8")),
    Row("QuantizeLinear", floats("n", 5, low=0), given(0.0625), opset=19, tag="bare"),
    *(Row("Pad", floats(*[2] * rank), [*[0] * (rank - 1), amount] * 2, mode="wrap",
          tag=f"wraps-twice-{rank}-{amount}") for rank in (1, 3, 4) for amount in (3, 5)),
    *(Row("GridSample", floats(1, 2, 4, 5), floats(1, 6, 6, 2, low=-1.6, high=1.6), mode=mode,
          padding_mode=way, align_corners=aligns, tag=f"outside-{mode}-{way}-{aligns}")
      for mode in ("linear", "nearest", "cubic") for way in ("zeros", "border", "reflection")
      for aligns in (0, 1)),
    Row("Concat", floats("n", 3), axis=0, tag="of-one"),
    *(Row("NonMaxSuppression", BOXES, SCORES, [4], *np.array([[n**-0.5], [0]], "f4"), opset=11,
          center_point_box=n % 2, tag=f"root-{n}") for n in (2, 3, 5, 6, 7, 8)),
    *(Row("Det", given(np.eye(n)[::-1] + 0.25), tag=f"swapped-{n}") for n in (2, 3)),
    *(Row("Unique", ints(4, *rest, high=2, dtype="float32"), outputs=4, axis=axis, opset=11,
          tag=f"slices-{len(rest)}-{axis}") for rest in ((2,), (3, 1)) for axis in (0, 1)),
    # They do nothing.
    *(Row("Clip", given([-3, 0, 5], dtype), tag=f"unbounded-{dtype}")
      for dtype in ("float32", "int8", "int32", "int64")),
    *(Row(f"Reduce{kind}", floats("n", 3), np.zeros(0, np.int64), noop_with_empty_axes=1,
          tag="no-axis") for kind in ("Max", "Mean", "Min", "Prod", "Sum")),
    Row("Equal", *[floats("n", 9, low=-300, high=300)] * 2, tag="large"),
    *(Row("Conv", floats("n", 2 * group, 4, 4), floats("m", 2, 2, 2), group=group, pads=[pad] * 4,
          sizes=[{"n": 2, "m": 4}], tag=f"some-filters-{group}-{pad}")
      for group in (1, 2) for pad in (0, 1)),
    # As in the gradient of a filter, where the batch takes the place of the channels.
    *(Row("Conv", floats(size, "n", 1, 6), floats(size, "n", 1, kernel), pads=[0, 0, 0, pad],
          tag=f"batch-as-channels-{size}-{kernel}-{pad}")
      for size in (1, 2) for kernel, pad in ((5, 1), (3, 0), (3, 2))),
    *(Row("ConvTranspose", floats("n", 4, 3, 3, 4), floats(4, 1, 2, 2, 2), group=group,
          kernel_shape=[2] * 3, strides=[1, 2, 1], dilations=[gap, 1, 1], pads=[1, 0, 0, 0, 1, 1],
          output_padding=[0, extra, 0], tag=f"volume-{group}-{gap}-{extra}")
      for group, gap, extra in ((2, 2, 1), (2, 1, 0), (1, 2, 0), (1, 1, 1))),
    # As in the gradient of a strided Conv, whose windows leave a remainder.
    *(Row("ConvTranspose", floats("n", size, "m", "k"), floats(size, size, kernel, kernel),
          strides=[stride] * 2, output_padding=[extra] * 2, tag=f"rest-{size}-{kernel}-{stride}")
      for size in (2, 3) for kernel, stride, extra in ((2, 3, 2), (3, 2, 1), (2, 2, 1), (1, 2, 1))),
    # Whole multiples, at which a size as the target gives no ties.
    *(Row("Resize", floats(1, 2, 3, 4), None, None, [1, 2, 3 * times, 4 * times], mode=mode,
          tag=f"multiple-{times}-{mode}") for times in (2, 3) for mode in ("nearest", "linear")),
    *(Row("Resize", floats("n", 2, *[4] * rank), None, np.array([1, 1, *[times] * rank], "f4"),
          coordinate_transformation_mode=transformation, nearest_mode=mode,
          tag=f"times-{times}-{rank}-{transformation}-{mode}")
      for rank, times in ((1, 3), (2, 2))
      for transformation in TRANSFORMATIONS
      for mode in ROUNDINGS),
    # The sizes are rounded down, so that their ratio is not the scale. The first scale leaves 1.
    *(Row("Resize", floats("n", 2, *[5] * rank), None, np.array([1, 1, *[scale] * rank], "f4"),
          mode=mode, coordinate_transformation_mode=transformation,
          tag=f"by-{scale}-{rank}-{mode}-{transformation}")
      for scale in (0.3, 0.7, 1.5) for rank, mode in ((1, "linear"), (2, "linear"), (2, "cubic"))
      for transformation in TRANSFORMATIONS),
    # Some positions lie exactly between two elements, where the order of the arithmetic decides.
    *(Row("Resize", floats(1, 1, 2, n), None, None, [1, 1, 2, m], nearest_mode=mode,
          coordinate_transformation_mode=transformation, tag=f"tie-{n}-{m}-{mode}")
      for n, m in ((14, 3), (14, 21), (26, 11), (28, 6), (40, 12), (44, 26), (10, 15), (22, 6))
      for transformation, mode in (("half_pixel", "round_prefer_ceil"), ("asymmetric", "floor"),
                                   ("half_pixel", "round_prefer_floor"))),
]  # fmt: skip

DRAW = Within(
    "RandomUniformLike",
    "u = RandomUniformLike <low = 2.1, high = 2.9> (x0) y0 = Floor(u)",
    floats("n", 6, differentiable=False),
    opset=18,
)

# Their node is judged as if it were alone.
AMID_OTHERS = [
    *near_misses.AMID_OTHERS,
    Within("If", """y0 = If(x1) <then_branch = a () => (TYPE[n, m, 6] p) { p = Tanh(x0) },
        else_branch = b () => (TYPE[n, m, 6] q) { q = Mul(x0, x0) }>""", X, bools(), opset=18),
    Within("Loop", """y0, y1 = Loop(x1, x2, x0) <body = b (int64 i, bool c, TYPE[n, m, 6] h)
        => (bool d, TYPE[n, m, 6] p, TYPE[n, m, 6] q)
        { d = Identity(c) p = Tanh(h) q = Mul(p, x0) }>""",
        X, ints(low=2, high=4), np.True_, outputs=2, opset=18),
    DRAW,
    *(Within("RandomUniformLike", """["RandomUniformLike"] u = RandomUniformLike
             <low = 2.1, high = 2.9> (x0) y0 = Floor(u)""", floats("n", *[3] * (rank - 1)),
             opset=18, tag=f"named-{rank}") for rank in (1, 2, 3, 4)),
    # Every other sample casts an input of the model.
    *(Within("Cast", f"m = Max(x0, x0) y0 = Cast <to = {dtypes.to_onnx(np.dtype(to))}> (m)",
             ints(*shape, high=99, dtype=source), tag=f"computed-{source}-{to}-{len(shape)}")
      for source in ("float32", "int32", "int64") for to in ("int8", "uint8")
      for shape in (("n",), ("n", 4))),
]  # fmt: skip


def _chain(tag: str, nodes: str, *inputs: object, opset: int = 18) -> Within:
    return Within("Identity", nodes, *inputs, tag=tag, opset=opset)


def _pair(x: str, y: str, scale: str = "x1", zero: str = "x2") -> str:
    grid = f"{scale}, {zero}"
    return f" {y}_codes = QuantizeLinear({x}, {grid}) {y} = DequantizeLinear({y}_codes, {grid}) "


_POOLINGS = ("Average", "Lp", "Max")
_STEPS = np.float32(0.031), np.int8(7)
# The nodes that take an image in a layout of the engine's own, and their other operands.
_ON_IMAGES: dict[str, tuple[Any, ...]] = {
    **{f"{kind}Pool": (f"{kind}Pool <kernel_shape = [2, 2]> ({{}})",) for kind in _POOLINGS},
    **{f"Global{kind}Pool": (f"Global{kind}Pool({{}})",) for kind in _POOLINGS},
    "BatchNormalization": ("BatchNormalization({}, x2, x2, x2, x3)", VECTOR, abs(VECTOR) + 1),
    "GridSample": ("GridSample({}, x2)", _weight(1, 3, 3, 2) / 2),
    "InstanceNormalization": ("InstanceNormalization({}, x2, x2)", VECTOR),
    "RoiAlign": ("RoiAlign({}, x2, x3)", np.array([[0, 0, 3, 3]], np.float32), [0]),
}

CHAINS = [
    *near_misses.CHAINS,
    _chain("tied-weight", """a = MatMul(x0, x1) b = Tanh(a) t = Transpose(x1) y0 = MatMul(b, t)""",
           X, WEIGHT),
    *(_chain(f"tied-filters-{stride}", f"""a = Conv <strides = [{stride}, {stride}]> (x0, x1)
             y0 = ConvTranspose <strides = [{stride}, {stride}]> (a, x1)""",
             floats("n", 2, "h", "w"),
             _RANDOM.standard_normal((2, 2, 3, 3), np.float32)) for stride in (1, 2)),
    _chain("tied-groups", "a = Conv <group = 2> (x0, x1) y0 = ConvTranspose <group = 2> (a, x1)",
           floats("n", 4, "h", "w"), np.arange(72, dtype=np.float32).reshape(4, 2, 3, 3) % 7),
    *(_chain(f"one-filter-and-sum-{rank}", "c = Conv(x0, x1) y0 = Add(c, x2)",
             floats("n", 1, *[7] * rank), _RANDOM.standard_normal((1, 1, *[3] * rank), np.float32),
             floats("n", 1, *[5] * rank)) for rank in (1, 2)),
    *(_chain(f"one-filter-from-a-batch-{rank}", f"""a = Transpose <perm = {swap}> (x0)
             b = Transpose <perm = {swap}> (x1) y0 = Conv <kernel_shape = {[3] * rank}> (a, b)""",
             floats("n", 1, *[6] * rank), floats("n", 1, *[3] * rank))
      for rank, swap in ((1, [1, 0, 2]), (2, [1, 0, 2, 3]))),
    _chain("over-a-size", "s = Shape <end = 1> (x0) c = CastLike(s, x0) y0 = Div(x0, c)", X),
    _chain("running-count", """a = Cast <to = 7> (x0) b = ReduceSum(a, x1) c = Add(b, x1)
           d = Mul(c, c) e = CumSum(d, x2) y0 = Cast <to = 1> (e)""", bools("n", 4), [1], 0),
    # As in a rotary embedding of interleaved pairs.
    _chain("every-other-of-a-head", "r = Reshape(x0, x1) y0 = Slice(r, x2, x3, x4, x4)",
           floats("n", 24), [0, 4, 6], [0], [6], [2]),
    _chain("elements-of-a-slice", "s = Slice(x0, x2, x3, x4) y0 = GatherElements(s, x1)",
           floats(3, 4), ints(2, 3), [0], [3], [1]),
    _chain("linear", "a = MatMul(x0, x1) b = Add(a, x2) y0 = Relu(b)", X, WEIGHT, VECTOR),
    _chain("norm-then-linear", "a = LayerNormalization(x0, x2, x2) y0 = MatMul(a, x1)", X, WEIGHT,
           VECTOR),
    _chain("spelled-norm", """m = ReduceMean(x0, x2) d = Sub(x0, m) s = Pow(d, x3)
           v = ReduceMean(s, x2) e = Add(v, x4) r = Sqrt(e) z = Div(d, r) w = Mul(z, x1)
           y0 = Add(w, x1)""", X, VECTOR, [-1], np.float32(2), np.float32(1e-5)),
    # Near misses of what engines fuse, which must not be taken for the real thing.
    *(_chain(f"almost-a-norm-{tag}", f"""m = ReduceMean <keepdims = {keeps}> (x0, x2)
             d = Sub({centred}) s = Pow(d, x3) v = ReduceMean <keepdims = {keeps}> (s, x5)
             e = Add(v, x4) r = Sqrt(e) z = Div(d, r) w = Mul(x1, z) y0 = Add(w, x1)""",
             SQUARE, VECTOR, [axes[0]], np.float32(power), np.float32(0.1), [axes[1]])
      for tag, keeps, centred, power, axes in (
          ("dropping-its-axis", 0, "x0, m", 2, (-1, -1)), ("reversed", 1, "m, x0", 2, (-1, -1)),
          ("of-fourth-powers", 1, "x0, m", 4, (-1, -1)), ("of-columns", 1, "x0, m", 2, (0, 0)),
          ("along-two-axes", 1, "x0, m", 2, (0, -1)))),
    *(_chain(f"almost-a-norm-of-channels-{rank}", """m = ReduceMean(x0, x1) d = Sub(x0, m)
             s = Pow(d, x2) v = ReduceMean(s, x1) e = Add(v, x3) r = Sqrt(e) z = Div(d, r)
             w = Mul(x4, z) y0 = Add(w, x4)""", floats("n", *[6] * (rank - 1)), [1], np.float32(2),
             np.float32(0.1), VECTOR) for rank in (3, 4)),
    *(_chain(f"almost-a-gelu-{number}", """a = Div(x0, x1) e = Erf(a) p = Add(e, x2)
             m = Mul(x0, p) y0 = Mul(m, x3)""", X, *map(np.float32, constants))
      for number, constants in enumerate(((2**0.5, 1, 0.5), (1, 1, 0.5), (2**0.5, 2, 0.5),
                                          (2**0.5, 1, 0.25)))),
    *(_chain(f"repeated-into-{tag}-{repeat}-{side}", f"e = {repeat}(x0, x2) y0 = {product}({side})",
             floats(*batch, *single), floats(*batch, 3, 3), [*[1] * len(batch), *amounts])
      for tag, product, batch in (
          ("matrices", "MatMul", ()), ("batches", "MatMul", ("n",)), ("gemm", "Gemm", ()),
          ("einsum", 'Einsum <equation = "bij,bjk->bik">', (2,)))
      for repeat in ("Expand", "Tile")
      for side, single, amounts in (("e, x1", (4, 1), (1, 3)), ("x1, e", (1, 4), (3, 1)))),
    _chain("scaled-and-quantized", """m = Mul(x0, x1) q = QuantizeLinear(m, x2, x3)
           y0 = Cast <to = 1> (q)""", floats("n", "m", low=-30, high=30),
           np.array([1, 3, -2], np.float32), np.float32(1), np.int8(0)),
    # Engines run what stands between two pairs in integers, or by a table.
    *(_chain(f"quantized-{first}-{second}-{zero.dtype}", f"""p = QuantizeLinear(x0, x1, x2)
             a = DequantizeLinear(p, x1, x2) b = DequantizeLinear(x3, x1, x2) c = {first}(a, b)
             q = QuantizeLinear(c, x1, x2) d = DequantizeLinear(q, x1, x2) e = {second}(d)
             r = QuantizeLinear(e, x4, x2) y0 = Cast <to = 1> (r)""", floats(1, 3),
             np.float32(0.031), zero, zero + np.array([[0, 3, 9]], zero.dtype),
             np.float32(0.013))
      for first in ("Add", "Mul") for second in ("Relu", "Sigmoid", "Tanh")
      for zero in (np.int8(0), np.uint8(119))),
    # Engines decode 4-bit weights within the product, and may round its other operand.
    *(_chain(f"blocks-of-{dtype.__name__}-{depth}-{width}", f"""w = DequantizeLinear
             <axis = 0, block_size = 16> (x1, x2{", x3" * (count - 1)}) y0 = MatMul(x0, w)""",
             _signs("n", "m", depth), _codes(dtype, depth, width),
             *_grid(dtype, -(-depth // 16), width)[:count], opset=21)
      for dtype, count in ((ml_dtypes.uint4, 2), (ml_dtypes.int4, 1))
      for depth, width in ((64, 32), (40, 18), (33, 17))),
    *(_chain(f"between-pairs-{node.partition('(')[0]}",
             _pair("x0", "a") + f"b = {node}" + _pair("b", "y0"), floats("n", 1, 6), *_STEPS,
             [1, 4, 6]) for node in ("Softmax(a)", "Expand(a, x3)")),
    *(_chain(f"quantized-{op}-of-tokens", _pair("x0", "a") + f"y0 = {op}(a, x3)",
             floats("n", 30, 8), *_STEPS, [1]) for op in ("ReduceMean", "ReduceSum")),
    _chain("quantized-causal-pad", _pair("x0", "a") + "b = Pad(a, x3)" + _pair("b", "y0"),
           floats("n", 2, 6), *_STEPS, [0, 0, 2, 0, 0, 0]),
    _chain("attention-of-some-heads", "".join(
           f"""{x}0 = MatMul(x0, x{i}) {x}1 = Add({x}0, x4) {x}2 = Reshape({x}1, x5)
           {x} = Transpose <perm = {perm}> ({x}2) """ for i, x, perm in (
               (1, "q", [0, 2, 1, 3]), (2, "k", [0, 2, 3, 1]), (3, "v", [0, 2, 1, 3])))
           + """s = MatMul(q, k) d = Div(s, x6) p = Softmax <axis = -1> (d) o = MatMul(p, v)
           t = Transpose <perm = [0, 2, 1, 3]> (o) y0 = Reshape(t, x7)""", floats(2, 5, 6),
           WEIGHT, WEIGHT.T / 4, -WEIGHT, VECTOR, [2, 5, -1, 3], np.float32(3**0.5), [2, 5, 6]),
    _chain("quantized-padded-mean", _pair("x0", "a") + """y0 = AveragePool
           <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (a)""",
           floats("n", 2, 6, 6), *_STEPS),
    _chain("maximum-and-pair", "m = ReduceMax(x0, x3)" + _pair("m", "y0"), floats("n", 4, 6),
           *_STEPS, [2]),
    _chain("quantized-mask", "s = Sign(x0) n = Min(s, x3) m = Mul(n, x4)" + _pair("m", "a")
           + "b = Add(a, x0) y0 = Softmax(b)", floats("n", 9), np.float32(1e20 / 255), np.int8(127),
           np.float32(0), np.float32(1e20)),
    _chain("filled-halves", """s = Shape(x0) f = ConstantOfShape <value = float16[1] {15360}> (s)
           y0 = Add(f, x1)""", floats("n", 6), VECTOR.astype(np.float16)),
    _chain("quantized-factor", _pair("x0", "a") + "b = MatMul(a, a)" + _pair("b", "c")
           + _pair("x3", "d", "x4", "x5") + "e = Mul(c, d)" + _pair("e", "y0"),
           _signs("n", 2, 5, 5), np.float32(0.25), np.int8(7), np.float32(2), np.float32(2 / 255),
           np.int8(-128)),
    _chain("quantized-gemm", _pair("x0", "a") + """w = DequantizeLinear(x3, x1, x6)
           b = DequantizeLinear(x4, x5, x7) c = Gemm <transB = 1> (a, w, b)""" + _pair("c", "y0"),
           floats("n", 6), *_STEPS, _codes(np.int8, 5, 6) // 8, np.arange(5, dtype=np.int32) * 99,
           _STEPS[0] ** 2, np.int8(0), np.int32(0)),
    _chain("quantized-conv-and-shape", _pair("x0", "a") + "c = Conv(a, x3, x4)" + _pair("c", "d")
           + """s = Shape(x0) n = Gather(s, x5) p = Gather(s, x6) t = Concat <axis = 0> (n, x7, p)
           e = Tanh(d) y0 = Reshape(e, t)""", _signs("n", 2, "h", "w"), np.float32(0.25),
           np.int8(7), np.sign(_weight(6, 2, 1, 1)), np.round(2 * VECTOR), [0], [2, 3], [6]),
    # As a diffusion model adds the time.
    _chain("conv-and-embedding", "e = Tanh(x1) c = Conv(x0, x2, x3) y0 = Add(c, e)",
           floats("n", 2, "h", "w"), floats("n", 6, 1, 1), _weight(6, 2, 1, 1), VECTOR),
    *(_chain(f"joined-into-{op}", f"""s = Shape(x0) e = Expand(x1, s)
             j = Concat <axis = {axis}> (x0, e) y0 = {op}(j, x2)""", floats("n", 3, 4, 3),
             floats("n", 3, 1, 3), weight)
      for op, axis, weight in (("MatMul", 3, WEIGHT), ("Conv", 1, WEIGHT[..., None, None]))),
    # As XLNet counts relative positions.
    _chain("counting-down", """s = Shape(x0) n = Gather(s, x1) m = Neg(n) r = Range(n, m, x2)
           y0 = Cast <to = 1> (r)""", X, 0, -1),
    # As transformers begins a mask.
    _chain("filled-scalar", "s = ConstantOfShape <value = float[1] {3}> (x1) y0 = Add(x0, s)", X,
           np.zeros(0, np.int64)),
    # Converters fold them, as in a convolution whose weight is standardized.
    *(_chain(f"{op}-of-a-{tag}", f"{before} p = {node.format(image)} y0 = Mul(p, x0)",
             floats(1, low=1, high=2), _weight(1, 6, 5, 4), *others)
      for op, (node, *others) in _ON_IMAGES.items()
      for tag, before, image in (("weight", "", "x1"), ("negated-weight", "w = Neg(x1)", "w"))),
    _chain("almost-a-swish", "a = Sigmoid(x0) y0 = Mul(a, x1)", X, X),
    *(_chain(f"pad-and-{pool}-{value}",
             f"p = Pad(x0, x1, x2) y0 = {pool} <kernel_shape = [2, 2]> (p)",
             floats("n", 2, "h", "w"), [0, 0, 1, 1, 0, 0, 1, 1], np.float32(value))
      for pool in ("AveragePool", "MaxPool") for value in (0, 1)),
    _chain("pad-with-ones-and-conv", "p = Pad(x0, x1, x2) y0 = Conv(p, x3)",
           floats("n", 2, "h", "w"), [0, 0, 1, 1, 0, 0, 1, 1], np.float32(1),
           _RANDOM.standard_normal((2, 2, 3, 3), np.float32)),
    _chain("spelled-attention", """k = Transpose <perm = [0, 2, 1]> (x1) s = MatMul(x0, k)
           t = Mul(s, x2) p = Softmax(t) y0 = MatMul(p, x1)""", X, X, np.float32(0.4)),
    _chain("gates", "a = Sigmoid(x0) b = Mul(x0, a) c = Softplus(b) d = Tanh(c) y0 = Mul(b, d)", X),
    _chain("double-softmax", "y0 = Softmax <axis = 1> (x0)", floats("n", 3, "k", dtype="float64")),
    _chain("convolution-block", """c = Conv <pads = [1, 1, 1, 1]> (x0, x1)
           b = BatchNormalization(c, x2, x2, x2, x3) r = Relu(b) s = Add(r, x0)
           p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (s)
           g = GlobalAveragePool(p) f = Flatten(g) y0 = Gemm <transB = 1> (f, x4, x2)""",
           floats("n", 6, "h", "w"), _RANDOM.standard_normal((6, 6, 3, 3), np.float32), VECTOR,
           abs(VECTOR) + 1, WEIGHT),
]  # fmt: skip
