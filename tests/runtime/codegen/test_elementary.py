"""The elementary functions: their error in float32, and their special values."""

import math

import numpy as np
import pytest

import legato
from tests.textual import parsed

TRUTHS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
MOST_ULPS = {"Exp": 1, "Log": 1, "Sin": 0.6, "Cos": 0.6, "Tanh": 6, "Erf": 6, "Sigmoid": 3}
INF, NAN = np.inf, np.nan
SPECIAL = {
    "Exp": {-INF: 0, -200: 0, 0: 1, 89: INF, INF: INF},
    "Log": {-INF: NAN, -1: NAN, -1e-45: NAN, -0.0: -INF, 1: 0, INF: INF},
    "Sin": {-INF: NAN, -0.0: -0.0, 1e-45: 1e-45, INF: NAN},
    "Cos": {-INF: NAN, -0.0: 1, INF: NAN},
    "Tanh": {-INF: -1, -1e30: -1, -0.0: -0.0, 10: 1, INF: 1},
    "Erf": {-INF: -1, -1e30: -1, -0.0: -0.0, 4: 1, INF: 1},
    "Sigmoid": {-INF: 0, -200: 0, 0: 0.5, 20: 1, INF: 1},
}


def computed(op, x):
    model = parsed(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}")
    return legato.Session(model, threads=1).run(None, {"x": np.float32(x)})[0]


@pytest.mark.parametrize("op", TRUTHS)
def test_error_is_a_few_ulps_at_every_magnitude(op):
    every_exponent = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, np.linspace(-10, 10, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        exact = TRUTHS[op](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    y, finite = computed(op, x), np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    ulps = np.abs(y[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= MOST_ULPS[op]


@pytest.mark.parametrize("op", SPECIAL)
def test_special_values_are_exact(op):
    x, expected = map(np.float32, zip(*SPECIAL[op].items(), (NAN, NAN)))
    y = computed(op, x)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))


@pytest.mark.parametrize("op", ["Tanh", "Erf", "Sigmoid"])
def test_saturating_functions_stay_in_their_range(op):
    assert np.abs(computed(op, np.linspace(-20, 20, 400_001))).max() == 1


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_waves_keep_their_digits_beside_their_zeros(op):
    hardest = 16367173 * 2.0**72  # of all float32, the nearest to a multiple of π/2
    x = np.float32([*np.arange(1, 100_000) * math.pi / 2, hardest])
    np.testing.assert_allclose(computed(op, x), TRUTHS[op](x.astype(np.float64)), rtol=5e-7)
