"""Nodes in another dtype: one that stands in for a denied dtype, or one that is only wider."""

import numpy as np
import pytest

import legato
from legato.legalize.retyping import saturated
from tests import oracles
from tests.textual import assert_alike, op_types, parsed

NO_DOUBLES = 'deny_dtypes = ["float64"]'


def test_a_narrowed_array_saturates_and_keeps_its_infinities():
    assert saturated(np.int64([2**40, -(2**40)]), np.dtype("i4")).tolist() == [2**31 - 1, -(2**31)]
    halves = saturated(np.float32([1e9, -1e9, -np.inf]), np.dtype("f2"))
    assert halves.tolist() == [65504, -65504, -np.inf]


def test_a_region_keeps_the_names_of_its_tensors(legalize_for):
    model = parsed("(double[3] x) => (double[3] y) { inner = Neg(x)  y = Abs(inner) }")
    nodes = legalize_for(NO_DOUBLES, model).graph.node
    assert [node.op_type for node in nodes] == ["Cast", "Neg", "Abs", "Cast"]
    assert nodes[1].output == ["inner"]


def test_a_stand_in_that_is_denied_too_is_passed_over(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { y = Neg(x) }")
    with pytest.warns(legato.LegatoWarning, match="no float32, so precision drops.* in float16"):
        legalize_for('deny_dtypes = ["float32", "float64"]', model)


def test_a_spared_node_keeps_its_dtype_when_the_opset_lowers_it(legalize_for):
    model = parsed("(double[3] x) => (double[3] y) { y = Mish(x) }")
    assert "Cast" not in op_types(legalize_for(NO_DOUBLES, model, only=[], opset=13))


def test_a_bit_cast_has_no_stand_in(legalize_for):
    model = parsed("(double[3] x) => (int64[3] y) { y = BitCast<to = 7>(x) }", 26)
    with pytest.raises(legato.LegatoError, match="the target has no float64"):
        legalize_for(NO_DOUBLES, model)


def test_bools_are_not_summed_as_numbers(legalize_for):
    text = """(float[2] x) => (float[2] y) { b = Cast<to = 9>(x)
        s = ScatterElements<reduction = "add">(b, twice, b)  y = Cast<to = 1>(s) }"""
    result = legalize_for('deny_dtypes = ["bool"]', parsed(text, twice=[0, 0]))
    assert oracles.on_onnxruntime(result, {"x": np.float32([1, 1])})[0].tolist() == [1, 1]


def test_a_cast_to_bool_gives_0_or_1_without_bools(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { b = Cast<to = 9>(x)  y = Cast<to = 1>(b) }")
    assert_alike(legalize_for('deny_dtypes = ["bool"]', model), model, x=np.float32([0, -3, 0.1]))


@pytest.mark.parametrize(
    ("kind", "node", "legal"),
    [
        ("int64", "Transpose(x)", "float64"),  # which holds only 53 bits
        ("float", "Transpose(x)", "float64"),
        ("uint64", "Div(x, x)", "int64"),  # whose upper half would be negative
        ("int32", "BitCast<to = 1>(x)", "int64"),
        ("float16", "BitCast<to = 5>(x)", "float32"),
    ],
)
def test_only_halves_and_integers_are_widened_and_only_exactly(legalize_for, kind, node, legal):
    op = node.split("(")[0].split("<")[0]
    model = parsed(f"({kind}[n,n] x) => (y) {{ y = {node} }}", 26)
    with pytest.raises(legato.LegatoError, match=f"no {op}"):
        legalize_for(f'operands.{op}.dtypes = ["{legal}"]', model)


def test_the_upper_half_of_uint64_is_ranked_first(legalize_for):
    model = parsed("(uint64[3] x) => (y) { y, i = TopK(x, k) }", 26, k=[1])
    written = legalize_for('operands.TopK.dtypes = ["int64"]', model)
    feeds = {"x": np.uint64([5, 2**63 + 1, 2**63])}
    assert oracles.on_reference(written, feeds)[0].tolist() == [2**63 + 1]


def test_a_wider_minimum_of_nothing_is_the_narrow_types_highest(legalize_for):
    model = parsed("(int8[n] x) => (int8[1] y) { y = ReduceMin(x) }")
    result = legalize_for('operands.ReduceMin.dtypes = ["int32"]', model)
    assert oracles.on_onnxruntime(result, {"x": np.int8([])})[0].item() == 127


def test_a_respelled_node_of_the_users_is_not_widened(legalize_for):
    model = parsed("(uint32[2,2] x) => (y) { y = ReduceSum<axes = [1]>(x) }", 12)
    assert op_types(legalize_for("opset = 18", model)) == {"ReduceSum"}


def test_a_formula_in_bfloat16_is_not_widened_for_onnxruntime(legalize_for):
    model = parsed("(bfloat16[3] x) => (bfloat16[3] y) { y = Neg(x) }")
    assert op_types(legalize_for('deny = ["Neg"]', model)) == {"Mul"}
