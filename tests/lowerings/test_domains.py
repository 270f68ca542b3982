"""A user's rule that lacks its domain is an error, and is not passed over."""

import numpy as np
import onnx
import pytest

from tests import oracles
from tests.commandline import in_subprocess
from tests.textual import parsed

FUNCTION = '<domain: "acme", opset_import: ["": 18]> Snake (a) => (b) { b = Sin(a) }'
LOWERING = "legato.lowering('Snake'{})(lambda g, x: x * 3)"
GRADIENT = "legato.gradient('Snake'{})(lambda g, node, dy: dy * 5)"


def differentiated(folder, rule):
    text = (
        f"(float[2] x) => (float y) {{ s = acme.Snake(x) y = ReduceSum<keepdims=0>(s) }} {FUNCTION}"
    )
    onnx.save(parsed(text, domains=["acme"]), model := folder / "m.onnx")
    (rules := folder / "rules.py").write_text(f"import legato\n{rule}")
    options = ["--wrt", "x", "--rules", rules]
    return in_subprocess("grad", model, "-o", folder / "out.onnx", *options)


@pytest.mark.parametrize("rule", [LOWERING, GRADIENT])
def test_the_missing_domain_is_named(tmp_path, rule):
    status, _, said = differentiated(tmp_path, rule.format(""))
    assert status == 2 and 'domain="acme"' in said


def test_a_gradient_rule_of_a_local_function_is_used(tmp_path):
    assert differentiated(tmp_path, GRADIENT.format(", domain='acme'")).status == 0
    written = onnx.load(tmp_path / "out.onnx")
    feeds = {x.name: np.ones((2,) * (x.name == "x"), np.float32) for x in written.graph.input}
    np.testing.assert_array_equal(oracles.on_onnxruntime(written, feeds)[-1], [5, 5])
