"""What goes to the host, and how the parts hand tensors on."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, parsed


def assert_parts_alike(parts, model, **feeds):
    values = dict(feeds)
    for part in parts.values():
        onnx.checker.check_model(part, full_check=True)
        results = oracles.on_onnxruntime(part, {x.name: values[x.name] for x in part.graph.input})
        values |= zip((y.name for y in part.graph.output), results)
    got = [values[y.name] for y in model.graph.output]
    oracles.assert_close(got, oracles.on_onnxruntime(model, feeds))


def test_the_host_gets_a_whole_node_and_no_pieces_of_its_formula(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { a = Tan(x)  y = Neg(a) }")
    parts = legalize_for('deny = ["Tan", "Sin", "Mul"]', model, split=True)
    assert {name: op_types(part) for name, part in parts.items()} == {
        "00-host": {"Tan"},
        "01-device": {"Neg"},
    }


def test_a_node_that_the_opset_lacks_is_lowered_for_the_host_too(legalize_for):
    text = "(float[3] x, float[3] passed_0) => (float[3] y) { a = Mish(x)  y = Add(a, passed_0) }"
    parts = legalize_for('opset = 13\ndeny = ["Exp", "Pow"]', parsed(text), split=True)
    assert any("Exp" in op_types(part) for name, part in parts.items() if "host" in name)
    assert_parts_alike(parts, parsed(text), x=noise(3), passed_0=noise(3, seed=1))


def test_the_body_of_a_function_is_lowered_as_far_as_it_goes(legalize_for):
    text = """(float[3] x) => (float[3] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18]> F(x) => (y) { y = Tan(x) }"""
    parts = legalize_for(
        'deny = ["Tan", "Sin", "Mul"]', parsed(text, domains=["local"]), split=True
    )
    assert op_types(parts["00-host"]) == {"Sin"}


def test_what_no_part_can_hold_is_refused(legalize_for):
    model = parsed("(int64[3] i, int64[3] j) => (int64[3] y) { y = BitwiseXor(i, j) }")
    with pytest.raises(legato.LegatoError, match="not even the host's part can be written"):
        legalize_for("opset = 13", model, split=True)


def test_a_tensor_of_unknown_type_cannot_pass_between_parts(legalize_for):
    model = parsed("(float[3] x) => (y) { a = acme.Magic(x)  y = Neg(a) }", domains=["acme"])
    with pytest.raises(legato.LegatoError, match="'a' would pass between parts"):
        legalize_for("", model, split=True)


def test_a_model_without_nodes_is_one_part(legalize_for):
    model = parsed("(float[3] x) => (float[3] x) { }")
    assert list(legalize_for("", model, split=True)) == ["00-device"]


def test_the_casts_between_parts_are_spelled_in_the_opset(legalize_for):
    model = parsed("(float[3] x) => (float[1,n] y) { a = NonZero(x)  y = Cast<to = 1>(a) }")
    target = 'opset = 13\ndeny = ["NonZero"]\nio_dtypes = ["float32"]'
    assert_parts_alike(legalize_for(target, model, split=True), model, x=np.float32([1, 0, 2]))
