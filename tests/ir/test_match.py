import numpy as np
import pytest

from legato.ir import Builder
from legato.ir.match import KNOWN, SCALAR, number, op, through, var

X = var("x")
SWISH = X * op("Sigmoid", X)


@pytest.fixture
def g():
    return Builder()


@pytest.fixture
def a(g):
    return g.input("a", np.float32, (2, 3))


@pytest.fixture
def b(g):
    return g.input("b", np.float32, (2, 3))


def test_a_commutative_op_matches_in_either_order(g, a):
    assert SWISH.match(a * g.sigmoid(a)) == SWISH.match(g.sigmoid(a) * a) == {"x": a}


def test_another_op_matches_in_its_own_order_only(a):
    assert (X - 1).match(a - 1) == {"x": a}
    assert (X - 1).match(1 - a) is None


def test_a_name_stands_for_one_tensor(g, a, b):
    assert SWISH.match(a * g.sigmoid(b)) is None


def test_a_later_operand_undoes_an_earlier_choice(a, b):
    assert ((X + var("y")) / X).match((a + b) / b) == {"x": b, "y": a}


def test_alternatives_are_tried_in_order(a):
    square = X * X | X**2
    assert square.match(a * a) == square.match(a**2) == {"x": a}
    assert square.match(a**3) is None


def test_a_number_may_have_a_tolerance(a):
    assert (X * 0.70711).match(a * 0.5**0.5) is None
    assert (X * number(0.70711, 1e-4)).match(a * 0.5**0.5)


def test_a_scalar_that_adds_axes_is_no_scalar(g, a):
    shifted = X + SCALAR.named("shift")
    assert shifted.match(a + g.const([[3.0]]))["shift"].item() == 3
    assert shifted.match(a + g.const([[[3.0]]])) is None
    assert shifted.match(a + g.const([1.0, 2, 3])) is None
    assert (X + KNOWN).match(a + g.const([1.0, 2, 3]))


def test_a_variadic_op_with_another_operand_does_not_match(g, a, b):
    assert op("Max", X, var("y")).match(g.op("Max", a, b))
    assert op("Max", X, var("y")).match(g.op("Max", a, b, -a)) is None


def test_only_a_first_result_matches(g, a):
    values, indices = g.ops("TopK", 2, a, g.const([1]))
    assert op("TopK", X).match(values) == {"x": a}
    assert op("TopK", X).match(indices) is None


def test_attributes_and_tests_narrow_a_match(a, b):
    assert op("Transpose", X, perm=(1, 0)).match(a.mT)
    assert op("Transpose", X, perm=(0, 1)).match(a.mT) is None
    assert (X.where(lambda x: x.name == "b") + var("y")).match(a + b) == {"x": b, "y": a}
    assert (X + var("y")).given(lambda found: found["y"] is a).match(a + b)["x"] is b


def test_a_source_is_found_behind_other_ops(g, a):
    pattern = through({"Transpose", "Neg"}, op("Exp", X).named("exp"))
    assert pattern.match(-g.exp(a).mT).node("exp").op == "Exp"
    assert pattern.match(g.sqrt(g.exp(a))) is None


def test_a_node_matches_before_it_is_in_the_graph(g, a):
    assert SWISH.match(g.draft("Mul", 1, a, g.sigmoid(a))) == {"x": a}
