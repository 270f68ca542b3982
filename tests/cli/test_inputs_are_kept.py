"""No output takes the place of a file that the command reads, or has another format's name."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from tests.commandline import in_subprocess, legato_command
from tests.textual import noise, parsed

X = noise(4, 32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Its files have no extension where none is needed, so that their names protect nothing."""
    monkeypatch.chdir(tmp_path)
    text = "(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }"
    onnx.save(parsed(text, w=noise(32, 32)), "m.onnx", save_as_external_data=True, location="w")
    onnx.save(parsed(text, w=-noise(32, 32)), "t.onnx", save_as_external_data=True, location="tw")
    for name in ("data", "held", "saved/checkpoint.npz"):
        Path(name).parent.mkdir(exist_ok=True)
        with open(name, "wb") as file:
            np.savez(file, x=X, labels=X)
    for name in ("given", "bug.inputs.npz"):
        with open(name, "wb") as file:
            np.savez(file, x=X)
    Path("rules").write_text("import legato")
    Path("loss.py").write_text("def loss(g, y, labels): return y")
    Path("board").write_text("def run(path, feeds): return [feeds['x']]")
    Path("heir").write_text('extends = "device.toml"')
    Path("device.toml").write_text('deny = ["Tanh"]')


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def assert_refused(line, message):
    before, outcome = contents(), legato_command(*line.split())
    assert outcome.status == 2 and message in outcome.err, outcome
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx -o ./m.onnx",
        "run m.onnx -o saved/../w",
        "run m.onnx --input x=given -o given",
        "convert m.onnx -o w",
        "convert m.onnx --dtype float16 --input given -o given",
        "convert m.onnx --rules rules -o rules",
        "grad m.onnx --rules rules -o rules",
        "legalize m.onnx --engine board -o board",
        "probe board -o board",
        "probe board --extends device.toml -o device.toml",
        "probe board --extends heir -o device.toml",
        "legalize m.onnx --target heir -o heir",
        "conform m.onnx --report rules --rules rules",
        "train m.onnx --data data -o data",
        "train m.onnx --data data --validate held -o held",
        "train m.onnx --data given --teacher t.onnx -o t.onnx",
        "train m.onnx --data given --teacher t.onnx -o tw",
        "train m.onnx --data saved/checkpoint.npz --checkpoint saved -o out.onnx",
        "conform m.onnx --report m.onnx",
        "conform m.onnx --report w",
        "conform m.onnx --against t.onnx --report tw",
        "conform m.onnx --against t.onnx --reduce t.onnx",
    ],
)
def test_an_input_is_not_replaced(line):
    assert_refused(line, "it is one of the inputs")


def test_the_inputs_of_a_reduced_case_do_not_replace_those_given():
    before = Path("bug.inputs.npz").read_bytes()
    line = "conform m.onnx --against t.onnx --input bug.inputs.npz --reduce bug.onnx"
    assert "bug.inputs.npz: it is one of the inputs" in legato_command(*line.split()).err
    assert Path("bug.inputs.npz").read_bytes() == before


def test_a_plot_does_not_replace_a_picture_that_is_trained_on():
    pytest.importorskip("matplotlib")
    from PIL import Image

    for name in ("cats", "dogs"):
        Path("pets", name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(f"pets/{name}/1.png")
    text = "(float[n,1,2,2] x) => (float[n,2] y) { f = Flatten(x)  y = MatMul(f, w) }"
    before = contents()
    with pytest.raises(legato.LegatoError, match="it is one of the inputs"):
        legato.train(parsed(text, w=noise(4, 2)), "pets", plot="pets/cats/1.png")
    assert contents() == before


@pytest.mark.parametrize(
    "command", ["convert --check --opset 13", "legalize --check", "grad", "train --data data"]
)
def test_a_model_may_replace_its_source(command):
    before = Path("m.onnx").read_bytes()
    assert legato_command(*command.split(), "m.onnx", "-o", Path("m.onnx").absolute()).status == 0
    assert Path("m.onnx").read_bytes() != before and onnx.load("m.onnx")


def test_converting_in_place_leaves_one_weights_file():
    legato.load("m.onnx").save(path := Path("saved/m.onnx"))
    expected = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).astype("f2")
    outcome = in_subprocess("convert", path, "-o", path, "--dtype", "float16")
    assert (outcome.status, outcome.err) == (0, "")
    assert {file.name for file in path.parent.glob("*m.onnx*")} == {"m.onnx", "m.onnx.data"}
    assert onnx.load(path).graph.initializer[0].raw_data == expected.tobytes()


def test_one_commands_input_may_be_the_next_ones_output():
    assert legato_command("inspect", "t.onnx").status == 0
    assert legato_command("convert", "m.onnx", "-o", "t.onnx").status == 0


@pytest.mark.parametrize(
    "line",
    [
        "convert m.onnx -o m.pt",
        "convert m.onnx -o M.ENGINE",
        "convert m.onnx -o m.onnx.gz",
        "convert m.onnx -o t.onnx.data",
        "legalize m.onnx --target device.toml -o device.toml",
        "grad m.onnx --loss loss.py:loss -o loss.py",
        "train m.onnx --data data -o m.safetensors",
        "run m.onnx -o y.npy",
        "run m.onnx -o y.json",
        "run m.onnx -o t.onnx",
        "probe board -o t.onnx",
    ],
)
def test_another_formats_name_is_refused(line):
    assert_refused(line, "another format's extension")


def test_python_refuses_another_formats_name_too():
    with pytest.raises(legato.LegatoError, match=r"end its name in \.onnx"):
        legato.load("m.onnx").save("m.engine")


@pytest.mark.parametrize("name", ["model", "m.v1.5", "m.onnx.bak", "m.pb", "m.bin", "m.pt.onnx"])
def test_a_name_that_claims_no_other_format_gets_a_model(name):
    legato.load("m.onnx").save(name)
    assert onnx.load(name, format="protobuf").graph.node[0].op_type == "MatMul"
