"""A file has the builtins that a person would write."""

import numpy as np
import pytest

from tests.litert.running import assert_right, written
from tests.textual import noise, parsed

NETWORK = """(float[n, 3, 16, 16] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1)
    b = BatchNormalization(a, scale, bias, bias, scale)
    c = Clip(b, zero, six)
    d = Conv<pads = [1, 1, 1, 1], group = 8>(c, w2, bias)
    e = Add(c, d)
    f = Relu(e)
    g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
    h = ConvTranspose<strides = [2, 2]>(g, w3, bias)
    i = Resize(h, , twice)
    j = GlobalAveragePool(i)
    k = Flatten(j)
    l = Gemm(k, w4, offset)
    y = Softmax(l) }"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    source = parsed(
        NETWORK, w1=noise(8, 3, 3, 3), w2=noise(8, 1, 3, 3), w3=noise(8, 8, 2, 2) / 20,
        w4=noise(8, 5), scale=1 + abs(noise(8)), bias=noise(8), offset=noise(5),
        zero=np.float32(0), six=np.float32(6), twice=np.float32([1, 1, 2, 2]),
    )  # fmt: skip
    file = written(source, tmp_path_factory.mktemp("network"))
    assert_right(file, source, {"x": noise(2, 3, 16, 16)})
    return file


def test_a_network_is_channels_last_and_has_its_pads_norms_and_activations_fused(network):
    sizes = ("SHAPE", "STRIDED_SLICE", "PACK")  # for the batch of TRANSPOSE_CONV
    assert [op for op in network.ops if op not in sizes] == [
        "TRANSPOSE", "CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MAX_POOL_2D", "TRANSPOSE_CONV",
        "RESIZE_NEAREST_NEIGHBOR", "MEAN", "FULLY_CONNECTED", "SOFTMAX",
    ]  # fmt: skip


def test_a_builtin_has_a_later_version_only_for_what_that_brought(network):
    assert {op: n for op, n in network.versions.items() if n > 1} == {"TRANSPOSE_CONV": 3}


def test_xnnpack_takes_a_transformers_block_in_one_piece(tmp_path):
    text = """(float[1, 6, 8] x) => (float[1, 6, 8] y) {
        n = LayerNormalization(x, scale, scale) q = MatMul(n, w) k = Add(q, scale)
        a = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, n)
        g = Gelu(a) y = Add(x, g) }"""
    source = parsed(text, 23, w=noise(8, 8), scale=noise(8))
    file = written(source, tmp_path)
    assert_right(file, source, {"x": noise(1, 6, 8)})
    (piece,) = (op for op in file.loaded._get_ops_details() if op["op_name"] == "DELEGATE")
    assert file.inputs["x"]["index"] in piece["inputs"]
    assert list(piece["outputs"]) == [file.outputs["y"]["index"]]
