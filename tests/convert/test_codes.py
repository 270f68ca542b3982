"""`--retype` with `--codes`: a quantized model takes and gives its integers."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.quantizer import networks
from tests.textual import noise, parsed

TEXT = """(float[n, 6] x, float[n, 6] plain) => (float[n, 6] y, float[n, 6] z) {
    q = QuantizeLinear(x, fine, low) a = DequantizeLinear(q, fine, low)
    s = Sin(a)
    r = QuantizeLinear(s, finer, middle) y = DequantizeLinear(r, finer, middle)
    z = Neg(plain) }"""
SOURCE = parsed(
    TEXT, fine=np.float32(1 / 32), low=np.uint8(100), finer=np.float32(1 / 64), middle=np.uint8(128)
)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128)])
def test_the_ends_are_the_models_own_levels_in_either_sign(dtype, shift):
    coded = legato.load(SOURCE).convert(retype={"x": dtype, "y": dtype}, codes=True).to_onnx()
    levels = np.arange(252).reshape(-1, 6)
    x = np.float32(levels - 100) / 32
    got = oracles.on_onnxruntime(coded, {"x": (levels + shift).astype(dtype), "plain": x})[0]
    expected = oracles.on_onnxruntime(SOURCE, {"x": x, "plain": x})[0]
    assert got.dtype == dtype
    np.testing.assert_array_equal(got, expected * 64 + 128 + shift)


def test_an_end_that_the_model_does_not_round_gets_a_cast_and_a_warning():
    with pytest.warns(legato.LegatoWarning, match="does not round 'plain' to 8 bits"):
        cast = legato.load(SOURCE).convert(retype={"plain": "int8"}, codes=True).to_onnx()
    plain = np.int8([[1, 2, 3, -4, 5, 6]])
    z = oracles.on_onnxruntime(cast, {"x": noise(1, 6), "plain": plain})[1]
    np.testing.assert_array_equal(z, -plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retype": {"x": "float16"}}, "can be codes of int8 or uint8"),
        ({"retype": {"x": "int8"}, "activations": "float"}, "needs activations in integers"),
        ({"retype": {"y": "int8"}}, "'y' cannot be codes"),
    ],
)
def test_quantize_refuses_codes_that_it_cannot_give(options, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.load(networks.residual_network()).quantize({"x": noise(16, 3, 12, 12)}, **options)
