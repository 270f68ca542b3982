"""Convolution along one axis by Winograd's filtering agrees with the direct sums in float64."""

import numpy as np
import pytest

from tests.runtime.plans import Watched
from tests.textual import noise, parsed

KIND = "Winograd along one axis"


def direct(x, w, dilation, before, after, axis=2):
    x = np.moveaxis(x.astype(np.float64), axis, -1)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])
    taps = w.reshape(*w.shape[:2], -1).astype(np.float64)
    count = padded.shape[-1] - (taps.shape[2] - 1) * dilation
    with np.errstate(invalid="ignore"):
        y = sum(
            np.einsum("nc...,oc->no...", padded[..., i * dilation :][..., :count], taps[..., i])
            for i in range(taps.shape[2])
        )
    return np.moveaxis(y, -1, axis)


def convolution(w, dilation=1, before=0, after=0, threads=2):
    text = f"""(float[n, {w.shape[1]}, t] x) => (y) {{
        y = Conv<dilations = [{dilation}], pads = [{before}, {after}]>(x, w)
    }}"""
    return Watched(parsed(text, w=w), threads)


def assert_exact(found, expected):
    """Within rounding, by the largest result of its position, or by the usual one."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    usual = np.median(np.abs(expected[expected != 0]))
    scale = np.maximum(np.abs(expected).max(1, keepdims=True), usual)
    assert (np.abs(found - expected) <= 1e-5 * scale).all()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("taps", "dilation", "pads"),
    [(3, 1, (1, 1)), (4, 3, (9, 0)), (5, 2, (0, 0)), (7, 12, (36, 36)), (11, 5, (2, 70)),
     (9, 1, (4, 4)), (3, 100, (100, 100))],
)  # fmt: skip
def test_any_taps_and_dilation_at_several_lengths(taps, dilation, pads, threads):
    w = noise(70, 67, taps, seed=1)
    model = convolution(w, dilation, *pads, threads)
    for batch, length in (1, 1201), (3, 1030), (5, 63), (2, 17):
        x = noise(batch, 67, length)
        assert_exact(model.run(x=x)[0], direct(x, w, dilation, *pads))
    assert KIND in model.kinds


def test_few_rows_are_shared_out_by_columns():
    x, w = noise(1, 96, 130), noise(530, 96, 5, seed=1)
    model = convolution(w, 1, 2, 2)
    assert_exact(model.run(x=x)[0], direct(x, w, 1, 2, 2))
    assert KIND in model.kinds


@pytest.mark.parametrize(("axis", "pads"), [(2, [3, 0, 3, 0]), (3, [0, 3, 0, 3])])
def test_a_row_or_a_column_of_taps_in_a_picture(axis, pads):
    w = np.expand_dims(noise(48, 40, 7, seed=1), 5 - axis)
    text = f"(float[n, 40, h, v] x) => (y) {{ z = Conv<pads = {pads}>(x, w) y = Relu(z) }}"
    model = Watched(parsed(text, w=w))
    for shape in (2, 40, 17, 19), (1, 40, 33, 16):
        x = noise(*shape)
        assert_exact(model.run(x=x)[0], np.maximum(direct(x, w, 1, 3, 3, axis), 0))
    assert KIND in model.kinds


def test_a_transposed_convolution_that_crops():
    x, w = noise(2, 64, 300), noise(64, 48, 5, seed=1)
    text = "(float[2, 64, 300] x) => (y) { y = ConvTranspose<pads = [6, 1]>(x, w) }"
    model = Watched(parsed(text, w=w))
    whole = direct(x, w.swapaxes(0, 1)[..., ::-1], 1, 4, 4)
    assert_exact(model.run(x=x)[0], whole[..., 6:-1])
    assert KIND in model.kinds


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6, -1e20, 1e37])
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (7, 3)])
def test_an_outlier_reaches_only_the_windows_that_hold_it(value, taps, dilation):
    x, w = noise(2, 64, 500), noise(80, 64, taps, seed=1)
    x[0, 5, [0, 101, 302, 499]] = x[1, 63, 203] = value
    model = convolution(w, dilation, 2, 2)
    assert_exact(model.run(x=x)[0], direct(x, w, dilation, 2, 2))
    assert KIND in model.kinds


def test_a_weight_that_is_not_finite_is_multiplied_directly():
    x, w = noise(1, 64, 500), noise(64, 64, 5, seed=1)
    w[3, 4, 0] = np.inf
    assert_exact(convolution(w).run(x=x)[0], direct(x, w, 1, 0, 0))
