"""A node is typed before a target judges it, and the typing leaves nothing behind."""

import numpy as np
import onnx
import pytest

import legato
from legato.legalize.targets.target import Target
from legato.runtime.sizes import Guards
from legato.runtime.specialize import Specializer
from tests import oracles
from tests.textual import noise, op_types, parsed


def test_a_target_sees_the_types_of_outputs(monkeypatch):
    seen = {}

    def refuses(self, node, opset):
        seen[node.op] = (node.output.known_dtype, node.output.known_shape)

    monkeypatch.setattr(Target, "refuses", refuses)
    text = """<ir_version: 9, opset_import: ["": 18]>
        g (float[2,3,4] x) => (bool[2,12] y) { flat = Flatten (x)  y = Less (flat, flat) }"""
    legato.load(onnx.parser.parse_model(text)).legalize("onnx")
    assert seen == {"Flatten": (np.float32, (2, 12)), "Less": (np.bool_, (2, 12))}


def test_typing_a_transposed_convolution_copies_no_weights():
    text = """<ir_version: 9, opset_import: ["": 18]>
        g (float[1,16,4,4] x) => (float y) { y = ConvTranspose <strides = [2,2]> (x, w) }"""
    proto = onnx.parser.parse_model(text)
    weights = np.ones((16, 16, 3, 3), np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    module, folded = legato.load(proto).module, []
    g = Specializer(module, lambda *recipe: folded.append(recipe), Guards(()), {})
    (y,) = g.replay(module.graph, g.adopt_inputs(module.graph))
    assert y.shape == (1, 16, 9, 9)
    assert not folded
    assert len(g.initializers) == 1


@pytest.mark.parametrize(("choices", "size"), [("n, m", min), ("m, n", max)])
def test_a_size_is_followed_through_a_where_that_takes_an_extreme(choices, size, tmp_path):
    """Then a target without Pad needs no Range to learn how much is added."""
    source = parsed(
        f"""(float[a] x, float[b] z) => (float[c] y) {{
            n = Shape(x)  m = Shape(z)  less = Less(n, m)  after = Where(less, {choices})
            pads = Concat<axis = 0>(zero, after)  y = Pad(x, pads) }}""",
        zero=[0],
    )
    (tmp_path / "padless.toml").write_text('deny = ["Pad"]')
    result = legato.load(source).legalize(tmp_path / "padless.toml").to_onnx()
    assert "Range" not in op_types(result)
    for n, m in ((2, 5), (4, 1)):
        [y] = oracles.on_onnxruntime(result, {"x": noise(n), "z": noise(m)})
        np.testing.assert_array_equal(y, np.pad(noise(n), (0, size(n, m))))
