import numpy as np
import pytest

from legato.comparing.difference import PROBED, Tolerance, difference
from tests.textual import noise

NAN, INF = np.nan, np.inf


def agree(got, expected, dtype=np.float32, **tolerance):
    arrays = np.array(got, dtype), np.array(expected, dtype)
    return difference("y", *arrays, Tolerance(**tolerance)).agrees


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_default_follows_the_magnitude(scale):
    ramp = scale * np.array([0, *np.logspace(-12, 0, 13)])
    assert agree(ramp + 0.9e-4 * scale, ramp)
    assert not agree(ramp + 1.1e-4 * scale, ramp)


def test_the_default_follows_the_dtype():
    assert agree([1.005], [1], np.float16) and not agree([1.005], [1])
    assert agree([1 + 1e-6], [1]) and not agree([1 + 1e-6], [1], np.float64)
    assert not agree([2**60 + 1], [2**60], np.int64)


def test_nan_and_infinity_must_match_in_place():
    assert agree([NAN, INF, -INF, 1], [NAN, INF, -INF, 1])
    for got, expected in [(NAN, 1), (1, NAN), (INF, -INF), (INF, 3e38), (3e38, INF), (NAN, INF)]:
        assert not agree([got, 1], [expected, 1], atol=1e30)


@pytest.mark.parametrize("mask", [-3e38, -1e9, -1e4, -INF])
@pytest.mark.parametrize("scale", [1e-6, 1, 20])
@pytest.mark.parametrize("given", [{}, {"rtol": 1e-3}])
def test_a_mask_does_not_hide_an_error(mask, scale, given):
    scores, causal = scale * noise(5, 5), np.triu(np.full((5, 5), mask), 1)
    assert not agree(1.01 * scores + causal, scores + causal, **given)
    assert agree(1.00001 * (scores + causal), scores + causal, **given)


def test_scores_are_held_to_their_own_column_beside_pixel_coordinates():
    found = np.stack([np.linspace(0, 640, 50), np.linspace(0, 1, 50)], axis=1)
    assert not agree(found + np.array([0, 0.03]), found, roundings=256)
    assert agree(found + np.array([0.003, 0]), found, roundings=256)


def test_one_tolerance_that_is_given_replaces_both():
    assert not agree([100.001], [100], atol=1e-4) and agree([0.5], [0], atol=0.6)
    assert not agree([100.001], [100], rtol=1e-6) and agree([105], [100], rtol=0.06)


def test_the_worst_element_and_the_share_are_reported():
    found = difference(
        "y", np.float32([[1, 2], [3.5, 5]]), np.float32([[1, 2], [3, 4]]), Tolerance()
    )
    assert (found.index, found.got, found.expected) == ((1, 1), 5, 4)
    assert (found.share_off, found.error, found.relative) == (0.5, 1, 0.25)


def test_a_huge_value_is_held_to_its_own_size():
    assert agree([-3.0001e38, 1], [-3e38, 1]) and not agree([-2e38, 1], [-3e38, 1])


def test_another_shape_or_type_differs_unless_floats_may_be_mixed():
    one = np.ones(2, np.float32)
    assert "shape" in difference("y", one[:1], one, Tolerance()).mismatch
    assert "float16" in difference("y", one.astype(np.float16), one, Tolerance()).mismatch
    assert difference("y", one.astype(np.float16), one, Tolerance(), mixed=True).agrees
    assert not difference("y", one.astype(np.int32), one, Tolerance(), mixed=True).agrees


def test_the_probe_holds_a_small_result_to_the_size_of_its_operands():
    small = np.float32([1e-6])
    assert difference("y", small + np.float32(2e-4), small, PROBED).agrees
    assert not difference("y", small + np.float32(4e-4), small, PROBED).agrees
