"""A target with `common_spelling` gets each node as engines are tested on it."""

import numpy as np
import onnx
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, opset_of, parsed

X = noise(2, 1, 6, 6)
WEIGHTS = {
    "none": np.zeros(0, np.int64), "one": [1], "three": [3], "last": [-1], "back": [-2, 0],
    "pads": [1, 2], "low": np.float32([0]), "k": noise(1, 1, 2, 2), "shape": [2, 36],
}  # fmt: skip


@pytest.fixture
def target(tmp_path):
    (file := tmp_path / "common.toml").write_text("common_spelling = true")
    return file


def described(model):
    """The attributes of its one node, and by position its stored operands."""
    (node,) = (node for node in model.graph.node if node.op_type != "Constant")
    stored = {w.name: w for w in model.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    operands = {
        index: onnx.numpy_helper.to_array(stored[name]).tolist()
        for index, name in enumerate(node.input)
        if name in stored
    }
    return operands | {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


@pytest.mark.parametrize(
    ("node", "rank", "expected"),
    [
        ("ReduceMax(x)", 4, {1: [0, 1, 2, 3], "keepdims": 1}),
        ("ReduceSum(x, none)", 4, {1: [0, 1, 2, 3]}),
        ("ReduceL2(x, back)", 4, {1: [0, 2]}),
        ("Squeeze(x)", 3, {1: [1]}),
        ("Unsqueeze(x, last)", 5, {1: [4]}),
        ("Transpose(x)", 4, {"perm": [3, 2, 1, 0]}),
        ("Slice(x, one, three)", 4, {3: [0], 4: [1]}),
        ("Pad(x, pads, , last)", 4, {1: [0, 0, 0, 1, 0, 0, 0, 2], 3: None}),
        ("Gather<axis = -1>(x, back)", 4, {1: [4, 0], "axis": 3}),
        ("Softmax<axis = 3>(x)", 4, {"axis": -1}),
        ("Clip(x, low)", 4, {1: 0}),
        ("Elu(x)", 4, {"alpha": 1}),
        ("Reshape<allowzero = 1>(x, shape)", 2, {"allowzero": None}),
        ('Conv<auto_pad = "SAME_LOWER">(x, k)', 4, {"pads": [1, 1, 0, 0], "auto_pad": None}),
        ("MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(x)", 4, {"ceil_mode": None}),
        (
            "ConvTranspose<strides = [2, 2], output_shape = [10, 13]>(x, k)",
            4,
            {"pads": [1, 0, 1, 0], "output_padding": [0, 1], "output_shape": None},
        ),
    ],
)
def test_a_rare_spelling_becomes_the_common_one(node, rank, expected, target):
    text = f"(float[2, 1, 6, 6] x) => (float[{','.join('?' * rank)}] y) {{ y = {node} }}"
    source = parsed(text, **WEIGHTS)
    written = legato.load(source).legalize(target).to_onnx()
    assert_alike(written, source, x=X)
    found = described(written)
    assert {key: found.get(key) for key in expected} == expected
    assert op_types(written) == op_types(source)


def test_a_ceiling_that_adds_a_window_stays(target):
    pool = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)"
    source = parsed(f"(float[2, 1, 6, 6] x) => (float[2, 1, 3, 3] y) {{ y = {pool} }}")
    assert_alike(legato.load(source).legalize(target).to_onnx(), source, x=X)


def test_a_recurrent_op_names_every_output(target):
    text = "(float[3, 2, 4] x) => (float[1, 2, 5] h) { , h = LSTM<hidden_size = 5>(x, w, r) }"
    source = parsed(text.replace("{ ,", '{ "",'), w=noise(1, 20, 4), r=noise(1, 20, 5))
    written = legato.load(source).legalize(target).to_onnx()
    assert_alike(written, source, x=noise(3, 2, 4))
    assert len(set(filter(None, written.graph.node[0].output))) == 3


@pytest.mark.parametrize("opset", [11, 13, 17])
def test_the_model_keeps_its_opset_and_the_source_its_spelling(opset, target):
    source = parsed("(float[2, 1, 6, 6] x) => (float[1, 1, 1, 1] y) { y = ReduceMean(x) }", opset)
    model = legato.load(source)
    written = model.legalize(target).to_onnx()
    assert_alike(written, source, x=X)
    assert (opset_of(written), described(written)["axes"]) == (opset, [0, 1, 2, 3])
    assert described(model.to_onnx()) == {}


def test_the_default_activations_are_left_out(target):
    node = 'y = GRU<hidden_size = 1, activations = ["Sigmoid", "Tanh"]>(x, w, w)'
    source = parsed(f"(float[t, 1, 1] x) => (y) {{ {node} }}", w=noise(1, 3, 1))
    [layer] = legato.load(source).legalize(target).to_onnx().graph.node
    assert "activations" not in {attribute.name for attribute in layer.attribute}
