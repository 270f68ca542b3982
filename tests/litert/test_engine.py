"""`--check` and `--engine litert` run on LiteRT itself."""

import onnx
import pytest

import legato
from legato.litert.rules import elementwise
from tests.commandline import legato_command
from tests.textual import noise, parsed

pytest.importorskip("ai_edge_litert")


@pytest.fixture
def model(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w) s = Sin(h) y = Add(s, x) }"
    onnx.save(parsed(text, w=noise(4, 4)), path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.setitem(elementwise._SAME_TYPE, "Sin", "COS")


def test_check_runs_the_file_on_litert(model):
    outcome = legato_command("convert", model, "-o", model.with_suffix(".tflite"), "--check")
    assert outcome.status == 0
    assert "3 LiteRT ops" in outcome.out
    assert "runs on litert" in outcome.out


def test_the_name_of_the_file_may_have_accents(model):
    out = model.with_name("modèle.tflite")
    assert legato_command("convert", model, "-o", out, "--check").status == 0


@pytest.mark.usefixtures("wrong_sine")
def test_check_and_conform_name_the_first_wrong_node(model):
    converting = ("convert", model, "-o", model.with_suffix(".tflite"), "--check")
    for arguments in (converting, ("conform", model, "--engine", "litert")):
        outcome = legato_command(*arguments)
        assert outcome.status == 1
        assert "first wrong node: 'n1' (Sin)" in outcome.out


def test_legalize_rewrites_what_litert_gets_wrong(monkeypatch):
    monkeypatch.setitem(elementwise._SAME_TYPE, "Abs", "NEG")
    source = legato.load(parsed("(float[n] x) => (float[n] y) { y = Abs(x) }"))
    legal = source.legalize(engine="litert")
    assert "Abs" not in {node.op_type for node in legal.to_onnx().graph.node}
