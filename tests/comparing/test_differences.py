import numpy as np
import pytest

from legato.comparing.difference import PROBED, Tolerance, difference

NAN, INF = np.nan, np.inf


def agree(got, expected, dtype=np.float32, **tolerance):
    arrays = np.array(got, dtype), np.array(expected, dtype)
    return difference("y", *arrays, Tolerance(**tolerance)).agrees


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_default_follows_the_magnitude(scale):
    assert agree([scale, 0.9e-4 * scale], [scale, 0])
    assert not agree([scale, 1.1e-4 * scale], [scale, 0])


def test_the_default_follows_the_dtype():
    assert agree([1.005], [1], np.float16) and not agree([1.005], [1])
    assert agree([1 + 1e-6], [1]) and not agree([1 + 1e-6], [1], np.float64)
    assert not agree([2**60 + 1], [2**60], np.int64)


def test_nan_and_infinity_must_match_in_place():
    assert agree([NAN, INF, -INF, 1], [NAN, INF, -INF, 1])
    for got, expected in [(NAN, 1), (1, NAN), (INF, -INF), (INF, 3e38), (3e38, INF), (NAN, INF)]:
        assert not agree([got, 1], [expected, 1], atol=1e30)


def test_a_masks_huge_values_do_not_hide_an_error():
    assert not agree([-3e38, 1.01], [-3e38, 1])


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
