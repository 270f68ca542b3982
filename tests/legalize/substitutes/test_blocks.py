"""The gradient of MatMulNBits, as it is written for onnxruntime."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, parsed

WIDTH, BLOCK = 5, 16


@pytest.mark.parametrize(
    ("bits", "depth", "zeros", "is_looked_up"),
    [
        (4, 32, None, True),
        (4, 40, np.uint8, True),
        (8, 40, np.uint8, True),
        (8, 32, None, True),
        (4, 40, np.float32, False),
    ],
)
def test_the_weights_are_decoded_by_one_op(bits, depth, zeros, is_looked_up):
    blocks, random = -(-depth // BLOCK), np.random.default_rng(0)
    weights = {"w": random.integers(0, 256, (WIDTH, blocks, BLOCK * bits // 8), np.uint8)}
    weights["s"] = noise(WIDTH * blocks)
    if zeros is not None:
        count = -(-blocks * bits // 8) if zeros is np.uint8 else blocks
        weights["z"] = random.integers(0, 256, WIDTH * count).astype(zeros)
    layout = f"K = {depth}, N = {WIDTH}, bits = {bits}, block_size = {BLOCK}"
    text = f"""(float[n, {depth}] x) => (float[n, {WIDTH}] y) {{
        y = com.microsoft.MatMulNBits <{layout}> (x, {", ".join(weights)}) }}"""
    model = parsed(text, domains=["com.microsoft"], **weights)
    (matrix,) = oracles.on_onnxruntime(model, {"x": np.eye(depth, dtype=np.float32)})

    step = legato.load(model).grad(wrt=["x"], target="onnxruntime").to_onnx()
    x, dy = noise(3, depth), noise(3, WIDTH)
    got = oracles.on_onnxruntime(step, {"x": x, "y_grad": dy})
    oracles.assert_close(got, [x @ matrix, dy @ matrix.T])
    assert ("GatherBlockQuantized" in op_types(step)) == is_looked_up
