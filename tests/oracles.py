"""Independent ways to run a model, and the comparison of results."""

import contextlib
import copy

import numpy as np
import onnx.reference
import onnxruntime

onnxruntime.set_default_logger_severity(4)

NEWEST_STOCK_OPSET = 28
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 1e-2, "bfloat16": 3e-2}


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def on_onnxruntime(model, feeds):
    copies = {name: copy.copy(x) for name, x in feeds.items()}  # a batch norm writes to its inputs
    return onnxruntime_session(model).run(None, copies)


def on_reference(model, feeds):
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, dict(feeds))


def truth(row, feeds):
    """Of a row of the sample table: by its own reference, else onnxruntime, else ONNX's."""
    if row.reference is not None:
        arrays = (feeds.get(f"x{i}", x) for i, x in enumerate(row.inputs))
        results = row.reference(*(None if x is None else np.asarray(x) for x in arrays))
        return list(results) if isinstance(results, list | tuple) else [results]
    with contextlib.suppress(Exception):
        return on_onnxruntime(row.model(), feeds)
    return on_reference(row.model(), feeds)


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
