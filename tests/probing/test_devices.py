"""`probe`, placement and `--split` on an engine that behaves like an NPU."""

import tomllib

import numpy as np
import onnx
import pytest

import legato
from legato.engines.process import Engine
from tests import oracles
from tests.commandline import legato_command
from tests.probing import npu
from tests.textual import noise, op_types, parsed

NPU = npu.__file__
BASE = """max_opset = 21\nstatic_shapes = true\ncomputes_in = "float16"\n"""


def saved(folder, nodes, ends="(float[2, 8] x) => (float[2, 8] y)", **weights):
    onnx.save(parsed(f"{ends} {{ {nodes} }}", **weights), path := folder / "in.onnx")
    return path


@pytest.fixture
def base(tmp_path):
    (path := tmp_path / "base.toml").write_text(BASE)
    return path


def test_a_probe_finds_what_makes_a_device_and_its_file_keeps_off_the_cpu(tmp_path):
    legato.probe(NPU, only=["Softsign", "Tanh"]).save(file := tmp_path / "npu.toml")
    found = tomllib.loads(file.read_text())
    assert (found["computes_in"], found["static_shapes"]) == ("float16", True)
    assert found["on_cpu"] == {"Softsign": [""]} and "deny" not in found
    source = legato.load(saved(tmp_path, "a = Softsign(x)  y = Tanh(a)"))
    assert op_types(source.legalize(file).to_onnx()) == {"Abs", "Add", "Div", "Tanh"}


def test_a_tolerance_below_float16s_denies_what_is_rounded(base):
    assert legato.probe(NPU, only="Tanh", extends=str(base)).denied == []
    strict = legato.probe(NPU, only="Tanh", extends=str(base), rtol=1e-7)
    assert "Tanh" in (*strict.denied, *strict.faults) and "--rtol 1e-07" in strict.text


def test_an_interrupted_probe_resumes(tmp_path, base, monkeypatch):
    call, asked = Engine._call, []

    def counted(*arguments):
        if len(asked) == stop:
            raise KeyboardInterrupt
        asked.append(arguments)
        return call(*arguments)

    monkeypatch.setattr(Engine, "_call", counted)
    how = {"only": "Tanh", "extends": str(base)}
    stop = None
    whole, runs = legato.probe(NPU, **how).text, len(asked)
    stop, journal = runs + 10, tmp_path / "npu.toml.journal"
    with pytest.raises(KeyboardInterrupt):
        legato.probe(NPU, **how, journal=journal)
    with journal.open("a") as file:
        file.write('["a line that was cut')
    stop = None
    flags = "-o", tmp_path / "npu.toml", "--only", "Tanh", "--extends", base
    assert legato_command("probe", NPU, *flags).status == 0
    assert len(asked) == 2 * runs and (tmp_path / "npu.toml").read_text() == whole
    assert not journal.exists()


def test_a_file_that_is_no_journal_is_left_alone(tmp_path):
    (journal := tmp_path / "notes").write_text("mine")
    with pytest.raises(legato.LegatoError, match="not a probe's journal"):
        legato.probe(NPU, only="Tanh", journal=journal)
    assert journal.read_text() == "mine"


def test_conform_names_the_nodes_on_the_cpu(tmp_path):
    model = saved(tmp_path, "a = Softsign(x)  b = Sin(a)  y = Tanh(b)")
    outcome = legato_command("conform", model, "--engine", NPU, "--rtol", "1e-2")
    assert outcome.status == 0, outcome.err
    assert "left to the CPU: 1 Softsign ('a'), 1 Sin ('b')" in outcome.out


def test_legalize_takes_off_the_cpu_what_it_can_and_names_the_rest(tmp_path, base):
    model, out = saved(tmp_path, "a = Softsign(x)  b = Sin(a)  y = Tanh(b)"), tmp_path / "out.onnx"
    outcome = legato_command("legalize", model, "-o", out, "--engine", NPU, "--target", base)
    assert outcome.status == 0, outcome.err
    assert "left to the CPU: 1 Sin ('b')\n" in outcome.out
    feeds = {"x": noise(2, 8)}
    expected = oracles.on_onnxruntime(onnx.load(model), feeds)
    oracles.assert_close(npu.run(str(out), feeds), expected, 2e-3)


def test_split_gives_the_host_what_the_engine_refuses(tmp_path, base):
    nodes, ends = "a = Tanh(x)  v, i = TopK(a, k)  y = Neg(v)", "(float[5000] x) => (float[2000] y)"
    model, folder = saved(tmp_path, nodes, ends, k=[2000]), tmp_path / "parts"
    flags = "--engine", NPU, "--target", base, "--split", "--check"
    outcome = legato_command("legalize", model, "-o", folder, *flags)
    assert outcome.status == 0, outcome.out + outcome.err
    parts = {file.stem: op_types(onnx.load(file)) for file in sorted(folder.iterdir())}
    assert parts == {"00-device": {"Tanh"}, "01-host": {"TopK"}, "02-device": {"Neg"}}
    (a,) = npu.run(str(folder / "00-device.onnx"), {"x": noise(5000)})
    np.testing.assert_allclose(a, np.tanh(noise(5000)), atol=1e-3)
