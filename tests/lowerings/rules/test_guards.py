"""Fed values that make no sense are refused, by the runtime and by a lowered file."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed

# The type of the fed value, the nodes, a good value, a bad one, and what the runtime says of it.
CASES = {
    "Split": ("int64[2]", "y, z = Split(x, v)", [1, 3], [1, 2], "add up|sum of the parts"),
    "Tile": ("int64[3]", "y = Tile(x, v)", [1, 2, 1], [1, -1, 1], "negative"),
    "Resize": ("float[3]", "y = Resize(x, , v)", [1, 1, 2], [1, 1, 0], "positive"),
    "RNN": ("int32[2]", "y = RNN<hidden_size = 3>(x, w, w, , v)", [4, 2], [5, 2], "sequence_lens"),
    "ReverseSequence": ("int64[2]", "y = ReverseSequence(x, v)", [4, 2], [5, 2], "sequence_lens"),
}


@pytest.mark.parametrize("op", CASES)
def test_a_senseless_value_is_refused(op):
    kind, nodes, good, bad, message = CASES[op]
    model = parsed(f"(float[4,2,3] x, {kind} v) => (float[] y) {{ {nodes} }}", w=noise(1, 3, 3))
    dtype = np.dtype(kind.partition("[")[0].replace("float", "float32"))
    good, bad = ({"x": noise(4, 2, 3), "v": np.array(v, dtype)} for v in (good, bad))
    session, lowered = legato.Session(model), legato.load(model).legalize().to_onnx()
    oracles.assert_close(session.run(None, good), oracles.on_onnxruntime(model, good))
    oracles.assert_close(oracles.on_onnxruntime(lowered, good), oracles.on_onnxruntime(model, good))
    with pytest.raises(legato.LegatoError, match=message):
        session.run(None, bad)
    with pytest.raises(Exception, match="Non-zero status"):
        oracles.on_onnxruntime(lowered, bad)


def test_a_rotary_cache_without_angles_is_refused():
    text = """(float[1,5,8] x, float[9,n] table) => (y) {
        y = com.microsoft.RotaryEmbedding(x, start, table, table) }"""
    session = legato.Session(parsed(text, domains=["com.microsoft"], start=[2]))
    with pytest.raises(legato.LegatoError, match="no angles"):
        session.run(None, {"x": noise(1, 5, 8), "table": noise(9, 0)})
