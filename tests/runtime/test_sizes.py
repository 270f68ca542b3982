"""A plan serves a whole range of sizes, also where they come from data, and is found on disk."""

import numpy as np
import pytest

import legato
from legato.runtime import routine, storage
from tests import oracles
from tests.random_graphs import strain
from tests.runtime.plans import Watched
from tests.textual import noise, parsed

ATTENTION = """(float[b, n, 8] x) => (float[b, n, 8] y) {
    q = MatMul(x, w)
    turned = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, turned)
    weights = Softmax(scores)
    y = MatMul(weights, x)
}"""
GROWING = """(float[k] x, int64 count) => (y) {
    y = Loop(count, "", x) <body = g (int64 i, bool go, float[m] old) => (go, new) {
        total = ReduceMean(old)
        new = Concat<axis = 0>(old, total)
    }>
}"""
LENGTHS = (17, 18, 64, 97, 300, 19)


def check(source, series, most_plans):
    model = Watched(source)
    for feeds in series:
        oracles.assert_close(model.run(**feeds), oracles.on_onnxruntime(source, feeds))
    assert model.plans <= most_plans
    return model


def test_one_plan_serves_many_lengths():
    check(parsed(ATTENTION, w=noise(8, 8)), [{"x": noise(2 + n % 3, n, 8)} for n in LENGTHS], 1)


def test_one_plan_serves_a_training_step():
    step = legato.load(parsed(ATTENTION, w=noise(8, 8) / 3)).grad(loss="mean").to_onnx()
    check(step, [{"x": noise(2, n, 8)} for n in LENGTHS], 1)


def test_a_size_that_comes_from_data_is_bound_like_any_other():
    text = """(float[n] x) => (y) {
        kept = Greater(x, zero)
        positive = Compress(x, kept)
        y = Softmax(positive)
    }"""
    check(parsed(text, zero=np.float32(0)), [{"x": noise(n + 60, seed=n)} for n in LENGTHS], 2)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_and_its_gradient_are_one_table(op, gates):
    text = f"(float[n, 2, 5] x) => (float[n, 1, 2, 6] y) {{ y = {op}<hidden_size = 6>(x, w, r) }}"
    source = parsed(text, w=noise(1, 6 * gates, 5) / 3, r=noise(1, 6 * gates, 6) / 3)
    series = [{"x": noise(n, 2, 5)} for n in LENGTHS]
    for model in (source, legato.load(source).grad(loss="mean").to_onnx()):
        assert "turn" in check(model, series, 1).kinds


def test_a_state_that_grows_is_not_planned_for_each_round():
    check(parsed(GROWING), [{"x": noise(20), "count": np.array(200)}], 3)


def test_selections_and_scans_need_no_second_stage():
    text = """(float[3, n] x) => (best, sums, values, places) {
        best = ArgMax<axis = 1>(x)
        sums = CumSum(x, one)
        values, places = TopK(x, five)
    }"""
    check(parsed(text, one=1, five=[5]), [{"x": noise(3, n)} for n in LENGTHS], 1)


@pytest.fixture
def stagings(tmp_path, monkeypatch):
    """A list that grows whenever a routine is planned. Every model is stored."""
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(storage, "FEWEST_NODES", 0)
    calls, plan = [], routine.Routine._staging
    monkeypatch.setattr(routine.Routine, "_staging", lambda *args: calls.append(1) or plan(*args))
    return calls


def check_in_new_session(w, n):
    text = "(float[n, 60] x) => (y) { product = MatMul(x, w) y = Tanh(product) }"
    x = noise(n, 60) / 8
    oracles.assert_close(legato.Session(parsed(text, w=w)).run(None, {"x": x}), [np.tanh(x @ w)])


def test_a_stored_plan_serves_other_sizes_but_no_other_weights(stagings):
    w = noise(60, 70)
    check_in_new_session(w, 20)
    check_in_new_session(w, 77)
    assert len(stagings) == 1
    w[31, 7] += 1
    check_in_new_session(w, 77)
    assert len(stagings) == 2


def test_a_damaged_plan_is_made_again(stagings, tmp_path):
    check_in_new_session(noise(60, 70), 20)
    for file in (tmp_path / "plans").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\x01", b"\x02"))
    check_in_new_session(noise(60, 70), 20)
    assert len(stagings) == 2


def test_a_session_outlives_its_file(stagings, tmp_path):
    """Its weights are large enough to be moved to a mapping."""
    w, x, path = noise(1500, 1500), noise(2, 1500), tmp_path / "model.onnx"
    legato.load(parsed("(float[n, 1500] x) => (y) { y = MatMul(x, w) }", w=w)).save(path)
    session = legato.Session(path)
    path.write_bytes(b"")
    oracles.assert_close(session.run(None, {"x": x}), [x @ w])


def test_winograd_has_room_for_a_tile_that_its_followers_made_taller():
    text = """(float[n, 17, h, w] x) => (y) {
        sums = Conv<pads = [1, 1, 1, 1]>(x, filters)
        means = ReduceMean(sums, rows)
        y = Mul(sums, means)
    }"""
    source = parsed(text, filters=noise(18, 17, 3, 3), rows=[2])
    with strain.poisoned_memory():
        check(source, [{"x": noise(4, 17, h, w)} for h, w in ((8, 12), (15, 15), (14, 900))], 3)
