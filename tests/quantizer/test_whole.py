"""Files for chips with only integers: every float op stands between pairs."""

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import model_of, normal, stored
from tests.quantizer import networks
from tests.quantizer.networks import error_of


def outside_pairs(model):
    """The ops that read a float which is no DequantizeLinear's, or whose float is not rounded."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {x.name for x in values if x.type.tensor_type.elem_type == 1}
    floats |= {name for name, array in stored(model).items() if array.dtype == np.float32}
    clamped = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    decoded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    rounded = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    return [
        node.op_type
        for node in graph.node
        if not node.op_type.endswith("uantizeLinear")
        if floats & (set(node.input) - decoded - clamped | set(node.output) - rounded - clamped)
    ]


def grids(model):
    """The step and the zero point of each op's result."""
    makers, arrays = {y: n.op_type for n in model.graph.node for y in n.output}, stored(model)
    pairs = (node.input for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {makers.get(x): (arrays[step], arrays[zero]) for x, step, zero in pairs}


def attention():
    text = """g (float[1, 6, 16] x, int64[1, 6] kept) => (float[1, 6, 16] y) {
        m = MatMul (x, w)
        q = Add (m, b)
        k = Transpose <perm = [0, 2, 1]> (x)
        scores = MatMul (q, k)
        shown = Cast <to = 1> (kept)
        hidden = Sub (one, shown)
        fill = Mul (hidden, lowest)
        masked = Add (scores, fill)
        p = Softmax (masked)
        mixed = MatMul (p, x)
        y = LayerNormalization (mixed, gain, b)
    }"""
    weights = {"w": normal(16, 16) / 16, "b": normal(16) / 8, "gain": normal(16, seed=1)}
    return model_of(text, **weights, one=1.0, lowest=-3e38)


def sequences(count, seed=0):
    kept = np.arange(6) < np.random.default_rng(seed).integers(2, 7, (count, 1))
    return {"x": normal(count, 6, 16, seed=seed), "kept": np.int64(kept)}


@pytest.mark.parametrize(("target", "codes"), [("qnn", np.uint8), ("rknn", np.int8)])
def test_a_residual_network_has_no_float_op(target, codes):
    source, data = networks.residual_network(), {"x": normal(32, 3, 12, 12)}
    result = legato.load(source).quantize(data, target=target, dims={"n": 8}).to_onnx()
    assert not outside_pairs(result) and outside_pairs(source)
    assert {zero.dtype for _, zero in grids(result).values()} == {np.dtype(codes)}
    assert error_of(result, source, {"x": normal(8, 3, 12, 12, seed=1)}) < 0.06


def test_masked_attention_has_no_float_op():
    source, unseen = attention(), sequences(1, seed=1) | {"kept": np.int64([[1, 1, 1, 0, 0, 0]])}
    result = legato.load(source).quantize(sequences(32), target="qnn", activations="int16")
    assert not outside_pairs(result.to_onnx())
    assert grids(result.to_onnx())["Softmax"] == (2.0**-16, 0)
    assert grids(result.to_onnx())["DequantizeLinear"][1].dtype == np.uint8  # keys and values
    assert error_of(result.to_onnx(), source, unseen) < 0.02


def test_activations_get_16_bits_where_8_lose_too_much():
    text = """g (float[8, 16] x) => (float[8, 16] y) {
        a = MatMul (x, w)
        lifted = Add (a, offset)
        y = Sub (lifted, offset)
    }"""
    source = model_of(text, w=normal(16, 16) / 4, offset=300.0)
    result = legato.load(source).quantize({"x": normal(128, 16)}, target="qnn")
    assert "activations get 16 bits" in str(result.quantization)
    assert error_of(result.to_onnx(), source, {"x": normal(8, 16, seed=1)}) < 0.03


def test_a_table_stays_in_bytes_before_a_gather():
    """QNN leaves a GatherND of codes to the CPU."""
    text = "g (int64[1, 4] ids) => (float[1, 4, 32] y) { e = Gather (table, ids) y = Tanh (e) }"
    source, ids = model_of(text, table=normal(160, 32)), np.arange(160).reshape(40, 4)
    result = legato.load(source).quantize({"ids": ids}, target="qnn", activations="int16").to_onnx()
    assert "GatherND" not in {node.op_type for node in result.graph.node}
    assert [x.itemsize for x in stored(result).values() if x.size == 160 * 32] == [1]
    assert error_of(result, source, {"ids": -ids[1:2]}) < 0.02
