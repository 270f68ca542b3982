"""Pooling and depthwise convolution along the rows of row-major planes."""

import numpy as np
import pytest

import legato
from legato.runtime.kernels.dots import LEFT_BYTES
from legato.runtime.kernels.planes import has_quick_masks
from tests import oracles
from tests.runtime.ops.test_byte_products import any_bytes
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

# The kernel, the strides, the dilations and the pads.
FORMS = [
    ([3, 3], [1, 1], [1, 1], [1, 1, 1, 1]),
    ([3, 3], [2, 2], [1, 1], [0, 1, 1, 0]),
    ([2, 5], [1, 3], [1, 2], [1, 4, 0, 2]),
    ([4, 2], [3, 1], [2, 1], [0, 0, 0, 0]),
    ([2, 7], [1, 2], [1, 1], [0, 3, 0, 2]),
]
forms = pytest.mark.parametrize("form", FORMS, ids=str)


def spelled(form):
    names = ("kernel_shape", "strides", "dilations", "pads")
    return ", ".join(f"{name} = {value}" for name, value in zip(names, form))


def windows(x, form, fill):
    """With the taps of each along the last axis."""
    kernel, strides, dilations, pads = form
    rank, extents = len(kernel), (np.subtract(kernel, 1) * dilations + 1).tolist()
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])], constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, extents, tuple(range(2, x.ndim)))
    chosen = every[..., *(slice(None, None, step) for step in (*strides, *dilations))]
    return chosen.reshape(*chosen.shape[: x.ndim], -1)


def depthwise(x, w, form):
    return np.einsum("nc...t,ct->nc...", windows(x, form, 0), w.reshape(len(w), -1))


def assert_by_planes(model, dtype=np.float32):
    assert ("planes" in model.kinds) == has_quick_masks(np.dtype(dtype))


@forms
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pooling_of_any_size_with_a_nan(form, op):
    model = Watched(parsed(f"(float[n, c, h, w] x) => (y) {{ y = {op}<{spelled(form)}>(x) }}"))
    for sizes in ((2, 5, 7, 9), (3, 5, 10, 32), (9, 5, 61, 101)):
        x = noise(*sizes) - 3
        x.flat[x.size // 2], x.flat[x.size // 3] = np.nan, np.inf
        if op == "MaxPool":
            truth = windows(x, form, -np.inf).max(-1)
        else:
            truth = windows(x, form, 0).sum(-1) / windows(np.ones_like(x), form, 0).sum(-1)
        np.testing.assert_allclose(model.run(x=x)[0], truth, 1e-5, 1e-6)
    assert_by_planes(model)


@forms
def test_depthwise_convolution_between_loops(form):
    w = noise(5, 1, *form[0])
    text = f"""(float[n, 5, h, 45] x) => (y) {{
        a = Neg(x)
        s = Conv<group = 5, {spelled(form)}>(a, w)
        y = Relu(s)
    }}"""
    model = Watched(parsed(text, w=w))
    for batch, height in ((1, 7), (30, 58)):
        x = noise(batch, 5, height, 45)
        oracles.assert_close(model.run(x=x), [np.maximum(depthwise(-x, w, form), 0)])
    assert_by_planes(model)


@forms
def test_depthwise_convolution_of_bytes(form):
    x, w = any_bytes("int8", 2, 5, 9, 37), any_bytes("uint8", 5, 1, *form[0], seed=1)
    text = f"""(int8{list(x.shape)} x) => (y) {{
        y = ConvInteger<group = 5, {spelled(form)}>(x, w, zx, zw)
    }}"""
    model = Watched(parsed(text, w=w, zx=np.int8(-9), zw=np.uint8(100)))
    truth = depthwise(x.astype(int) + 9, w.astype(int) - 100, form)
    np.testing.assert_array_equal(model.run(x=x)[0], truth)
    assert_by_planes(model, LEFT_BYTES)


@forms
def test_the_weights_gradient_has_an_infinity_only_at_the_taps_that_read_it(form):
    x, w = noise(3, 5, 20, 301), noise(5, 1, *form[0])
    x[1, 2, ..., -1] = np.inf
    text = f"""(float{list(x.shape)} x, float{list(w.shape)} w) => (y) {{
        y = Conv<group = 5, {spelled(form)}>(x, w)
    }}"""
    every = windows(x.astype(float), form, 0)
    slopes = np.abs(noise(*every.shape[:-1], seed=1)) + 1
    model = Watched(legato.load(parsed(text)).grad(wrt=["w"]))
    (found,) = model.session.run(["w_grad"], {"x": x, "w": w, "y_grad": slopes})
    truth = (every * slopes[..., None]).sum((0, *range(2, x.ndim)))
    np.testing.assert_allclose(found, truth.reshape(w.shape), 1e-4, 1e-3)
    assert_by_planes(model)
