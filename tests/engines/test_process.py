"""An engine's crash or hang is a finding, and leaves no process behind."""

import sys
import time

import numpy as np
import pytest

import legato
from legato.engines.process import Engine, EngineError
from tests.textual import noise, parsed

MODULE = legato.load(parsed("(float[3] x) => (float[3] y) { y = Neg(x) }")).module
MOODY = """
import os, subprocess, sys, time

def run(path, feeds):
    print("engines print")
    x = feeds["x"]
    if x[0] == 1:
        os.abort()
    if x[0] == 2:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open(__file__ + ".pids", "w") as file:
            print(os.getpid(), child.pid, file=file)
        time.sleep(600)
    if x[0] == 5:
        time.sleep(600)
    if x[0] == 3:
        raise ValueError("no such op")
    return [] if x[0] == 4 else [-x.astype("float64")]
"""


@pytest.fixture
def moody(tmp_path):
    (path := tmp_path / "moody.py").write_text(MOODY)
    return path


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("mood", "said"),
    [(1, "crashed"), (3, "refused: ValueError: no such op"), (4, "0 outputs for 1")],
)
def test_it_goes_on_after_a_failure(moody, mood, said):
    with Engine(moody) as engine:
        with pytest.raises(EngineError, match=said):
            engine.run(MODULE, {"x": np.full(3, mood, np.float32)})
        y = engine.run(MODULE, {"x": noise(3)})["y"]
    np.testing.assert_array_equal(y, -noise(3), strict=True)


def test_it_goes_on_after_a_hang(moody):
    with Engine(moody, time_limit=2) as engine:
        with pytest.raises(EngineError, match="no answer in 2 s"):
            engine.run(MODULE, {"x": np.full(3, 5, np.float32)})
        engine.time_limit = 60
        np.testing.assert_array_equal(engine.run(MODULE, {"x": noise(3)})["y"], -noise(3))


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the processes in /proc")
def test_a_hang_ends_with_all_that_it_started(moody):
    with (
        Engine(moody, time_limit=2) as engine,
        pytest.raises(EngineError, match="no answer in 2 s"),
    ):
        engine.run(MODULE, {"x": np.full(3, 2, np.float32)})
    pids, deadline = moody.with_suffix(".py.pids").read_text().split(), time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))


def test_a_missing_engine_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text("raise ModuleNotFoundError('No module named openvino')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(legato.LegatoError, match="pip install openvino"), Engine("openvino"):
        pass


@pytest.mark.parametrize(("code", "said"), [("x = 1", "no function run"), ("def", "SyntaxError")])
def test_a_bad_file_is_named(tmp_path, code, said):
    (path := tmp_path / "board.py").write_text(code)
    with pytest.raises(legato.LegatoError, match=f"board.py.*{said}"), Engine(path):
        pass


def test_a_misspelled_engine_is_guessed():
    with pytest.raises(legato.LegatoError, match="did you mean 'openvino'"):
        Engine("openvin")
