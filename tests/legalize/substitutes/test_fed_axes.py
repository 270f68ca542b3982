"""A target whose CumSum needs a constant axis."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed


@pytest.mark.parametrize("axis", range(-3, 3))
def test_a_fed_axis_picks_among_the_sums_along_each(axis, tmp_path):
    (file := tmp_path / "target.toml").write_text("operands.CumSum.constant = [1]")
    source = parsed("(float[n, 3, 4] x, int32 a) => (float[n, 3, 4] y) { y = CumSum(x, a) }")
    written, x = legato.load(source).legalize(file).to_onnx(), noise(2, 3, 4)
    got = oracles.on_onnxruntime(written, {"x": x, "a": np.array(axis, np.int32)})
    oracles.assert_close(got, [np.cumsum(x, axis)])
