"""The command: what it measures, what it leaves in float, and what it refuses."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import model_of, normal, stored
from tests.commandline import legato_command
from tests.quantizer import networks
from tests.quantizer.networks import error_of

ROWS = {"x": normal(256, 16)}


@pytest.fixture
def quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, model=None, data=ROWS):
        onnx.save(model or networks.delicate_network(), "model.onnx")
        np.savez("data.npz", **data or {})
        given = ("--data", "data.npz") if data else ()
        return legato_command("quantize", "model.onnx", "-o", "out.onnx", *given, *flags)

    return run


def float_weights():
    arrays = stored(onnx.load("out.onnx")).items()
    return {name for name, array in arrays if array.ndim == 2 and array.dtype == np.float32}


def test_a_collapse_is_refused_with_its_cause(quantize, tmp_path):
    outcome = quantize()
    assert outcome.status == 2
    assert "collapsed" in outcome.err and "--keep fine" in outcome.err
    assert not (tmp_path / "out.onnx").exists()


def test_max_error_leaves_only_the_delicate_layer(quantize):
    summary = json.loads(quantize("--max-error", "0.05", "--json").out)
    assert summary["kept"] == ["fine"] and float_weights() == {"w2"}
    assert (summary["calibrated_on"], summary["measured_on"]) == (224, 32)
    unseen = {"x": normal(64, 16, seed=1)}
    assert error_of(onnx.load("out.onnx"), networks.delicate_network(), unseen) < 0.05


def test_an_error_that_no_layer_allows_is_refused(quantize):
    assert "no layer can be quantized within" in quantize("--max-error", "1e-6").err


def test_the_report_shows_names_as_text(quantize, tmp_path):
    model = networks.delicate_network()
    model.graph.node[-1].name = "<script>"
    outcome = quantize("--keep", "fi?e", "--report", "report.html", model=model)
    assert "relative error" in outcome.out and "time on onnxruntime" in outcome.out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<rect") == 2 and "&lt;script&gt;" in page and "<script>" not in page


def test_without_data_only_weights_are_quantized(quantize):
    outcome = quantize("--keep", "fine", data=None)
    assert "only the weights" in outcome.out and "not measured" in outcome.out
    result = onnx.load("out.onnx")
    assert "QuantizeLinear" not in {node.op_type for node in result.graph.node}
    assert float_weights() == {"w2"}
    assert error_of(result, networks.delicate_network(), ROWS) < 0.03


def test_a_label_is_measured_by_its_scores():
    text = "g (float[n, 16] x) => (int64[n, 1] y) { s = MatMul (x, w) y = ArgMax <axis = 1> (s) }"
    summary = legato.load(model_of(text, w=normal(16, 4))).quantize(ROWS).quantization
    assert list(summary.errors) == ["s"] and 0 < summary.error < 0.03


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        ((), {"x": normal(7, 16)}, "at least 8 samples, and it has 7"),
        ((), {"x": np.where(np.eye(16) > 0, np.nan, normal(16, 16))}, "holds nan at sample 0"),
        ((), {"x": np.zeros((16, 16), np.float32)}, "16 samples are all the same"),
        (("--report", "missing/report.html"), ROWS, "there is no folder"),
        (("--activations", "int8"), None, "needs --data"),
        (("--max-error", "0.1"), None, "needs --data or --validate"),
        (("--report", "report.html"), None, "needs --data or --validate"),
        (("--report", "out.onnx"), ROWS, "must end in .html"),
        (("--keep", "MatMul"), ROWS, "leaves nothing"),
        (("--keep", "fime"), ROWS, "did you mean 'fine'"),
    ],
)
def test_bad_input_gets_a_clear_message(quantize, flags, data, message):
    outcome = quantize(*flags, data=data)
    assert outcome.status == 2 and message in outcome.err


def test_samples_that_give_only_nan_are_refused(quantize):
    text = "g (float[n, 16] x) => (float[n, 4] y) { logs = Log (x) y = MatMul (logs, w) }"
    outcome = quantize(model=model_of(text, w=normal(16, 4)), data={"x": -abs(ROWS["x"])})
    assert outcome.status == 2 and "only NaN in 'y'" in outcome.err


def test_the_error_includes_what_onnxruntime_rounds(quantize):
    """It rounds the float input of a MatMul with a weight in bytes, which an outlier spoils."""
    w, x = normal(16, 16), ROWS["x"].copy()
    w[0], x[:, 0] = 0, 100
    text = "g (float[n, 16] x, float[n] unused) => (float[n, 16] y) { y = MatMul (x, w) }"
    model = model_of(text, w=w)
    outcome = quantize("--activations", "float", "--json", model=model, data={"x": x})
    summary, feeds = json.loads(outcome.out), {"x": x, "unused": x[:, 1]}
    assert summary["error"] == pytest.approx(error_of(onnx.load("out.onnx"), model, feeds), 0.2)
    assert summary["time_ratio"] > 0


def test_the_same_command_gives_the_same_file(quantize, tmp_path):
    model, data, files = networks.residual_network(), {"x": normal(16, 3, 12, 12)}, set()
    for _ in range(2):
        assert quantize("--target", "onnx", model=model, data=data).status == 0
        files.add((tmp_path / "out.onnx").read_bytes())
    assert len(files) == 1


def test_a_quantized_file_is_refused(quantize):
    quantize(data=None)
    assert "quantized already" in quantize(model=onnx.load("out.onnx")).err


def test_memory_does_not_grow_with_the_samples():
    text = "g (float[n, 1, 256, 256] x) => (float[n, 4, 256, 256] y) { y = Conv (x, w) }"
    model, peaks = legato.load(model_of(text, w=normal(4, 1, 1, 1))), []
    x = normal(80, 1, 256, 256)
    model.quantize({"x": x[:8]})  # which loads the runtime
    for count in (8, 80):
        tracemalloc.start()
        model.quantize({"x": x[:count]}, target="onnx")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
