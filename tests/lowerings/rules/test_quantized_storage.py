"""Narrow and packed types are decoded exactly, and integer products do not round."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import legato
from legato.quantized.gguf import BLOCK_TYPES
from legato.table.row import Row, given, ints
from tests import oracles
from tests.interpreter import Interpreter


def lowered(row):
    return legato.load(row.model()).legalize(opset=oracles.NEWEST_STOCK_OPSET).to_onnx()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_blocks_of_random_bytes_equal_the_reference(name):
    elements, size, _ = BLOCK_TYPES[name]
    payload = ints(128 * size, high=256, dtype=np.uint8)
    row = Row("DequantizePacked", payload, format=name, shape=[64, 2 * elements])
    feeds = row.feeds({})
    got = oracles.on_onnxruntime(lowered(row), feeds)
    np.testing.assert_array_equal(got, oracles.on_reference(row.model(), feeds))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gguf:iq2_xs", [256], "not one of"),
        ("gguf:q4_0", [2, 16], "whole blocks"),
        ("gguf:q4_0", [64], "bytes given and needed"),
    ],
)
def test_a_payload_that_cannot_be_decoded_is_refused(name, shape, message):
    with pytest.raises(legato.LegatoError, match=message):
        lowered(Row("DequantizePacked", ints(18, dtype=np.uint8), format=name, shape=shape))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float8_e4m3fn", "float8_e5m2"])
def test_a_round_trip_through_a_narrow_type_equals_the_reference(name):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name)))
    model = onnx.parser.parse_model(f"""
        <ir_version: 13, opset_import: ["": 25]>
        trip (float[2, 5] x) => (float[2, 5] y) <float[2, 3] scale = {{1, 2, 4, 0.5, 1, 2}}> {{
            q = QuantizeLinear <block_size = 2, output_dtype = {code}> (x, scale)
            y = DequantizeLinear <block_size = 2> (q, scale)
        }}""")
    feeds = {"x": np.float32([[0.5, 1.5, -3, 5, 1e6], [-1e6, 0.3, 2.5, -0.7, 13]])}
    got = oracles.on_onnxruntime(legato.load(model).legalize().to_onnx(), feeds)
    np.testing.assert_array_equal(got, oracles.on_reference(model, feeds))


@pytest.mark.parametrize("depth", [258, 259, 4001])
def test_the_largest_integer_products_are_exact(depth):
    a, b = (given(np.full(shape, 255), np.uint8) for shape in [(2, depth), (depth, 1)])
    row = Row("MatMulInteger", a, b, given([0, 2], np.uint8))
    (got,) = oracles.on_onnxruntime(lowered(row), row.feeds({}))
    assert got.tolist() == [[255 * 255 * depth], [253 * 255 * depth]]


def test_dynamic_quantization_of_zeros_has_a_scale_of_one():
    row = Row("DynamicQuantizeLinear", given([0, 0]), outputs=3)
    assert [y.tolist() for y in Interpreter(row.model())(row.feeds({}))] == [[0, 0], 1, 0]


def test_products_of_uint8_and_int8_do_not_saturate():
    row = Row("MatMulInteger", given([[255] * 4], np.uint8), given([[-128, 127]] * 4, np.int8))
    expected = [[4 * 255 * -128, 4 * 255 * 127]]
    assert legato.Session(row.model()).run(None, row.feeds({}))[0].tolist() == expected
    assert oracles.on_onnxruntime(lowered(row), row.feeds({}))[0].tolist() == expected
