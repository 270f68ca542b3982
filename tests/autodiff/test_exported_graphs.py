"""Gradients of what exporters write around the ops: shared names, fed axes, weights in branches."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import in_subprocess
from tests.textual import noise, parsed


@pytest.mark.parametrize("width", [1, 5])
def test_an_axis_that_shares_its_name_may_be_broadcast(width):
    model = parsed("(float[n,m] a, float[m] b) => (float[n,m] y) { s = Sin(a)  y = Mul(s, b) }")
    a, b, seed = noise(3, width), noise(5), noise(3, 5, seed=1)
    step = legato.load(model).grad(wrt=["a", "b"]).to_onnx()
    _, da, db = oracles.on_onnxruntime(step, {"a": a, "b": b, "y_grad": seed})
    spread = seed * b * np.cos(a)
    expected = spread.sum(1, keepdims=True) if width == 1 else spread
    oracles.assert_close([da, db], [expected, (seed * np.sin(a)).sum(0)])


@pytest.mark.parametrize("mask_length", [1, 5])
def test_scores_that_a_product_holds_to_their_length_are_not_summed(mask_length):
    model = parsed("""(float[n,3] x, float[n] mask) => (float[n,3] y) { t = Transpose(x)
        s = MatMul(x, t)  masked = Add(s, mask)  y = MatMul(masked, x) }""")
    x, mask, seed = noise(5, 3), noise(mask_length), noise(5, 3, seed=1)
    step = legato.load(model).grad(wrt="x").to_onnx()
    dx = oracles.on_onnxruntime(step, {"x": x, "mask": mask, "y_grad": seed})[1]
    scores = seed @ x.T
    oracles.assert_close([dx], [(x @ x.T + mask).T @ seed + (scores + scores.T) @ x])
    assert "ReduceSum" not in {node.op_type for node in step.graph.node}


@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_sum_over_fed_axes(keepdims):
    text = f"(float[2,3] x, int64[1] a) => (y) {{ y = ReduceSum<keepdims = {keepdims}>(x, a) }}"
    step, seed = legato.load(parsed(text)).grad(wrt="x").to_onnx(), noise(2, 1)
    feeds = {"x": noise(2, 3), "a": np.array([-1]), "y_grad": seed if keepdims else seed[:, 0]}
    oracles.assert_close(oracles.on_onnxruntime(step, feeds)[1:], [seed.repeat(3, 1)])


BRANCHES = {
    "initializer": "<float[2] w = {1, 2}> {",
    "constant": "{ w = Constant<value = float[2] {1, 2}>()",
}


def branching(kind):
    return parsed(f"""(float[n,2] x) => (float[n,2] y) {{ s = ReduceSum<keepdims = 0>(x)
        zero = Constant<value = float {{0}}>()  c = Less(zero, s)
        y = If(c) <then_branch = t () => (float[n,2] p) {BRANCHES[kind]} p = Mul(x, w) }},
            else_branch = e () => (float[n,2] q) {BRANCHES[kind]} q = Add(x, w) }}> }}""")


@pytest.mark.parametrize("kind", BRANCHES)
def test_weights_in_branches_have_gradients(kind):
    step, x = legato.load(branching(kind)).grad(loss="sum").to_onnx(), abs(noise(3, 2))
    got = dict(zip((y.name for y in step.graph.output), oracles.on_onnxruntime(step, {"x": x})))
    oracles.assert_close([got["w_grad"], got["w_1_grad"]], [x.sum(0), np.float32([0, 0])])


@pytest.mark.parametrize("kind", BRANCHES)
def test_weights_in_branches_are_trained_in_place(kind):
    x = abs(noise(16, 2)) + 0.5
    data = {"x": x, "labels": 3 * x}
    tuned, _ = legato.train(branching(kind), data, loss="mse", optimizer="sgd", lr=0.2, epochs=40)
    model = tuned.to_onnx()
    assert not model.graph.initializer
    oracles.assert_close(oracles.on_onnxruntime(model, {"x": x}), [3 * x], 1e-2)


def test_the_preview_op_gradient_is_taken_at_its_own_inputs():
    text = """(float[3] a, float[3] b, float[3] at) => (float[3] da) { s = Sin(a)  t = Mul(s, b)
        u = Mul(t, w)  loss = ReduceSum<keepdims = 0>(u)
        da = ai.onnx.preview.training.Gradient<xs = ["a"], zs = ["b"], y = "loss">(at, b) }"""
    model = parsed(text, domains=["ai.onnx.preview.training"], w=noise(3))
    feeds = {name: noise(3, seed=seed) for seed, name in enumerate(["a", "b", "at"], 1)}
    expected = [np.cos(feeds["at"]) * feeds["b"] * noise(3)]
    assert legato.load(model).convert().to_onnx() == model
    oracles.assert_close(legato.Session(model).run(None, feeds), expected)
    lowered = legato.load(model).convert(simplify=True).to_onnx()
    oracles.assert_close(oracles.on_onnxruntime(lowered, feeds), expected)


def test_the_preview_op_gradient_is_lowered_in_a_process_that_differentiates_nothing(tmp_path):
    text = """(float[3] a) => (float[3] da) { s = Sin(a)  loss = ReduceSum<keepdims = 0>(s)
        da = ai.onnx.preview.training.Gradient<xs = ["a"], y = "loss">(a) }"""
    source, written = tmp_path / "source.onnx", tmp_path / "written.onnx"
    onnx.save(parsed(text, domains=["ai.onnx.preview.training"]), source)
    outcome = in_subprocess("legalize", source, "-o", written)
    assert outcome.status == 0, outcome.err
    results = oracles.on_onnxruntime(onnx.load(written), {"a": noise(3)})
    oracles.assert_close(results, [np.cos(noise(3))])
