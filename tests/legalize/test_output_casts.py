"""Outputs that a target wants cast, and those that it leaves alone."""

import pytest

import legato
from tests.textual import assert_alike, noise, parsed

MODEL = """(float[n, 4] x) => (int64[2] size, float[m] read, float[m] unread, float[m] negated,
    bool[m] flags, bool[m] inverted) {
    size = Shape(x)  read = Reshape(x, flat)  unread = Reshape(x, flat)  negated = Neg(read)
    nan = IsNaN(x)  flags = Reshape(nan, flat)  inverted = Not(flags) }"""


def casts(model):
    ends = (node for node in model.to_onnx().graph.node if node.op_type.startswith("Cast"))
    return {node.output[0]: node.op_type for node in ends}


@pytest.mark.parametrize(
    ("kind", "expected"), [("int64", {"size": "CastLike"}), ("reshaped", {"read": "Cast"})]
)
def test_only_outputs_of_the_kind_are_cast_and_only_once(kind, expected, tmp_path):
    (target := tmp_path / "t.toml").write_text(f'cast_outputs = ["{kind}"]')
    source = parsed(MODEL, flat=[-1])
    result = legato.load(source).legalize(target)
    assert casts(result) == casts(result.legalize(target)) == expected
    assert_alike(result.to_onnx(), source, x=noise(3, 4))


def test_an_opset_without_cast_like_gets_a_warning_instead(tmp_path):
    (target := tmp_path / "t.toml").write_text('opset = 13\ncast_outputs = ["int64"]')
    with pytest.warns(legato.LegatoWarning, match="--opset 15"):
        assert not casts(legato.load(parsed(MODEL, 13, flat=[-1])).legalize(target))
