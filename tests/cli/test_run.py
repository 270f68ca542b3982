import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.commandline import legato_command
from tests.textual import noise, parsed

TABLE, X, IDS = noise(5, 3), noise(2, 3, seed=1), np.array([4, 0])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        "(float[n, 3] x, int64[n] i) => (float[n, 3] file) { r = Gather(t, i)  file = Add(x, r) }"
    )
    onnx.save(parsed(text, t=TABLE), "m.onnx")
    np.save("i.npy", IDS)


def run(*inputs):
    flags = (part for source in inputs for part in ("--input", source))
    return legato_command("run", "m.onnx", "-o", "out.npz", *flags)


def assert_right(outcome):
    assert outcome.status == 0
    np.testing.assert_array_equal(np.load("out.npz")["file"], X + TABLE[IDS])


def test_arrays_in_any_layout_give_the_same_result():
    np.savez("in.npz", x=np.asfortranarray(X).astype(">f4"), i=IDS.astype(">i8"))
    assert_right(outcome := run("in.npz"))
    assert "cast" not in outcome.err


@pytest.mark.parametrize("command", ["run", "convert"])
def test_the_result_may_go_to_the_null_device(command):
    outcome = legato_command(command, "m.onnx", "-o", os.devnull)
    assert outcome.status == 0, outcome.err


def test_npy_and_pb_files_are_taken_by_name_or_in_order():
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "a=b.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(IDS, "i"), "i.pb")
    for sources in (("i=i.npy", "x=a=b.pb"), ("a=b.pb", "i.npy"), ("i.pb", "a=b.pb")):
        assert_right(run(*sources))


def test_other_widths_are_cast_with_a_note():
    np.savez("in.npz", x=X.astype(np.float64), i=IDS.astype(np.int32))
    assert_right(outcome := run("in.npz"))
    assert "'x' is cast from float64 to float32" in outcome.err
    assert "'i' is cast from int32 to int64" in outcome.err


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"x": X, "j": IDS}, "there is no input 'j'; the inputs are 'x', 'i'"),
        ({"x": X}, "input 'i' is missing"),
        ({"x": X[0], "i": IDS}, "input 'x' must have rank 2"),
        ({"x": X, "i": IDS * 1.0}, "input 'i' must be int64, not float64"),
        ({"x": X > 0, "i": IDS}, "input 'x' must be float32, not bool"),
        ({"x": np.full((2, 3), 1e300), "i": IDS}, "float32, which cannot hold 1e+300"),
        ({"x": X, "i": IDS + 1}, "node 'n0'"),
    ],
)
def test_inputs_that_do_not_fit_are_refused_and_nothing_is_written(arrays, cause):
    np.savez("in.npz", **arrays)
    outcome = run("in.npz")
    assert outcome.status == 2 and cause in outcome.err and not Path("out.npz").exists()


class Trace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickles_and_damaged_files_are_refused():
    np.save("objects.npy", np.array([Trace()]))
    np.savez("objects.npz", x=np.array([Trace()]))
    Path("plain.npy").write_bytes(pickle.dumps(Trace()))
    Path("short.npy").write_bytes(Path("i.npy").read_bytes()[:-4])
    Path("text.pb").write_text("<html>")
    for file in ("objects.npy", "objects.npz", "plain.npy", "short.npy", "text.pb", "absent.npy"):
        outcome = run(f"x={file}", "i=i.npy")
        assert outcome.status == 2 and outcome.err.startswith(f"error: {file}: ")
    assert not Path("unpickled").exists()


def test_generated_inputs_and_the_outputs_ranges_are_printed():
    outcome = legato_command("run", "m.onnx", "--dim", "n=4", "-o", "out.npz", "--json")
    assert "generated inputs: x float32(4, 3), i int64(4)" in outcome.err
    (output,), y = outcome.json["outputs"], np.load("out.npz")["file"]
    assert (output["shape"], output["min"], output["max"]) == ([4, 3], y.min(), y.max())


def test_running_needs_no_oracle():
    script = (
        "import sys, legato.cli.program as p\n"
        "sys.modules['onnxruntime'] = sys.modules['onnx.reference'] = None\n"
        "p.main(['run', 'm.onnx'])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_bench_times_a_range_of_sizes():
    model = Path(__file__).parents[2] / "samples" / "attention.onnx"
    quick = ("--rounds", 1, "--seconds", 0.01, "--json")
    data = legato_command("bench", model, "--dim", "sequence=3:40", *quick).json
    assert (data["ranges"], data["requests"]) == ({"sequence": [3, 40]}, 16)
    assert data["ratio"] > 0


def test_bench_times_both_engines():
    data = legato_command("bench", "m.onnx", "--rounds", 1, "--seconds", 0.01, "--json").json
    ours, theirs = (data["seconds"][name]["median"] for name in ("Legato", "onnxruntime"))
    assert ours > 0 and data["ratio"] == pytest.approx(ours / theirs)
