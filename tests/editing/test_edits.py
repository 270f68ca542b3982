"""The tuned model is the user's own graph, wherever that stores its weights."""

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import model_of, normal, run_by_name

X = normal(8, 2)
DATA = {"x": X, "labels": X[:, ::-1]}
SGD = {"optimizer": "sgd", "lr": 0.1}
WEIGHT = "float[2, 2] {1, 2, 3, 4}"


def with_constant():
    body = f"w = Constant <value = {WEIGHT}> ()  y = MatMul (x, w)"
    return model_of(f"g (float[n, 2] x) => (float[n, 2] y) {{ {body} }}")


def with_branch(stored="", constant=""):
    """It has a dead node, a declaration within the branch, and notes."""
    model = model_of(f"""g (float[n, 2] x) => (float[n, 2] y) {{
        ["unread"] dead = Neg (x)
        size = Size (x)  any = Cast <to = 9> (size)
        ["choice"] y = If (any) <
            then_branch = a () => (float[n, 2] p) {stored} {{ {constant} p = MatMul (x, w) }},
            else_branch = b () => (float[n, 2] q) {{ q = Identity (x) }}
        >
    }}""")
    branch(model).value_info.append(onnx.helper.make_tensor_value_info("w", 1, [2, 2]))
    branch(model).node[-1].metadata_props.add(key="layer", value="inner")
    model.metadata_props.add(key="author", value="user")
    return model


def branch(model):
    return next(a.g for a in model.graph.node[-1].attribute if a.name == "then_branch")


def with_inner_initializer():
    return with_branch(stored="<float[2, 2] w = {1, 2, 3, 4}>")


def with_inner_constant():
    return with_branch(constant=f"w = Constant <value = {WEIGHT}> ()")


def error(model):
    return np.mean((run_by_name(model, {"x": X})["y"] - DATA["labels"]) ** 2)


@pytest.mark.parametrize("make", [with_inner_initializer, with_inner_constant])
def test_nothing_but_the_weights_changes(make):
    source = legato.load(make())
    tuned = legato.train(source, DATA, lr=0)[0].to_onnx()
    assert tuned.metadata_props.pop().key == "preprocessing"  # it names the loss, for `predict`
    assert tuned == source.to_onnx()


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (with_constant, SGD),
        (with_inner_constant, SGD),
        (with_inner_initializer, SGD),
        (with_inner_initializer, {"lora": 1, "lr": 0.1, "epochs": 3}),
    ],
)
def test_validation_and_a_second_run_see_the_tuned_weights(make, flags):
    tuned, history = legato.train(make(), DATA, validate=DATA, **flags)
    expected = error(tuned.to_onnx())
    assert expected < 0.99 * error(make())
    assert history.epochs[-1].validation_loss == pytest.approx(expected, rel=1e-5)
    again = legato.train(tuned, DATA, **flags | {"lr": 0})[0]
    assert error(again.to_onnx()) == pytest.approx(expected, rel=1e-5)


def test_an_alias_that_gets_a_weight_of_its_own_is_valid_at_ir_version_3():
    text = """g (float[n, 2] x, float[2] ones, float[2] zeros) => (float[n, 2] y) {
        mean = Identity (zeros)  variance = Identity (ones)
        y = BatchNormalization (x, ones, zeros, mean, variance)
    }"""
    model = model_of(text, 9, ones=[1, 1], zeros=[0, 0])
    model.ir_version = 3
    onnx.checker.check_model(legato.train(model, DATA)[0].to_onnx(), full_check=True)


def test_the_state_of_a_loop_in_halves_is_trained_in_float32():
    """In float16, 2048 + 1 is 2048."""
    text = """g (float16[n, 1] x) => (float16[n, 1] y) {
        y = Loop (count, "", x) <body = b (int64 i, bool on, float16[n, 1] s)
            => (bool next, float16[n, 1] t) { next = Identity (on)  t = Add (s, w) }>
    }"""
    model = model_of(text, w=np.float16([1]), count=np.array(3))
    history = legato.train(model, {"x": np.full((2, 1), 2048)}, loss="mean", lr=0)[1]
    assert history.losses == [2051]
