"""Nodes that an engine gets right alone and wrong together, under its shipped target."""

import numpy as np
import pytest

import legato
from legato.engines.process import Engine
from tests import oracles
from tests.textual import noise, op_types, parsed

PACKAGES = {"opencv": "cv2", "mnn": "MNN"}
NORM = """m = ReduceMean<axes = [-1]>(x)  d = Sub({})  s = Pow(d, power)
    v = ReduceMean<axes = [-1]>(s)  e = Add(v, tenth)  r = Sqrt(e)  z = Div(d, r)
    w = Mul(row, z)  y = Add(w, row)"""
WEIGHTS = {
    "row": np.float32([1, 3, -2, 5]), "tenth": np.float32(0.1), "step": np.float32(0.037),
    "zero": np.int8(0), "levels": np.int8([[4, -7, 0, 9]]), "matrix": noise(4, 4, seed=1),
    "wide": np.array([4, 4]), "tall": np.array([4, 1]),
}  # fmt: skip


def model_of(nodes, shape="1, 4", **more):
    weights = {name: x for name, x in (WEIGHTS | more).items() if name in nodes}
    return parsed(f"(float[{shape}] x) => (y) {{ {nodes} }}", 17, **weights)


MODELS = {
    "a reversed norm": ("onnxruntime", model_of(NORM.format("m, x"), power=np.float32(2))),
    "fourth powers": ("onnxruntime", model_of(NORM.format("x, m"), power=np.float32(4))),
    "a repeated column": ("tract", model_of(
        "c = Reshape(x, tall)  e = Expand(c, wide)  y = MatMul(e, matrix)")),
    "scales before a quantizer": ("openvino", model_of(
        "m = Mul(x, row)  y = QuantizeLinear(m, step, zero)", "n, m")),
    "a quantized sigmoid": ("opencv", model_of("""
        p = QuantizeLinear(x, step, zero)  a = DequantizeLinear(p, step, zero)
        b = DequantizeLinear(levels, step, zero)  c = Add(a, b)  q = QuantizeLinear(c, step, zero)
        d = DequantizeLinear(q, step, zero)  e = Sigmoid(d)  y = QuantizeLinear(e, step, zero)""")),
    "all pairs": ("mnn", model_of("c = Reshape(x, tall)  y = Greater(c, x)")),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_it_comes_out_right(name):
    target, source = MODELS[name]
    pytest.importorskip(PACKAGES.get(target, target))
    feeds = {"x": np.float32([[0.3, -0.6, 0.7, 0.1]])}
    with Engine(target) as engine:
        got = engine.run(legato.load(source).legalize(target).module, feeds)
    np.testing.assert_allclose(got["y"], oracles.on_onnxruntime(source, feeds)[0], atol=1e-4)


def test_a_true_norm_is_left_for_onnxruntime_to_fuse():
    source = model_of(NORM.format("x, m"), power=np.float32(2))
    assert op_types(legato.load(source).legalize("onnxruntime").to_onnx()) == op_types(source)


def test_a_recurrent_layer_with_untried_activations_is_rewritten():
    text = '(float[t, 1, 4] x) => (y) { y = RNN<hidden_size = 4, activations = ["%s"]>(x, w, w) }'
    models = (legato.load(parsed(text % name, w=noise(1, 4, 4))) for name in ("Tanh", "Relu"))
    assert ["RNN" in op_types(model.legalize("mnn").to_onnx()) for model in models] == [True, False]
