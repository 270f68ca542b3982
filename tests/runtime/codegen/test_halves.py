"""float16 and bfloat16: every value converts exactly, and every result rounds to even."""

import ml_dtypes
import numpy as np
import pytest

import legato
from legato.ir import dtypes
from tests.textual import parsed

pytestmark = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


def every_value(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def cast(x, dtype):
    source = "float" if x.dtype == np.float32 else x.dtype.name
    model = parsed(f"({source}[n] x) => (y) {{ y = Cast<to = {dtypes.to_onnx(dtype)}>(x) }}")
    return legato.Session(model).run(None, {"x": x})[0]


def assert_same_bits(got, expected):
    """But for which NaN it is."""
    assert got.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(got), is_nan)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got[~is_nan].view(bits), expected[~is_nan].view(bits))


def test_every_value_widens_exactly(half):
    x = every_value(half)
    assert_same_bits(cast(x, np.float32), x.astype(np.float32))


def test_every_value_and_every_midpoint_rounds_to_even(half):
    values = every_value(half).astype(np.float32).view(np.uint32).astype(np.int64)
    midpoints = (values[:-1] + values[1:]) // 2
    overflow = np.float32([65520, -65520, 2.0**-25, np.finfo(np.float32).max]).view(np.uint32)
    bits = np.concatenate([values, midpoints, overflow])[:, None] + [-1, 0, 1]
    x = bits.ravel().astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_bits(cast(x, half), x.astype(half))


def test_a_fused_chain_rounds_after_each_op(half):
    a = every_value(half)
    b = np.random.default_rng(0).permutation(a)
    kind = f"{a.dtype.name}[n]"
    model = parsed(f"({kind} a, {kind} b) => (y) {{ s = Add(a, b) p = Mul(s, b) y = Div(p, a) }}")
    (y,) = legato.Session(model).run(None, {"a": a, "b": b})
    with np.errstate(all="ignore"):
        assert_same_bits(y, (a + b) * b / a)


def test_a_long_sum_accumulates_in_float32(half):
    x = np.ones(8192, half)
    model = parsed(f"({x.dtype.name}[n] x) => (y) {{ y = ReduceSum(x) }}")
    assert legato.Session(model).run(None, {"x": x})[0] == 8192
