"""What a probe asks only of devices: those that compute in float16, or compile for fixed shapes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from legato.engines.process import PASSABLE
from legato.ir import DType, dtypes, traits
from legato.legalize.targets.forms import form_of
from legato.probing.evidence import Observation
from legato.probing.findings import Findings
from legato.probing.samples import Sample, one_way
from legato.probing.trials import PAIR, try_node, working_nodes, works
from legato.probing.variants import changed, in_dtype
from legato.progress import Progress
from legato.table.row import Row, Within, floats, given, ints

_HIGHEST_RANK = 8  # that is tried
_LOWEST_LIMIT = 4
_WIDE = 701  # a factor, after which float16 has lost an integer's last digits
_CURVES = """Atan Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish Mish Selu Sigmoid Sin Softplus
    Softsign Swish Tanh""".split()  # noqa: SIM905
_RANGES = {
    "near": np.linspace(-1, 1, 64), "below": np.linspace(-8, -1, 64),
    "far-below": -np.geomspace(30, 400, 32), "end-below": -np.geomspace(400, 6e4, 32),
    "far-above": np.geomspace(30, 400, 32), "end-above": np.geomspace(400, 6e4, 32),
}  # fmt: skip
# A device reads such functions from tables, which may be coarse, or wrap around at their ends.
HALF_CORNERS = [
    *(Row(op, given(values.reshape(1, 2, 4, -1)), tag=tag)
      for op in _CURVES for tag, values in _RANGES.items()
      if op not in ("Cos", "Sin") or tag in ("near", "below")),
    *(Row(op, given(np.geomspace(low, low * 100, 32).reshape(1, 2, 4, 4)), tag=f"from-{low}")
      for op in ("Log", "Reciprocal", "Sqrt") for low in (1e-4, 0.05, 500)),
    *(Row(op, given([[0, 1, -gap, 2, -gap]] * 2), tag=f"masked-{gap}")
      for op in ("LogSoftmax", "Softmax") for gap in (40, 300, 10000, 65504)),
]  # fmt: skip

# Forms that a device was seen to get wrong, and of which the sweeps draw too few to tell why.
RARE_FORMS = [
    *(Row("Cast", ints(*shape, low=-4, dtype=dtype), to=dtypes.to_onnx(bool),
          tag=f"{dtype}-{len(shape)}")
      for dtype in ("float32", "int32", "int64") for shape in ((24,), (3, 8), (1, 2, 3, 4))),
    *(Row("Pad", floats(*[5] * rank), [*[front] * (rank - 1), 0, *[1 - front] * rank],
          tag=f"shifts-{rank}-{front}") for rank in (2, 3, 4) for front in (-1, 2)),
    *(Row("Pad", floats(*[5] * rank), [*[0] * (2 * rank - 2), n, n], tag=f"corner-{rank}-{n}")
      for rank in (2, 3, 4) for n in (1, 2)),
    *(Row("ConvTranspose", floats(1, 2, 3, 3), np.ones((2, n, k, k), "f4"), np.ones(n, "f4"),
          strides=[2, 2], output_padding=[1, 1], dilations=[gap] * 2, tag=f"rim-{n}-{k}-{gap}")
      for n in (1, 3) for k, gap in ((1, 1), (2, 1), (3, 2))),
    *(Row("Gather", floats(2, 3, 4, 3, 5), ints(count, high=2), axis=axis, tag=f"5-{axis}-{count}")
      for axis in range(5) for count in (1, 3)),
]  # fmt: skip

# Most rows of these ops have a scale for each channel, which few devices take for an activation.
PLAIN_PAIRS = [
    Row(op, x, np.float32(0.5), dtype(3), opset=21, tag=f"plain-{rank}-{dtype.__name__}")
    for rank in (2, 3, 4) for dtype in (np.uint8, np.int8)
    for op, x in zip(PAIR, (floats(*[3] * rank), ints(*[3] * rank, high=99, dtype=dtype)))
]  # fmt: skip


def wide_integers(row: Row) -> Iterator[Sample]:
    """The row with integers that a device would round, if it computed them as it does floats."""
    if row.op in traits.ELEMENTWISE | traits.MOVES | {*traits.FOLDS, "CumSum", "MatMul", "TopK"}:
        for dtype in (dtypes.INT32, dtypes.INT64) if "Prod" not in row.op else ():
            twin = row if row.fed and _first_dtype(row) == dtype else in_dtype(row, dtype)
            if twin and (wide := changed(twin, "wide", lambda x: x * _WIDE, kind="i")):
                yield replace(one_way(wide), is_corner=True)


def _first_dtype(row: Row) -> DType:
    return next(iter(row.fed.values())).dtype


def _layer(
    op: str, x: tuple[int, ...], w: tuple[int, ...], axis: int | None, zero: np.generic
) -> Row:
    """A node between pairs, as quantizers write it. Its weight has scales along the `axis`."""
    random, count = np.random.default_rng(0), () if axis is None else (w[axis],)
    step = np.float32(2.5 / 2 ** (8 * zero.itemsize))
    scales = np.asarray(random.uniform(0.001, 0.002, count), np.float32)
    codes = random.integers(-127, 128, w).astype(np.int8)
    inputs = [floats(*x, low=-1, high=1), step, zero, codes, scales, np.zeros(count, np.int8)]
    along = "" if axis is None else f"<axis = {axis}>"
    nodes = f"""q = QuantizeLinear(x0, x1, x2) a = DequantizeLinear(q, x1, x2)
        w = DequantizeLinear {along} (x3, x4, x5)"""
    operands = "a, w"
    if op in traits.CONVOLUTIONS | {"Gemm"}:
        biases = random.integers(-999, 999, w[op != "Conv"]).astype(np.int32)
        inputs += [biases, np.asarray(scales * step), np.zeros(count, np.int32)]
        nodes, operands = f"{nodes} b = DequantizeLinear <axis = 0> (x6, x7, x8)", "a, w, b"
    nodes += f""" c = {op}({operands}) r = QuantizeLinear(c, x1, x2)
        y0 = DequantizeLinear(r, x1, x2)"""
    tag = f"{op}-{len(x)}-{len(w)}-{axis}-{zero.dtype}-{zero}"
    return Within("DequantizeLinear", nodes, *inputs, tag=tag, opset=21)


_LAYERS = (  # each with its operands' shapes, and the axis of its weight's output channels
    ("Conv", (1, 3, 6), (4, 3, 3), 0), ("Conv", (1, 3, 6, 6), (4, 3, 3, 3), 0),
    ("Conv", (1, 3, 4, 4, 4), (4, 3, 2, 2, 2), 0), ("ConvTranspose", (1, 3, 4, 4), (3, 4, 2, 2), 1),
    ("Gemm", (2, 8), (8, 4), 1), ("MatMul", (1, 3, 8), (8, 4), 1), ("Mul", (1, 3, 8), (), None),
    ("Add", (8,), (8,), None), ("Add", (1, 2, 2, 3, 4), (4,), None),
)  # fmt: skip
_ZEROS: tuple[np.generic, ...] = (
    np.uint8(128), np.uint8(119), np.int8(0), np.int8(-9), np.uint16(32000), np.int16(0),
)  # fmt: skip
QUANTIZED_LAYERS = [
    _layer(op, x, w, axis, zero)
    for (op, x, w, channels), zero in itertools.product(_LAYERS, _ZEROS)
    for axis in dict.fromkeys((None, channels))
]


def try_quantized_layers(known: Findings, progress: Progress) -> None:
    """A device may take a pair only around a node. Then lone ones tell nothing."""
    ops = [op for op in PAIR if known.wants(op)]
    passes: dict[str, list[Observation]] = {op: [] for op in ops}
    for row in (row for row in PLAIN_PAIRS if row.op in ops):
        try_node(known, known.suited(Sample(row, True, False)))
    for row in progress.track(QUANTIZED_LAYERS if ops else [], "quantized layers"):
        for node in working_nodes(known, Sample(row, True, False)):
            if node.op in passes:
                passes[node.op].append(Observation(form_of(node), None, row.id))
    for op in (op for op in ops if passes[op]):
        is_never_alone = all(each.failure for each in known.seen[op])
        known.seen[op] = passes[op] if is_never_alone else known.seen[op] + passes[op]
        known.placed.pop(op, None)


def _holds_codes(known: Findings, dtype: DType) -> bool:
    """Whether a layer works whose activations are quantized to it."""
    rows = (row for row in QUANTIZED_LAYERS if np.asarray(row.inputs[2]).dtype == dtype)
    nodes = (node for row in rows for node in working_nodes(known, Sample(row, True, False)))
    return any(node.op == "QuantizeLinear" and node.output.dtype == dtype for node in nodes)


def find_limits(known: Findings) -> None:
    """The highest rank, and the inputs that it cannot take. Those are then left untried."""

    def any_works(*rows: Row) -> bool:
        return any(works(known, Sample(row, True, False)) for row in rows)

    for rank in range(_LOWEST_LIMIT + 1, _HIGHEST_RANK + 1):
        x = floats(*[2] * rank)
        if not any_works(Row("Add", x, x), Row("Transpose", x), Row("Relu", x)):
            known.start = replace(known.start, max_rank=rank - 1)
            known.notes["max_rank"] = f"Add, Transpose and Relu all fail at rank {rank}."
            break
    if not any_works(*(Row(op, floats(2, 3), floats()) for op in ("Add", "Mul"))):
        known.start = replace(known.start, scalar_inputs=False)
        known.notes["scalar_inputs"] = "Neither Add nor Mul ran with one."
    barred = set()
    for dtype in sorted(PASSABLE - {dtypes.FLOAT32}, key=str):
        x = ints(1, 3, 4, 4, high=2, dtype=dtype)
        casts = (Row("Cast", x, to=dtypes.to_onnx(to)) for to in (dtypes.FLOAT32, dtypes.INT32))
        is_taken = any_works(*casts, Row("Transpose", x), Row("Add", x, x))
        if not is_taken and not _holds_codes(known, dtype):
            barred.add(dtype)
    if barred:
        denied = known.start.deny_dtypes | barred
        known.start = replace(known.start, deny_dtypes=denied, io_dtypes=PASSABLE - barred)
        known.notes["io_dtypes"] = "No sample ran with an input of another dtype."
