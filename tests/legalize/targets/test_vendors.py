"""The vendors' targets rewrite what their sources refuse or misread, and keep what they take."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, parsed

IMAGE = "float[1, 2, 6, 6]"
WEIGHTS = {
    "scale": np.float32(0.05), "minus": np.float32(-0.05), "zero": np.int8(0), "five": 5,
    "seven": np.int32(7), "shifted": np.int8(-7), "twice": np.float32([1, 1, 2, 2]),
    "kept": [0, 0, 4, 9], "ends": [1, 1], "none": np.zeros(0, np.int64),
    "row": noise(6), "slopes": noise(2, 1, 1), "taps": noise(2, 2, 3, 3),
    "grid": noise(1, 2, 3, 2),
}  # fmt: skip
RESIZE = 'y = Resize<coordinate_transformation_mode = "asymmetric", {}>(x, , twice)'
PAIR = "q = QuantizeLinear(x, {0})  y = DequantizeLinear(q, {0})"


def fed(model):
    kind = model.graph.input[0].type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    values = noise(*(dim.dim_value for dim in kind.shape.dim))
    if dtype.kind in "iu":
        values = (values * 1e8).astype(np.int64)
    return {"x": (values > 0) if dtype.kind == "b" else values.astype(dtype)}


def legal(target, given, nodes, **weights):
    """The model for a target, once it has given the source's results."""
    used = {name: value for name, value in WEIGHTS.items() if name in nodes} | weights
    source = parsed(f"({given} x) => (y) {{ {nodes} }}", 21, ["com.microsoft"], **used)
    model = legato.load(source).legalize(target).to_onnx()
    assert_alike(model, source, **fed(source))
    return model


def inner_dtypes(model):
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {onnx.TensorProto.DataType.Name(v.type.tensor_type.elem_type).lower() for v in values}


@pytest.mark.parametrize(
    ("target", "op", "refused", "taken"),
    [
        ("tensorrt", "DequantizeLinear", PAIR.format("scale, shifted"), PAIR.format("scale, zero")),
        ("tensorrt", "DequantizeLinear", PAIR.format("minus, zero"), PAIR.format("scale, zero")),
        ("tensorrt", "QuantizeLinear", PAIR.format("scale"), PAIR.format("scale, zero")),
        ("tensorrt", "Einsum", 'y = Einsum<equation = "abIj->abI">(x)',
         'y = Einsum<equation = "abij->abi">(x)'),
        ("tensorrt", "GridSample", 'y = GridSample<mode = "cubic">(x, grid)',
         'y = GridSample<mode = "linear">(x, grid)'),
        ("tensorrt", "LpPool", "y = LpPool<kernel_shape = [2, 2], p = 3>(x)",
         "y = LpPool<kernel_shape = [2, 2], p = 1>(x)"),
        ("coreml", "PRelu", "y = PRelu(x, row)", "y = PRelu(x, slopes)"),
        ("coreml", "Pad", 'y = Pad<mode = "edge">(x, ends, , last)', "y = Pad(x, ends, , last)"),
        ("webnn", "Resize", RESIZE.format('mode = "linear"'),
         RESIZE.format('nearest_mode = "floor"')),
        ("webnn", "Einsum", 'y = Einsum<equation = "...ij,...jk->...ik">(x, x)',
         'y = Einsum<equation = "abij,abjk->abik">(x, x)'),
    ],
)  # fmt: skip
def test_a_refused_form_is_rewritten_and_its_near_miss_stays(target, op, refused, taken):
    assert op not in op_types(legal(target, IMAGE, refused, last=[3]))
    assert op in op_types(legal(target, IMAGE, taken, last=[3]))


def test_tensorrt_is_told_the_default_that_it_has_wrong():
    (node,) = legal("tensorrt", IMAGE, "y = Trilu(x)").graph.node
    assert [(a.name, a.i) for a in node.attribute] == [("upper", 1)]


