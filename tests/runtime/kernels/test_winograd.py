"""Winograd's convolution agrees with the direct one."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from legato.runtime.codegen import Address
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import gemm, winograd

THREADS = 2


def sample(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def strides(array):
    return [stride // array.itemsize for stride in array.strides]


def direct(x, w, pads):
    padded = np.pad(x.astype(np.float64), [(0, 0), pads[::2], pads[1::2], (0, 0)])
    return np.einsum("nyxcij,ocij->nyxo", sliding_window_view(padded, (3, 3), (1, 2)), w)


def convolve(side, x, w, pads):
    """The output, inside a border that must stay zero."""
    height, width = x.shape[1] + sum(pads[::2]) - 2, x.shape[2] + sum(pads[1::2]) - 2
    plan = winograd.Winograd(side, len(x), height, width, x.shape[3], len(w))
    y = np.zeros((len(x), height + 1, width + 1, len(w) + 1), np.float32)
    squares, columns = plan.blocking(THREADS)
    u = np.full(plan.planes * plan.u_stride, np.nan, np.float32)
    sizes = plan.v_stride, plan.m_stride
    local = [np.full((THREADS, squares * size), np.nan, np.float32) for size in sizes]
    v, m = (
        Address(0, each.ctypes.data, per_worker=each.strides[0], per_band=-4 * size)
        for each, size in zip(local, sizes)
    )
    weights = Grid(plan.channels, plan.outputs, 8, gemm.panel_width("float32"))
    source = winograd.Images(x, *x.shape[1:3], *strides(x)[:3], *pads[:2])
    target = winograd.Images(y, height, width, *strides(y)[:3])
    filters = winograd.Filters(w, *strides(w))
    calls = [
        plan.input_call(source, v, 1),
        plan.product_call(v, u, m, 1),
        plan.output_call(m, target, 1),
        plan.mending_call(source, filters, target, v, m, 1),
    ]
    steps = [
        Step([plan.weight_call(filters, u)], weights),
        Step(calls, Grid(plan.squares, plan.outputs, squares, columns)),
    ]
    StepTable(steps).run(threads=THREADS)
    assert not (y[:, -1].any() or y[:, :, -1].any() or y[..., -1].any())
    return y[:, :-1, :-1, :-1]


def check(side, x, w, pads):
    y, expected = convolve(side, x, w, pads), direct(x, w, pads)
    np.testing.assert_allclose(y, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("side", winograd.SIDES)
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 1, 5)])
@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 3, 3, 1), 1), ((2, 9, 14, 19), 70), ((1, 7, 7, 64), 128)]
)
def test_shapes_and_pads(side, pads, shape, outputs):
    check(side, sample(*shape), sample(outputs, shape[3], 3, 3), pads)


@pytest.mark.parametrize("side", winograd.SIDES)
@pytest.mark.parametrize("axes", [(1, 0, 2, 3), (3, 2, 0, 1), (0, 3, 1, 2)])
def test_strided_operands(side, axes):
    w = np.ascontiguousarray(sample(35, 20, 3, 3).transpose(np.argsort(axes))).transpose(axes)
    check(side, sample(2, 8, 9, 24)[:, 1:, 2:, :20], w[:, :, ::-1, ::-1], (1, 1, 1, 1))


@pytest.mark.parametrize("side", winograd.SIDES)
@pytest.mark.parametrize("value", [np.inf, np.nan, 1e20, -9999, 9.97e36])
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (3, 0, 1, 5)])
@pytest.mark.parametrize(
    "place", [np.s_[1, 4, 5, 18], np.s_[0, 8, 10, 0], np.s_[0, 3], np.s_[:, :5, :7, 2]]
)
def test_a_fill_value_stays_in_its_windows(side, value, pads, place):
    x, w = sample(2, 9, 11, 19), sample(70, 19, 3, 3)[:, :, ::-1] / 64
    x[place] = value
    with np.errstate(invalid="ignore"):
        expected, scale = direct(x, w, pads), direct(abs(x), abs(w), pads)
    y, is_finite = convolve(side, x, w, pads), np.isfinite(expected)
    np.testing.assert_array_equal(y[~is_finite], expected[~is_finite])
    assert (abs(y[is_finite] - expected[is_finite]) <= 1e-4 * scale[is_finite] + 1e-5).all()


@pytest.mark.parametrize("side", winograd.SIDES)
def test_an_infinite_weight_gives_infinities(side):
    x, w = sample(1, 6, 6, 5), sample(3, 5, 3, 3)
    w[1, 2, 1, 1] = np.inf
    np.testing.assert_allclose(convolve(side, x, w, (1,) * 4), direct(x, w, (1,) * 4), atol=1e-4)


def test_the_choice_follows_the_size():
    assert winograd.choose(8, 56, 56, 64, 64, THREADS, True).side == 4
    assert winograd.choose(1, 7, 7, 512, 512, THREADS, False) is None
    assert winograd.choose(1, 224, 224, 3, 64, THREADS, True) is None
