"""Which arrays are weights in a file that says nothing of them, and why the others are frozen."""

import numpy as np
import onnx
import pytest

import legato
from legato.autodiff.options import StepOptions
from tests.classifier import model_of, normal
from tests.commandline import legato_command

ANGLES = np.arange(8)[:, None] * 0.3 ** np.arange(4)
SINES = np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1).astype(np.float32)
ABOVE = np.triu(np.ones((8, 8), np.float32), 1)
DISTANCES = -np.abs(np.arange(8)[:, None] - np.arange(8)).astype(np.float32) / 4


def choice(body, **arrays):
    """`body` makes `y` from `x`, or from `h`, which is a layer's result."""
    text = f"g (float[2, 8, 8] x) => (y) {{ h = MatMul (x, w) {body} }}"
    model = legato.load(model_of(text, w=normal(8, 8), **arrays))
    step = model.grad_with_step(StepOptions(loss="sum"), "onnx", None)[1]
    return set(step.variables) - {"w"}, step.frozen


FROZEN = {
    "mask": ("m = Mul (a, low) s = Add (h, m) y = Softmax (s)", {"a": ABOVE, "low": -1e9}),
    "sine table": ("y = Add (h, a)", {"a": SINES}),
    "computed table": ("s = Add (h, a) y = Softmax (s)", {"a": DISTANCES}),
    "mean or deviation": ("c = Div (x, a) k = MatMul (c, w) y = Add (h, k)", {"a": normal(8)}),
    "scaling of an input": ("c = Mul (x, a) k = MatMul (c, w) y = Add (h, k)", {"a": normal(8)}),
    "part of the loss": ("p = LogSoftmax (h) y = Mul (p, a)", {"a": normal(8)}),
    "rotary table": ("t = Mul (x, a) c = Cos (t) y = Mul (h, c)", {"a": normal(8)}),
}


@pytest.mark.parametrize("reason", FROZEN)
def test_an_array_is_frozen_by_its_role_or_its_elements(reason):
    body, arrays = FROZEN[reason]
    assert choice(body, **arrays) == (set(), {"a": reason})


def test_a_first_state_of_zeros_is_frozen_and_a_learned_one_is_not():
    body = 'y = RNN <hidden_size = 3> (h, wi, wh, "", "", first)'
    layers = {"wi": normal(1, 3, 8), "wh": normal(1, 3, 3)}
    zeros = np.zeros((1, 8, 3), np.float32)
    assert choice(body, first=zeros, **layers) == ({"wi", "wh"}, {"first": "first state"})
    assert choice(body, first=normal(1, 8, 3), **layers) == ({"wi", "wh", "first"}, {})


TRAINED = {
    "a bias of zeros": ("y = Add (h, a)", np.zeros(8, np.float32)),
    "a scale of ones": ("y = Mul (h, a)", np.ones(8, np.float32)),
    "learned positions": ("y = Add (h, a)", normal(8, 8, seed=1)),
    "a bias of the scores": ("s = Add (h, a) y = Softmax (s)", normal(8, 8, seed=1)),
    "a token before the input": (
        "c = Concat <axis = 1> (a, x) y = MatMul (c, w)",
        np.zeros((2, 1, 8), np.float32),
    ),
    "an identity matrix": ("y = MatMul (h, a)", np.eye(8, dtype=np.float32)),
    "a gain after a softplus": ("p = Softplus (h) q = Mul (p, a) y = MatMul (q, w)", normal(8)),
}


@pytest.mark.parametrize("case", TRAINED)
def test_a_weight_that_resembles_a_constant_is_trained(case):
    body, array = TRAINED[case]
    assert choice(body, a=array) == ({"a"}, {})


def test_a_scalar_is_a_weight_only_by_its_name():
    body = 's = Mul (h, "head.gain") y = Div (s, k)'
    assert choice(body, k=3, **{"head.gain": 2}) == ({"head.gain"}, {})


def test_an_operand_in_a_constant_node_is_trained_beside_initializers():
    numbers = ", ".join(map(str, normal(8)))
    body = f"v = Constant <value = float[8, 1] {{{numbers}}}> () y = MatMul (h, v)"
    assert choice(body) == ({"v"}, {})


