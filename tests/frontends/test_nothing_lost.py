"""What a model holds survives a rewrite, and a rewrite that breaks it gives no file."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import legato
from legato.frontends.arrays import read_arrays
from legato.frontends.atomic import atomic_write
from legato.lowerings import registry
from tests import oracles
from tests.commandline import legato_command
from tests.textual import assert_alike, noise, parsed

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


@pytest.mark.parametrize("how", [{}, {"opset": 13}])
def test_a_constant_in_a_function_survives_a_save_in_place(tmp_path, how):
    text = f"""(float[600] x) => (float[600] y) {{ y = local.Plus(x) }}
        {LOCAL} Plus (a) => (b) {{ c = Constant<value = float {{0}}>()  b = Add(a, c) }}"""
    model, c, path = parsed(text, domains=["local"]), noise(600), tmp_path / "m.onnx"
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(c, "c"))
    onnx.save(
        model, path, save_as_external_data=True, location="m.onnx.data", convert_attribute=True
    )
    legato.load(path).convert(**how).save(path)
    assert path.stat().st_size < c.nbytes
    oracles.assert_close(oracles.on_onnxruntime(onnx.load(path), {"x": c}), [2 * c])


def noted():
    text = """(float[2] x) => (float[2] y) <float[2] t> {
        k = Constant<value = float[2] {1, 2}>()  s = Mul(x, k)  t = Add(s, w)  y = Softplus(t) }"""
    model = parsed(text, 13, w=noise(2), scale=np.float32(0.5))
    graph = model.graph
    graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(noise(2)))
    for owner in owners(model):
        owner.doc_string = "kept"
        owner.metadata_props.add(key="k", value="v")
    graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="scale"
    )
    return model


def owners(model):
    graph = model.graph
    named = {x.name: x for x in (*graph.node, *graph.initializer, *graph.value_info)}
    ends = (graph, graph.input[0], graph.output[0])
    return [model, *ends, named["n2"], named["w"], named["t"], named["n0"].attribute[0].t]


def test_notes_survive_with_an_ir_version_that_holds_them():
    source = legato.load(model := noted())
    assert source.convert().to_onnx() == model
    for result in (source.legalize().to_onnx(), source.convert(opset=21).to_onnx()):
        assert {(x.doc_string, len(x.metadata_props)) for x in owners(result)} == {("kept", 1)}
        assert result.graph.quantization_annotation == model.graph.quantization_annotation
        assert result.ir_version == 10 and "scale" in [w.name for w in result.graph.initializer]
    assert not source.convert(outputs="s").convert(opset=12).to_onnx().graph.quantization_annotation


def test_a_rewrite_that_is_not_valid_is_an_error(monkeypatch):
    rule = registry.Rule(lambda g, x: x.astype(np.int32), 2)
    monkeypatch.setitem(registry._all_rules(), "acme::Root", [rule])
    model = parsed("(float[2] x) => (float[2] y) { y = acme.Root(x) }", domains=["acme"])
    with pytest.raises(legato.LegatoError, match=r"would not be valid ONNX.*elem type"):
        legato.load(model).legalize()


def test_a_fault_that_came_with_the_model_is_only_noted():
    model = parsed("(float[2] x) => (float[2] y) { t = Neg(x)  y = Neg(t) }")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    with pytest.warns(legato.errors.LegatoWarning, match="not valid ONNX as it was read"):
        legato.load(model).convert(opset=13)


ONCE_BROKEN = {
    "a function inlined twice": f"""(float[1] x) => (float[1] y) {{
        t = local.Twice(x)  y = local.Twice(t) }}
        {LOCAL} Twice (a) => (b) {{ [sum] b = Add(a, a) }}""",
    "a graph given to a function": f"""(float[1] x) => (float[1] y) {{
        y = local.Either(x, yes)
            <g = k () => (float[1] k) {{ k = Constant<value = float[1] {{3}}>() }}> }}
        {LOCAL} Either <g> (a, c) => (b) {{
        b = If(c) <then_branch: graph = @g,
            else_branch = e () => (float[1] e) {{ e = Neg(a) }}> }}""",
    "a Loop of vectors": """(float[1] x) => (float[1] y) {
        y = Loop(three, going, x)
        <body = b (int64[1] i, bool[1] c, float[1] h) => (bool[1] d, float[1] k) {
        f = Cast<to = 1>(i)  j = Concat<axis = 0>(f, h)  k = ReduceSum(j)  d = Identity(c) }> }""",
    "a name reused after a branch": """(float[1] x) => (float[1] y) {
        u = If(yes) <then_branch = t () => (float[1] p) <float[1] w = {2}> { p = Add(x, w) },
            else_branch = e () => (float[1] q) { q = Neg(x) }>  w = Relu(u)  y = Neg(w) }""",
    "a Loop that carries nothing": """(float[1] x) => (float[3,1] y) {
        y = Loop(three, "") <body = b (int64 i, bool c) => (bool d, float[1] k) {
        k = Neg(x)  d = Identity(c) }> }""",
    "no axes to add": "(float[1] x) => (float[1] y) { y = Unsqueeze(x, none) }",
}  # fmt: skip


@pytest.mark.parametrize("how", [{}, {"opset": 11}, {"opset": 21}, {"simplify": True}])
@pytest.mark.parametrize("name", ONCE_BROKEN)
def test_what_is_written_loads(name, how):
    constants = {"yes": True, "three": [3], "going": [True], "none": np.int64([])}
    model = parsed(ONCE_BROKEN[name], domains=["local"], **constants)
    assert_alike(legato.load(model).convert(**how).to_onnx(), model, x=noise(1))


KILLED = """
import os, sys, pathlib
from legato.frontends.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    os._exit(9)
"""


def test_a_dead_draft_is_removed_and_a_live_one_is_not(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, path := tmp_path / "m.onnx"])
    (dead,) = tmp_path.iterdir()
    with atomic_write(path) as slow:
        assert not dead.exists()
        with atomic_write(path) as quick:
            quick.write(b"first")
        slow.write(b"second")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"second"]


def test_an_array_may_hold_the_signature_of_a_zip(tmp_path):
    array = np.frombuffer(b"PK\x05\x06" + bytes(18), np.uint8)
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_arrays(tmp_path / "a.npy")[""], array)


def test_odd_names_are_escaped_in_what_run_writes(tmp_path):
    model = parsed("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "../a\0\x1b[2J/b..c"
    model.graph.node[0].name = "\x1b[2J"
    onnx.save(model, tmp_path / "m.onnx")
    out, dump = tmp_path / "out.npz", tmp_path / "dump"
    assert legato_command("run", tmp_path / "m.onnx", "-o", out, "--dump", dump).status == 0
    assert zipfile.ZipFile(out).namelist() == ["%2E%2E/a%00%1B[2J/b..c.npy"]
    assert not any(set(b"\0\x1b") & set(file.read_bytes()) for file in dump.glob("*.txt"))
