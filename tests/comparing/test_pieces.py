"""Cutting a model into pieces, and finding its random nodes."""

import numpy as np
import pytest

import legato
from legato.comparing.cutting import Piece
from legato.comparing.randomness import random_nodes, random_outputs
from tests.textual import noise, parsed

BRANCHES = """If(flag) <then_branch = a () => (float[4] p) { p = RandomNormalLike(x) },
                        else_branch = b () => (float[4] q) { q = Neg(x) }>"""
FUNCTION = '<domain: "my", opset_import: ["": 18]> Noise (a) => (b) { b = RandomNormalLike(a) }'


def piece(body, functions="", **weights):
    text = f"(float[4] x) => (y, z) {{ {body}  z = Neg(x) }} {functions}"
    model = parsed(text, domains=["my", "org.pytorch.aten"], **weights)
    return Piece(legato.load(model).module, {"x": noise(4)})


def test_a_given_shape_becomes_a_constant_and_a_given_float_takes_the_models_type():
    whole = piece("s = Shape(x)  t = Sin(x)  y = Reshape(t, s)")
    cut = whole.cut(["y"], {"s": np.int64([4]), "t": noise(4).astype(np.float16)})
    assert {name: x.dtype for name, x in cut.feeds.items()} == {"t": np.float32}


@pytest.mark.parametrize(
    "call",
    [
        "Dropout(x, half, flag)",
        BRANCHES,
        "my.Noise(x)",
        'org.pytorch.aten.ATen<operator = "dropout">(x, half, flag)',
    ],
    ids=["Dropout", "branch", "function", "ATen"],
)
def test_what_follows_a_random_node_is_random(call):
    random = piece(f"r = {call}  y = Neg(r)", FUNCTION, half=np.float32(0.5), flag=np.True_)
    assert random_outputs(random) == ["y"]


def test_a_dropout_that_is_switched_off_is_not_random():
    assert not random_nodes(piece("y = Dropout(x, half, off)", half=np.float32(0.5), off=np.False_))