def test_tensorrt_refuses_a_loop_whose_rows_it_cannot_count():
    body = "step (int64 t, bool c) => (bool d, float[2] r) { d = Less(t, five)  r = Neg(x) }"
    model = parsed(
        f"(float[2] x) => (y) {{ y = Loop<body = {body}>(count, x0) }}", five=5, count=2**63 - 1
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("x0", onnx.TensorProto.BOOL, []))
    with pytest.raises(legato.LegatoError, match="uncounted-scan"):
        legato.load(model).legalize("tensorrt")


@pytest.mark.parametrize("target", ["tensorrt", "coreml"])
@pytest.mark.parametrize("narrow", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_wrap_around_in_wider_ones(target, narrow):
    to = onnx.TensorProto.DataType.Value(narrow.upper())
    nodes = f"a = Cast<to = {to}>(x)  b = Mul(a, a)  c = Transpose(b)  y = Cast<to = 6>(c)"
    assert narrow not in inner_dtypes(legal(target, "int32[5, 8]", nodes))


def test_tensorrt_has_uint8_only_at_the_ends_and_casts_it_only_to_floats():
    model = legal("tensorrt", "uint8[2, 3]", "y = Transpose(x)")
    nodes = model.graph.node
    assert "uint8" not in inner_dtypes(model) and op_types(model) == {"Cast", "Transpose"}
    assert [n.attribute[0].i for n in (nodes[0], nodes[-2])] == [onnx.TensorProto.FLOAT] * 2


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_a_weight_with_a_zero_point_keeps_its_size_on_tensorrt(dtype):
    codes = np.arange(4096).reshape(64, 64) % 8
    weights = {"codes": codes.astype(dtype), "point": np.array(3, dtype)}
    nodes = "w = DequantizeLinear(codes, scale, point)  y = MatMul(x, w)"
    model = legal("tensorrt", "float[2, 64]", nodes, **weights)
    assert model.ByteSize() < 1.5 * codes.size
    assert all(len(n.input) == 2 for n in model.graph.node if n.op_type == "DequantizeLinear")


@pytest.mark.parametrize("nodes", ["y = Div(x, seven)", "a = Div(x, seven)  y = Div(x, a)"])
def test_core_ml_divides_no_negative_integer(nodes):
    model = legal("coreml", "int32[40]", nodes)
    makers = {node.output[0]: node.op_type for node in model.graph.node}
    assert {makers[n.input[0]] for n in model.graph.node if n.op_type == "Div"} == {"Max"}


def test_core_ml_gets_an_exponent_of_floats():
    model = legal("coreml", IMAGE, "y = Pow(x, five)")
    assert {w.data_type for w in model.graph.initializer} == {onnx.TensorProto.FLOAT}


def test_core_ml_reshapes_no_scalar():
    nodes = "a = Reshape(x, none)  b = Exp(a)  y = Reshape(b, ends)"
    assert op_types(legal("coreml", "float[1]", nodes)) == {"Squeeze", "Exp", "Unsqueeze"}


def test_webnn_is_told_every_size_of_a_reshape():
    (shape,) = legal("webnn", IMAGE, "y = Reshape(x, kept)").graph.initializer
    assert onnx.numpy_helper.to_array(shape).tolist() == [1, 2, 4, 9]


@pytest.mark.parametrize(
    ("depth", "blocks", "stays"), [(64, 2, True), (48, 2, False), (32, 1, False)]
)
def test_webnn_keeps_four_bit_weights_that_fill_their_blocks_and_bytes(depth, blocks, stays):
    codes = np.arange(8 * blocks * 16, dtype=np.uint8).reshape(8, blocks, 16)
    weights = {"codes": codes, "steps": noise(8 * blocks), "points": np.full(8, 0x35, np.uint8)}
    product = f"com.microsoft.MatMulNBits<K = {depth}, N = 8, bits = 4, block_size = 32>"
    model = legal(
        "webnn", f"float[2, {depth}]", f"y = {product}(x, codes, steps, points)", **weights
    )
    assert ("MatMulNBits" in op_types(model)) == stays
