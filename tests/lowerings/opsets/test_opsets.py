"""Changes of opset, where more than the signature differs."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import assert_alike, noise, op_types, opset_of, parsed

X = noise(2, 4, 5, 6)
WEIGHTS = {
    "c": np.abs(noise(4)), "two": noise(2), "none": np.zeros(0, np.int64), "last": [-1],
    "pads": [0, 0, 1, 2, 0, 0, 2, 1], "twice": np.float32([1, 1, 2, 2]), "pair": np.float32([2, 3]),
    "empty": np.float32([]), "grid": noise(2, 3, 3, 2), "half": np.float32(0.5), "no": False,
    "boxes": np.float32([[0, 1, 3, 4]]), "first": [0], "size": 8, "shape": [2, -1],
    "indices": [-1, 2], "values": np.float32([0, 1]),
}  # fmt: skip


def model_of(body, opset):
    return parsed(f"(float[n,4,5,6] x) => (y) {{ {body} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 2.0], mode="linear">(x)'),
        (7, "y = BatchNormalization<spatial=1>(x, c, c, c, c)"),
        (7, "y = Dropout<ratio=0.3>(x)"),
        (9, "y = Upsample(x, twice)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y, i = TopK<k=2, axis=1>(x)"),
        (9, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5>(x)"),
        (10, "z = Sub(x, x)  big = Div(x, z)  y = Clip<min=0.0>(big)"),
        (10, "y = Resize(x, twice)"),
        (10, "y = RoiAlign<output_height=2>(x, boxes, first)"),
        (11, "y = Softmax(x)"),
        (11, "y = Resize(x, empty, twice)"),
        (11, "a, y = Split<axis=1, split=[1, 3]>(x)"),
        (12, "y = Constant<value_floats=[1.0, 2.0]>()"),
        (13, "y = Softmax<axis=1>(x)"),
        (13, "y = ReduceSum<noop_with_empty_axes=1>(x, none)"),
        (13, "y = ReduceSum<noop_with_empty_axes=1>(x, last)"),
        (13, "y = Dropout(x, half, no)"),
        (14, "y = Reshape<allowzero=1>(x, shape)"),
        (15, "y = Shape<start=1, end=-1>(x)"),
        (16, 'y = GridSample<mode="bicubic">(x, grid)'),
        (16, "y = RoiAlign<output_height=2>(x, boxes, first)"),
        (17, "y = HammingWindow(size)"),
        (18, "y = ReduceL2<noop_with_empty_axes=0>(x, none)"),
        (18, "a, y = Split<axis=2, num_outputs=2>(x)"),
        (18, "y = Resize<axes=[3, 2]>(x, , pair)"),
        (19, 'y = Pad<mode="wrap">(x, pads)'),
        (19, 'y = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, , twice)'),
        (19, "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 1]>(x)"),
        (20, 'y = GridSample<mode="linear">(x, grid)'),
        (20, "a = ReduceMax(x, last)  y = DFT(a)"),
        (22, "y = MaxPool<kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1>(x)"),
        (28, "y = Mod(x, half)"),
    ],
)
@pytest.mark.parametrize("written", [11, 13, 18, 21])
def test_the_meaning_stays(opset, body, written):
    model = model_of(body, opset)
    result = legato.load(model).convert(opset=written).to_onnx()
    assert opset_of(result) == written
    assert_alike(result, model, x=X)


@pytest.mark.parametrize(
    ("opset", "body", "written"),
    [
        (18, "y = Resize<axes=[3, 2]>(x, , pair)", 11),
        (20, 'y = GridSample<mode="linear">(x, grid)', 16),
        (18, "y = ReduceL2<noop_with_empty_axes=1>(x, last)", 11),
        (14, "y = Reshape<allowzero=1>(x, shape)", 11),
        (10, "y = RoiAlign(x, boxes, first)", 16),
    ],
)
def test_a_node_that_can_be_respelled_stays_itself(opset, body, written):
    model = model_of(body, opset)
    model.graph.node[0].doc_string = "notes"
    graph = legato.load(model).convert(opset=written).to_onnx().graph
    (node,) = (node for node in graph.node if node.op_type != "Constant")
    assert (node.op_type, node.name, node.doc_string) == (
        model.graph.node[0].op_type,
        "n0",
        "notes",
    )


def test_hamming_windows_keep_their_coefficients_across_opset_29():
    for opset, alpha in ((17, 25 / 46), (29, 0.54)):
        there = legato.load(model_of("y = HammingWindow(size)", opset)).convert(opset=29)
        (y,) = oracles.on_onnxruntime(there.convert(opset=17).to_onnx(), {"x": X})
        np.testing.assert_allclose(y, alpha - (1 - alpha) * np.cos(np.arange(8) * np.pi / 4), 1e-5)


def test_a_negative_index_of_one_hot_9_selects_nothing():
    result = legato.load(model_of("y = OneHot(indices, size, values)", 9)).convert(opset=11)
    assert oracles.on_onnxruntime(result.to_onnx(), {"x": X})[0].sum(1).tolist() == [0, 1]


def test_group_normalization_18_has_a_scale_for_each_group():
    model = model_of("y = GroupNormalization<num_groups=2>(x, two, two)", 18)
    (y,) = oracles.on_onnxruntime(legato.load(model).legalize("onnx").to_onnx(), {"x": X})
    groups, scale = X.reshape(2, 2, -1), WEIGHTS["two"][:, None]
    normal = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    oracles.assert_close([y], [(normal * scale + scale).reshape(X.shape)])


def test_scan_8_has_a_batch_axis():
    text = """(float[2,3] s, float[2,4,3] x) => (float[2,3] last, float[2,4,3] all) {
        last, all = Scan("", s, x) <num_scan_inputs=1, directions=[1],
            body = step(float[3] a, float[3] b) => (float[3] c, float[3] d) {
                c = Add(a, b)  d = Mul(c, b) }> }"""
    model = parsed(text, 8)
    result = legato.load(model).convert(opset=13).to_onnx()
    assert_alike(result, model, s=noise(2, 3), x=noise(2, 4, 3))


def test_an_old_model_that_is_legal_stays_old():
    model = parsed("(float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", 7, w=noise(4))
    model.ir_version = 3
    assert legato.load(model).legalize().to_onnx() == model


def test_the_opset_rises_only_for_a_rewrite():
    old = parsed("(float[4] x) => (float[4] y) { y = Softmax<axis=0>(x) }", 9)
    assert opset_of(legato.load(old).legalize("onnx").to_onnx()) == 9
    result = legato.load(old).legalize().to_onnx()
    assert (opset_of(result), result.ir_version) == (11, 6)
    assert "Softmax" not in op_types(result)


def test_an_input_that_can_be_overridden_needs_ir_version_4():
    model = parsed("(float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", 7, w=noise(4))
    assert legato.load(model).legalize().to_onnx().ir_version == 4


def test_an_output_without_a_shape_gets_the_inferred_one():
    model = parsed("(float[n,4] x) => (float[] y) { y = Relu(x) }")
    onnx.checker.check_model(legato.load(model).legalize("onnx").to_onnx())
