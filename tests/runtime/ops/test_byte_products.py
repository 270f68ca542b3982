"""Products of 8-bit integers are exact, and every spelling of one reaches the same kernel."""

import itertools

import numpy as np
import pytest

from legato.runtime.kernels.dots import LEFT_BYTES
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

BYTE_PRODUCT = {f"product of {LEFT_BYTES}"}
signs = pytest.mark.parametrize(
    ("left", "right"), list(itertools.product(["uint8", "int8"], repeat=2))
)


def any_bytes(dtype, *shape, seed=0):
    """Mostly the ends of the range, where an instruction that saturates would show."""
    info, random = np.iinfo(dtype), np.random.default_rng(seed)
    between = random.integers(info.min, info.max + 1, shape)
    return np.choose(random.integers(0, 3, shape), [info.min, info.max, between]).astype(dtype)


def convolved(x, w, groups=1, stride=1, pad=0):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    windows = windows[:, :, ::stride, ::stride]
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    y = np.einsum("bgcyxij,gfcij->bgfyx", windows, w.reshape(groups, -1, *w.shape[1:]))
    return y.reshape(len(x), -1, *y.shape[3:])


@signs
@pytest.mark.parametrize(("depth", "n"), [(1, 1), (7, 19), (64, 130), (2502, 33)])
def test_a_matrix_product_is_exact(left, right, depth, n):
    b, b_zero = any_bytes(right, depth, n), any_bytes(right, n, seed=1)
    text = f"({left}[s, m, {depth}] a, {left} za) => (y) {{ y = MatMulInteger(a, b, za, zb) }}"
    model = Watched(parsed(text, b=b, zb=b_zero))
    for rows in (1, 5, 40):
        a, a_zero = any_bytes(left, 2, rows, depth, seed=rows), any_bytes(left, seed=rows)
        (y,) = model.run(a=a, za=a_zero)
        np.testing.assert_array_equal(y, (a.astype(int) - a_zero) @ (b.astype(int) - b_zero))
    assert model.products == BYTE_PRODUCT


