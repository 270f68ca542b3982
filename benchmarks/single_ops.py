"""Single ops, as a share of this CPU's measured peak arithmetic or memory bandwidth.

    python benchmarks/single_ops.py [PART_OF_A_NAME ...]

Each is a one-node model run through `Session`, so the time includes any change to and from the
row-major layout that a whole model pays only at its ends. A convolution counts the operations of
the direct algorithm, so Winograd's can pass 100%. A product of narrow types has their own peak.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from catalog import THREADS, Feeds, legato_session
from numpy.typing import DTypeLike
from onnx import ValueInfoProto, helper, numpy_helper
from reporting import MarkdownTable
from timing import quickest, warm_up

import legato
from legato.ir.dtypes import BFLOAT16
from legato.runtime.codegen import Call, Kernel, cpu, kernel
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import dots, outliers

Shape = tuple[int, ...]
RNG = np.random.default_rng(0)
CHAINS = 12  # independent sums, to hide the latency of a multiply-add


class OpCase(NamedTuple):
    name: str
    run: Callable[[], Sequence[np.ndarray]]
    flops: float  # 0 for an op that memory bounds
    input_bytes: int
    element: str = "float32"  # whose peak it is held to


def best_seconds(run: Callable[[], object]) -> float:
    warm_up(run)
    return quickest(run)


def multiply_adds(k: Kernel, element: str) -> None:
    data, lanes = k.pointer(dots.word(element)), cpu.lanes("float32")
    factor = data.load(lanes)
    sums = [k.variable((data + i * lanes).load(lanes)) for i in range(CHAINS)]
    has_outliers = outliers.are_set_apart(np.dtype(element), run=lanes)
    passes = [dots.Pass(outliers.add_words)] if has_outliers else dots.passes(element)
    for _ in k.range(k.band_start, k.band_stop):
        for each, total in itertools.product(passes, sums):
            total.value = each.add(each.left(total.value), each.right(factor), total.value)
    data.store(sum((total.value for total in sums), factor))


def peak_flops(element: str, steps: int = 2**20) -> float:
    call = Call(kernel(multiply_adds, element), [np.zeros(CHAINS * 16, np.float32)])
    table = StepTable([Step([call], Grid(steps, 1, steps // THREADS, 1))])
    operations = 2 * steps * CHAINS * cpu.lanes("float32") * dots.per_word(element)
    return operations / best_seconds(lambda: table.run(threads=THREADS))


def one_node(
    op: str, feeds: Feeds, constants: Sequence[Any], attributes: dict[str, Any]
) -> legato.Model:
    """The node reads the feeds, then the constants, and writes `y`."""
    weights = [numpy_helper.from_array(np.asarray(a), f"w{i}") for i, a in enumerate(constants)]
    node = helper.make_node(op, [*feeds, *(w.name for w in weights)], ["y"], **attributes)
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in feeds.items()
    ]
    graph = helper.make_graph([node], op, inputs, [ValueInfoProto(name="y")], weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return legato.load(helper.make_model(graph, opset_imports=opsets))


def case(
    name: str, op: str, *shapes: Shape, flops: float = 0, constants: Sequence[Any] = (),
    wrt: Sequence[int] = (), **attributes: Any,
) -> OpCase:  # fmt: skip
    """With `wrt`, the gradients of those inputs instead of the result."""
    feeds = {f"x{i}": RNG.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    arrays = [RNG.standard_normal(c, np.float32) if isinstance(c, tuple) else c for c in constants]
    model, wanted = one_node(op, feeds, arrays, attributes), ["y"]
    if wrt:
        feeds["y_grad"] = np.ones_like(legato_session(model).run(None, feeds)[0])
        model, wanted = model.grad(wrt=[f"x{i}" for i in wrt]), [f"x{i}_grad" for i in wrt]
    size = sum(array.nbytes for array in feeds.values())
    return OpCase(name, partial(legato_session(model).run, wanted, feeds), flops, size)


def convolutions(
    label: str, op: str, x: Shape, w: Shape, flops: float, **attrs: Any
) -> Iterator[OpCase]:
    yield case(label, op, x, flops=flops, constants=[w], **attrs)
    yield case(f"{label}, input gradient", op, x, w, flops=flops, wrt=[0], **attrs)
    yield case(f"{label}, weight gradient", op, x, w, flops=flops, wrt=[1], **attrs)


def narrow_case(
    name: str, op: str, x: np.ndarray, *constants: np.ndarray, flops: float = 0,
    element: str = "float32", **attributes: Any,
) -> OpCase:  # fmt: skip
    """Without `flops`, it is bound by reading its weights."""
    session = legato_session(one_node(op, {"x": x}, constants, attributes))
    size = sum(array.nbytes for array in (x, *constants))
    return OpCase(name, lambda: session.run(None, {"x": x}), flops, size, element)


def any_bytes(dtype: DTypeLike, *shape: int) -> np.ndarray:
    return RNG.integers(0, 256, shape, np.uint8).view(dtype)


def quantized_weights(*shape: int) -> np.ndarray:
    """Normal ones, with a scale for each index of the first axis, so that each reaches ±127."""
    weights = RNG.standard_normal((shape[0], math.prod(shape[1:])))
    steps = weights * 127 / np.abs(weights).max(1, keepdims=True)
    return steps.round().astype(np.int8).reshape(shape)


def narrow_cases() -> Iterator[OpCase]:
    left, (m, k, n) = dots.LEFT_BYTES, (512, 1536, 1536)
    in_bytes, flops = {"element": left.name}, 2 * m * k * n
    a, b = any_bytes(left, m, k), quantized_weights(n, k).T
    yield narrow_case(f"int8 MatMul {m}×{k}×{n}", "MatMulInteger", a, b, flops=flops, **in_bytes)
    label, b = f"int8 MatMul {m}×{k}×{n}, uniform weights", any_bytes(np.int8, k, n)
    yield narrow_case(label, "MatMulInteger", a, b, flops=flops, **in_bytes)
    x, w = any_bytes(left, 8, 256, 28, 28), quantized_weights(256, 256, 3, 3)
    in_bytes |= {"flops": 2 * x.size * 256 * 9, "pads": [1] * 4}
    yield narrow_case("int8 Conv 3×3", "ConvInteger", x, w, **in_bytes)
    x, w = any_bytes(left, 8, 144, 56, 56), any_bytes(np.int8, 144, 1, 3, 3)
    yield narrow_case("int8 depthwise 3×3", "ConvInteger", x, w, group=144, pads=[1] * 4)
    a, b = (RNG.standard_normal(shape).astype(BFLOAT16) for shape in ((m, k), (k, n)))
    element = "bfloat16" if dots.has_quick_bfloat16() else "float32"
    yield narrow_case(f"bfloat16 MatMul {m}×{k}×{n}", "MatMul", a, b, flops=flops, element=element)
    k, n = 4096, 32768
    row = RNG.standard_normal((1, k), np.float32)
    for dtype in (np.dtype(np.float32), np.dtype(np.float16)):
        b = np.resize(RNG.standard_normal(2**20 + 1).astype(dtype), (k, n))
        yield narrow_case(f"One row by {dtype} weights", "MatMul", row.astype(dtype), b)
    for bits, rows in ((8, 1), (4, 1), (4, 128)):
        stored = any_bytes(np.uint8, n, k // 32, 4 * bits), np.ones((n, k // 32), np.float32)
        yield narrow_case(
            f"{'One row' if rows == 1 else f'{rows} rows'} by {bits}-bit weights", "MatMulNBits",
            np.repeat(row, rows, 0), *stored, flops=0 if rows == 1 else 2 * rows * k * n,
            domain="com.microsoft", K=k, N=n, bits=bits, block_size=32,
        )  # fmt: skip


def cases() -> Iterator[OpCase]:
    for m, k, n in [(128, 768, 3072), (2048, 384, 1536), (197, 3072, 768), (1001, 333, 777)]:
        label, flops = f"MatMul {m}×{k}×{n}", 2 * m * k * n
        yield case(label, "MatMul", (m, k), flops=flops, constants=[(k, n)])
        yield case(
            f"{label}, both gradients", "MatMul", (m, k), (k, n), flops=2 * flops, wrt=[0, 1]
        )
    image, same = (8, 128, 28, 28), {"pads": [1] * 4}
    flops = 2 * math.prod(image) * 128 * 9
    yield from convolutions("Conv 3×3", "Conv", image, (128, 128, 3, 3), flops, **same)
    yield from convolutions("Conv 1×1", "Conv", image, (512, 128, 1, 1), flops * 4 / 9)
    yield from convolutions(
        "Depthwise 3×3", "Conv", (8, 144, 56, 56), (144, 1, 3, 3), 0, group=144, **same
    )
    yield from convolutions(
        "ConvTranspose 3×3, stride 2", "ConvTranspose", image, (128, 128, 3, 3), flops,
        strides=[2, 2], **same,
    )  # fmt: skip
    heads = [(2, 8, 1024, 64)] * 3
    flops = 4 * math.prod(heads[0]) * 1024
    yield case("Attention, 1024 tokens", "Attention", *heads, flops=flops)
    yield case("Attention, gradients", "Attention", *heads, flops=3 * flops, wrt=[0, 1, 2])
    rows = (32768, 768)
    yield case("LayerNormalization", "LayerNormalization", rows, constants=[(768,), (768,)])
    yield case("LayerNormalization, gradients", "LayerNormalization", rows, (768,), wrt=[0, 1])
    yield case("Softmax", "Softmax", rows)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], **same}
    yield case("MaxPool 3×3, stride 2", "MaxPool", (32, 64, 112, 112), **pool)
    yield case("AveragePool 3×3, stride 2", "AveragePool", (32, 64, 112, 112), **pool)
    yield case("ReduceMin, gradient", "ReduceMin", rows, constants=[[1]], wrt=[0])


def rate(each: OpCase) -> float:
    """Operations a second or, for an op that memory bounds, bytes in and out."""
    amount = each.flops or each.input_bytes + sum(array.nbytes for array in each.run())
    return amount / best_seconds(each.run)


def report(wanted: Sequence[str] = ()) -> None:
    """A shared machine's speed drifts, so the peak is measured again beside each op."""
    copy = case("copy", "Neg", (2**26,))
    table = MarkdownTable("Op", "Rate", "Peak", "Unit", "Of the peak")
    for each in itertools.chain(cases(), narrow_cases()):
        if not wanted or any(part in each.name for part in wanted):
            found, peak = rate(each), peak_flops(each.element) if each.flops else rate(copy)
            unit = "GFLOP/s" if each.flops else "GB/s"
            table.add(each.name, found / 1e9, peak / 1e9, unit, f"{found / peak:.0%}")


if __name__ == "__main__":
    report(sys.argv[1:])
