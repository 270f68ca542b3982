"""Targets that compute in float16. What is written for them runs with every float rounded."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.probing.npu import in_halves
from tests.textual import noise, op_types, parsed

WIDE = np.float32([[-3000, -300, -30, -8, -1, 0.5, 3, 6, 12, 30, 300, 3000]])
LONG = 40 + noise(2, 4096)
ONES = np.ones(12, np.float32)


@pytest.fixture
def device(tmp_path):
    def write(*denied, more=""):
        text = f'computes_in = "float16"\nstatic_shapes = true\ndeny = {list(denied)}\n{more}'
        (path := tmp_path / "device.toml").write_text(text)
        return path

    return write


def model_of(nodes, x, opset=21, **weights):
    model = parsed(f"(float{list(x.shape)} x) => (y) {{ {nodes} }}", opset, **weights)
    return onnx.shape_inference.infer_shapes(model)


FORMULAS = {
    **{op: (f"y = {op}(x)", WIDE) for op in ("Mish", "Softplus", "Softsign", "Selu", "Elu")},
    **{op: (f"y = {op}(x)", WIDE) for op in ("Asinh", "Atan", "Erf", "Gelu", "LogSoftmax")},
    **{op: (f"y = {op}(x)", WIDE) for op in ("ReduceL2", "ReduceLogSumExp", "LpNormalization")},
    **{op: (f"y = {op}(x)", WIDE) for op in ("Celu", "HardSwish", "Sigmoid", "Tanh", "Softmax")},
    "Acosh": ("y = Acosh(x)", 1 + abs(WIDE)),
    "LayerNormalization": ("y = LayerNormalization(x, ones)", WIDE),
    "RMSNormalization": ("y = RMSNormalization(x, ones)", WIDE),
    "MeanVarianceNormalization": ("y = MeanVarianceNormalization<axes = [1]>(x)", WIDE),
    "ReduceMean": ("y = ReduceMean(x)", LONG),
    "GlobalLpPool": ("y = GlobalLpPool(x)", WIDE[None]),
    "LpPool": ("y = LpPool<kernel_shape = [3]>(x)", WIDE[None]),
    "LRN": ("y = LRN<size = 3>(x)", WIDE[..., None, None]),
}


@pytest.mark.parametrize("op", FORMULAS)
def test_a_formula_stays_within_float16(op, device):
    nodes, x = FORMULAS[op]
    source = model_of(nodes, x, 23 if op == "RMSNormalization" else 21, ones=ONES)
    result = legato.load(source).legalize(device(op)).to_onnx()
    assert op not in op_types(result)
    oracles.assert_close(
        in_halves(result, {"x": x}), oracles.on_onnxruntime(source, {"x": x}), 5e-3
    )


def test_a_norm_of_tiny_numbers_does_not_vanish(device):
    x = noise(1, 12) / 1e4
    source = model_of("y = LayerNormalization<epsilon = 1e-12>(x, ones)", x, ones=ONES)
    result = legato.load(source).legalize(device("LayerNormalization")).to_onnx()
    oracles.assert_close(
        in_halves(result, {"x": x}), oracles.on_onnxruntime(source, {"x": x}), 1e-2
    )


def masked_softmax():
    x, lowest = np.float32([[0, 0, 1, 0]]), np.finfo(np.float32).min
    nodes = "m = Mul(x, lowest)  s = Add(m, scores)  y = Softmax(s)"
    return model_of(nodes, x, lowest=lowest, scores=noise(1, 4)), {"x": x}


def test_a_mask_beyond_float16_is_clamped(device):
    source, feeds = masked_softmax()
    assert np.isnan(in_halves(source, feeds)[0]).any()
    with pytest.warns(legato.LegatoWarning, match="clamped to 65504: 'lowest'"):
        result = legato.load(source).legalize(device()).to_onnx()
    oracles.assert_close(in_halves(result, feeds), oracles.on_onnxruntime(source, feeds), 2e-3)


def test_a_walk_back_from_the_output_meets_the_clamped_mask(device):
    """As `quantize` walks, to give the mask a moderate fill."""
    with pytest.warns(legato.LegatoWarning, match="clamped"):
        graph = legato.load(masked_softmax()[0]).legalize(device()).module.graph
    product = graph.outputs[0].tensor.node.inputs[0].node.inputs[0].node
    assert product.inputs[1].value == -65504


@pytest.mark.parametrize("masking", ["s = Where(k, x, fill)", "s = Add(x, fills)"])
def test_a_mask_gets_the_largest_number_for_its_infinity(masking, device):
    keep, x = np.array([True, False, True]), noise(1, 3)
    fills = {"fill": np.float32(-np.inf), "fills": np.where(keep, 0, -np.inf).astype(np.float32)}
    source = model_of(f"{masking}  y = Softmax(s)", x, k=keep, **fills)
    with pytest.warns(legato.LegatoWarning, match="clamped to 65504"):
        result = legato.load(source).legalize(device()).to_onnx()
    assert all(np.isfinite(onnx.numpy_helper.to_array(w)).all() for w in result.graph.initializer)
    oracles.assert_close(
        in_halves(result, {"x": x}), oracles.on_onnxruntime(source, {"x": x}), 2e-3
    )


def test_a_number_that_is_meant_as_it_stands_is_refused(device):
    source = model_of("y = Mul(x, k)", WIDE, k=np.float32(1e5))
    with pytest.raises(legato.LegatoError, match=r"n0.*computes in float16.*100000"):
        legato.load(source).legalize(device())


def test_a_test_for_infinity_also_finds_the_largest_number(device):
    x = np.float32([-np.inf, -65504, -60000, 0, np.inf])
    source = model_of("y = Equal(x, end)", x, end=np.float32(-np.inf))
    (y,) = in_halves(legato.load(source).legalize(device()).to_onnx(), {"x": x})
    assert y.tolist() == [True, True, False, False, False]


def test_a_check_allows_what_float16_does(device, tmp_path):
    onnx.save(model_of("y = Erf(x)", WIDE), tmp_path / "in.onnx")
    flags = "-o", tmp_path / "out.onnx", "--target", device("Erf"), "--check", "--json"
    outcome = legato_command("legalize", tmp_path / "in.onnx", *flags)
    assert (outcome.status, outcome.json["computes_in"]) == (0, "float16"), outcome.err


def test_a_spelled_out_gelu_becomes_the_one_that_the_device_has(device):
    nodes = "d = Div(x, root)  e = Erf(d)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half)"
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5}
    source = model_of(nodes, WIDE, **{name: np.float32(n) for name, n in numbers.items()})
    assert op_types(legato.load(source).legalize(device("Erf")).to_onnx()) == {"Gelu"}


def test_a_scalar_input_gets_an_axis_where_the_device_needs_one(device):
    source = parsed("(float[3] x, float s) => (float[3] y, float t) { y = Mul(x, s)  t = Neg(s) }")
    with pytest.warns(legato.LegatoWarning, match=r"the shape \[1\]: 's'"):
        result = legato.load(source).legalize(device(more="scalar_inputs = false")).to_onnx()
    got = oracles.on_onnxruntime(result, {"x": np.float32([1, 2, 3]), "s": np.float32([2])})
    oracles.assert_close(got, [np.float32([2, 4, 6]), np.float32(-2)])
