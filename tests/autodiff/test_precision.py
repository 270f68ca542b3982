"""With `precision="bfloat16"`, a layer's three products round their operands, and nothing else."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.ir.dtypes import BFLOAT16
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, parsed

DIGITS = Path(__file__).parents[2] / "samples" / "digits"
LAYER = "(float[n, 40] x) => (float[n, 30] y) { y = Gemm<transB = 1>(x, w, b) }"


def rounded(x):
    return x.astype(np.float32).astype(BFLOAT16).astype(np.float64)


@pytest.mark.parametrize("rows", [12, 7])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_layer_and_both_its_gradients(rows, target):
    w, b, x, dy = noise(30, 40), noise(30), noise(rows, 40, seed=1), noise(rows, 30, seed=2)
    model = legato.load(parsed(LAYER, 13, w=w, b=b))
    step = model.grad(wrt=["x", "w", "b"], precision="bfloat16", target=target).to_onnx()
    onnx.checker.check_model(step, full_check=True)
    feeds = {"x": x, "y_grad": dy}
    if target == "onnx":
        results = legato.Session(step).run(None, feeds)
    else:
        results = oracles.on_onnxruntime(step, feeds)
    got = dict(zip((y.name for y in step.graph.output), results))
    products = {
        "y": rounded(x) @ rounded(w).T,
        "x_grad": rounded(dy) @ rounded(w),
        "w_grad": rounded(dy).T @ rounded(x),
    }
    for name, exact in products.items():
        assert got[name].dtype == np.float32
        found = got[name] - b if name == "y" else got[name]
        np.testing.assert_allclose(found, exact, rtol=2**-8, atol=1e-5)
    oracles.assert_close([got["b_grad"]], [dy.sum(0)])


def test_rotary_angles_stay_in_float32():
    text = """(float[n, 1] positions) => (float[n, 16] y) {
        angles = MatMul(positions, rates)
        waves = Sin(angles)
        y = Mul(waves, gain)
    }"""
    rates, positions = np.abs(noise(1, 16)), np.float32([[4001], [4003]])
    model = legato.load(parsed(text, rates=rates, gain=np.ones(16, np.float32)))
    step = legato.Session(model.grad(wrt="gain", loss="sum", precision="bfloat16"))
    oracles.assert_close(step.run(["y"], {"positions": positions}), [np.sin(positions * rates)])


def test_the_written_step_passes_its_check(tmp_path):
    flags = ("--loss", "cross-entropy", "--precision", "bfloat16", "--check")
    done = legato_command("grad", DIGITS / "model.onnx", "-o", tmp_path / "step.onnx", *flags)
    assert done.status == 0, done.out + done.err
    kinds = {a.i for node in onnx.load(tmp_path / "step.onnx").graph.node for a in node.attribute}
    assert onnx.TensorProto.BFLOAT16 in kinds