@pytest.mark.parametrize("depth", [16, 20, 44, 2200])
@pytest.mark.parametrize("share", [0.002, 0.1, 0.6])
def test_large_neighbours_among_small_weights_are_exact(depth, share):
    """With AVX2 they are multiplied apart from the others. A pair that sums to 129 is the least."""
    random = np.random.default_rng(depth)
    large = random.choice([-128, -65, -64, 64, 65, 127], (depth // 2, 1, 141))
    large = large - np.sign(large) * random.integers(0, 2, (depth // 2, 2, 141))
    is_large = random.random((depth // 2, 1, 141)) < share
    b = np.where(is_large, large, random.integers(-9, 9, large.shape)).reshape(depth, -1)
    text = f"(uint8[m, {depth}] a) => (y) {{ y = MatMulInteger(a, b) }}"
    model = Watched(parsed(text, b=b.astype(np.int8)), threads=1)
    for rows in (1, 2, 7, 23):
        a = any_bytes("uint8", rows, depth, seed=rows)
        np.testing.assert_array_equal(model.run(a=a)[0], a @ b)


@signs
def test_the_largest_products_do_not_saturate(left, right):
    for ends in itertools.product(["min", "max"], repeat=2):
        a, b = (getattr(np.iinfo(dtype), end) for dtype, end in zip((left, right), ends))
        text = f"({left}[3, 4096] a) => (y) {{ y = MatMulInteger(a, b) }}"
        (y,) = Watched(parsed(text, b=np.full((4096, 20), b, right))).run(
            a=np.full((3, 4096), a, left)
        )
        np.testing.assert_array_equal(y, np.full((3, 20), 4096 * a * b))


@signs
@pytest.mark.parametrize(
    ("channels", "filters", "side", "groups", "stride", "pad"),
    [(3, 20, 5, 1, 2, 2), (8, 9, 1, 1, 1, 0), (12, 10, 3, 2, 1, 1), (37, 37, 3, 37, 2, 1),
     (6, 12, 2, 6, 1, 0), (60, 33, 3, 3, 1, 1), (24, 40, 3, 1, 2, 1), (1, 8, 3, 1, 1, 1),
     (9, 12, 2, 3, 1, 0), (112, 112, 2, 112, 1, 0), (80, 80, 5, 80, 1, 2), (5, 5, 3, 5, 1, 1)],
)  # fmt: skip
def test_a_convolution_is_exact(left, right, channels, filters, side, groups, stride, pad):
    w = any_bytes(right, filters, channels // groups, side, side)
    x_zero, w_zero = any_bytes(left, seed=1), any_bytes(right, filters, seed=2)
    form = f"group = {groups}, strides = {[stride] * 2}, pads = {[pad] * 4}"
    text = f"({left}[n, {channels}, h, 9] x) => (y) {{ y = ConvInteger<{form}>(x, w, zx, zw) }}"
    model = Watched(parsed(text, w=w, zx=x_zero, zw=w_zero))
    for batch, height in ((1, 6), (3, 11)):
        x = any_bytes(left, batch, channels, height, 9, seed=3)
        operands = x.astype(int) - x_zero, w.astype(int) - w_zero[:, None, None, None]
        np.testing.assert_array_equal(model.run(x=x)[0], convolved(*operands, groups, stride, pad))
    assert "product" not in model.products


@pytest.mark.parametrize("weight", [-128, -120, 119, 127])
def test_the_largest_depthwise_sums_do_not_saturate(weight):
    """With AVX2, the digits of these weights are the largest."""
    text = "(uint8[1, 48, 7, 9] x) => (y) { y = ConvInteger<group = 48>(x, w) }"
    model = Watched(parsed(text, w=np.full((48, 1, 7, 7), weight, np.int8)))
    (y,) = model.run(x=np.full((1, 48, 7, 9), 255, np.uint8))
    np.testing.assert_array_equal(y, 49 * 255 * weight)


def quantized(x, scale, zero):
    info = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, info.min, info.max).astype(zero.dtype)


@signs
@pytest.mark.parametrize("op", ["Conv", "Gemm", "MatMul"])
def test_a_float_op_between_quantizers_is_computed_in_bytes(left, right, op):
    shape = {"Conv": (24, 16, 3, 3), "Gemm": (24, 48), "MatMul": (48, 24)}[op]
    w, zw = any_bytes(right, *shape), np.full(24, 0 if right == "int8" else 120, right)
    sw, bias = np.linspace(0.002, 0.004, 24, dtype=np.float32), noise(24)
    sx, zx, sy = np.float32(0.03), np.array(100 if left == "uint8" else -9, left), np.float32(0.07)
    product = {"Conv": "Conv(dx, dw, bias)", "Gemm": "Gemm<transB = 1>(dx, dw, bias)"}
    x = noise(2, 16, 7, 7) if op == "Conv" else noise(11, 48)
    text = f"""(float{list(x.shape)} x) => (y) {{
        qx = QuantizeLinear(x, sx, zx)
        dx = DequantizeLinear(qx, sx, zx)
        dw = DequantizeLinear<axis = {int(op == "MatMul")}>(w, sw, zw)
        sums = {product.get(op, "MatMul(dx, dw)")}
        rectified = Relu(sums)
        y = QuantizeLinear(rectified, sy, zx)
    }}"""
    model = Watched(parsed(text, w=w, sw=sw, zw=zw, sx=sx, zx=zx, sy=sy, bias=bias))
    dx = (quantized(x, sx, zx).astype(float) - zx) * sx
    by_filter = w if op == "MatMul" else np.moveaxis(w, 0, -1)
    dw = (by_filter.astype(float) - zw) * sw
    if op == "Conv":
        sums = convolved(dx, np.moveaxis(dw, -1, 0)) + bias[:, None, None]
    else:
        sums = dx @ dw + (bias if op == "Gemm" else 0)
    steps = np.minimum(np.maximum(sums, 0) / sy + zx, np.iinfo(left).max)
    assert np.abs(model.run(x=x)[0] - steps).max() <= 0.5001
    assert model.products == BYTE_PRODUCT


@pytest.mark.parametrize(
    ("channels", "groups", "side"), [(24, 24, 3), (24, 1, 1), (3, 1, 3), (6, 1, 1)]
)
def test_few_filters_between_quantizers(channels, groups, side):
    """They stay bytes, unless the channels are too few, and yet more than a picture's."""
    w, sw = any_bytes("int8", 24, channels // groups, side, side), np.float32(0.002)
    x, sx, zx = any_bytes("uint8", 2, channels, 7, 6), np.float32(0.03), np.uint8(100)
    text = f"""(uint8{list(x.shape)} x) => (y) {{
        dx = DequantizeLinear(x, sx, zx)
        dw = DequantizeLinear(w, sw)
        sums = Conv<group = {groups}, pads = [1, 1, 1, 1]>(dx, dw)
        y = QuantizeLinear(sums, sx, zx)
    }}"""
    model = Watched(parsed(text, w=w, sw=sw, sx=sx, zx=zx))
    steps = convolved(x.astype(float) - zx, w * float(sw), groups, pad=1) + zx
    assert np.abs(model.run(x=x)[0] - steps.clip(0, 255)).max() <= 0.5001
    if groups == 1:
        assert (model.products == BYTE_PRODUCT) == (channels != 6)


def test_dynamic_quantization_is_computed_in_bytes():
    b, x = any_bytes("int8", 40, 30), noise(9, 40)
    text = """(float[m, 40] x) => (y, q, zero) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, b, zero)
    }"""
    model = Watched(parsed(text, b=b))
    y, q, zero = model.run(x=x)
    np.testing.assert_array_equal(y, (q.astype(int) - zero) @ b)
    assert model.products == BYTE_PRODUCT
