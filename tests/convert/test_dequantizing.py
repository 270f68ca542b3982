"""`--dequantize`, on what onnxruntime's quantizer makes of a float model."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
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
    for got, expected in zip(session.run(None, feeds), oracles.truth(row, feeds), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        got, expected = got.astype(float), expected.astype(float)
        steps = row.op.startswith(("QLinear", "QGemm"))
        assert np.abs(got - expected).max() <= max(steps, 0.05 * np.abs(expected).max())


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(1).integers(0, 100, shape).astype(dtype)


# Multiples of every scale below, so that no rounding hides a fault. Some are out of range.
GRID = np.float32(np.random.default_rng(2).integers(-40, 40, (4, 4)) * 4)
STORED = {
    "one": np.float32(1), "half": np.float32(0.5), "zero": np.uint8(100), "other": np.uint8(30),
    "steps": np.float32([0.5, 1, 2, 4]), "zeros": np.uint8([100] * 4), "w": codes(4, 4),
    "pads": [1, 0, 0, 0], "shape": [1, 1, 4, 4], "wide": codes(4, 4, dtype=np.int32),
    "rows": np.int32([3, 0]), "bias": codes(4, dtype=np.int32) * 9, "batch": codes(2, 4, 4),
    "batch_zeros": codes(2, 1, 4),
    "filters": codes(4, 1, 1, 1), "cube": np.full((1, 1, 1), 0.5, np.float32),
    "column": np.float32([[0.5], [1], [2], [4]]), "halves": np.float16(0.5), "vector": codes(4),
}  # fmt: skip
Q = "q = QuantizeLinear(x, one, zero)"
PRODUCT = f"{Q}  t = MatMulInteger(q, w, zero)  f = Cast<to = 1>(t)"
EXACT = {
    "the range still clips": f"{Q}  y = DequantizeLinear(q, one, zero)",
    "each channel's range clips": """q = QuantizeLinear(x, steps, zeros)
        y = DequantizeLinear(q, steps, zeros)""",
    "a zero point that is computed": """d, s, z = DynamicQuantizeLinear(x)
        q = QuantizeLinear(x, half, z)  y = DequantizeLinear(q, half, z)""",
    "a pair with two scales": f"{Q}  y = DequantizeLinear(q, half, zero)",
    "a pair with two zero points": f"{Q}  y = DequantizeLinear(q, one, other)",
    "a pair along two axes": """q = QuantizeLinear<axis = 0>(x, steps, zeros)
        y = DequantizeLinear<axis = 1>(q, steps, zeros)""",
    "a pair after a narrower one": f"""{Q}  d = DequantizeLinear(q, one, zero)
        r = QuantizeLinear(d, half, other)  y = DequantizeLinear(r, half, other)""",
    "channels that move": """q = QuantizeLinear(x, steps, zeros)  t = Transpose(q)
        y = DequantizeLinear(t, steps, zeros)""",
    "padding with the code 0": f"{Q}  p = Pad(q, pads)  y = DequantizeLinear(p, one, zero)",
    "indices of the codes' type": """t = Gather(wide, rows)  d = DequantizeLinear(t, half)
        y = MatMul(d, x)""",
    "an integer result": f"{Q}  y = MatMulInteger(q, w, zero)",
    "a scale for each column": f"{PRODUCT}  y = Mul(steps, f)",
    "a factor for each row": f"{PRODUCT}  y = Mul(f, column)",
    "a factor that adds an axis": f"{PRODUCT}  y = Mul(f, cube)",
    "a factor after a vector": f"""{Q}  t = MatMulInteger(q, vector, zero)  f = Cast<to = 1>(t)
        y = Mul(f, steps)""",
    "a factor along a convolution's width": f"""{Q}  i = Reshape(q, shape)
        t = ConvInteger(i, filters, zero)  f = Cast<to = 1>(t)  y = Mul(f, steps)""",
    "an input with a scale for each column": """q = QuantizeLinear(x, steps, zeros)
        t = MatMulInteger(q, w, zero)  f = Cast<to = 1>(t)  s = Mul(steps, half)  y = Mul(f, s)""",
    "sums in float16": f"""{Q}  t = MatMulInteger(q, w, zero)  f = Cast<to = 10>(t)
        y = Mul(f, halves)""",
    "zero points for a batch": f"{Q}  y = MatMulInteger(q, batch, zero, batch_zeros)",
    "a bias under alpha": f"""{Q}
        y = com.microsoft.QGemm<alpha = 0.5, transB = 1>(q, one, zero, w, steps, zeros, bias)""",
}


def with_stored(nodes):
    used = {name: value for name, value in STORED.items() if name in re.findall(r"\w+", nodes)}
    model = parsed(f"(float[4, 4] x) => (y) {{ {nodes} }}", domains=["com.microsoft"], **used)
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("name", EXACT)
def test_values_that_need_no_rounding_come_out_the_same(name):
    model = with_stored(EXACT[name])
    result = legato.load(model).convert(dequantize=True).to_onnx()
    assert_all_floats(result)
    (got,), (expected,) = (oracles.on_onnxruntime(m, {"x": GRID}) for m in (result, model))
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", ["Identity"]),
        (
            f"""{Q}  d = DequantizeLinear(q, one, zero)  t = Transpose(d)
            r = QuantizeLinear(t, one, zero)  y = DequantizeLinear(r, one, zero)""",
            ["Clip", "Transpose"],
        ),
        (f"{Q}  r = Reshape(q, shape)  y = DequantizeLinear(r, one, zero)", ["Clip", "Reshape"]),
        (f"{PRODUCT}  y = Mul(f, steps)", ["Clip", "MatMul"]),
        (
            """q, s, z = DynamicQuantizeLinear(x)  t = MatMulInteger(q, w, z)  f = Cast<to = 1>(t)
            both = Mul(steps, s)  y = Mul(f, both)""",
            ["MatMul"],
        ),
        ("y = DequantizeLinear(w, half)", []),
        ("d = DequantizeLinear(w, half)  t = Transpose(d)  y = MatMul(x, t)", ["MatMul"]),
        ("t = Transpose(column)  y = Mul(x, t)", ["Transpose", "Mul"]),
        ("d = DequantizeLinear(w, half)  e = Exp(d)  y = Mul(x, e)", ["Exp", "Mul"]),
    ],
)
def test_nothing_of_the_quantization_is_left_and_nothing_else_is_folded(nodes, ops):
    graph = legato.load(with_stored(nodes)).convert(dequantize=True).to_onnx().graph
    assert [node.op_type for node in graph.node if node.op_type != "Constant"] == ops
    assert len(graph.initializer) == len({"w", "column", "shape"} & set(re.findall(r"\w+", nodes)))


def test_integer_sums_are_rounded_to_the_nearest():
    model = with_stored(f"{Q}  y = MatMulInteger(q, w, zero)")
    result, x = legato.load(model).convert(dequantize=True).to_onnx(), np.abs(noise(4, 4))
    (got,) = oracles.on_onnxruntime(result, {"x": x})
    assert np.abs(got - x @ STORED["w"]).max() <= 0.501


@pytest.mark.parametrize("shape", [(2,), (2, 4)])
def test_an_lstm_has_scales_for_each_direction_or_column(shape):
    text = """(float[3, 1, 1] x) => (float[3, 2, 1, 1] y) { y = com.microsoft.DynamicQuantizeLSTM
        <hidden_size = 1, direction = "bidirectional">(x, w, w, , , , , , s, z, s, z) }"""
    w, s, z = codes(2, 1, 4), noise(*shape) / 50, codes(*shape) // 2
    model = legato.load(parsed(text, domains=["com.microsoft"], w=w, s=s, z=z))
    expected = ((np.float32(w) - z.reshape(2, 1, -1)) * s.reshape(2, 1, -1)).transpose(0, 2, 1)
    weights = model.convert(dequantize=True).to_onnx().graph.initializer
    assert weights and all((onnx.numpy_helper.to_array(x) == expected).all() for x in weights)


def test_a_float_weight_is_named_after_its_codes():
    model = with_stored("d = DequantizeLinear(w, half)  y = MatMul(x, d)")
    assert "d" in legato.load(model).convert(dequantize=True).module.graph.by_name()
    model = with_stored(f"{PRODUCT}  y = Mul(f, steps)")
    assert "w_float" in legato.load(model).convert(dequantize=True).module.graph.by_name()


def test_pooled_bytes_are_pooled_as_floats():
    nodes = f"""{Q}  i = Reshape(q, shape)  p = com.microsoft.NhwcMaxPool<kernel_shape = [1, 2]>(i)
        y = DequantizeLinear(p, one, zero)"""
    result = legato.load(with_stored(nodes)).convert(dequantize=True).to_onnx()
    (got,) = oracles.on_onnxruntime(result, {"x": GRID + 0.25})
    clipped = np.clip(GRID + 0.25, -100, 155)
    np.testing.assert_array_equal(got[0, 0], np.maximum(clipped[:-1], clipped[1:]))


def test_output_dtype_is_kept():
    text = "(float[4] x) => (float16[4, 4] y) { y = DequantizeLinear<output_dtype = 10>(w, half) }"
    model = legato.load(parsed(text, 23, w=STORED["w"], half=STORED["half"]))
    (got,) = legato.Session(model.convert(dequantize=True)).run(None, {"x": GRID[0]})
    np.testing.assert_array_equal(got, np.float16(STORED["w"] / 2), strict=True)


@pytest.mark.parametrize(
    "node", ["GatherBlockQuantized(w, rows)", "QGemm(w, one, zero)", "DynamicQuantizeLSTM(x, w)"]
)
def test_a_node_that_lacks_operands_is_refused(node):
    with pytest.raises(legato.LegatoError, match="is not a valid"):
        legato.load(with_stored(f"y = com.microsoft.{node}")).convert(dequantize=True)


@pytest.mark.parametrize("scale", [0.02, -0.02])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    "on_codes",
    [
        "Identity(q)",
        "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(q)",
        "ReduceMin(q)",
        "Max(q, z)",
        "Trilu(q)",
    ],
)
def test_codes_keep_their_meaning_at_any_scale(on_codes, is_fed, scale):
    text = f"""(float[1,2,4,4] x {", float s" * is_fed}) => (y) {{
        q = QuantizeLinear(x, s, z)  r = {on_codes}  y = DequantizeLinear(r, s, z) }}"""
    s = {"s": np.array(scale, "f")}
    model = parsed(text, 21, z=np.int8(40), **({} if is_fed else s))
    feeds = {"x": 2 * noise(1, 2, 4, 4)} | (s if is_fed else {})
    result = legato.load(model).convert(dequantize=True).to_onnx()
    got, expected = (ReferenceEvaluator(each).run(None, feeds)[0] for each in (result, model))
    np.testing.assert_allclose(got, expected, atol=0.011)


def test_scales_of_both_signs_clip_each_channel_to_its_range():
    text = "(float[n,2] x) => (y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    model, x = parsed(text, s=np.float32([0.01, -0.01]), z=np.uint8([0, 0])), 2 * noise(30, 2)
    result = legato.load(model).convert(dequantize=True).to_onnx()
    expected = np.clip(x, [0, -2.55], [2.55, 0])
    np.testing.assert_allclose(oracles.on_onnxruntime(result, {"x": x})[0], expected, atol=1e-5)
