import runpy
from pathlib import Path

import onnx
import pytest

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
