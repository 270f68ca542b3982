"""The nodes that replace a quantized one have Q/DQ pairs of their own."""

import numpy as np
import onnx
import pytest

from legato.errors import LegatoWarning
from tests.oracles import on_onnxruntime
from tests.textual import noise, op_types, opset_of, parsed

PAIR = ("QuantizeLinear", "DequantizeLinear")
EVERY_LEVEL = np.linspace(-6.4, 6.35, 256, dtype=np.float32).reshape(1, 4, 8, 8)
IMAGE = 1.5 * noise(1, 4, 8, 8)
WEIGHTS = {
    "codes": np.int8(np.clip(40 * noise(4, 2, 3, 3), -127, 127)),
    "scales": np.float32([0.001, 0.002, 0.003, 0.004]),
    "zeros": np.zeros(4, np.int8),
}


def chip(limits, activations='["uint8", "uint16"]', nodes="all"):
    scheme = f'nodes = "{nodes}", activations = {activations}'
    return f'extends = "onnx"\nquantization = {{ {scheme} }}\n{limits}'


def between_pairs(body, step=0.05, opset=20, **weights):
    """`body` makes `b` from `a`, which holds a byte's levels from -6.4 to 6.35."""
    text = f"""(float[1,4,8,8] x) => (float[?,?,?,?] y) {{
        qx = QuantizeLinear(x, s, z) a = DequantizeLinear(qx, s, z) {body}
        qy = QuantizeLinear(b, t, z) y = DequantizeLinear(qy, t, z) }}"""
    return parsed(text, opset, s=np.float32(0.05), t=np.float32(step), z=np.uint8(128), **weights)


def unpaired(model, ops=None):
    """The ops that read a float other than from a DequantizeLinear, or give one to another node."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == 1}
    floats -= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    makers = {y: node.op_type for node in graph.node for y in node.output}
    found = {
        op
        for node in graph.node
        for x in floats.intersection(node.input)
        if makers[x] != "DequantizeLinear" and node.op_type != "QuantizeLinear"
        for op in (node.op_type, makers[x])
    }
    return found if ops is None else found & ops


def steps_apart(model, source, x, step=0.05):
    (got,), (expected,) = (on_onnxruntime(each, {"x": x}) for each in (model, source))
    return np.rint(abs(got - expected).max() / step)


@pytest.mark.parametrize(
    "op, step",
    [
        ("HardSigmoid", 0.01),
        ("HardSwish", 0.05),
        ("Softplus", 0.05),
        ("Softsign", 0.01),
        ("Mish", 0.05),
        ("Selu", 0.06),
        ("Gelu", 0.05),
        ("Erf", 0.01),
        ("Sinh", 1),
    ],
)
def test_a_function_is_within_a_step_at_every_level(legalize_for, op, step):
    source = between_pairs(f"b = {op}(a)", step)
    model = legalize_for(chip(f'deny = ["{op}", "Erf"]'), source)
    assert op not in op_types(model) and not unpaired(model)
    assert steps_apart(model, source, EVERY_LEVEL, step) <= 1


def test_a_function_that_is_too_coarse_in_bytes_is_looked_up(legalize_for):
    source = between_pairs("b = Softplus(a)")
    model = legalize_for(chip('deny = ["Softplus"]', '["uint8"]'), source)
    assert op_types(model) == {*PAIR, "Cast", "Gather"}
    assert steps_apart(model, source, EVERY_LEVEL) == 0


@pytest.mark.parametrize("op, step", [("LogSoftmax", 0.1), ("LpNormalization", 0.01)])
def test_a_reduction_gets_pairs_of_sixteen_bits(legalize_for, op, step):
    source = between_pairs(f"b = {op}<axis = -1>(a)", step)
    model = legalize_for(chip(f'deny = ["{op}"]'), source)
    assert opset_of(model) == 21 and not unpaired(model)
    assert steps_apart(model, source, IMAGE, step) <= 1


def test_a_node_that_cannot_stay_in_integers_is_named(legalize_for):
    source = between_pairs("b = LogSoftmax(a)", 0.1)
    with pytest.warns(LegatoWarning, match="computes in floats.*too coarse in 8 bits") as caught:
        model = legalize_for(chip('deny = ["LogSoftmax"]', '["uint8"]'), source)
    assert "n2" in str(caught[0].message)
    assert steps_apart(model, source, IMAGE, 0.1) <= 1


def test_nodes_that_only_move_share_the_scale(legalize_for):
    source = between_pairs("b = SpaceToDepth<blocksize = 2>(a)")
    model = legalize_for(chip('deny = ["SpaceToDepth"]'), source)
    assert not unpaired(model) and steps_apart(model, source, EVERY_LEVEL) == 0
    assert opset_of(model) == 20


@pytest.mark.parametrize("nodes", ["all", "products"])
def test_the_groups_of_a_convolution_stay_in_integers(legalize_for, nodes):
    body = "w = DequantizeLinear<axis = 0>(codes, scales, zeros) b = Conv<group = 2>(a, w)"
    source = between_pairs(body, **WEIGHTS)
    model = legalize_for(chip("limits = { Conv.group = [1] }", nodes=nodes), source)
    assert [node.op_type for node in model.graph.node].count("Conv") == 2
    assert not unpaired(model, {"Conv"}) and steps_apart(model, source, IMAGE) == 0
    filters = [x for x in model.graph.initializer if len(x.dims) == 4]
    assert [(x.data_type, x.dims[0]) for x in filters] == [(onnx.TensorProto.INT8, 2)] * 2


def test_a_target_that_computes_in_floats_gets_no_new_rounding(legalize_for):
    source = between_pairs("b = Softplus(a)")
    model = legalize_for(chip('deny = ["Softplus"]', nodes="products"), source)
    assert [node.op_type for node in model.graph.node].count("QuantizeLinear") == 2
