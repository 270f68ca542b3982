"""`--dtype float16` with `--input` keeps in float32 what the inputs show to need it."""

import numpy as np
import pytest

import legato
from legato.errors import LegatoWarning
from tests.textual import noise, parsed


def kept(body, x, **constants):
    weights = {name: np.float32(value) for name, value in constants.items()}
    model = legato.load(parsed(f"(float[n, 8] x) => (y) {{ {body} }}", **weights))
    return model.convert(dtype="float16", inputs={"x": x}).kept


def test_a_value_near_the_largest_half_is_kept_though_it_does_not_overflow():
    body, x = "a = Mul(x, k)  y = Div(a, k)", np.ones((2, 8), np.float32)
    assert kept(body, 10 * x, k=1000) == {}
    assert kept(body, 30 * x, k=1000) == {
        "a value is too large for float16 on the inputs": ["n0", "n1"]
    }


def test_a_value_below_the_normal_halves_is_kept():
    found = kept("a = Mul(x, k)  y = Div(a, k)", np.full((2, 8), 0.05, np.float32), k=1e-3)
    assert found == {"a value is too small for float16 on the inputs": ["n0", "n1"]}


def test_a_node_that_magnifies_rounding_is_kept_with_what_feeds_it():
    found = kept("a = Mul(x, k)  b = Sub(a, x)  y = Relu(b)", 99 * noise(2, 8), k=1.001)
    ((reason, nodes),) = found.items()
    assert "'n1' (Sub) would be off by" in reason and nodes == ["n0", "n1"]


def test_the_huge_values_of_a_mask_are_neither_too_large_nor_an_error():
    mask = np.float32([[0, 0, 0, 0, 0, 0, -np.inf, -3e38]])
    assert kept("y = Neg(x)", mask) == {}
    assert kept("y = Neg(x)", mask + noise(1, 8)) == {}


def test_a_random_model_has_only_its_ranges_measured():
    with pytest.warns(LegatoWarning, match="only ranges are measured"):
        assert kept("r = RandomNormalLike(x)  y = Add(x, r)", noise(2, 8)) == {}
