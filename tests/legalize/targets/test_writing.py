"""A target that is written to a file reads back as it was."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from legato.legalize.targets.target import BUILT_IN, KEYS
from legato.legalize.targets.target_file import find_target, target_names, target_text

EVERY_KEY = """
source = 'a "board"'
ir_version = 8
opset = 13
max_opset = 17
deny_dtypes = ["string", "double"]
io_dtypes = ["float32"]
narrow_dtypes = ["int64"]
quantized_dtypes = ["int4"]
common_spelling = true
trusted.Softmax = ["axis:last", "rank=2"]
static_shapes = true
symbolic_value_info = false
exact_division = false
waits_for_sizes = false
sound_loops = false
sound_ifs = false
keeps_if_results = false
moved_dtypes = ["int8"]
computes_in = "float16"
scalar_inputs = false
on_cpu.Conv = ["group>1"]
max_rank = 4
max_dim = 4096
cast_outputs = ["reshaped"]
allow = ["Conv", "acme::Magic"]
deny = ["Erf"]
quantization = { nodes = "all", activations = ["int8"], fixed_ranges = { Tanh = [-1, 1] } }
limits.Conv = { group = [1], strides = { max = 2 }, auto_pad = ["NOTSET"] }
operands.Conv = { rank = [4], constant = [1], dtypes = ["half"] }
faults."acme::Magic" = ["in1.computed level>2", "mode=fast"]
"""


def read(text, folder):
    (folder / "target.toml").write_text(text, "utf-8")
    return replace(find_target(folder / "target.toml"), name="")


def test_every_key_is_written_and_documented(tmp_path):
    target = read(EVERY_KEY, tmp_path)
    text = target_text(target, None, {})
    assert tomllib.loads(text).keys() == {"version", *KEYS}
    assert read(text, tmp_path) == target
    page = (Path(__file__).parents[3] / "docs/targets.md").read_text("utf-8")
    assert [name for name in KEYS if f"`{name}`" not in page and f"`{name}.OP" not in page] == []


@pytest.mark.parametrize("name", [name for name in target_names() if name not in BUILT_IN])
def test_a_shipped_target_reads_back(name, tmp_path):
    target = find_target(name)
    base = BUILT_IN["onnxruntime-kernels"] if target.onnxruntime_only else None
    assert read(target_text(target, base, {}), tmp_path) == replace(target, name="")


def test_a_comment_stands_before_its_place_whatever_it_holds(tmp_path):
    target = read(EVERY_KEY, tmp_path)
    comments = {("deny", "Erf"): "it\ncrashed\0", ("faults", "acme::Magic", "mode=fast"): "wrong"}
    text = target_text(target, None, comments)
    assert '# it crashed\n    "Erf",' in text and '# wrong\n    "mode=fast",' in text
    assert read(text, tmp_path) == target


def test_a_file_joins_each_key_with_that_of_its_base(tmp_path):
    (tmp_path / "base.toml").write_text(EVERY_KEY.replace("opset = 13", "opset = 16"))
    heir = """extends = "base.toml"
        max_opset = 15
        max_rank = 5
        allow = ["Erf"]
        deny = ["Sin"]
        deny_dtypes = ["int8"]
        limits.Conv.group = [2]
        operands.Conv.rank = [3]
        faults."acme::Magic" = ["empty"]"""
    got = tomllib.loads(target_text(read(heir, tmp_path), None, {}))
    assert (got["opset"], got["max_opset"], got["max_rank"], got["max_dim"]) == (15, 15, 5, 4096)
    assert (got["allow"], got["deny"]) == (["Conv", "Erf", "acme::Magic"], ["Sin"])
    assert got["deny_dtypes"] == ["float64", "int8", "string"]
    assert (got["limits"]["Conv"]["group"], got["limits"]["Conv"]["auto_pad"]) == ([2], ["NOTSET"])
    assert got["operands"]["Conv"] == {"rank": [3], "constant": [1], "dtypes": ["float16"]}
    assert got["faults"]["acme::Magic"] == ["in1.computed level>2", "mode=fast", "empty"]
    assert read('extends = "base.toml"\nmax_opset = 20', tmp_path).max_opset == 17
