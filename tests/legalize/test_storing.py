"""What follows from the weights alone is stored, where it can be."""

import numpy as np
import pytest

import legato
from legato.legalize import storing
from tests.textual import assert_alike, noise, op_types, parsed

TABLE = "(float[1] x) => (y) { t = Expand(w, wide)  s = Sin(t)  y = Add(x, s) }"


def test_a_denied_op_of_weights_is_stored(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { s = Sin(w)  y = Add(x, s) }", w=noise(3))
    result = legalize_for('deny = ["Sin"]', model)
    assert op_types(result) == {"Add"}
    assert_alike(result, model, x=noise(3))


@pytest.mark.parametrize(("largest", "ops"), [(10**6, {"Add"}), (10**5, {"Add", "Expand", "Sin"})])
def test_a_device_gets_a_table_stored_up_to_a_limit(legalize_for, monkeypatch, largest, ops):
    monkeypatch.setattr(storing, "_LARGEST_TABLE", largest)
    model = parsed(TABLE, w=noise(1), wide=[1000, 1000])
    assert op_types(legalize_for("static_shapes = true", model)) == ops


@pytest.mark.parametrize("node", ["Softmax(t)", "ReduceSum<axes = [0]>(t)"])
def test_only_primitives_in_todays_spelling_are_computed_for_storing(legalize_for, node):
    text = f"() => (y) {{ t = Expand(w, wide)  s = {node}  y = Neg(s) }}"
    model = parsed(text, 11, w=noise(1), wide=[1000, 1000])
    assert "Mul" in op_types(legalize_for('deny = ["Neg"]', model))


def test_a_device_keeps_its_weights_quantized(legalize_for):
    text = "(float[3] x) => (float[3] y) { w = DequantizeLinear(q, s)  y = Mul(x, w) }"
    model = parsed(text, q=np.int8([1, 2, 3]), s=np.float32(0.5))
    assert "DequantizeLinear" in op_types(legalize_for("static_shapes = true", model))


@pytest.mark.parametrize("node", ["RandomUniformLike(w)", "Div(i, zero)", "NonZero(many)"])
def test_what_only_a_run_can_tell_is_not_stored(legalize_for, node):
    op = node.split("(")[0]
    weights = {"w": noise(3), "i": np.int32([1]), "zero": np.int32([0]), "many": noise(10**5)}
    with pytest.raises(legato.LegatoError, match=f"no {op}"):
        legalize_for(f'deny = ["{op}"]', parsed(f"() => (y) {{ y = {node} }}", **weights))


def test_an_operand_far_from_the_input_is_not_traced_back_to_it(legalize_for):
    chain = "  ".join(f"x{n + 1} = Tanh(x{n})" for n in range(500))
    model = parsed(f"(float[3] x0) => (y) {{ {chain}  y = Neg(x500) }}")
    assert op_types(legalize_for('deny = ["Neg"]', model)) == {"Tanh", "Mul"}
