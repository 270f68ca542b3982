"""Weights in 4, 8 or 16 bits are decoded inside the product, and its input gradient."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from legato.autodiff.options import StepOptions
from legato.autodiff.step import StepGraph
from legato.quantized.gguf import BLOCK_TYPES
from legato.runtime import encodings
from tests import oracles
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

ROWS = (1, 3, 4, 5, 29)


def check(model, weights, element, gradient=True):
    """`y` is `x @ weights`, whatever the number of rows."""
    depth, n = weights.shape
    forward = Watched(model)
    for rows in ROWS:
        x = noise(rows, depth, seed=rows)
        oracles.assert_close(forward.run(x=x), [np.float32(x.astype(float) @ weights)])
    assert forward.products == {f"product with {element}"}
    if gradient:
        step = StepGraph(legato.load(model).module, StepOptions(wrt=["x"]))
        backward, dy = Watched(legato.Model(step.whole())), noise(9, n)
        dx = backward.run(x=noise(9, depth), y_grad=dy)[1]
        oracles.assert_close([dx], [np.float32(dy.astype(float) @ weights.T)])
        assert backward.products == {f"product with {element}"}


def packed(levels, bits):
    levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
    fields = levels.reshape(len(levels), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("depth", "n", "block"), [(320, 70, 32), (275, 131, 128)])
def test_matmul_n_bits(bits, zeros, depth, n, block):
    random, blocks = np.random.default_rng(0), -(-depth // block)
    levels, scales = random.integers(0, 2**bits, (n, blocks * block)), noise(n, blocks)
    points = (
        random.integers(0, 2**bits, (n, blocks)) if zeros else np.full((n, blocks), 2**bits // 2)
    )
    stored = {"b": packed(levels, bits).reshape(n, blocks, -1), "s": scales}
    if zeros:
        stored["z"] = packed(points, bits) if zeros == "packed" else np.float32(points)
    form = f"K = {depth}, N = {n}, bits = {bits}, block_size = {block}"
    text = f"""(float[m, {depth}] x) => (float[m, {n}] y) {{
        y = com.microsoft.MatMulNBits<{form}>(x, {", ".join(stored)})
    }}"""
    weights = (levels - points.repeat(block, 1)) * scales.repeat(block, 1)
    model = parsed(text, domains=["com.microsoft"], **stored)
    check(model, weights[:, :depth].T, f"int{max(bits, 4)}")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_scales_are_halved_only_if_nothing_is_lost(dtype, has_zeros):
    """It is also deep enough for several passes, and large enough to be shared for one row."""
    depth, n, random = 1632, 210, np.random.default_rng(0)
    levels, scales = random.integers(0, 16, (n, depth)), noise(n, depth // 32)
    scales[:-1] = scales[:-1].astype(np.float16 if dtype == np.float32 else dtype)
    scales = scales.astype(dtype).astype(np.float32)
    stored = {"b": packed(levels, 4).reshape(n, -1, 16), "s": scales}
    points = np.full(scales.shape, 8)
    if has_zeros:
        points += random.integers(-1, 2, scales.shape)
        stored["z"] = packed(points, 4)
    form = {"K": depth, "N": n, "bits": 4, "block_size": 32}
    text = f"""(float[m, {depth}] x) => (float[m, {n}] y) {{
        y = com.microsoft.MatMulNBits<{", ".join(f"{a} = {b}" for a, b in form.items())}>
            (x, {", ".join(stored)})
    }}"""
    weights = (levels - points.repeat(32, 1)) * scales.repeat(32, 1)
    check(parsed(text, domains=["com.microsoft"], **stored), weights.T, "int4")
    array = encodings.pack(encodings.BLOCKS, form, 1, *stored.values())
    block_bytes = 16 + (1 + has_zeros) * np.dtype(dtype).itemsize
    assert array.nbytes <= 64 + 256 * depth // 32 * block_bytes


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("axis", "block", "shape"),
    [(0, 16, (5, 90)), (1, 32, (75, 3)), (1, 0, (90,)), (0, 0, (75,)), (0, 0, ())],
)
def test_dequantize_linear(dtype, axis, block, shape):
    random, info = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    levels, zero = (random.integers(info.min, info.max + 1, each) for each in ((75, 90), shape))
    scale = noise(*shape)

    def spread(x):
        if block:
            return x.repeat(block, axis)[:75, :90]
        return np.expand_dims(x, 1 - axis) if shape else x

    text = f"""(float[m, 75] x) => (float[m, 90] y) {{
        w = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s, z)
        y = MatMul(x, w)
    }}"""
    model = parsed(text, 21, q=levels.astype(dtype), s=scale, z=np.asarray(zero).astype(dtype))
    check(model, (levels - spread(zero)) * spread(scale), f"int{info.bits}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_that_are_cast(dtype):
    w = noise(77, 50).astype(dtype)
    text = "(float[m, 77] x) => (float[m, 50] y) { w = Cast<to = 1>(h) y = MatMul(x, w) }"
    check(parsed(text, h=w), w.astype(float), w.dtype.name)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_float32_is_halved_only_if_nothing_is_lost(dtype):
    w = noise(513, 520).astype(dtype).astype(np.float32)
    text = "(float[m, 513] x) => (float[m, 520] y) { y = MatMul(x, w) }"
    check(parsed(text, w=w), w, np.dtype(dtype).name, gradient=False)
    w[200, 300] = 1 + 2.0**-20
    model = Watched(parsed(text, w=w))
    np.testing.assert_array_equal(model.run(x=np.eye(513, dtype=np.float32))[0], w)


@pytest.mark.parametrize("format", BLOCK_TYPES)
def test_gguf_blocks(format):
    """Bytes below 64 make no scale that is huge or not a number."""
    elements, size, _ = BLOCK_TYPES[format]
    data = np.random.default_rng(0).integers(0, 64, (40, 256 // elements * size), np.uint8)
    decode = f'DequantizePacked<format = "{format}", shape = [40, 256]>(data)'
    opset = onnx.defs.onnx_opset_version()
    plain = legato.load(parsed(f"() => (float[40, 256] w) {{ w = {decode} }}", opset, data=data))
    (weights,) = oracles.on_onnxruntime(plain.legalize("primitives", opset=21).to_onnx(), {})
    text = f"""(float[m, 256] x, int64[3] ids) => (y, rows) {{
        w = {decode}
        turned = Transpose(w)
        y = MatMul(x, turned)
        rows = Gather(w, ids)
    }}"""
    model, x, ids = Watched(parsed(text, opset, data=data)), noise(2, 256), np.array([39, 0, -2])
    y, rows = model.run(x=x, ids=ids)
    expected = x.astype(float) @ weights.T
    np.testing.assert_allclose(y, expected, atol=1e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(rows, weights[ids])
    assert model.products <= {"product with int4", "product with int8"}


def test_any_other_reader_gets_the_decoded_weight():
    q, scale = np.random.default_rng(0).integers(-128, 128, (40, 48)).astype(np.int8), noise(48)
    text = """(float[m, 40] x, int64[k] ids) => (w, doubled, rows, late, looped) {
        w = DequantizeLinear(q, s)
        doubled = Add(w, w)
        rows = Gather(w, ids)
        found = NonZero(ids)
        places = Squeeze(found, first)
        chosen = Gather(x, places)
        late = MatMul(chosen, w)
        looped = Loop(two, "", late) <body = g (int64 i, bool go, float[a, 48] old) => (go, new) {
            more = MatMul(chosen, w)
            new = Add(old, more)
        }>
    }"""
    model = Watched(parsed(text, q=q, s=scale, first=[0], two=2))
    x, ids, w = noise(4, 40), np.array([3, 0, -1]), q * scale
    late = x[[0, 2]] @ w
    oracles.assert_close(model.run(x=x, ids=ids), [w, 2 * w, w[ids], late, 3 * late])
    assert model.products == {"product with int8"}
