"""`Model.convert`: its options, and what its steps do together."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, parsed, shape_of


def converted(model, **how):
    return legato.load(model).convert(**how).to_onnx()


def test_no_flag_changes_nothing():
    text = "(string[n] x) => (string[n] y) { dead = StringNormalizer(x)  y = acme.Magic(x) }"
    model = parsed(text, domains=["acme"], unused=noise(3))
    assert converted(model) == model


def test_an_unknown_op_of_the_default_domain_is_an_error():
    with pytest.raises(legato.LegatoError, match="node 'n0': Magic is an unknown op"):
        converted(parsed("(float[4] x) => (float[4] y) { y = Magic(x) }"))


def test_the_bodies_of_functions_are_converted_too():
    text = """(float[1,2,4] x) => (float[1,8] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 18]> Dense (a, b) => (c) {
            s = Constant<value_ints = [1, 8]>()  f = Reshape(a, s)  c = MatMul(f, b) }"""
    model = parsed(text, domains=["local"], w=noise(8, 8))
    half = converted(model, dtype="float16")
    assert half.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert_alike(half, model, 1e-2, x=noise(1, 2, 4))
    assert shape_of(converted(model, free="x:0").graph.output[0]) == ["batch", 8]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"dtype": "int8"}, "cannot convert to int8"),
        ({"io_dtype": True}, "--io-dtype needs --dtype"),
        ({"keep": "Relu"}, "--keep needs --dtype"),
        ({"retype": {"x": "string"}}, "cannot give 'x' the type"),
    ],
)
def test_options_that_make_no_sense_are_refused(how, message):
    with pytest.raises(legato.LegatoError, match=message):
        converted(parsed("(float[4] x) => (float[4] y) { y = Relu(x) }"), **how)


@pytest.mark.parametrize(("flag", "ops"), [("fuse", {"Gemm"}), ("dequantize", {"MatMul", "Add"})])
def test_functions_are_inlined_for_a_step_that_rewrites_weights(flag, ops):
    text = """(float[2,4] x) => (float[2,4] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 18]> Dense (a, b) => (c) {
            p = MatMul(a, b)  c = Add(p, a) }"""
    assert (
        op_types(converted(parsed(text, domains=["local"], w=noise(4, 4)), **{flag: True})) == ops
    )


def test_a_conversion_that_runs_nothing_loads_no_runtime():
    script = """import sys, legato
legato.load("samples/attention.onnx").convert(dtype="float16", fuse=True, simplify=True)
print(*(name for name in ("legato.runtime", "onnxruntime", "numba") if name in sys.modules))"""
    root = Path(legato.__file__).parents[1]
    assert not subprocess.check_output([sys.executable, "-c", script], cwd=root).strip()
