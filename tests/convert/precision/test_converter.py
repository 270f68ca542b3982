"""`--dtype`: the types of weights, nodes, inputs and outputs."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, opset_of, parsed


def converted(model, **how):
    return legato.load(model).convert(**how).to_onnx()


DENSE = "(float[n,8] x) => (float[n,8] y) { m = MatMul(x, w)  y = Relu(m) }"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_weights_keep_their_names_and_the_border_its_types(dtype):
    model = parsed(DENSE, 11, w=noise(8, 8))
    result = converted(model, dtype=dtype)
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    (weight,) = result.graph.initializer
    assert (weight.name, onnx.numpy_helper.to_array(weight).dtype.name) == ("w", dtype)
    assert [node.op_type for node in result.graph.node] == ["Cast", "MatMul", "Relu", "Cast"]
    assert [node.name for node in result.graph.node[1:3]] == ["n0", "n1"]
    assert opset_of(result) == (13 if dtype == "bfloat16" else 11)


def test_the_border_changes_when_asked():
    result = converted(parsed(DENSE, w=noise(8, 8)), dtype=np.float16, io_dtype=True)
    assert op_types(result) == {"MatMul", "Relu"}
    (y,) = oracles.on_onnxruntime(result, {"x": np.float16(noise(2, 8))})
    assert y.dtype == np.float16


def test_the_border_keeps_its_integers():
    text = "(int64[n] i) => (float[n,8] y) { y = Gather(w, i) }"
    result = converted(parsed(text, w=noise(8, 8)), dtype="float16", io_dtype=True)
    assert oracles.on_onnxruntime(result, {"i": np.array([1])})[0].dtype == np.float16


@pytest.mark.parametrize(
    ("how", "opset"),
    [
        ({"dtype": "bfloat16"}, 22),
        ({"dtype": "bfloat16", "opset": 18}, 18),
        ({"dtype": "float16"}, 13),
    ],
)
def test_the_opset_rises_until_the_ops_take_bfloat16(how, opset):
    model = parsed("(float[1,2,4] x) => (float[1,2,4] y) { y = Conv(x, w) }", 13, w=noise(2, 2, 1))
    assert opset_of(converted(model, **how)) == opset


def test_kept_lists_only_what_computes_floats():
    text = """(float[2] x) => (y) { c = Constant<value = float {2}>()  s = Shape(x)  t = Abs(s)
        m = Mul(x, c)  y = Expand(m, t) }"""
    kept = legato.load(parsed(text)).convert(dtype="float16", keep="*").kept
    assert kept == {"--keep names it": ["n3", "n4"]}


def test_keep_takes_a_name_with_brackets_as_it_is():
    model = parsed(DENSE, w=noise(8, 8))
    model.graph.node[0].name = "layers[0]"
    kept = legato.load(model).convert(dtype="float16", keep="layers[0]").kept
    assert kept == {"--keep names it": ["layers[0]"]}


def test_a_list_keeps_its_type_in_float64():
    text = "(float[2,3] x) => (y) { s = SplitToSequence(x)  y = ConcatFromSequence<axis = 0>(s) }"
    model = parsed(text.replace("(y)", "(seq(float[1,3]) s, float[2,3] y)"))
    onnx.checker.check_model(converted(model, dtype="float64"), full_check=True)
