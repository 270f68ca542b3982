"""Outputs that are written over inputs."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed

LATE_READER = """(float[5, 5] a, float[5, 5] b) => (negated, product) {
    e = Tanh(a)
    square = MatMul(e, e)
    product = MatMul(square, a)
    negated = Neg(b)
}"""


@pytest.mark.parametrize("alias", [lambda x: x[:5], lambda x: x[2:]], ids=["same", "overlapping"])
def test_an_array_that_is_fed_twice_is_overwritten_only_at_the_end(alias):
    model, memory = parsed(LATE_READER), noise(7, 5)
    feeds = {"a": alias(memory), "b": memory[:5]}
    expected = oracles.on_onnxruntime(model, feeds)
    results = legato.Session(model).program.run(feeds, into={"negated": feeds["b"]})
    oracles.assert_close(results, expected)
    np.testing.assert_array_equal(memory[:5], expected[0])


def test_neighbours_in_one_array_are_updated_in_place():
    session, plans = legato.Session(parsed("(float[9] a, float[9] b) => (y) { y = Add(a, b) }")), []
    session.program.resources.on_plan = lambda nodes, plan: plans.append(plan)
    a, b = np.ones((2, 9), np.float32)
    session.program.run({"a": a, "b": b}, into={"y": a})
    assert (a == 2).all() and (b == 1).all()
    assert plans[0].steps[-1].tasks[-1].write.buffer.is_input
