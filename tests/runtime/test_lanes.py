"""Threads that share a session run side by side where it leaves cores free."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato
from legato.runtime import program, storage
from legato.runtime.stage import Stage
from tests import oracles
from tests.textual import noise, parsed

PRODUCT = "(float[n, 300] x) => (y) { y = MatMul(x, w) }"
DRAWS = "(float[n] x) => (y) { y = RandomUniformLike(x) }"


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(program, "default_threads", lambda: 2)
    monkeypatch.setattr(storage, "FEWEST_NODES", 1)


def in_pairs(monkeypatch, session, inputs, patience=60):
    """The results, if each run meets another that is under way."""
    meeting, run = threading.Barrier(2, timeout=patience), Stage.run

    def met(*arguments):
        meeting.wait()
        return run(*arguments)

    monkeypatch.setattr(Stage, "run", met)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))


def test_two_runs_overlap_and_share_the_packed_weights(monkeypatch):
    w, inputs = noise(300, 200), [noise(20 + seed, 300, seed=seed) for seed in range(2)]
    session = legato.Session(parsed(PRODUCT, w=w), threads=1)
    session.run(None, {"x": inputs[0]})
    made = set(session.program.resources.workshop.values())
    results = in_pairs(monkeypatch, session, inputs)
    oracles.assert_close(results, [np.float32(x.astype(float) @ w) for x in inputs])
    assert set(session.program.resources.workshop.values()) == made != set()


def test_runs_that_take_all_cores_take_turns(monkeypatch):
    session = legato.Session(parsed(PRODUCT, w=noise(300, 200)), threads=2)
    with pytest.raises(threading.BrokenBarrierError):
        in_pairs(monkeypatch, session, [noise(20, 300)] * 2, patience=0.3)


def test_no_update_in_place_is_lost():
    model = parsed("(float[n] x) => (y) { y = Add(x, one) }", one=np.float32(1))
    run, x = program.Program(legato.load(model).module, 1).run, np.zeros(2**18, np.float32)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run({"x": x}, into={"y": x}), range(60)))
    assert (x == 60).all()


def test_stored_plans_and_overlapping_runs_repeat_no_draws(monkeypatch):
    x = np.zeros(50, np.float32)
    draws = [legato.Session(parsed(DRAWS), 1).run(None, {"x": x})[0] for _ in range(2)]
    draws += in_pairs(monkeypatch, legato.Session(parsed(DRAWS), 1), [x, x])
    assert len({each.tobytes() for each in draws}) == 4
