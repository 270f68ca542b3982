"""`conform` on folders and with a target, and `legalize --check`."""

import os

import numpy as np
import onnx
import pytest

import legato
from legato.api.conformance import check_legalized
from tests.commandline import legato_command
from tests.textual import noise, parsed

SOFTSIGN = "(float[n] x) => (float[n] y) { y = Softsign(x) }"
# It gets Softsign wrong.
BOARD = """
import onnx, onnxruntime

def run(path, feeds):
    is_wrong = any(node.op_type == "Softsign" for node in onnx.load(path).graph.node)
    return [y + is_wrong for y in onnxruntime.InferenceSession(path).run(None, feeds)]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models" / "inner").mkdir(parents=True)
    onnx.save(parsed(SOFTSIGN), tmp_path / "models" / "a.onnx")
    onnx.save(
        parsed("(float[m] x) => (float[m] y) { y = Sin(x) }"), tmp_path / "models/inner/b.onnx"
    )
    (tmp_path / "board.py").write_text(BOARD)
    return tmp_path / "models"


def test_each_model_of_a_folder_is_compared_and_counted(folder):
    assert legato.conform(folder)
    (folder / "broken.onnx").write_text("no model")
    done = legato_command("conform", folder, "--engine", folder.parent / "board.py")
    assert done.status == 2 and "of 3 models, 1 agree, 1 differ, 1 could not be" in done.out


def test_a_size_applies_to_the_models_that_have_it(folder):
    first, second = legato_command("conform", folder, "--dim", "n=5", "--json").json["models"]
    assert len(first["trials"]) == 1 < len(second["trials"])
    with pytest.raises(legato.LegatoError, match="no model has a symbolic dimension 'k'"):
        legato.conform(folder, dims={"k": 5})


def test_a_target_is_applied_first(folder):
    flags = ("--engine", folder.parent / "board.py")
    for what in ([folder], ["--suite", "--only", "Softsign"]):
        assert legato_command("conform", *what, *flags).status == 1
        assert legato_command("conform", *what, *flags, "--target", "primitives").status == 0


def test_two_files_are_pointed_to_against(folder):
    done = legato_command("conform", folder / "a.onnx", folder / "inner" / "b.onnx")
    assert done.status == 0 and "--against" in done.err


@pytest.mark.parametrize("split", [[], ["--split"]])
def test_legalize_checks_on_given_inputs_of_the_sources_dtypes(tmp_path, split):
    text = "(float[n] x, int64[n] i) => (float[n] y, int64[n] j) { y = Softsign(x)  j = Add(i, i) }"
    onnx.save(parsed(text), source := tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=noise(5), i=np.arange(5))
    (target := tmp_path / "t.toml").write_text(
        'extends = "primitives"\nio_dtypes = ["float32", "int32"]'
    )
    flags = ("--target", target, "--check", "--input", tmp_path / "in.npz", *split)
    done = legato_command(
        "legalize", source, "-o", tmp_path / ("parts" if split else "o.onnx"), *flags
    )
    assert done.status == 0 and "ok: given x float32(5" in done.out, done.out


def test_parts_are_run_in_turn_and_held_to_their_source(tmp_path):
    text = "(float[n] x) => (float[n] y) {{ a = Neg(x)  b = Erf(a)  y = {}(b, x) }}"
    (target := tmp_path / "t.toml").write_text('allow = ["Neg", "Add"]')
    right, other = (legato.load(parsed(text.format(op))) for op in ("Add", "Sub"))
    parts = right.legalize(target, split=True).save(tmp_path / "parts")
    assert len(parts) == 3 and check_legalized(tmp_path, parts, right)
    assert not check_legalized(tmp_path, parts, other)


def test_no_model_of_a_folder_is_passed_over(folder):
    (folder / "inner" / "b.onnx").rename(folder / "inner" / "model.onnx")
    (data := folder / "inner" / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(noise(3), "x"), data / "input_0.pb")
    for name in ("B.ONNX", "inner/small.onnx"):
        (folder / name).write_text("no model")
    assert legato.conform(folder).tally == {"agree": 2, "differ": 0, "refused": 2}


@pytest.mark.skipif(os.name == "nt", reason="a link needs privileges")
def test_a_linked_folder_is_entered_once(folder):
    (folder / "inner").rename(elsewhere := folder.parent / "elsewhere")
    (folder / "link").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder)
    assert legato.conform(folder).tally["agree"] == 2


def test_the_tally_tells_what_was_not_checked(folder):
    onnx.save(parsed("(float[2] x) => (bool[2] y) { y = Less(x, x) }"), folder / "dull.onnx")
    assert "in 1 that agree, something was not checked" in legato.conform(folder).summary


def test_a_stored_output_is_known_by_its_number(tmp_path):
    text = "(float[3] x) => (float[3] y, float[3] z) { y = Abs(x)  z = Neg(x) }"
    onnx.save(parsed(text), tmp_path / "model.onnx")
    (data := tmp_path / "test_data_set_0").mkdir()
    for name, array in {"input_0": noise(3), "output_1": -noise(3)}.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{name}.pb")
    assert legato.conform(tmp_path)
