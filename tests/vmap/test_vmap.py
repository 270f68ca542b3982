"""`--vmap`: each slice is what onnxruntime gives for that sample."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, op_types, parsed, shape_of

BRANCH = """(float[3] x, float[3] w) => (float[3] y) {{
    total = ReduceSum<keepdims = 0>({by})
    positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[3] p) {{ p = Mul(x, w) }},
                      else_branch = b () => (float[3] q) {{ q = Neg(w) }}>
}}"""
LOOP = """(float[3] x, float[3] w) => (float[3] y, float[k, 3] rows) {{
    y, rows = Loop(four, yes, w) <body = g (int64 i, bool go, float[3] old)
                                       => (bool more, float[3] new, float[3] row) {{
        new = Add(old, x)
        size = ReduceL1<keepdims = 0>({by})
        more = Less(size, huge)
        row = Tanh(old)
    }}>
}}"""
RAGGED = """(float[3] x, float[3] w) => (float y) {
    scaled = Mul(x, w)
    positive = Greater(scaled, zero)
    kept = Compress(x, positive)
    y = ReduceSum<keepdims = 0>(kept)
}"""
CONSTANTS = {"zero": np.float32(0), "huge": np.float32(1e9), "four": 4, "yes": True}


def check(source, mapped, feeds):
    """Returns the ops of the mapped model."""
    model = legato.load(source).convert(vmap=mapped).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    count = len(feeds[mapped[0]])
    samples = [feeds | {x: np.asarray(feeds[x][i]) for x in mapped} for i in range(count)]
    results = zip(*(oracles.on_onnxruntime(source, sample) for sample in samples))
    expected = list(map(np.stack, results))
    oracles.assert_close(oracles.on_onnxruntime(model, feeds), expected)
    oracles.assert_close(legato.Session(model).run(None, feeds), expected)
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(
    ("text", "loops"),
    [(BRANCH.format(by="x"), 0), (BRANCH.format(by="w"), 0), (LOOP.format(by="w"), 1),
     (LOOP.format(by="new"), 1), (RAGGED, 1)],
)  # fmt: skip
def test_control_flow_and_shapes_that_differ_by_sample(text, loops):
    ops = check(parsed(text, **CONSTANTS), ["x"], {"x": noise(6, 3), "w": noise(3, seed=1)})
    assert ops.count("Loop") == loops


def test_what_is_batched_stays_itself_and_what_is_shared_is_computed_once():
    text = """(float[1, 2, 5, 5] x, float[4, 2, 3, 3] w)
        => (float[1, 4, 3, 3] y, float[4, 2, 3, 3] s) {
        s = Softsign(w)
        sums = Conv(x, s)
        y = Softmax<axis = 1>(sums)
    }"""
    ops = check(parsed(text), ["x"], {"x": noise(3, 1, 2, 5, 5), "w": noise(4, 2, 3, 3)})
    assert {"Conv", "Softmax"} <= set(ops) and ops.index("Softsign") < ops.index("Expand")


def test_a_mapped_table_and_mapped_indices():
    source = parsed("(float[4, 5] x, int64[2] i) => (float[4, 2] y) { y = Gather<axis = 1>(x, i) }")
    x, i = noise(3, 4, 5), np.array([[0, -1], [4, 2], [-5, 1]])
    check(source, ["x", "i"], {"x": x, "i": i})
    check(source, ["i"], {"x": x[0], "i": i})
    with pytest.raises(legato.LegatoError, match="out of range"):
        legato.Session(legato.load(source).convert(vmap=["x", "i"])).run(None, {"x": x, "i": i + 1})


def test_the_command_names_a_new_axis_and_checks_the_slices(tmp_path):
    source, out = tmp_path / "m.onnx", tmp_path / "out.onnx"
    onnx.save(parsed("(float[batch, 3] x) => (float[batch, 3] y) { y = Softmax(x) }"), source)
    done = legato_command("convert", source, "-o", out, "--vmap", "x", "--check")
    assert done.status == 0 and "each slice" in done.out
    assert shape_of(onnx.load(out).graph.output[0]) == ["samples", "batch", 3]
    assert op_types(onnx.load(out)) == {"Softmax"}
    assert "no input 'z'" in legato_command("convert", source, "-o", out, "--vmap", "z").err


@pytest.mark.parametrize("indices", [[1, 7, 3], [9, 8], [0, 2]])
def test_a_branch_does_not_fail_on_samples_that_avoid_it(indices):
    text = """(int64 i, float[4] w) => (float y) {
        inside = Less(i, four)
        y = If(inside) <then_branch = a () => (float p) { p = Gather(w, i) },
                        else_branch = b () => (float q) { q = Identity(zero) }>
    }"""
    check(parsed(text, **CONSTANTS), ["i"], {"i": np.array(indices), "w": noise(4)})


def test_a_branch_gives_no_slope_to_samples_that_avoid_it():
    text = """(float x) => (float y) {
        positive = Greater(x, zero)
        y = If(positive) <then_branch = a () => (float p) { p = Sqrt(x) },
                          else_branch = b () => (float q) { q = Neg(x) }>
    }"""
    step = legato.load(parsed(text, **CONSTANTS)).convert(vmap="x").grad(wrt="x", loss="sum")
    *_, slopes = oracles.on_onnxruntime(step.to_onnx(), {"x": np.float32([-1, 4, 0])})
    assert slopes.tolist() == [-1, 0.25, -1]
