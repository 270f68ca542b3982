"""Sums of bytes become bytes again in the registers of their kernel."""

import numpy as np
import pytest

import legato
from legato.runtime.kernels.dots import LEFT_BYTES
from tests import oracles
from tests.runtime.ops.test_byte_products import any_bytes, convolved
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

SCALE = np.float32(2**-5)


def layer(dtype, channels, filters, groups, side):
    """With scales that are powers of two, so that the arithmetic is exact and has many ties."""
    w = any_bytes("int8", filters, channels // groups, side, side) // 32
    sw = np.float32(2) ** -(3 + np.arange(filters, dtype=np.float32) % 4)
    zero = np.array(np.iinfo(dtype).min + 101, dtype)
    return {"w": w, "sw": sw, "s": SCALE, "z": zero, "bias": (noise(filters) * 64).round() / 64}


def true_sums(x, arrays, groups):
    weights = arrays["w"] * arrays["sw"][:, None, None, None].astype(float)
    sums = convolved(x.astype(float) - arrays["z"], weights, groups, pad=1)
    return sums * SCALE + arrays["bias"][:, None, None]


def codes(values, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(values / SCALE) + zero).clip(limits.min, limits.max)


def run(dtype, channels, groups, rest, arrays):
    """On an image with its channels last. Returns it, the result and the kinds of tasks."""
    text = f"""({dtype}[n, 5, width, {channels}] image) => (out) {{
        x = Transpose<perm = [0, 3, 1, 2]>(image)
        dx = DequantizeLinear(x, s, z)
        dw = DequantizeLinear<axis = 0>(w, sw)
        sums = Conv<group = {groups}, pads = [1, 1, 1, 1]>(dx, dw, bias)
        {rest}
        out = Transpose<perm = [0, 2, 3, 1]>(y)
    }}"""
    model, image = Watched(parsed(text, **arrays)), any_bytes(dtype, 3, 5, 7, channels, seed=4)
    (out,) = model.run(image=image)
    return image.transpose(0, 3, 1, 2), out.transpose(0, 3, 1, 2), model.kinds


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "side"),
    [(16, 5, 1, 1), (16, 24, 1, 3), (20, 41, 1, 1), (3, 130, 1, 3), (16, 16, 16, 3),
     (37, 37, 37, 3), (112, 112, 112, 3), (150, 150, 150, 2)],
)  # fmt: skip
@pytest.mark.parametrize(
    ("activation", "low", "high"),
    [
        ("Identity(sums)", -np.inf, np.inf),
        ("Relu(sums)", 0, np.inf),
        ("Clip(sums, a, b)", -0.7, 1.3),
    ],
)
def test_a_layer_between_quantizers(channels, filters, groups, side, activation, low, high):
    dtype = str(LEFT_BYTES)
    arrays = layer(dtype, channels, filters, groups, side)
    arrays |= {"a": np.float32(low), "b": np.float32(high)}
    rest = f"bounded = {activation} y = QuantizeLinear(bounded, s, z)"
    x, y, kinds = run(dtype, channels, groups, rest, arrays)
    np.testing.assert_array_equal(
        y, codes(true_sums(x, arrays, groups).clip(low, high), arrays["z"])
    )
    assert kinds[-1] != "loop"


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("groups", [1, 32])
def test_a_residual_sum_of_either_sign(dtype, groups):
    arrays = layer(dtype, 32, 32, groups, 3)
    rest = """q = QuantizeLinear(sums, s, z)
        dq = DequantizeLinear(q, s, z)
        both = Add(dq, dx)
        y = QuantizeLinear(both, s, z)"""
    x, y, _ = run(dtype, 32, groups, rest, arrays)
    both = codes(true_sums(x, arrays, groups), arrays["z"]) + x - 2.0 * arrays["z"]
    np.testing.assert_array_equal(y, codes(both * SCALE, arrays["z"]))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_layers_of_either_sign_have_no_loop_between_them(dtype):
    arrays = layer(dtype, 32, 32, 1, 1)
    rest = """q = QuantizeLinear(sums, s, z)
        dq = DequantizeLinear(q, s, z)
        y = Conv(dq, dw)"""
    x, y, kinds = run(dtype, 32, 1, rest, arrays)
    between = (codes(true_sums(x, arrays, 1), arrays["z"]) - arrays["z"]) * SCALE
    np.testing.assert_array_equal(y, convolved(between, arrays["w"]) * arrays["sw"][:, None, None])
    assert kinds[-3:-1] == [f"product of {LEFT_BYTES}"] * 2


@pytest.mark.parametrize(
    ("depth", "factor"), [(2500, 2.0**-12), (8, 2.0**20)], ids=["deep", "huge"]
)
def test_what_the_registers_cannot_do_is_left_to_a_loop(depth, factor):
    a, b = any_bytes(LEFT_BYTES, 9, depth), any_bytes("int8", depth, 20, seed=1)
    text = f"""({LEFT_BYTES}[m, {depth}] a) => (y) {{
        y = QLinearMatMul(a, factor, z, b, one, zb, one, z)
    }}"""
    scales, zero = {"factor": np.float32(factor), "one": np.float32(1)}, np.array(7, LEFT_BYTES)
    model = Watched(parsed(text, b=b, z=zero, zb=np.int8(0), **scales))
    sums = ((a.astype(int) - zero) @ b).astype(np.float32)
    np.testing.assert_array_equal(model.run(a=a)[0], codes(sums * factor * SCALE, zero))
    assert model.kinds[-1] == "loop"


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_only_a_usual_quantizer_changes_its_sign(dtype):
    """A scale of 0 makes NaN, whose code is whatever a Cast of it gives."""
    text = f"""({dtype}[40] x, float scale, float[40] nan) => (y, plain) {{
        dx = DequantizeLinear(x, s, z)
        y = QuantizeLinear(dx, scale, z)
        plain = QuantizeLinear(nan, s, z)
    }}"""
    model = Watched(parsed(text, s=SCALE, z=np.array(3, dtype)))
    feeds = {"x": np.full(40, 3, dtype), "nan": np.full(40, np.nan, np.float32)}
    np.testing.assert_array_equal(*model.run(scale=np.zeros((), np.float32), **feeds))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("scale", [0.03, 0.07])
def test_an_upsampled_image_joins_another_as_bytes(dtype, scale):
    text = f"""({dtype}[n, 5, h, 4] a, {dtype}[n, 3, k, 8] b) => (y) {{
        da = DequantizeLinear(a, sa, z)
        db = DequantizeLinear(b, s, z)
        large = Resize(da, "", factors)
        both = Concat<axis = 1>(large, db)
        y = QuantizeLinear(both, s, z)
    }}"""
    sa, s, z = np.float32(scale), np.float32(0.03), np.array(9, dtype)
    source = parsed(text, 21, sa=sa, s=s, z=z, factors=np.float32([1, 1, 2, 2]))
    feeds = {"a": any_bytes(dtype, 2, 5, 6, 4), "b": any_bytes(dtype, 2, 3, 12, 8, seed=1)}
    session, ops = legato.Session(source), set()
    session.program.resources.on_plan = lambda nodes, _: ops.update(node.op for node in nodes)
    np.testing.assert_array_equal(session.run(None, feeds), oracles.on_reference(source, feeds))
    assert dtype != LEFT_BYTES or ("Round" in ops) == (sa != s)
