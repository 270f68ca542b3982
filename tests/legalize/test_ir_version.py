"""An opset that is asked for comes with the IR version of its time."""

import onnx
import pytest
from onnx import helper

import legato
from tests.frontends.test_nothing_lost import LOCAL, noted
from tests.textual import assert_alike, noise, parsed

RELEASED_WITH = {11: 6, 12: 7, 13: 7, 15: 8, 18: 8, 20: 9}  # from ONNX's table of releases
BRANCHED = """(float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] p) { p = Add(x, w) },
        else_branch = e () => (float[2] q) { q = Neg(x) }> }"""


@pytest.mark.parametrize("opset", RELEASED_WITH)
@pytest.mark.parametrize("rewrite", ["convert", "legalize", "grad"])
def test_notes_give_way_to_an_old_opset(rewrite, opset):
    source = legato.load(model := noted())
    with pytest.warns(legato.LegatoWarning, match="metadata on nodes and tensors"):
        result = getattr(source, rewrite)(opset=opset)
    assert result.to_onnx().ir_version == RELEASED_WITH[opset]
    assert result.convert(simplify=True).to_onnx().ir_version == RELEASED_WITH[opset]
    assert result.metadata == {"k": "v"} and source.to_onnx() == model


def test_so_do_those_in_a_branch_and_for_a_target_that_lowers_the_opset(tmp_path):
    model = parsed(BRANCHED, 20, w=noise(2))
    branch = model.graph.node[0].attribute[0].g
    for owner in (branch, branch.node[0], branch.output[0]):
        owner.metadata_props.add(key="line", value="7")
    (tmp_path / "old.toml").write_text("max_opset = 13")
    result = legato.load(model).legalize(tmp_path / "old.toml").to_onnx()
    assert result.ir_version == 7 and "metadata_props" not in str(result)


def test_a_function_needs_no_later_version_than_the_one_that_brought_functions():
    text = (
        f"(float[2] x) => (float[2] y) {{ y = local.F(x) }} {LOCAL} F (a) => (b) {{ b = Neg(a) }}"
    )
    model = parsed(text, 18, domains=["local"])
    function = model.functions[0]
    function.node[0].metadata_props.add(key="line", value="7")
    function.value_info.append(helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [2]))
    result = legato.load(model).convert(opset=18).to_onnx()
    assert result.functions and result.ir_version == 8
    assert_alike(result, model, x=noise(2))


def test_a_function_is_inlined_for_an_opset_that_is_older_than_functions():
    text = """(float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 13]> F (a) => (b) { b = Neg(a) }"""
    result = legato.load(parsed(text, 13, domains=["local"])).convert(opset=13).to_onnx()
    assert result.ir_version == 7 and not result.functions


def test_the_classical_opset_falls_to_what_its_ops_need():
    text = "(float[1,2] x) => (float[1,2] y) { y = ai.onnx.ml.Binarizer<threshold=0.5>(x) }"
    model = parsed(text, 18, domains=["ai.onnx.ml"])
    next(entry for entry in model.opset_import if entry.domain).version = 4
    result = legato.load(model).convert(opset=11).to_onnx()
    assert result.ir_version == 6
    assert_alike(result, model, x=noise(1, 2))
