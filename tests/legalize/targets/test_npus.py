"""The shipped `qnn` and `rknn`, against what their toolchains were recorded to do."""

import json

import pytest

import legato
from legato.engines.adapters import NPUS, read_rknn_log
from legato.engines.process import Engine
from tests import oracles
from tests.legalize.targets.npu_forms import FORMS, RECORDED, sample
from tests.probing.npu import in_halves
from tests.textual import op_types

OUTCOMES = {npu: json.loads((RECORDED / f"{npu}.json").read_text()) for npu in NPUS}
# What the common networks are made of.
STAPLES = (
    "Relu", "HardSigmoid", "Conv", "depthwise Conv", "MaxPool", "nearest Resize",
    "Softmax",
)  # fmt: skip


def spelling(model):
    return [(node.op_type, list(node.input), list(node.attribute)) for node in model.graph.node]


@pytest.mark.parametrize("npu", NPUS)
@pytest.mark.parametrize("form", FORMS)
def test_what_a_toolchain_fails_on_is_rewritten_within_float16(npu, form):
    model, feeds = sample(form)
    result = legato.load(model).legalize(npu).to_onnx()
    oracles.assert_close(in_halves(result, feeds), oracles.on_onnxruntime(model, feeds), 5e-3)
    outcome = OUTCOMES[npu][form]
    if outcome in ("refused", "wrong") or (outcome == "on the CPU" and Engine(npu).falls_back):
        assert spelling(result) != spelling(model)


@pytest.mark.parametrize("npu", NPUS)
@pytest.mark.parametrize("form", STAPLES)
def test_the_nodes_of_common_networks_stay(npu, form):
    model, _ = sample(form)
    assert OUTCOMES[npu][form] in ("right", "on the CPU")
    assert op_types(legato.load(model).legalize(npu).to_onnx()) == op_types(model)


def test_rknns_log_tells_the_layers_on_the_cpu_and_which_need_a_custom_operator():
    errors, on_cpu = read_rknn_log((RECORDED / "rknn-placed.txt").read_text())
    assert not errors
    assert {(op, is_custom) for op, _, is_custom in on_cpu} == {("Acos", True), ("Exp", False)}


def test_rknns_log_tells_of_a_failure_that_its_calls_hide():
    errors, _ = read_rknn_log((RECORDED / "rknn-failed.txt").read_text())
    assert errors[0].startswith("dataconvert type -1 is unsupport")
