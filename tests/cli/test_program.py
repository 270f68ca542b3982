"""What all commands share, and `convert`, `legalize` and `ops`."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from legato.cli.program import program
from tests.commandline import legato_command
from tests.textual import op_types, parsed, shape_of

RELU = "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
MAGIC = "(float[n,4] x) => (float[n,4] y) { y = acme.Twice(x) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(RELU), "relu.onnx")
    onnx.save(parsed(MAGIC, domains=["acme"]), "magic.onnx")


def in_new_process(*arguments, python=(), **environment):
    command = [sys.executable, *python, "-m", "legato", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **environment}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=True)


def test_help_imports_neither_onnx_nor_numba():
    lines = in_new_process("--help", python=["-X", "importtime"]).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported and imported.isdisjoint({"onnx", "numba"})


@pytest.mark.parametrize("name", program.list_commands(None))
def test_each_command_shows_an_example_and_answers_in_json(name):
    assert f"legato {name}" in legato_command(name, "--help").out.partition("Example:")[2]
    outcome = legato_command(name, "--json", "--no-such-flag")
    assert outcome.status == 2 and "--no-such-flag" in outcome.json["error"]


def test_no_summary_of_a_command_is_cut_short():
    assert "..." not in legato_command("--help").out.partition("Commands:")[2]


def test_the_suite_refuses_a_tolerance_of_zero_like_any_other():
    assert "no option but --only" in legato_command("conform", "--suite", "--rtol", 0).err


def test_the_shell_completes_targets():
    words = {"COMP_WORDS": "legato legalize --target onnxr", "COMP_CWORD": "3"}
    assert "onnxruntime" in in_new_process(_LEGATO_COMPLETE="bash_complete", **words).stdout


def test_a_refusal_is_one_message_and_writes_nothing():
    status, out, err = legato_command("legalize", "magic.onnx", "-o", "out.onnx")
    assert (status, out) == (2, "")
    assert err.startswith("error: magic.onnx: ") and "node 'n0'" in err and "Traceback" not in err
    assert not Path("out.onnx").exists()
    assert "Traceback" in legato_command("legalize", "magic.onnx", "--dry-run", "--debug").err


def test_names_cannot_drive_the_terminal():
    model = parsed(MAGIC, domains=["acme"])
    model.graph.node[0].name = "\x1b[2J[red]\x9b"
    onnx.save(model, "magic.onnx")
    assert r"'\x1b[2J[red]\x9b'" in legato_command("legalize", "magic.onnx", "--dry-run").err


def test_a_dry_run_reports_and_writes_nothing():
    report = legato_command("legalize", "relu.onnx", "-o", "out.onnx", "--dry-run", "--json").json
    assert [(entry["op"], entry["nodes_before"]) for entry in report["rewritten"]] == [("Relu", 1)]
    assert report["output"] is None and not Path("out.onnx").exists()


def test_warnings_go_to_standard_error():
    outcome = legato_command("legalize", "relu.onnx", "--dry-run", "--only", "Gelu,Mish", "--json")
    assert outcome.err == "warning: the model has no Gelu or Mish\n"
    assert outcome.json["rewritten"] == []


def test_a_users_rules_are_loaded_and_light_commands_spare_numba():
    rule = 'import legato\nprint("hi")\nlegato.lowering("Twice", domain="acme")(lambda g, x: x + x)'
    Path("rules.py").write_text(rule)
    arguments = ("legalize", "magic.onnx", "-o", "out.onnx", "--rules", "rules.py", "--json")
    process = in_new_process(*arguments, python=["-X", "importtime"])
    assert process.stdout.startswith("{") and "numba" not in process.stderr
    assert op_types(onnx.load("out.onnx")) == {"Add"}


def test_a_broken_file_of_rules_is_named_with_its_line():
    Path("rules.py").write_text("\nmissing")
    assert "rules.py: line 2: NameError" in legato_command("ops", "--rules", "rules.py").err


def test_convert_takes_its_flags():
    outcome = legato_command(
        "convert", "relu.onnx", "-o", "m.json", "--dim=n=3", "--opset=13", "--json"
    )
    assert outcome.json["opset_after"] == 13
    assert shape_of(onnx.load("m.json").graph.output[0]) == [3, 4]
    assert "NAME=N" in legato_command("convert", "relu.onnx", "-o", "m.json", "--dim", "n").err


def test_ops_lists_the_registries():
    entries = {e["op"]: e for e in legato_command("ops", "--json").json if not e["domain"]}
    assert entries["Add"] == {"op": "Add", "domain": "", "primitive": True, "differentiable": True}
    assert not entries["Less"]["differentiable"] and not entries["Softmax"]["primitive"]
    assert sum(entry["primitive"] for entry in entries.values()) <= 55


def test_the_operator_page_is_current():
    """Write it again with `legato ops --markdown > docs/operators.md`."""
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert in_new_process("ops", "--markdown").stdout == page.read_text()
