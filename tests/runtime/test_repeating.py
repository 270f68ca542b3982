"""A Loop whose state changes shape does its small rounds natively, with the same results."""

import numpy as np
import pytest

import legato
from legato.errors import InputError, ModelError
from legato.runtime.stage import Stage
from tests import oracles
from tests.textual import noise, parsed

GROW = "tail = ReduceMean(a, zero) a2 = Concat<axis = 0>(a, tail)"
ON, SAME, TOTAL = "on = Identity(go)", "b2 = Identity(b)", "row = ReduceSum(a, zero)"
FROM_COUNTER = "end = Reshape(i, one) part = Slice(x, zero, end) row = ReduceSum(part, zero)"
BODIES = {
    "grows": f"{ON} {GROW} {SAME} {TOTAL}",
    "shrinks": f"{ON} a2 = Slice(a, one, far) {SAME} {TOTAL}",
    "swaps": f"{ON} a2 = Identity(b) b2 = Concat<axis = 0>(a, first) {TOTAL}",
    "returns others": f"{ON} {GROW} b2 = Identity(x) row = Constant<value = float[2] {{3, 4}}>()",
    "cuts by the counter": f"{ON} {GROW} {SAME} {FROM_COUNTER}",
    "stops": f"on = Less(i, last) {GROW} {SAME} row = Cast<to = 1>(i)",
}


def looping(body):
    return parsed(
        f"""(int64 n, float[m, w] x) => (y, z, rows) {{
            start = Constant<value = bool {{1}}>()
            first = Slice(x, zero, one)
            y, z, rows = Loop(n, start, x, first) <body =
                g (int64 i, bool go, float[p, w] a, float[q, w] b) => (on, a2, b2, row) {{
                    {body}
                }}>
        }}""",
        zero=[0], one=[1], far=[2**40], last=np.int64(41),
    )  # fmt: skip


@pytest.fixture
def python_runs(monkeypatch):
    runs, run = [], Stage.run
    monkeypatch.setattr(Stage, "run", lambda *args: runs.append(1) or run(*args))
    return runs


def assert_right(session, model, count, x):
    feeds = {"n": np.array(count), "x": x}
    oracles.assert_close(session.run(None, feeds), oracles.on_onnxruntime(model, feeds))


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_small_rounds_do_not_come_back_to_python(body, python_runs):
    model = looping(body)
    session = legato.Session(model, threads=2)
    for count, height in ((60, 70), (45, 50)):
        assert_right(session, model, count, noise(height, 3))
    assert len(python_runs) < 10


@pytest.mark.parametrize(
    ("body", "count", "shape"),
    [
        (BODIES["grows"], 30, (20, 4096)),
        (f"{ON} a2 = Slice(a, one, far) {SAME} row = Add(x, x)", 40, (64, 200)),
        (BODIES["swaps"], 5000, (2, 2)),
    ],
    ids=["state", "stack", "rounds"],
)
def test_a_loop_goes_on_beyond_the_room_for_its(body, count, shape):
    model = looping(body)
    assert_right(legato.Session(model, threads=2), model, count, noise(*shape))


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ("row = Gather(x, i)", InputError, "out of"),
        ("row = Neg(a)", ModelError, "a stacked output changes shape"),
    ],
)
def test_a_late_round_that_fails_says_why(row, error, message):
    session = legato.Session(looping(f"{ON} {GROW} {SAME} {row}"))
    with pytest.raises(error, match=message):
        session.run(None, {"n": np.array(30), "x": noise(20, 3)})
