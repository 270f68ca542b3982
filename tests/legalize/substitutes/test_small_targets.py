"""Rounding, waves and tests for infinity, on targets that have little but arithmetic."""

import numpy as np
import onnx
import onnxruntime
import pytest

ARITHMETIC = ["Add", "Sub", "Mul"]
TARGETS = {
    "extremes": ["Max", "Min"],
    "clip": ["Clip", "Max"],
    "cast": ["Max", "Min", "Cast"],
    "where": ["Less", "Equal", "Where", "Not", "And", "Cast"],
    "floor": ["Max", "Min", "Floor"],
    "round": ["Max", "Min", "Round"],
}
TRUTHS = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sin": np.sin, "Cos": np.cos}


def computed(legalize_for, node, ops, x, result=None):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    text = f"g ({kind}[n] x) => ({result or kind}[n] y) {{ y = {node}(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    written = legalize_for(f"allow = {ARITHMETIC + ops}", model)
    assert {each.op_type for each in written.graph.node} <= {*ARITHMETIC, *ops, "Constant"}
    return onnxruntime.InferenceSession(written.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round"])
def test_rounding_is_exact(legalize_for, op, target, dtype):
    x = np.concatenate([np.arange(0, 5, 0.25), 2.0 ** np.arange(-149, 127), [np.inf, np.nan]])
    x = np.concatenate([x, x + 0.5, x + 1]).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    x = np.concatenate([x, -x])
    np.testing.assert_array_equal(computed(legalize_for, op, TARGETS[target], x), TRUTHS[op](x))


@pytest.mark.parametrize("dtype, error", [(np.float32, 2e-6), (np.float64, 4e-15)])
@pytest.mark.parametrize("target", ["extremes", "where", "floor"])
@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_waves_are_right_at_large_angles(legalize_for, op, target, dtype, error):
    x = np.concatenate([np.linspace(-7, 7, 999), np.geomspace(1e-9, 1e6, 999), [np.inf, np.nan]])
    x = x.astype(dtype)
    with np.errstate(invalid="ignore"):
        truth = TRUTHS[op](x.astype(float))
    np.testing.assert_allclose(computed(legalize_for, op, TARGETS[target], x), truth, 0, error)


@pytest.mark.parametrize(
    "node, truth",
    [
        ("IsNaN", np.isnan),
        ("IsInf", np.isinf),
        ("IsInf<detect_negative=0>", np.isposinf),
        ("IsInf<detect_positive=0>", np.isneginf),
    ],
)
def test_what_is_not_finite_is_found_without_comparisons(legalize_for, node, truth):
    most = np.finfo(np.float32).max
    x = np.array([0, -1, most, -most, np.inf, -np.inf, np.nan], np.float32)
    found = computed(legalize_for, node, TARGETS["cast"], x, "bool")
    np.testing.assert_array_equal(found, truth(x))
