"""Winograd's convolution of bytes gives the very sums of the direct one."""

import numpy as np
import pytest

from legato.runtime.kernels import dots
from legato.runtime.planning import amx_trial
from tests.runtime.ops.test_byte_products import any_bytes, convolved, signs
from tests.runtime.plans import Watched
from tests.textual import parsed

KIND = "Winograd of bytes"
pytestmark = pytest.mark.skipif(not dots.has_pairs(), reason="it needs x86's products of int16")


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr(amx_trial, "usable_amx", lambda: None)


def convolution(dtype, w, pads=(1, 1, 1, 1), x_zero=0):
    text = f"""({dtype}[n, {w.shape[1]}, h, width] x) => (y) {{
        y = ConvInteger<pads = {list(pads)}>(x, w, zx)
    }}"""
    return Watched(parsed(text, w=w, zx=np.array(x_zero, dtype)))


@signs
@pytest.mark.parametrize(
    ("channels", "filters", "pads"), [(64, 48, (1, 1, 1, 1)), (50, 80, (0, 2, 3, 0))]
)
def test_the_sums_are_exact(left, right, channels, filters, pads):
    w = any_bytes(right, filters, channels, 3, 3)
    model = convolution(left, w, pads, 77)
    for batch, height, width in ((1, 32, 32), (2, 17, 22), (3, 19, 21)):
        x = any_bytes(left, batch, channels, height, width, seed=1)
        padded = np.pad(x.astype(float) - 77, [(0, 0), (0, 0), pads[::2], pads[1::2]])
        np.testing.assert_array_equal(model.run(x=x)[0], convolved(padded, w.astype(float)))
    assert KIND in model.kinds


@pytest.mark.parametrize("weight", [-128, 127])
@pytest.mark.parametrize("channels", [114, 116])
def test_it_is_used_up_to_the_largest_sum_that_its_bits_hold(weight, channels):
    w = np.full((64, channels, 3, 3), weight, np.int8)
    model, x = convolution("uint8", w, (0, 0, 0, 0)), np.full((1, channels, 34, 34), 255, np.uint8)
    np.testing.assert_array_equal(model.run(x=x)[0], 9 * channels * 255 * weight)
    assert (KIND in model.kinds) == (channels == 114)


def test_it_requantizes_into_the_border_of_the_next_layer():
    w, x = any_bytes("int8", 48, 48, 3, 3) // 16, any_bytes("uint8", 2, 48, 23, 30)
    text = """(uint8[n, 48, 23, 30] x) => (y) {
        q = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, s, zw, s, z)
        y = ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>(q, w, z)
    }"""
    model = Watched(parsed(text, w=w, s=np.float32(2**-7), z=np.uint8(120), zw=np.int8(0)))
    between = (np.rint(convolved(x - 120.0, w, pad=1) / 2**7) + 120).clip(0, 255)
    np.testing.assert_array_equal(model.run(x=x)[0], convolved(between - 120, w, stride=2, pad=1))
    assert KIND in model.kinds


def test_channels_that_lie_in_blocks():
    w, x = any_bytes("int8", 64, 64, 3, 3), any_bytes("uint8", 1, 4, 32, 32, 16, seed=1)
    text = """(uint8[1, 4, 32, 32, 16] x) => (y) {
        turned = Transpose<perm = [0, 1, 4, 2, 3]>(x)
        image = Reshape(turned, shape)
        y = ConvInteger<pads = [1, 1, 1, 1]>(image, w)
    }"""
    model = Watched(parsed(text, w=w, shape=np.array([1, 64, 32, 32])))
    image = x.transpose(0, 1, 4, 2, 3).reshape(1, 64, 32, 32)
    np.testing.assert_array_equal(model.run(x=x)[0], convolved(image.astype(float), w, pad=1))
    assert KIND in model.kinds
