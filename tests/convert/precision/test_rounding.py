"""Half precision, as it is simulated by casts, against NumPy's float16."""

import numpy as np
import onnx
import pytest

import legato
from legato.convert.precision.rounding import in_real_halves, with_roundings
from legato.frontends.writer import write_model
from legato.ir.dtypes import FLOAT16
from tests import oracles
from tests.textual import noise, parsed


def test_only_the_floats_of_narrow_nodes_are_rounded():
    text = "(float[4000] x, int64[2] i) => (y) { a = Gather(x, i)  y = Mul(a, a) }"
    module, x, i = legato.load(parsed(text)).module, noise(4000), np.array([3001, 3003])
    rounded = write_model(with_roundings(module, module.graph.nodes[:1], FLOAT16))
    (y,) = oracles.on_reference(rounded, {"x": x, "i": i})
    np.testing.assert_array_equal(y, np.float32(np.float16(x[i])) ** 2)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = com.microsoft.FastGelu(x)",
        "s = SequenceEmpty<dtype = 10>()  t = SequenceInsert(s, x)"
        "  y = ConcatFromSequence<axis = 0>(t)",
        "y = Scan<num_scan_inputs = 1, body = b (float16[3] a) => (c) { c = Neg(a) }>(x)",
    ],
    ids=["old spelling", "other domain", "list", "subgraph"],
)
def test_a_model_in_real_halves_stays_valid(body):
    text = f"(float16[2,3] x) => (float16[2,3] y) {{ {body} }}"
    module = legato.load(parsed(text, 12, ["com.microsoft"])).module
    result = legato.Model(in_real_halves(module)).convert(opset=18).to_onnx()
    onnx.checker.check_model(result, full_check=True)
