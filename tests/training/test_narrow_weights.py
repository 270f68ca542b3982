"""Quantized and half-precision files, trained whole and with LoRA, and judged on onnxruntime."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import legato
from tests import language
from tests.classifier import model_of, normal, run_by_name, stored

TEXT = """g (float[n, 32] x) => (float[n, 4] y) {
    ["/first/MatMul"] h = MatMul (x, w1)  a = Relu (h)
    ["/last/Gemm"] y = Gemm <transB = 1> (a, w2, b)
}"""
X = normal(64, 32)


def network():
    return model_of(TEXT, w1=normal(32, 16) / 6, w2=normal(4, 16) / 4, b=normal(4))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": 1.5 * X}])

    def get_next(self):
        return next(self.batches, None)


def four_bits():
    model = network()
    packed = np.random.default_rng(0).integers(0, 256, (16, 2, 8), np.uint8)
    arrays = {"w1": packed, "scales": normal(16, 2) / 30, "zeros": packed[:, 0, :1]}
    del model.graph.initializer[0]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, k) for k, a in arrays.items())
    layout = {"K": 32, "N": 16, "block_size": 16, "domain": "com.microsoft"}
    node = onnx.helper.make_node("MatMulNBits", ["x", *arrays], ["h"], "/first/MatMul", **layout)
    model.graph.node[0].CopyFrom(node)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@functools.cache
def narrow(form):
    if form in ("float", "4 bits"):
        return network() if form == "float" else four_bits()
    if form == "float16":
        return legato.load(network()).convert(dtype="float16").to_onnx()
    model = network()
    del model.opset_import[1:]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.onnx")
        if form == "dynamic":
            quantization.quantize_dynamic(model, out, per_channel=True)
        else:
            flags = {"quant_format": quantization.QuantFormat[form], "per_channel": form == "QDQ"}
            flags |= {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
            quantization.quantize_static(model, out, Calibration(), **flags)
        return onnx.load(out)


def error(model, labels):
    return np.mean((run_by_name(model, {"x": X})["y"] - labels) ** 2)


def lesson(model):
    return run_by_name(model, {"x": X})["y"] * 0.7 + X[:, :4] * 0.2


FORMS = ["dynamic", "QDQ", "QOperator", "4 bits", "float16"]


@pytest.mark.parametrize("form", FORMS)
def test_the_matrices_learn_and_the_file_keeps_its_form(form):
    source = narrow(form)
    data = {"x": X, "labels": lesson(source)}
    tuned, history = legato.train(source, data, epochs=60, batch_size=64, lr=0.003)
    tuned = tuned.to_onnx()
    before, after = stored(source), stored(tuned)
    assert tuned.graph.node == source.graph.node
    assert [(a.dtype, a.shape) for a in after.values()] == [
        (a.dtype, a.shape) for a in before.values()
    ]
    for name, weight in before.items():
        is_parameter = "scale" in name or "zero" in name
        assert not (weight != after[name]).any() if is_parameter else (weight != after[name]).any()
    assert history.losses[0] == pytest.approx(error(source, data["labels"]), rel=0.02)
    assert error(tuned, data["labels"]) < 0.5 * history.losses[0]


@pytest.mark.parametrize("form", FORMS)
def test_nothing_changes_at_the_rate_zero_and_a_glob_freezes_a_layer(form):
    source = narrow(form)
    data = {"x": X, "labels": lesson(source)}
    tuned, history = legato.train(source, data, lr=0, freeze="first.*", batch_size=64)
    assert all((a == stored(source)[name]).all() for name, a in stored(tuned.to_onnx()).items())
    assert [weight.elements for weight in history.plan.frozen.values()] == [32 * 16]


def test_small_updates_of_halves_add_up():
    text = "g (float16[n, 1] x) => (float16[n, 1] y) { y = MatMul (x, w) }"
    model, data = model_of(text, w=np.float16([[1]])), {"x": np.ones((200, 1))}
    tuned, _ = legato.train(model, data, loss="mean", optimizer="sgd", lr=1e-4, batch_size=1)
    assert stored(tuned.to_onnx())["w"] == np.float16(0.98)


@pytest.mark.parametrize("form", ["float", *FORMS])
def test_lora_is_merged_into_floats_and_a_side_branch_elsewhere(form):
    source = narrow(form)
    data, flags = {"x": X, "labels": lesson(source)}, {"lora": 2, "lora_alpha": 3, "lr": 0.02}
    flags |= {"batch_size": 64, "wrt": "first.*"}
    tuned = legato.train(source, data, epochs=20, **flags)[0].to_onnx()
    losses = legato.train(source, data, epochs=21, **flags)[1].losses
    assert error(tuned, data["labels"]) == pytest.approx(losses[-1], rel=0.03)
    assert losses[-1] < 0.8 * losses[0]
    before, after = stored(source), stored(tuned)
    changed = [name for name in before if (before[name] != after[name]).any()]
    assert changed == (["w1"] if "float" in form else [])
    assert (tuned.graph.node == source.graph.node) == ("float" in form)
    if form == "float":
        assert np.linalg.matrix_rank(after["w1"] - before["w1"], 1e-5) == 2


@pytest.mark.parametrize("form", FORMS)
def test_a_head_replaces_a_narrow_last_layer(form):
    data = {"x": X, "labels": X[:, 0] > 0}
    tuned = legato.train(narrow(form), data | {"labels": np.int64(data["labels"])}, head="classify")
    assert not any(name.startswith("w2") for name in stored(tuned[0].to_onnx()))
    assert run_by_name(tuned[0].to_onnx(), {"x": X})["logits"].shape == (64, 2)


def test_lora_leaves_a_tied_weight_alone_and_resumes_from_the_adapters_only(tmp_path):
    (tmp_path / "notes.txt").write_text("red cat blue dog owl green red owl")
    job = language.save(tmp_path, language.decoder()), tmp_path / "notes.txt"
    flags = {"lora": 2, "max_length": 4, "batch_size": 1}
    legato.train(*job, checkpoint=tmp_path, **flags)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        names = [name for name, *_ in json.loads(archive["header"].tobytes())["tensors"]]
    assert all(name.startswith("w.lora_") or name == "step" for name in names)
    resumed = legato.train(*job, epochs=2, checkpoint=tmp_path, resume=True, **flags)[0].to_onnx()
    assert resumed == legato.train(*job, epochs=2, **flags)[0].to_onnx()
    assert (stored(resumed)["table"] == stored(language.decoder())["table"]).all()


def test_a_quantized_run_resumes_exactly(tmp_path):
    job = narrow("4 bits"), {"x": X, "labels": X[:, :4]}
    legato.train(*job, checkpoint=tmp_path)
    resumed, _ = legato.train(*job, epochs=3, checkpoint=tmp_path, resume=True)
    assert resumed.to_onnx() == legato.train(*job, epochs=3)[0].to_onnx()
