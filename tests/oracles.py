"""Independent ways to run a model, and the comparison of results."""

import numpy as np
import onnxruntime

from legato.table.truth import on_onnxruntime, on_reference, onnxruntime_session

__all__ = ["assert_close", "on_onnxruntime", "on_reference", "onnxruntime_session"]

onnxruntime.set_default_logger_severity(4)

NEWEST_STOCK_OPSET = 28
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 1e-2, "bfloat16": 3e-2}


def assert_close(got, expected, tolerance=None):
    """Lists of arrays agree, within a share of the largest finite expected value."""
    assert len(got) == len(expected)
    for a, b in zip(map(np.asarray, got), map(np.asarray, expected)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(a, b)
            continue
        share = TOLERANCES[b.dtype.name] if tolerance is None else tolerance
        a, b = a.astype(np.float64), b.astype(np.float64)
        bound = share * np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=bound)
