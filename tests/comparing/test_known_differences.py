"""Each entry that blames onnxruntime is still true, and is shown when it is met."""

import numpy as np
import pytest

import legato
from tests.textual import noise, parsed

NAN = np.float32([[[1, np.nan, 2, 0]]])
CASES = {
    "a NaN wins": ("ReduceMax(x)", NAN),
    "the mean of nothing": ("ReduceMean(x)", noise(1, 1, 0)),
}


@pytest.mark.parametrize("words", CASES)
def test_a_known_difference_is_explained_and_still_fails(words):
    call, x = CASES[words]
    text = f"(float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {call} }}"
    model = parsed(text, opset=22)
    report = legato.conform(model, {"x": x})
    assert not report and words in report.fault.remarks[0]
