"""Globs reach the weights that exporters leave nameless."""

import pytest

import legato
from tests.classifier import model_of, normal

TEXT = """g (float[n, 4] x) => (float[n, 4] y) {
    ["/encoder/layer.0/dense/MatMul"] a = MatMul (x, val_1)
    turned = Transpose (val_2)
    ["/encoder/layer.1/dense/MatMul"] b = MatMul (a, turned)
    c = MatMul (b, val_3)
    d = MatMul (c, val_4)
    y = Add (d, "pooler.bias")
}"""


def chosen(**flags):
    weights = {f"val_{i}": normal(4, 4, seed=i) for i in range(1, 5)}
    model = model_of(TEXT, **weights, **{"pooler.bias": normal(4)})
    scopes = "['', 'net', 'net.query', 'linear']"
    model.graph.node[3].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    outputs = legato.load(model).grad(**flags).to_onnx().graph.output[1:]
    return [y.name.removesuffix("_grad") for y in outputs]


@pytest.mark.parametrize(
    ("glob", "weights"),
    [
        ("encoder.layer.1.*", ["val_2"]),
        ("*.dense.weight", ["val_1", "val_2"]),
        ("net.query.*", ["val_3"]),
        ("pooler.*", ["val_4", "pooler.bias"]),
    ],
)
def test_a_weight_answers_to_the_path_of_its_layer(glob, weights):
    assert chosen(wrt=glob) == weights
    assert set(chosen(freeze=glob)) == set(chosen()) - set(weights)