def test_the_commands_say_what_is_frozen_and_wrt_overrides_it(tmp_path):
    text = "g (float[n, 8, 8] x) => (float[n, 8, 8] y) { h = MatMul (x, w) y = Add (h, pe) }"
    onnx.save(model_of(text, w=normal(8, 8), pe=SINES), model := tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(2, 8, 8), labels=normal(2, 8, 8))
    grad = "grad", model, "-o", tmp_path / "step.onnx"
    assert "frozen: pe (sine table)" in legato_command(*grad).out
    report = legato_command(*grad, "--wrt", "pe", "--json").json
    assert (report["wrt"], report["frozen"]) == (["pe"], {"w": "not chosen"})
    train = "train", model, "--data", tmp_path / "data.npz", "--dry-run", "--json"
    assert legato_command(*train).json["frozen"]["pe"]["reason"] == "sine table"


BLUR = np.tile(np.float32([1, 2, 1]) / 4, (8, 1, 1))
NEIGHBOURS = np.float32(normal(8, 8, seed=2) > 0)
COMPUTED = {
    "a mask of -100": ("s = Add (h, a) y = Softmax (s)", NEIGHBOURS * -100),
    "an adjacency": ("y = MatMul (a, h)", NEIGHBOURS / 4),
    "a blur": ("y = Conv <group = 8> (h, a)", BLUR),
    "the bins of an expectation": ("p = Softmax (h) y = MatMul (p, a)", np.arange(8, dtype="f")),
    "a target": (
        """both = Add (h, a)  sizes = Shape (both)  t = Expand (a, sizes)  d = Sub (h, t)
        e = Sub (h, t)  q = Mul (d, e)  y = ReduceMean <keepdims = 0> (q)""",
        normal(2, 8, 8, seed=1),
    ),
}


@pytest.mark.parametrize("case", COMPUTED)
def test_a_constant_in_the_place_of_a_weight_is_frozen_and_listed(case):
    body, array = COMPUTED[case]
    trained, frozen = choice(body, a=array)
    assert not trained and list(frozen) == ["a"]


def test_distances_that_are_called_bias_are_frozen():
    assert choice("s = Add (h, bias) y = Softmax (s)", bias=DISTANCES)[0] == set()


def test_a_scalar_that_is_called_bias_is_trained():
    assert choice("y = Add (h, bias)", bias=0.5) == ({"bias"}, {})


def test_what_scales_a_hinge_loss_is_frozen_and_what_scales_its_scores_is_not():
    text = """g (float[n, 4] x, float[n, 3] signs) => (float loss) {
        h = MatMul (x, w)  s = Mul (h, a)  m = Mul (s, signs)  d = Sub (one, m)  r = Relu (d)
        t = Mul (r, c)  loss = ReduceMean <keepdims = 0> (t) }"""
    model = model_of(text, w=normal(4, 3), a=normal(3), c=normal(3, seed=1), one=1.0)
    step = legato.load(model).grad_with_step(StepOptions(), "onnx", None)[1]
    assert (set(step.variables), step.frozen) == ({"w", "a"}, {"c": "part of the loss"})


def test_the_statistics_and_the_literals_of_keras_are_frozen():
    mean, variance, gamma, beta = (f"bn/Cast_{i}/ReadVariableOp:0" for i in range(4))
    body = f"""n = Neg ("{mean}")  c = Add (h, n)  v = Add ("{variance}", tiny)  r = Sqrt (v)
        g = Div ("{gamma}", r)  s = Mul (c, g)  b = Add (s, "{beta}")  y = Mul (b, "mul/y:0")"""
    names = mean, variance, gamma, beta, "mul/y:0"
    arrays = {name: abs(normal(8, seed=seed)) for seed, name in enumerate(names)}
    trained, frozen = choice(body, tiny=1e-3, **arrays)
    assert (trained, set(frozen)) == ({gamma, beta}, {mean, variance, "mul/y:0"})
