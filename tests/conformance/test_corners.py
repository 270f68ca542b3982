"""Faults that only show on values which generated inputs leave out, and Loops that never end."""

import numpy as np
import pytest

import legato
from tests.textual import noise, parsed

F = np.float32
ENDLESS = """y = Loop("", yes, x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] e) {
    d = Identity(c)  e = Neg(a) }>"""


def built(inputs, body, **constants):
    return parsed(f"({inputs}) => (y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("inputs", "right", "wrong", "k"),
    [
        ("float[3] x", "y = Relu(x)", "y = Identity(x)", 0),
        ("float x", "y = Abs(x)", "y = Relu(x)", 0),
        ("int64[n, 4] x", "y = Mod(x, k)", "y = Mod<fmod = 1>(x, k)", 3),
        ("int64[n, 4] x", "y = Equal(x, k)", "y = Less(x, k)", 0),
        ("float[8] x, bool c", "y = Where(c, k, x)", "a = Neg(k)  y = Where(c, a, x)", F(2)),
        ("float[8] x", "y = Greater(x, k)", "a = Add(k, k)  y = Greater(x, a)", F(1000)),
        ("int64[8] x", "y = Equal(x, k)", "y = Greater(x, k)", 50256),
        ("float[8] x", "y = IsNaN(x)", "y = IsInf(x)", 0),
    ],
)
def test_a_fault_at_a_sign_a_flag_or_a_threshold_is_found(inputs, right, wrong, k):
    right, wrong = built(inputs, right, k=k), built(inputs, wrong, k=k)
    report = legato.conform(right, against=right)
    assert report and not report.unchecked and not legato.conform(wrong, against=right)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[3] x", "a = Mul(x, x)  b = Add(a, x)  y = Log(b)"),
        ("int64[1] x", "a = Mul(x, x)  y = Tile(k, a)"),
        ("int64[5] x", "a = Sub(x, x)  b = Add(a, x)  y = Div(a, b)"),
        ("int64[5] mask", "y = Neg(mask)"),
    ],
)
def test_an_input_with_a_meaning_keeps_its_sign(inputs, body):
    report = legato.conform(built(inputs, body, k=noise(2)))
    assert report and "both signs" not in str(report)


@pytest.mark.parametrize("is_twice", [False, True])
def test_an_endless_loop_ends_at_the_time_limit(is_twice):
    model = built("float[3] x", ENDLESS, yes=True)
    with pytest.raises(legato.LegatoError, match=r"a Loop may never end.*--input"):
        legato.conform(model, against=model if is_twice else None, time_limit=0.2)
