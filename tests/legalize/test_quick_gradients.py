"""For onnxruntime, costly nodes of a gradient graph are respelled, and give what they gave."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed

NORM = {name: noise(16, seed=i) for i, name in enumerate(("s", "b", "mean"))}
NORM["variance"] = noise(16, seed=4) ** 2 + np.float32(0.1)
CONV = {"w": noise(16, 16, 1, 1)}

# The nodes, the weights, a sample's shape, and an op with how many more of it there are.
CASES = {
    "bias": ("y = Add(x, b)", {"b": noise(6)}, (20, 6), "ReduceSum", 1),
    "bias with axes of one": ("y = Add(x, b)", {"b": noise(1, 1, 1, 6)}, (4, 5, 6), "ReduceSum", 1),
    "bias of few rows": ("y = Add(x, b)", {"b": noise(6)}, (5, 6), "ReduceSum", 0),
    "bias of channels": ("y = Add(x, b)", {"b": noise(20, 1)}, (20, 20), "ReduceSum", 0),
    "wide layer": ("y = MatMul(x, w)", {"w": noise(256, 300)}, (3, 256), "Flatten", 1),
    "tall layer": ("y = MatMul(x, w)", {"w": noise(520, 256)}, (3, 520), "Transpose", 1),
    "transposed layer": (
        "y = Gemm<transB = 1>(x, w)", {"w": noise(256, 300)}, (300,), "Flatten", 1
    ),
    "small layer": ("y = MatMul(x, w)", {"w": noise(256, 8)}, (3, 256), "Flatten", 0),
    "scaled layer": (
        "h = Mul(x, k) y = MatMul(h, w)", {"w": noise(6, 4), "k": np.float32(0.3)}, (3, 6), "Mul", 1
    ),
    "1x1 filter": ("y = Conv(x, w)", CONV, (16, 5, 6), "Transpose", -2),
    "strided 1x1 filter": (
        "y = Conv<strides = [2, 3], pads = [1, 0, 0, 2]>(x, w)", CONV, (16, 9, 10), "Transpose", -2
    ),
    "1x1 filter of few pixels": ("y = Conv(x, w)", CONV, (16, 2, 2), "Transpose", 0),
    "batch norm": (
        "c = Conv(x, w) z = BatchNormalization(c, s, b, mean, variance) y = Relu(z)",
        CONV | NORM, (16, 5, 6), "BatchNormalization", 1,
    ),
}  # fmt: skip


def steps(case):
    """The gradient graph for any engine, and that for onnxruntime."""
    nodes, weights, sample, *_ = CASES[case]
    text = f"(float[n, {', '.join(map(str, sample))}] x) => (y) {{ {nodes} }}"
    model, wrt = legato.load(parsed(text, **weights)), sorted(weights.keys() & {"w", "s", "b"})
    return [model.grad(wrt, target=target).to_onnx() for target in ("onnx", "onnxruntime")]


def feeds_for(step, batch):
    sizes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in step.graph.input}
    return {name: noise(batch, *sizes[name][1:], seed=i) for i, name in enumerate(sizes)}


def optimized(step, feeds):
    return onnxruntime.InferenceSession(step.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("case", CASES)
def test_a_node_is_respelled_where_that_pays(case):
    op, more = CASES[case][3:]
    plain, quick = (Counter(node.op_type for node in step.graph.node) for step in steps(case))
    assert quick[op] - plain[op] == more


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_the_gradients_are_the_same(case, batch):
    plain, quick = steps(case)
    feeds = feeds_for(plain, batch)
    oracles.assert_close(optimized(quick, feeds), oracles.on_reference(plain, feeds))


@pytest.mark.parametrize("case", CASES)
def test_an_infinity_reaches_the_same_elements(case):
    plain, quick = steps(case)
    feeds = feeds_for(plain, 2)
    feeds["y_grad"].flat[7] = np.inf
    oracles.assert_close(optimized(quick, feeds), oracles.on_onnxruntime(plain, feeds))


@pytest.mark.parametrize("case", CASES)
def test_an_empty_batch_has_gradients_of_zero(case):
    quick = steps(case)[1]
    _, *gradients = optimized(quick, feeds_for(quick, 0))
    assert all(dx.size and not dx.any() for dx in gradients)
