"""Quantized models compute on LiteRT's int8 tensors."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from legato.litert.integers import layers
from tests import oracles
from tests.commandline import legato_command
from tests.litert.running import File, assert_right, written
from tests.quantizer import networks
from tests.textual import noise, parsed

STEP = 1 / 16
PAIR = re.compile(r"(\w+) = Pair\((\w+), ([\d.]+), (\d+)\)")
X = noise(2, 4, 6, 6)


def quantized(text, dtype=np.uint8, **weights):
    """`Pair(x, step, zero)` rounds, with `zero` counted from the lowest code.

    A weight that is given as `(codes, scales, zeros, axis)` is dequantized.
    """
    stored, decoders = {}, []

    def spelled(found):
        y, x, step, zero = found.groups()
        stored[f"{y}_s"] = np.float32(step)
        stored[f"{y}_z"] = dtype(np.iinfo(dtype).min + int(zero))
        grid = f"{y}_s, {y}_z"
        return f"{y}_q = QuantizeLinear({x}, {grid}) {y} = DequantizeLinear({y}_q, {grid})"

    for name, weight in weights.items():
        if isinstance(weight, tuple):
            parts = [f"{name}_{part}" for part in "qsz"]
            stored |= zip(parts, weight)
            decoders.append(f"{name} = DequantizeLinear<axis = {weight[3]}>({', '.join(parts)})")
        else:
            stored[name] = weight
    text = PAIR.sub(spelled, text).replace("{", "{ " + " ".join(decoders), 1)
    return parsed(text, 21, **stored)


def weight(*shape, axis=None, zero=np.int8(0)):  # noqa: B008
    codes = np.random.default_rng(1).integers(-60, 60, shape) + zero
    scales = 0.003 if axis is None else np.linspace(0.001, 0.005, shape[axis])
    zeros = np.full(np.shape(scales), zero)
    return codes.astype(zero.dtype), np.float32(scales), zeros, axis or 0


def between_pairs(body, result=f"{STEP}, 120", dtype=np.uint8, **weights):
    """`body` makes r of a and b, whose levels differ."""
    text = f"""(float[2, 4, 6, 6] x) => (float[] y) {{
        a = Pair(x, 0.03, 130) b = Pair(x, 0.05, 100) {body} y = Pair(r, {result}) }}"""
    source = quantized(text, dtype, **weights)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    return source


def assert_within(steps, file, source, feeds=None):
    feeds = feeds or {"x": X}
    (expected,) = oracles.on_onnxruntime(source, feeds)
    assert len(np.unique(expected)) > 4
    np.testing.assert_allclose(file(feeds)["y"], expected, rtol=0, atol=1.01 * steps)


def types_of(file, builtin):
    """The dtypes of the operands and results of the one such node."""
    graph = file.model.subgraphs[0]
    (node,) = (node for node, op in zip(graph.operators, file.ops) if op == builtin)
    dtypes = {x["index"]: np.dtype(x["dtype"]).name for x in file.loaded.get_tensor_details()}
    return [dtypes[index] for index in (*node.inputs, *node.outputs) if index >= 0]


BIAS = noise(4)
ON_CODES = {
    "CONV_2D": ("c = Conv<pads=[1, 1, 1, 1]>(a, w, bias) r = Relu(c)", weight(4, 4, 3, 3, axis=0)),
    "DEPTHWISE_CONV_2D": ("r = Conv<group = 4>(a, w, bias)", weight(4, 1, 3, 3, axis=0)),
    "TRANSPOSE_CONV": ("r = ConvTranspose<strides = [2, 2]>(a, w)", weight(4, 3, 2, 2, axis=1)),
    "FULLY_CONNECTED": ("m = MatMul(a, w) r = Add(m, bias)", weight(6, 4, axis=1)),
    "BATCH_MATMUL": ("r = MatMul(a, b)", None),
    "ADD": ("r = Add(a, w)", weight(4, 1, 1)),
    "SUB": ("t = Transpose<perm = [0, 1, 3, 2]>(b) r = Sub(a, t)", None),
    "MUL": ("r = Mul(a, b)", None),
    "MEAN": ("r = GlobalAveragePool(a)", None),
    "CONCATENATION": ("r = Concat<axis = 1>(a, b)", None),
    "MAX_POOL_2D": ("r = MaxPool<kernel_shape = [3, 3], pads = [2, 0, 0, 1]>(a)", None),
    "HARD_SWISH": ("r = HardSwish(a)", None),
    "LEAKY_RELU": ("r = LeakyRelu<alpha = 0.3>(a)", None),
    "GELU": ("r = Gelu(a)", None),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("builtin", ON_CODES)
def test_a_node_between_pairs_computes_in_int8(builtin, dtype, tmp_path):
    body, w = ON_CODES[builtin]
    source = between_pairs(body, dtype=dtype, bias=BIAS, **({"w": w} if w else {}))
    file = written(source, tmp_path)
    assert set(types_of(file, builtin)) - {"int32"} == {"int8"}
    assert file.ops.count("DEQUANTIZE") == 1
    assert_within(STEP, file, source)


FIXED_LEVELS = {
    "LOGISTIC": ("Sigmoid", 1 / 256, 0),
    "SOFTMAX": ("Softmax", 1 / 256, 0),
    "TANH": ("Tanh", 1 / 128, 128),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("builtin", FIXED_LEVELS)
def test_a_kernel_with_fixed_levels_serves_a_model_that_has_those(builtin, dtype, tmp_path):
    op, step, zero = FIXED_LEVELS[builtin]
    source = between_pairs(f"r = {op}(a)", f"{step}, {zero}", dtype)
    file = written(source, tmp_path)
    assert types_of(file, builtin) == ["int8", "int8"]
    assert_within(step, file, source)


@pytest.mark.parametrize("factor", [0.3, 2])
@pytest.mark.parametrize("builtin", FIXED_LEVELS)
def test_a_result_on_other_levels_is_rounded_only_once(builtin, factor, tmp_path):
    op, step, zero = FIXED_LEVELS[builtin]
    source = between_pairs(f"r = {op}(a)", f"{step * factor}, {zero}")
    assert_within(1e-6, written(source, tmp_path), source)


def test_a_weight_with_a_zero_point_takes_the_kernel_for_uint8(tmp_path):
    source = between_pairs(
        "r = Conv(a, w, bias)", w=weight(4, 4, 3, 3, zero=np.uint8(90)), bias=BIAS
    )
    file = written(source, tmp_path)
    assert types_of(file, "CONV_2D") == ["uint8", "uint8", "int32", "uint8"]
    assert_within(STEP, file, source)


def test_a_pruned_channel_does_not_keep_its_layer_in_floats(tmp_path):
    """In the steps of its sums, one bias needs 35 bits. The other channel has no gain left."""
    codes, _, zeros, axis = weight(4, 4, 3, 3, axis=0)
    w = codes, np.float32([0.003, 1e-9, 1e-20, 0.002]), zeros, axis
    source = between_pairs("r = Conv(a, w, bias)", w=w, bias=np.float32([0.5, 1, 0, -1]))
    file = written(source, tmp_path)
    assert types_of(file, "CONV_2D") == ["int8", "int8", "int32", "int8"]
    assert_within(STEP, file, source)


IN_FLOATS = {
    "no kernel": ("SIN", "r = Sin(a)", f"{STEP}, 120", {}),
    "an average in other steps": (
        "AVERAGE_POOL_2D", "r = AveragePool<kernel_shape = [2, 2]>(a)", "0.01, 128", {},
    ),
    "a float weight": ("CONV_2D", "r = Conv(a, w)", f"{STEP}, 120", {"w": noise(4, 4, 1, 1)}),
    "steps by input": ("CONV_2D", "r = Conv(a, w)", "0.01, 120", {"w": weight(4, 4, 1, 1, axis=1)}),
    "a bias beyond 32 bits": (
        "CONV_2D", "r = Conv(a, w, bias)", "0.01, 120",
        {"w": weight(4, 4, 1, 1), "bias": np.float32([0, 0, 1e6, -1e6])},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("builtin", "body", "grid", "weights"), IN_FLOATS.values(), ids=IN_FLOATS)
def test_what_no_integer_kernel_gets_right_computes_in_floats(
    builtin, body, grid, weights, tmp_path
):
    source = between_pairs(body, grid, **weights)
    file = written(source, tmp_path)
    assert set(types_of(file, builtin)) == {"float32"}
    assert_within(float(grid.split(",")[0]), file, source)


def test_qlinear_ops_with_integer_ends_keep_them_and_tell_their_scales(tmp_path):
    text = """(uint8[n, 4, 6, 6] x) => (uint8[n, 4, 4, 4] y) {
        y = QLinearConv(x, xs, xz, w, ws, wz, ys, yz, bias) }"""
    source = parsed(
        text, **dict(zip(("w", "ws", "wz"), weight(4, 4, 3, 3, axis=0))),
        xs=np.float32(0.25), xz=np.uint8(100), ys=np.float32(0.5), yz=np.uint8(7),
        bias=np.int32([900, -900, 0, 5000]),
    )  # fmt: skip
    file = written(source, tmp_path)
    assert types_of(file, "CONV_2D") == ["int8", "int8", "int32", "int8"]
    assert (file.inputs["x"]["quantization"], file.outputs["y"]["quantization"]) == (
        (0.25, 100),
        (0.5, 7),
    )
    assert_within(1, file, source, {"x": (X * 30 + 100).clip(0, 255).astype(np.uint8)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_pool_of_the_codes_themselves_is_one_builtin(dtype, tmp_path):
    text = """(float[n, 4, h, w] x) => (float[n, 4, ?, ?] y) { q = QuantizeLinear(x, s, z)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(q)
        y = DequantizeLinear(p, s, z) }"""
    source = parsed(text, s=np.float32(0.03), z=dtype(50))
    file = written(source, tmp_path)
    assert types_of(file, "MAX_POOL_2D") == ["int8", "int8"]
    assert_within(1e-6, file, source, {"x": X - 1})


def test_weights_alone_stay_bytes_and_compute_exactly(tmp_path):
    text = "(int64[n] x) => (float[n, 200] y) { e = Gather(table, x) y = MatMul(e, w) }"
    source = quantized(text, table=weight(200, 200), w=weight(200, 200, axis=1))
    file = written(source, tmp_path)
    assert file.size < 1.2 * 2 * 200 * 200
    assert types_of(file, "GATHER")[0] == "int8"
    assert_within(1e-5, file, source, {"x": np.array([3, 199, -1])})


@pytest.mark.parametrize("depth", [32, 200, 256])
def test_weights_of_four_bits_make_the_file_smaller(depth, tmp_path):
    text = f"(float[n, {depth}] x) => (float[n, 300] y) {{ y = MatMul(x, w) }}"
    small = legato.load(parsed(text, 21, w=noise(depth, 300))).quantize(
        weights="int4", target="litert"
    )
    file = written(source := small.to_onnx(), tmp_path)
    assert file.size < 0.42 * 4 * depth * 300
    assert "TRANSPOSE" not in file.ops
    assert_right(file, source, {"x": noise(3, depth)})


@pytest.mark.parametrize(("axis", "blocks"), [(0, (2, 6, 7)), (-1, (5, 6, 2))])
def test_signed_blocks_are_decoded_along_any_axis(axis, blocks, tmp_path):
    text = f"""(float[5, 6, 7] x) => (float[5, 6, 7] y) {{
        w = DequantizeLinear<axis = {axis}, block_size = 4>(codes, scales) y = Mul(x, w) }}"""
    codes = np.random.default_rng(0).integers(-8, 8, (5, 6, 7))
    scales, x = abs(noise(*blocks)), noise(5, 6, 7)
    source = parsed(text, 21, codes=codes.astype(ml_dtypes.int4), scales=scales)
    expected = x * codes * scales.repeat(4, axis)[:5, :6, :7]
    np.testing.assert_allclose(written(source, tmp_path)({"x": x})["y"], expected, rtol=1e-6)


def test_a_decoded_weight_may_be_an_output(tmp_path):
    source = quantized("(float[1] x) => (float[3, 4] y, float[1] z) { z = Neg(x) }", y=weight(3, 4))
    got = written(source, tmp_path)({"x": noise(1)})["y"]
    np.testing.assert_allclose(got, weight(3, 4)[0] * 0.003, rtol=1e-6)


@pytest.fixture
def four_bits(tmp_path):
    """At that level onnxruntime rounds x to bytes."""
    text = """(float[n, 64] x) => (float[n, 16] y) { y = com.microsoft.MatMulNBits
        <K = 64, N = 16, bits = 4, block_size = 32, accuracy_level = 4>(x, w, scales) }"""
    w = np.random.default_rng(0).integers(0, 256, (16, 2, 16), np.uint8)
    source = parsed(text, 21, ["com.microsoft"], w=w, scales=abs(noise(32)))
    onnx.save(source, path := tmp_path / "four_bits.onnx")
    return path


def test_check_holds_a_product_to_its_formula_whatever_its_accuracy_level(four_bits):
    out = four_bits.with_suffix(".tflite")
    outcome = legato_command("convert", four_bits, "-o", out, "--check")
    assert outcome.status == 0, outcome.out
    assert "accuracy_level 0" in outcome.out


def test_onnxruntime_as_an_engine_may_round_as_the_accuracy_level_allows(four_bits):
    outcome = legato_command("conform", four_bits, "--engine", "onnxruntime")
    assert outcome.status == 0, outcome.out


@pytest.fixture
def layered(tmp_path):
    body = "c = Conv(a, w, bias) d = Pair(c, 0.02, 128) r = Conv(d, w)"
    source = between_pairs(body, "0.015625, 120", w=weight(4, 4, 3, 3, axis=0), bias=BIAS)
    onnx.save(source, path := tmp_path / "layered.onnx")
    return path


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128)])
def test_retyped_ends_are_codes_and_no_float_is_left(layered, dtype, shift):
    flags = "--channels-last", "x,y", "--retype", f"x={dtype}", "--retype", f"y={dtype}"
    outcome = legato_command(
        "convert", layered, "-o", out := layered.with_suffix(".tflite"), *flags
    )
    assert f"y is {dtype} codes: scale 0.015625, zero point {120 + shift}" in outcome.out
    file = File(out)
    assert [op for op in file.ops if dtype == "int8" or op != "QUANTIZE"] == ["CONV_2D"] * 2
    (scale, zero), (step, offset) = (
        file.inputs["x"]["quantization"],
        file.outputs["y"]["quantization"],
    )
    codes = (np.rint(X / np.float32(scale)) + zero).clip(shift, 255 + shift).astype(dtype)
    got = (file({"x": np.moveaxis(codes, 1, -1)})["y"].astype(float) - offset) * step
    (expected,) = oracles.on_onnxruntime(onnx.load(layered), {"x": X})
    np.testing.assert_allclose(np.moveaxis(got, -1, 1), expected, rtol=0, atol=step)


def test_check_excuses_litert_its_rounding(tmp_path):
    """Its kernel rescales by a rounded factor, so that some results are a step off."""
    source = between_pairs("r = LeakyRelu<alpha = 0.1>(a)", "0.0137, 28")
    onnx.save(source, path := tmp_path / "rough.onnx")
    outcome = legato_command("convert", path, "-o", out := tmp_path / "rough.tflite", "--check")
    assert outcome.status == 0, outcome.out
    assert abs(File(out)({"x": X})["y"] - oracles.on_onnxruntime(source, {"x": X})[0]).max() > 0.01


def test_check_finds_a_wrong_bias(layered, monkeypatch):
    as_bias = layers.as_bias
    monkeypatch.setattr(layers, "as_bias", lambda bias, *rest: as_bias(bias + 0.1, *rest))
    outcome = legato_command("convert", layered, "-o", layered.with_suffix(".tflite"), "--check")
    assert outcome.status == 1
    assert "up to node 'n6' (QuantizeLinear)" in outcome.out


def relative_error(got, source, feeds):
    (expected,) = oracles.on_onnxruntime(source, feeds)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def test_quantize_writes_a_file_of_only_integers_whose_error_it_tells(tmp_path):
    onnx.save(source := networks.residual_network(), path := tmp_path / "float.onnx")
    np.savez(data := tmp_path / "data.npz", x=noise(256, 3, 12, 12))
    flags = "--data", data, "--retype", "x=int8", "--retype", "y=int8", "--json"
    told = legato_command("quantize", path, "-o", out := tmp_path / "small.tflite", *flags).json
    file, x, y = File(out), told["codes"]["x"], told["codes"]["y"]
    assert np.float32 not in {each["dtype"] for each in file.loaded.get_tensor_details()}
    unseen = noise(64, 3, 12, 12, seed=5)
    codes = (np.rint(unseen / x["scale"]) + x["zero_point"]).clip(-128, 127)
    got = (file({"x": codes})["y"].astype(float) - y["zero_point"]) * y["scale"]
    assert relative_error(got, source, {"x": unseen}) < min(0.06, 1.3 * told["error"])


def test_a_spelled_gelu_stays_one_op_where_only_weights_are_quantized(tmp_path):
    text = """(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)
        d = Div(a, root) e = Erf(d) p = Add(e, one) m = Mul(a, p) y = Mul(m, half) }"""
    numbers = dict(zip(("root", "one", "half"), np.float32([2**0.5, 1, 0.5])))
    source = parsed(text, 13, w=noise(64, 64), **numbers)
    legato.load(source).quantize(target="litert").save(out := tmp_path / "small.tflite")
    file, feeds = File(out), {"x": noise(8, 64, seed=5)}
    assert file.ops == ["DEQUANTIZE", "FULLY_CONNECTED", "GELU"]
    assert relative_error(file(feeds)["y"], source, feeds) < 0.02


def test_quantize_keeps_all_nodes_in_integers_where_floats_would_not_help():
    """The product's own operand has too few levels."""
    text = "(float[n, 16] x) => (float[n, 16] y) { a = MatMul(x, w) y = Gelu(a) }"
    w = noise(16, 16)
    source = legato.load(parsed(text, 20, w=w - w.mean(0)))
    small = source.quantize({"x": noise(256, 16) + 200}, target="litert")
    assert small.quantization.error > 0.1
    assert small.to_onnx().graph.node[-1].op_type == "DequantizeLinear"


def test_quantize_leaves_only_products_in_integers_where_all_nodes_lose_too_much(tmp_path):
    text = """(float[n, 16] x) => (float[n, 16] y) {
        a = MatMul(x, w) b = Abs(a) lifted = Add(b, offset) s = Sin(lifted) y = MatMul(s, w) }"""
    source = parsed(text, w=noise(16, 16) / 4, offset=np.float32(200))
    small = legato.load(source).quantize({"x": noise(256, 16)}, target="litert")
    assert "only products are in integers" in str(small.quantization)
    small.save(out := tmp_path / "small.tflite")
    feeds = {"x": noise(32, 16, seed=5)}
    assert relative_error(File(out)(feeds)["y"], source, feeds) < 0.05
