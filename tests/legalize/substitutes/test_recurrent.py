"""Recurrent layers over padded batches, for a target with neither `sequence_lens` nor Loop."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, parsed

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_the_padding_changes_no_result(tmp_path, op, direction):
    (target := tmp_path / "t.toml").write_text(
        f'deny = ["Loop"]\n[faults]\n{op} = ["sequence_lens.given"]'
    )
    ways, width = 1 + (direction == "bidirectional"), 3 * GATES[op]
    stored = {
        "w": noise(ways, width, 2), "r": noise(ways, width, 3), "b": noise(ways, 2 * width),
        "p": noise(ways, 9),
    }  # fmt: skip
    results, states = ("y, h, c", "s, s, p") if op == "LSTM" else ("y, h", "s")
    node = f'{results} = {op}<hidden_size = 3, direction = "{direction}">(x, w, r, b, k, {states})'
    inputs = f"float[m, n, 2] x, int32[n] k, float[{ways}, n, 3] s"
    source = parsed(f"({inputs}) => ({results}) {{ {node} }}", **stored)
    legal = legato.load(source).legalize(target).to_onnx()
    assert op in op_types(legal)
    feeds = {"x": noise(6, 4, 2), "k": np.int32([6, 2, 0, 5]), "s": noise(ways, 4, 3)}
    expected = oracles.on_onnxruntime(source, feeds)
    feeds["x"][2:, 1] = np.nan
    oracles.assert_close(oracles.on_onnxruntime(legal, feeds), expected, 1e-5)
