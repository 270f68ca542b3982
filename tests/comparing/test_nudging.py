"""What rounding may excuse, and what it may not."""

import numpy as np

import legato
from legato.comparing.case import Case
from legato.comparing.cutting import Piece
from legato.comparing.difference import Tolerance
from legato.comparing.nudging import is_within_nudges, nudged_results
from legato.comparing.oracle import Oracle
from legato.ir.dtypes import FLOAT32
from tests.textual import noise, parsed

ONES = np.ones(1000, np.float32)


def piece(body, x, **weights):
    model = parsed(f"(float[n] x) => (y) {{ {body} }}", **weights)
    return Piece(legato.load(model).module, {"x": x})


def is_excused(piece, error):
    expected = Oracle().run(piece.module, piece.feeds)
    return is_within_nudges({"y": expected["y"] + error}, expected, piece, Oracle(), FLOAT32)


def test_a_sum_that_cancels_may_be_off_by_the_rounding_of_its_terms():
    cancelling = piece("y = Sub(x, one)", ONES, one=np.float32(1))
    assert is_excused(cancelling, 1e-6) and not is_excused(cancelling, 1e-3)


def test_weights_are_nudged_but_not_a_small_one_that_may_be_a_setting():
    assert is_excused(piece("y = Add(x, w)", 0 * ONES, w=ONES), 1e-6)
    assert not is_excused(piece("y = Add(x, w)", 0 * ONES[:2], w=ONES[:2]), 1e-6)


def test_an_op_with_one_right_answer_is_never_excused():
    assert not is_excused(piece("y = Floor(x)", ONES), -1)


def test_one_sensitive_element_does_not_excuse_a_bias_in_all():
    assert not is_excused(piece("y = Neg(x)", np.float32([1e4, *ONES])), 0.05)


def test_a_nudge_that_leaves_the_domain_excuses_nothing():
    assert not is_excused(piece("y = Asin(x)", ONES), 1)


def test_a_nudge_does_not_overflow_the_lowest_value_of_a_mask():
    masked = piece("y = Neg(x)", ONES * np.finfo(np.float32).min)
    assert all(np.isfinite(y["y"]).all() for y in nudged_results(masked, Oracle(), FLOAT32))


def test_each_nudge_is_large_enough_to_move_a_half():
    x = ONES.astype(np.float16)
    model = legato.load(parsed("(float16[n] x) => (y) { y = Identity(x) }"))
    first = next(nudged_results(Piece(model.module, {"x": x}), Oracle(), x.dtype))
    assert np.mean(first["y"] != x) > 0.5


def test_rounding_excuses_nothing_under_a_given_tolerance():
    cancelling = piece("y = Sub(x, w)", noise(100), w=noise(100))
    got, expected = {"y": 1e-7 * noise(100)}, {"y": np.zeros(100, np.float32)}
    for tolerance, count in ((Tolerance(), 0), (Tolerance(1e-4), 1)):
        case = Case(cancelling, cancelling, Oracle(), Oracle(), tolerance).at_own_precision()
        assert len(case.unexplained(got, expected)) == count
