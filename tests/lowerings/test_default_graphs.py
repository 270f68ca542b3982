"""A function's graph attribute that has a default."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import parsed

OWN = "<branch = own () => (float[2] o) { o = Abs(x) }>"
FUNCTIONS = """
<domain: "my", opset_import: ["": 18, "my": 1]> Pick (flag, a) => (b) {
    b = If(flag) <then_branch: graph = @branch, else_branch = e () => (float[2] n) { n = Neg(a) }> }
<domain: "my", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }"""


@pytest.mark.parametrize("given, truth", [("", [-2, 6]), (OWN, [1, 3])])
def test_the_default_serves_unless_the_call_gives_a_graph(given, truth):
    text = f"(bool c, float[2] x) => (float[2] y) {{ y = my.Pick{given}(c, x) }} {FUNCTIONS}"
    source = parsed(text, domains=["my"])
    default = onnx.parser.parse_graph("d () => (float[2] t) { t = my.Twice(a) }")
    source.functions[0].attribute_proto.append(onnx.helper.make_attribute("branch", default))
    model, feeds = legato.load(source), {"c": np.array(True), "x": np.float32([-1, 3])}
    for written in (model.legalize("primitives"), model.convert(simplify=True, opset=17)):
        np.testing.assert_array_equal(oracles.on_onnxruntime(written.to_onnx(), feeds)[0], truth)
    np.testing.assert_array_equal(legato.Session(model).run(None, feeds)[0], truth)
