"""Target files of every released version open whole, however an editor saved them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, opset_of, parsed

VERSION_1 = (Path(__file__).parent / "version_1.toml").read_text("utf-8")
MODEL = """(float[3,4] x) => (float[3,4] y) {
    r = Relu(x)  a = Softmax<axis=-1>(r)  b = Softmax<axis=0>(a)  c = Softplus(b)
    wide = Cast<to=11>(c)  n = Neg(wide)  y = Cast<to=1>(n) }"""


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))],
)
def test_every_key_of_version_1_takes_effect(tmp_path, mark, encoding):
    (path := tmp_path / "target.toml").write_text(mark + VERSION_1, encoding, newline="\r\n")
    model, feeds = parsed(MODEL), {"x": noise(3, 4)}
    result = legato.load(model).legalize(path).to_onnx()
    assert opset_of(result) == 13
    assert "Relu" in op_types(result) and not {"Neg", "Softplus"} & set(op_types(result))
    assert [node.op_type for node in result.graph.node].count("Softmax") == 1
    types = {x.type.tensor_type.elem_type for x in inferred(result)}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types
    got, expected = (oracles.on_onnxruntime(each, feeds) for each in (result, model))
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def inferred(model):
    return onnx.shape_inference.infer_shapes(model).graph.value_info


def test_bytes_that_are_no_text_are_refused_and_not_guessed_at(tmp_path):
    (path := tmp_path / "target.toml").write_text("# Gerät\nopset = 13", "latin-1")
    with pytest.raises(legato.LegatoError, match=r"target\.toml.*utf-8"):
        legato.load(parsed(MODEL)).legalize(path)
