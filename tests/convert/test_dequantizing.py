"""`--dequantize`, on what onnxruntime's quantizer makes of a float model."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import legato
from legato.table import ROWS
from tests import oracles
from tests.textual import noise, op_types, parsed

TEXT = """(float[n,3,8,8] x) => (float[n,5] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(c)  d = Conv<pads = [1, 1, 1, 1]>(r, v)
    s = Add(d, r)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)  f = Flatten(p)
    m = MatMul(f, u)  t = Sigmoid(m)  y = Gemm<transB = 1>(t, z, e) }"""
X = noise(8, 3, 8, 8)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": X}])

    def get_next(self):
        return next(self.left, None)


def assert_all_floats(model):
    marks = ("Quant", "QLinear", "Integer", "QGemm", "Bits", "Bnb", "QMoE", "QAtt", "QEmbed")
    assert not [op for op in op_types(model) if any(mark in op for mark in marks)]
    weights = map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert all(w.dtype.itemsize > 1 for w in weights if w.size > 16)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_model_gets_its_floats_back(tmp_path, form, per_channel):
    weights = {"w": noise(4, 3, 3, 3) / 5, "b": noise(4), "v": noise(4, 4, 3, 3) / 6}
    model = parsed(TEXT, u=noise(64, 7) / 12, z=noise(5, 7), e=noise(5), **weights)
    onnx.save(model, source := tmp_path / "m.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(source, tmp_path / "q.onnx", per_channel=per_channel)
    else:
        form = quantization.QuantFormat[form]
        quantization.quantize_static(
            source, tmp_path / "q.onnx", Samples(), form, per_channel=per_channel
        )
    result = legato.load(tmp_path / "q.onnx").convert(dequantize=True).to_onnx()
    assert_all_floats(result)
    assert op_types(result) <= op_types(model) | {"Clip", "Reshape"}
    expected = oracles.on_onnxruntime(model, {"x": X})
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": X}), expected, 2e-2)


QUANTIZED = [
    row
    for row in ROWS
    if any(
        mark in row.op for mark in ("Quant", "QLinear", "Integer", "NBits", "Bnb", "QGemm", "QAt")
    )
    if row.opset <= 21 and row.op != "GatherBlockQuantized"
]


@pytest.mark.parametrize("row", QUANTIZED, ids=lambda row: row.id)
def test_each_quantized_op_stays_within_its_rounding(row):
    feeds = row.feeds(row.sizes[0])
    session = legato.Session(legato.load(row.model()).convert(dequantize=True))
    for got, expected in zip(session.run(None, feeds), row.expected(feeds), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        got, expected = got.astype(float), expected.astype(float)
        steps = row.op.startswith(("QLinear", "QGemm"))
        assert np.abs(got - expected).max() <= max(steps, 0.05 * np.abs(expected).max())
