"""Lists whose length only the run tells, and an If whose branches differ in rank."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, op_types, parsed

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "last": -1, "front": [0], "yes": True}


def loop(step, start="empty", out="list", tag=""):
    """Each step has the list `l`, row `i` of x as `row`, and makes the list `m`."""
    return f"""{out} = Loop(k, yes, {start}) <body = b
        (int64 i{tag}, bool go{tag}, seq(float[]) l{tag}) => (bool on{tag}, seq(float[]) m{tag}) {{
        on{tag} = Identity(go{tag}) row{tag} = Gather(x, i{tag}) {step} }}>"""


def branch(then, otherwise, out="list", kind="seq(float[])"):
    return f"""{out} = If(c) <then_branch = t () => ({kind} p) {{ {then} }},
        else_branch = e () => ({kind} q) {{ {otherwise} }}>"""


APPEND = "t = Tanh(row) m = SequenceInsert(l, t)"
GROWING = "j = Add(i, one) e = Unsqueeze(j, front) t = Slice(x, front, e) m = SequenceInsert(l, t)"
STACK, JOIN = (f"y = ConcatFromSequence<axis = {a}>(list)" for a in ("1, new_axis = 1", "0"))
SMOOTH = {
    "stacked": loop(APPEND) + STACK,
    "joined": loop(APPEND) + JOIN,
    "read at the end": loop(APPEND) + "y = SequenceAt(list, last)",
    "begun before": "r = Gather(x, last) s = SequenceConstruct(r)" + loop(APPEND, "s") + STACK,
    "ended after": loop(APPEND, out="s") + "r = Gather(x, one) list = SequenceInsert(s, r)" + STACK,
    "read in an If": "r = Relu(x) s = SequenceConstruct(x, r)"
    + branch("p = SequenceAt(s, one)", "q = SequenceAt(s, zero)", "y", "float[]"),
    "given by an If": "r = Tanh(x)"
    + branch("p = SequenceConstruct(x, r)", "q = SequenceConstruct(r, r)")
    + JOIN,
    "split": "s = SplitToSequence(x, two) a = SequenceAt(s, zero) b = SequenceAt(s, last)"
    " y = Concat<axis = 0>(b, a)",
    "unbound": "list = SplitToSequence<keepdims = 0>(x)" + STACK,
    "split and joined across": "list = SplitToSequence(x) y = ConcatFromSequence<axis = 1>(list)",
}
OTHERS = {
    "of growing items": loop(GROWING) + JOIN,
    "of growing items, read": loop(GROWING) + "y = SequenceAt(list, last)",
    "read by its Loop": "r = Gather(x, last) s = SequenceConstruct(r)"
    + loop("b = SequenceAt(l, last) t = Mul(b, row) m = SequenceInsert(l, t)", "s")
    + STACK,
    "of two Loops": loop(APPEND, out="s") + loop(APPEND, "s") + STACK,
    "of nested Loops": loop(loop("t = Add(row, row2) m2 = SequenceInsert(l2, t)", "l", "m", "2"))
    + JOIN,
    "appended in an If": "s = SequenceConstruct(x)"
    + branch("p = SequenceInsert(s, x)", "q = Identity(s)")
    + JOIN,
    "read by a dead branch too": "s = SequenceConstruct(x, x)"
    + branch(
        "p = ConcatFromSequence<axis = 1>(s)", "q = ConcatFromSequence<axis = 2>(s)", "y", "float[]"
    ).replace("If(c)", "If(yes)"),
    "counted": loop(GROWING) + "n = SequenceLength(list) y = Cast<to = 1>(n)",
}


def model_of(body):
    text = f"(float[n,3] x, int64 k, bool c) => (float[] y) {{ empty = SequenceEmpty() {body} }}"
    return parsed(text, **CONSTANTS)


def settings():
    for n, k, c in [(5, 3, True), (2, 1, False)]:
        yield {"x": noise(n, 3), "k": np.array(k), "c": np.array(c)}


@pytest.mark.parametrize("name", SMOOTH | OTHERS)
def test_a_list_is_lowered_and_run(name):
    model = model_of((SMOOTH | OTHERS)[name])
    lowered, session = legato.load(model).legalize().to_onnx(), legato.Session(model)
    assert not any("Sequence" in op for op in op_types(lowered))
    for feeds in settings():
        expected = oracles.on_onnxruntime(model, feeds)
        oracles.assert_close(oracles.on_onnxruntime(lowered, feeds), expected)
        oracles.assert_close(session.run(None, feeds), expected)


MAPPED = """s = SequenceConstruct(x, x) t = SequenceMap(s)
    <body = b (float[] p) => (float[] q) { q = Tanh(p) }>
    y = SequenceAt(t, one)"""


@pytest.mark.parametrize("body", [*SMOOTH.values(), MAPPED], ids=[*SMOOTH, "mapped"])
def test_a_list_is_differentiated(body):
    model = model_of(body)
    model.graph.output[0].ClearField("type")
    step = legato.load(model).grad(wrt="x").to_onnx()
    for feeds in settings():
        (y,), way = oracles.on_onnxruntime(model, feeds), noise(*feeds["x"].shape, seed=1)
        seed = noise(*y.shape, seed=2)
        _, gradient = oracles.on_onnxruntime(step, feeds | {"y_grad": seed})
        moved = (feeds | {"x": feeds["x"] + h * way} for h in (1e-3, -1e-3))
        up, down = (oracles.on_onnxruntime(model, each)[0] for each in moved)
        assert (gradient * way).sum() == pytest.approx(((up - down) * seed).sum() / 2e-3, abs=5e-3)


def squeezing(output, after):
    text = f"""(float[n,3,t] x) => ({output} y) {{
        s = Shape(x)  l = Gather(s, last)  c = Equal(l, one)  end = Unsqueeze(last, front)
        {branch("p = Squeeze(x, end)", "q = Identity(x)", "a", "float[]")} {after} }}"""
    return parsed(text, w=noise(3, 4), **CONSTANTS)


@pytest.mark.parametrize(
    ("output", "after"),
    [("float[]", "z = Gemm(a, w) y = Softmax(z)"), ("float[n,3]", "y = Softmax(a)")],
    ids=["what follows", "the declared output"],
)
def test_the_rank_after_an_if_is_settled_by(output, after):
    model, feeds = squeezing(output, after), {"x": noise(2, 3, 1)}
    lowered = legato.load(model).legalize().to_onnx()
    expected = oracles.on_onnxruntime(model, feeds)
    oracles.assert_close(oracles.on_onnxruntime(lowered, feeds), expected)
    with pytest.raises(Exception, match="Non-zero status"):
        oracles.on_onnxruntime(lowered, {"x": noise(2, 3, 2)})


def test_a_rank_that_nothing_settles_is_refused():
    with pytest.raises(legato.LegatoError, match="rank of 'a' is not known"):
        legato.load(squeezing("float[]", "y = Softmax<axis = 1>(a)")).legalize()


@pytest.mark.parametrize("opset", [11, 13])
def test_an_old_opset_gets_what_it_can_say_of_a_list(opset):
    model = model_of(SMOOTH["stacked"].replace("y = Concat", "z = Concat") + " y = Mish(z)")
    written, feeds = legato.load(model).convert(opset=opset).to_onnx(), next(settings())
    expected = oracles.on_onnxruntime(model, feeds)
    oracles.assert_close(oracles.on_onnxruntime(written, feeds), expected)
