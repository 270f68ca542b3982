"""Quantized weights keep their width and their meaning."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import assert_alike, noise, op_types, parsed

F = np.float32
CODES = np.int8(np.clip(40 * noise(128, 96), -127, 127))
X = noise(2, 128, seed=1)
ENDS = "(float[2,128] x) => (float[2,96] y)"
STEPS = {"s": F(0.03), "t": F(0.01), "u": F(0.1), "z": np.uint8(128), "o": np.int8(0)}
LAYERS = {
    "pairs": """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = DequantizeLinear(w, t, o) y = MatMul(a, b)""",
    "transposed": """b = DequantizeLinear(w, t, o) c = Transpose(b)
        y = Gemm<transB = 1, alpha = 0.5>(x, c)""",
    "operator": """q = QuantizeLinear(x, s, z) r = QLinearMatMul(q, s, z, w, t, o, u, z)
        y = DequantizeLinear(r, u, z)""",
    "dynamic": """q, d, e = DynamicQuantizeLinear(x) n = MatMulInteger(q, w, e, o)
        f = Cast<to = 1>(n) g = Mul(d, t) y = Mul(f, g)""",
}


def layer(name):
    steps = {key: value for key, value in STEPS.items() if f" {key}" in LAYERS[name]}
    return parsed(f"{ENDS} {{ {LAYERS[name]} }}", 19, w=CODES, **steps)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("target", ["qnn", "rknn", "tensorrt", "webnn"])
def test_weights_stay_bytes(target, name):
    source = layer(name)
    if (target, name) == ("rknn", "dynamic"):  # whose compiler crashes on the zero point
        with pytest.raises(legato.LegatoError, match=r"no Cast with out\.dtype=uint8"):
            legato.load(source).legalize(target)
        return
    model = legato.load(source).legalize(target).to_onnx()
    stored = map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert [array.nbytes for array in stored if array.nbytes > 1000] == [CODES.nbytes]
    assert_alike(model, source, 0.01, x=X)


def test_a_convolution_stays_one_where_its_zero_points_are_refused():
    text = """(float[1,8,6,6] x) => (float[1,16,4,4] y) { q = QuantizeLinear(x, s, z)
        r = QLinearConv(q, s, z, w, t, o, u, z, b) y = DequantizeLinear(r, u, z) }"""
    weights = {"w": CODES[:12].reshape(16, 8, 3, 3), "b": np.arange(16, dtype=np.int32) * 500}
    source = parsed(text, 19, **STEPS | {"z": np.uint8(100)}, **weights)
    model = legato.load(source).legalize("tensorrt").to_onnx()
    assert {"Conv", "DequantizeLinear"} <= op_types(model)
    assert_alike(model, source, 0.01, x=noise(1, 8, 6, 6))


def test_blocks_of_four_bits_become_those_of_onnx(legalize_for):
    packed = np.random.default_rng(0).integers(0, 256, (96, 4, 16), np.uint8)
    product = "com.microsoft.MatMulNBits<K = 128, N = 96, bits = 4, block_size = 32>(x, w, s)"
    source = parsed(f"{ENDS} {{ y = {product} }}", 21, ["com.microsoft"], w=packed, s=noise(384))
    model = legalize_for('extends = "onnx"\nstatic_shapes = true', source)
    assert op_types(model) == {"DequantizeLinear", "MatMul"}
    assert model.ByteSize() < 1.1 * source.ByteSize()
    assert_alike(model, source, x=X)


def test_equal_codes_with_different_scales_are_stored_apart():
    text = """(float[1,2] x) => (float[1,2] y) {
        qa = QuantizeLinear(one, sa, z) a = DequantizeLinear(qa, sa, z)
        qb = QuantizeLinear(two, sb, z) b = DequantizeLinear(qb, sb, z)
        p = Add(x, a) y = Mul(p, b) }"""
    source = parsed(text, 19, one=F(1), two=F(2), sa=F(1 / 255), sb=F(2 / 255), z=np.uint8(0))
    model = legato.load(source).legalize("qnn").to_onnx()
    codes = [node.input[0] for node in model.graph.node if node.op_type == "DequantizeLinear"]
    assert len(set(codes)) == 2
    assert_alike(model, source, x=F([[1, 2]]))


@pytest.mark.parametrize("target, grows", [("coreml", True), ("qnn", False)])
def test_the_summary_says_by_how_much_the_weights_grow(tmp_path, target, grows):
    onnx.save(layer("pairs"), source := tmp_path / "m.onnx")
    outcome = legato_command("legalize", source, "-o", tmp_path / "out.onnx", "--target", target)
    assert outcome.status == 0
    assert ("they grow from 12.3 kB to 49.2 kB" in outcome.out) == grows


def test_codes_that_are_an_output_are_exact():
    text = "(uint8[4096,128] x) => (uint8[4096,96] y) { y = QLinearMatMul(x, s, z, w, t, o, u, z) }"
    source = parsed(text, 19, w=CODES, **STEPS)
    x = np.random.default_rng(0).integers(100, 156, (4096, 128), np.uint8)
    model = legato.load(source).legalize("tensorrt")
    sums = np.float32((x.astype(int) - 128) @ CODES) * (STEPS["s"] * STEPS["t"] / STEPS["u"])
    expected = np.clip(np.rint(sums) + 128, 0, 255)
    np.testing.assert_array_equal(oracles.on_onnxruntime(model.to_onnx(), {"x": x})[0], expected)
