"""Work grows gently with a model's length and depth, and past a limit it is refused at once."""

import cProfile
import gc
import pstats

import numpy as np
import pytest

import legato
from legato.ir import limits
from legato.runtime import storage
from tests import large_models, mutation
from tests.textual import opset_of, parsed

X = np.array([1, 2], np.float32)


def calls(job, proto):
    """How many functions a job calls, which unlike its time is the same on every machine."""
    with cProfile.Profile() as profile:
        job(legato.load(proto))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", mutation.JOBS)
def test_work_is_linear_in_the_length_of_a_chain(name, monkeypatch):
    monkeypatch.setattr(storage, "FEWEST_NODES", 10**6)  # a stored plan would cost nothing
    *_, short, long = (calls(mutation.JOBS[name], large_models.chain(n)) for n in (200, 200, 1200))
    assert long < 6.3 * short
    assert gc.isenabled()


def test_the_deepest_loops_with_growing_states_legalize_and_run():
    depth = limits.DEEPEST_NESTING - 2  # protocol buffers parse no more
    model = legato.load(large_models.nested_loops(depth)).legalize().convert(opset=13)
    (y,) = legato.Session(model.to_onnx()).run(None, {"x": X})
    np.testing.assert_array_equal(y, np.concatenate([-X, *[X] * depth]))


def test_deep_loops_are_differentiated():
    step = legato.load(large_models.nested_loops(8, "Add (e, s)")).grad(wrt="x")
    y, dx = legato.Session(step).run(None, {"x": X, "e1_grad": X})
    np.testing.assert_array_equal([y, dx], [7 * X, 7 * X])


def test_the_deepest_functions_are_differentiated():
    model = legato.load(large_models.nested_functions(limits.DEEPEST_NESTING, calls=1))
    results = legato.Session(model.grad(wrt="x")).run(None, {"x": X, "y_grad": X})
    np.testing.assert_array_equal(results, [-X, -X])


@pytest.mark.parametrize(
    ("depth", "count", "message"),
    [(33, 1, "nest over 32 deep"), (2000, 1, "nest over"), (30, 2, "expand to over 2,000,000")],
)
def test_functions_past_a_limit_are_refused(depth, count, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.load(large_models.nested_functions(depth, count))


def test_a_recursive_function_is_refused():
    proto = large_models.nested_functions(3, calls=2)
    proto.functions[1].node[1].op_type = "f0"
    with pytest.raises(legato.LegatoError, match="function 'f0' calls itself"):
        legato.load(proto)


def test_one_node_is_not_lowered_to_millions(monkeypatch):
    monkeypatch.setattr(limits, "MOST_RULE_NODES", 500)
    text = "(float[1000000000] x) => (y) { s = SplitToSequence (x) y = SequenceLength (s) }"
    with pytest.raises(legato.LegatoError, match=r"node 'n0'.* over 500 nodes"):
        legato.load(parsed(text)).legalize()


def test_an_old_opset_is_read_if_its_ops_have_not_changed_since():
    model = legato.load(parsed("(bool[2] x) => (bool[2] y) { y = Not (x) }", opset=1))
    assert opset_of(model.to_onnx()) == 7
    assert legato.Session(model).run(None, {"x": [True, False]})[0].tolist() == [False, True]
    with pytest.raises(legato.LegatoError, match="it has opset 6"):
        legato.load(parsed("(float[2] x) => (float[2] y) { y = Add (x, x) }", opset=6))


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_a_damaged_model_ends_in_a_result_or_an_error_of_ours(first):
    mutants = (mutation.mutant(seed) for seed in range(first, first + 50))
    assert {name for data in mutants for name in mutation.finished_jobs(data)} > {*mutation.JOBS}
