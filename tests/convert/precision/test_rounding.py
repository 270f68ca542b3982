"""Half precision, as it is simulated by casts, against NumPy's float16."""

import numpy as np
import onnx
import pytest

import legato
from legato.convert.precision.rounding import in_real_halves
from legato.frontends.writer import write_model
from tests import oracles
from tests.textual import noise, parsed


def test_each_result_is_computed_in_float32_and_rounded():
    text = "(float16[4000] x) => (float16[4000] y) { a = Add(x, k)  y = Sub(a, k) }"
    x, k = np.float16(noise(4000)), np.float16(1000)
    rounded = write_model(in_real_halves(legato.load(parsed(text, k=k)).module))
    made = {y: node.op_type for node in rounded.graph.node for y in node.output}
    computing = [node for node in rounded.graph.node if node.op_type in ("Add", "Sub")]
    assert [made[node.input[0]] for node in computing] == ["Cast", "Cast"]
    np.testing.assert_array_equal(oracles.on_reference(rounded, {"x": x})[0], x + k - k)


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
