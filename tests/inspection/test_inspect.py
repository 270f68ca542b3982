import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from tests.commandline import legato_command
from tests.textual import noise, parsed

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def model(tmp_path):
    text = """(float[n, 2, 8, 8] x) => (float[n, 5] y) {
        c = Conv<group = 2>(x, k)  r = Relu(c)  f = Reshape(r, flat)  y = Gemm(f, w) }"""
    weights = {"k": noise(4, 1, 3, 3), "w": noise(144, 5), "flat": [0, 144]}
    onnx.save(parsed(text, **weights), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_the_signature_and_the_counts(model):
    data = legato_command("inspect", model, "--dim", "n=3", "--json").json
    assert [x["type"] for x in data["inputs"]] == ["float32(n, 2, 8, 8)"]
    assert data["ops"] == {"Conv": 1, "Relu": 1, "Reshape": 1, "Gemm": 1}
    assert data["parameters"] == 4 * 9 + 144 * 5
    assert data["flops"] == 2 * 3 * (4 * 6 * 6 * 9 + 144 * 5) and data["flops_are_whole"]


def test_each_layer_has_its_costs_and_whether_it_is_legal(model):
    flags = (model, "--layers", "--dim", "n=3", "--target", "minimal")
    layers = legato_command("inspect", *flags, "--json").json["layers"]
    assert [(x["op"], x["parameters"], x["flops"], x["bytes"], x["is_legal"]) for x in layers] == [
        ("Conv", 4 * 9, 2 * 3 * 144 * 9, 3 * 144 * 4, False),
        ("Relu", 0, 0, 3 * 144 * 4, False),
        ("Reshape", 0, 0, 3 * 144 * 4, True),
        ("Gemm", 144 * 5, 2 * 3 * 144 * 5, 3 * 5 * 4, False),
    ]
    lines = [" ".join(line.split()) for line in legato_command("inspect", *flags).out.splitlines()]
    assert "n0 Conv float32(3, 4, 6, 6) 36 7,776 1,728 no" in lines


def test_a_decoded_and_tied_weight_counts_for_the_first_layer_that_applies_it():
    text = """(float[2, 4] x) => (y) { w = DequantizeLinear(codes, scale)  t = Transpose(w)
        h = MatMul(x, w)  z = MatMul(h, t)  y = NonZero(z) }"""
    model = parsed(text, codes=np.ones((4, 3), np.int8), scale=np.float32(0.5))
    found = legato.inspect(model, layers=True)
    assert [x["parameters"] for x in found["layers"]] == [0, 0, 12, 0, 0]
    assert [x["bytes"] for x in found["layers"]] == [48, 48, 24, 32, None]
    assert str(found).endswith("?")


def test_the_metadata_is_shown_on_one_line_and_without_control_characters():
    model, long = parsed("(float[2] x) => (y) { y = Relu(x) }"), "word\n" * 1000
    onnx.helper.set_model_props(model, {"labels": "cat\x1b[2J", "vocabulary": long})
    found = legato.inspect(model)
    assert found["metadata"] == {"labels": "cat\x1b[2J", "vocabulary": long}
    (line,) = (line for line in str(found).splitlines() if "word" in line)
    assert line.endswith("... (5 kB)") and len(line) < 100
    assert "cat\\x1b[2J" in str(found)


def test_the_graph_reads_as_a_program(model):
    lines = legato_command("inspect", model, "--graph").out.splitlines()
    assert "c: float32(n, 4, 6, 6) = Conv(x, k, group=2)  # n0" in lines
    assert "f: float32(n, 144) = Reshape(r, [0, 144])  # n2" in lines


def test_what_a_target_refuses_and_what_cannot_be_rewritten(model):
    data = legato_command("inspect", model, "--target", "minimal", "--json").json
    assert {entry["op"] for entry in data["refused"]} == {"Conv", "Relu", "Gemm"}
    assert data["obstacle"] is None
    onnx.save(parsed("(float[2] x) => (float[2] y) { y = my.Op(x) }", domains=["my"]), model)
    outcome = legato_command("inspect", model, "--target", "onnx")
    assert outcome.status == 0 and "my::Op is an unknown op" in outcome.out


@pytest.mark.parametrize("name", ["decoder", "attention", "segmenter"])
def test_the_samples_are_small_and_have_the_ops_that_their_script_gives_them(name):
    made = runpy.run_path(str(SAMPLES / "make_samples.py"))[name]()
    stored = onnx.load(SAMPLES / f"{name}.onnx")
    assert stored.graph.node == made.graph.node and stored.ByteSize() < 200_000
