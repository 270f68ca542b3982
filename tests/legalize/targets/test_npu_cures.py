"""Forms that the emulators of `qnn` and `rknn` failed on, and ordinary ones that must be taken."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, parsed


def legalized(npu, text, feeds, **weights):
    """The written model, which gives the results of the source."""
    model = parsed(text, 19, **weights)
    result = legato.load(model).legalize(npu).to_onnx()
    expected = oracles.on_onnxruntime(model, feeds)
    oracles.assert_close(oracles.on_onnxruntime(result, feeds), expected, 1e-4)
    return onnx.shape_inference.infer_shapes(result)


def has_link(model, first, second):
    """Whether a node of one op reads the result of a node of the other."""
    made = {y for node in model.graph.node if node.op_type == first for y in node.output}
    return any(node.op_type == second and node.input[0] in made for node in model.graph.node)


def ranks_made_by(model, op):
    typed = (*model.graph.value_info, *model.graph.output)
    ranks = {y.name: len(y.type.tensor_type.shape.dim) for y in typed}
    return {ranks[node.output[0]] for node in model.graph.node if node.op_type == op}


def test_qnn_takes_int32_indices_that_may_be_negative():
    text = "(float[5, 4] x, int32[3] i) => (y) { y = Gather(x, i) }"
    result = legalized("qnn", text, {"x": noise(5, 4), "i": np.int32([-1, 0, 3])})
    assert "Gather" not in op_types(result) or "Where" in op_types(result)


def test_qnn_gets_no_branches():
    text = """(float[3] x, bool c) => (y) { y = If(c) <
        then_branch = yes () => (float[3] a) { a = Neg(x) },
        else_branch = no () => (float[3] b) { b = Abs(x) }> }"""
    result = legalized("qnn", text, {"x": noise(3), "c": np.array(True)})
    assert "If" not in op_types(result)


def test_qnn_takes_the_lengths_of_sequences():
    text = "(float[3, 2, 4] x, int32[2] n) => (y) { y = GRU<hidden_size = 2>(x, w, r, , n) }"
    feeds = {"x": noise(3, 2, 4), "n": np.int32([3, 1])}
    result = legalized("qnn", text, feeds, w=noise(1, 6, 4), r=noise(1, 6, 2))
    assert "GRU" not in op_types(result)


@pytest.mark.parametrize(
    "nodes", ["y = Cast<to = 7>(x)", "i = Cast<to = 6>(x) y = Cast<to = 7>(i)"]
)
def test_qnn_gets_no_two_casts_in_a_row_which_it_would_round(nodes):
    feeds = {"x": np.float32([0.75, 1.5, -2.75])}
    result = legalized("qnn", f"(float[3] x) => (y) {{ {nodes} }}", feeds)
    assert [node.op_type for node in result.graph.node].count("Cast") == 2
    assert not has_link(result, "Cast", "Cast")


def test_qnn_gets_a_product_apart_from_the_reshape_that_restores_its_shape():
    text = "(float[2, 2, 4, 1] x) => (y) { r = Reshape(x, a) p = MatMul(r, w) y = Reshape(p, b) }"
    weights = {"a": [2, 2, 4], "w": noise(4, 4), "b": [2, 2, 4, 1]}
    result = legalized("qnn", text, {"x": noise(2, 2, 4, 1)}, **weights)
    assert "MatMul" in op_types(result)
    assert not has_link(result, "MatMul", "Reshape")


@pytest.mark.parametrize(
    ("npu", "op", "operands"),
    [("qnn", "Ceil", "x"), ("qnn", "Sin", "x"), ("qnn", "Less", "x, k"), ("rknn", "Add", "x, k")],
)
def test_an_elementwise_op_gets_fewer_than_five_axes(npu, op, operands):
    text = f"(float[2, 3, 2, 2, 3] x) => (y) {{ y = {op}({operands}) }}"
    result = legalized(npu, text, {"x": noise(2, 3, 2, 2, 3)}, k=noise(3))
    assert max(ranks_made_by(result, op), default=0) < 5


def test_rknn_gathers_by_a_vector_since_it_keeps_the_axis_of_a_fed_scalar():
    text = "(float[2, 5] x, int64[1] i) => (y) { j = Squeeze(i) y = Gather<axis = 1>(x, j) }"
    result = legalized("rknn", text, {"x": noise(2, 5), "i": np.int64([3])})
    assert ranks_made_by(result, "Gather") == {2}


@pytest.mark.parametrize("npu", ["qnn", "rknn"])
def test_a_cumulative_sum_gets_a_constant_axis(npu):
    text = "(float[2, 3] x, int64[1] a) => (y) { s = Squeeze(a) y = CumSum(x, s) }"
    graph = legalized(npu, text, {"x": noise(2, 3), "a": np.int64([-1])}).graph
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    constants |= {weight.name for weight in graph.initializer}
    assert {node.input[1] for node in graph.node if node.op_type == "CumSum"} <= constants


def test_rknn_gets_the_zero_point_of_a_quantized_bias():
    text = """(float[1, 2] x) => (y) {
        b = DequantizeLinear<axis = 0>(codes, scales) y = Add(x, b) }"""
    weights = {"codes": np.int32([700, -90]), "scales": np.float32([0.01, 0.02])}
    result = legalized("rknn", text, {"x": noise(1, 2)}, **weights)
    (decoder,) = (node for node in result.graph.node if node.op_type == "DequantizeLinear")
    assert len(decoder.input) == 3


def test_qnn_gets_the_pads_of_a_large_strided_depthwise_kernel_as_a_node():
    conv = "Conv<group = 4, strides = [2, 2], pads = [2, 2, 2, 2]>"
    text = f"(float[1, 4, 8, 8] x) => (y) {{ y = {conv}(x, w) }}"
    result = legalized("qnn", text, {"x": noise(1, 4, 8, 8)}, w=noise(4, 1, 5, 5))
    assert has_link(result, "Pad", "Conv") and op_types(result) == {"Pad", "Conv"}
