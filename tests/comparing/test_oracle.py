"""The oracle is the same for every check, and its crashes are not Legato's."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from legato.comparing import oracle
from legato.comparing.oracle import Oracle, OracleError
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, parsed

NEG = "(float[3] x) => (float[3] y) { y = Neg(x) }"
# What onnxruntime gets wrong: a call, its input, and what ONNX asks for.
SAME = {
    "long stride": (
        'Conv<auto_pad = "SAME_UPPER", strides = [4]>(x, w)',
        range(12),
        [0, 4, 8],
    ),
    "dilated pool": (
        'MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)',
        range(7),
        [2, 3, 4, 5, 6, 5, 6],
    ),
    "transposed": (
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2]>(x, w)',
        [1, 2],
        [1, 0, 2, 0],
    ),
}
REFERENCE = """
from onnx.reference import ReferenceEvaluator

def run(path, feeds):
    return ReferenceEvaluator(path).run(None, feeds)
"""


def windowed(call):
    text = f"(float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {call} }}"
    return parsed(text, opset=22, w=np.ones((1, 1, 1), np.float32))


def run(model, **feeds):
    return Oracle().run(legato.load(model).module, feeds)


def assert_it_answers():
    np.testing.assert_array_equal(run(parsed(NEG), x=noise(3))["y"], -noise(3))


@pytest.mark.parametrize("name", SAME)
def test_same_padding_is_right_where_onnxruntime_is_wrong(name):
    call, x, y = SAME[name]
    model, feeds = windowed(call), {"x": np.float32([[x]])}
    assert oracles.on_onnxruntime(model, feeds)[0].tolist() != [[y]]
    assert run(model, **feeds)["y"].tolist() == [[y]]
    report = legato.conform(model, feeds)
    assert report and "the oracle is onnxruntime with the pads of" in str(report)


def test_same_padding_that_onnxruntime_gets_right_is_left_to_it():
    model = windowed('MaxPool<kernel_shape = [2], strides = [2], auto_pad = "SAME_UPPER">(x)')
    report = legato.conform(model)
    assert report and not report.notes


def test_conform_and_legalize_accept_and_blame_the_same_engines(tmp_path):
    (right := tmp_path / "right.py").write_text(REFERENCE)
    model, feeds = windowed(SAME["long stride"][0]), {"x": noise(1, 1, 12)}
    legal = legato.load(model).legalize(engine=right, inputs=feeds).to_onnx()
    assert list(legal.graph.node) == list(model.graph.node)
    assert legato.conform(model, feeds, engine=right)
    report = legato.conform(model, feeds, engine="onnxruntime")
    assert report.fault.op == "Conv" and report.headline.endswith("differs from the oracle")
    assert report.fault.remarks == ["onnx.reference agrees with the oracle"]


def test_a_crash_of_onnxruntime_is_reported_and_the_next_model_runs(tmp_path):
    """Its Scan divides by the length of an empty axis."""
    text = """(float[2, t, 8] x) => (float[2, t, 8] y) {
        y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                 body = b (float[2, 8] a) => (float[2, 8] c) { c = Neg(a) }>(x) }"""
    onnx.save(parsed(text), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=noise(2, 0, 8))
    outcome = legato_command("conform", tmp_path / "m.onnx", "--input", tmp_path / "x.npz")
    assert outcome.status == 2 and "no oracle can run it" in outcome.err
    assert_it_answers()


def test_the_reference_answers_if_onnxruntime_dies(monkeypatch):
    class Fatal:
        def __reduce__(self):
            return os.abort, ()

    ask = oracle.Worker.ask
    monkeypatch.setattr(oracle.Worker, "ask", lambda w, r, *_: ask(w, r and {"model": Fatal()}))
    report = legato.conform(parsed(NEG))
    assert report and report.oracle == "onnx.reference" and "it crashed" in str(report)


def test_each_oracle_says_why_it_cannot_run_a_model():
    text = "(float[3] x) => (y) { y = Reshape(x, shape) }"
    with pytest.raises(OracleError, match=r"(?s)no oracle.*onnxruntime: .*onnx.reference: "):
        run(parsed(text.replace("[3] x", "[n] x"), shape=[2]), x=noise(3))


def test_one_process_serves_every_run_until_it_is_killed():
    assert_it_answers()
    process = oracle._worker()._process
    assert_it_answers()
    assert oracle._worker()._process is process
    process.send_signal(signal.SIGTERM)
    process.wait()
    assert not legato.conform(parsed(NEG)).notes


def test_threads_do_not_get_each_others_answers():
    module = legato.load(parsed(NEG)).module
    inputs = [noise(3, seed=seed) for seed in range(20)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: oracle.on_onnxruntime(module, {"x": x})["y"], inputs))
    np.testing.assert_array_equal(results, np.negative(inputs))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_fork_has_its_own_process_and_leaves_its_parents_alive():
    script = """if True:
        import os, sys
        from legato.comparing import oracle
        first = oracle._worker()
        if not os.fork():
            sys.exit(oracle._worker() is first)
        assert os.wait()[1] == 0 and "error" in first.ask({})"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_large_weights_in_an_external_file_reach_it(tmp_path):
    w = noise(5000, 1000)
    model = parsed("(int64[2] i) => (float[2, 1000] y) { y = Gather(w, i) }", w=w)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    np.testing.assert_array_equal(run(tmp_path / "m.onnx", i=np.int64([0, -1]))["y"], w[[0, -1]])


def test_bfloat16_strings_and_sequences_cross_to_its_process_and_back():
    x = noise(3).astype(ml_dtypes.bfloat16)
    y = run(parsed("(bfloat16[3] x) => (bfloat16[3] y) { y = Identity(x) }"), x=x)["y"]
    np.testing.assert_array_equal(y, x, strict=True)
    text = "(string[1] x) => (seq(string[1]) y) { y = SequenceConstruct(x, x) }"
    y = run(parsed(text), x=np.array(["é"], object))["y"]
    assert [part.tolist() for part in y] == [["é"], ["é"]]
