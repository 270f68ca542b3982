"""If, Loop, Scan and sequences: lowered, run and differentiated twice."""

import numpy as np
import onnx
import onnx.parser
import pytest

import legato
from legato.errors import UnsupportedError
from legato.ir import primitives
from tests import oracles
from tests.interpreter import Interpreter
from tests.test_table import assert_matches_differences, seeded_gradient


def parse(body, opset=18, kind="float"):
    """A model of `x`, `w`, a count `k` and a flag `c`. T stands for the floating-point type."""
    signature = "(T[n,3] x, T[3] w, int64 k, bool c) => (T[?,?] y)"
    text = f'<ir_version: 8, opset_import: ["": {opset}]> main {signature} {{ {body} }}'
    return onnx.parser.parse_model(text.replace("T[", f"{kind}["))


def feeds(n, k, c, dtype=np.float32):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-1, 1, (n, 3)).astype(dtype), rng.uniform(0.5, 1, 3).astype(dtype)
    return {"x": x, "w": w, "k": np.array(k), "c": np.array(c)}


SETTINGS = [(4, 3, True), (2, 1, False), (1, 0, True)]
BODIES = {
    "if": """
        y = If(c) <then_branch = a () => (T[n,3] p) { t = Mul(x, w) p = Sin(t) },
                   else_branch = b () => (T[n,3] q) { q = Mul(x, x) }>""",
    "counted loop": """
        y = Loop(k, , x) <body = b (int64 i, bool go, T[n,3] s) => (bool go2, T[n,3] s2) {
            go2 = Identity(go) t = Mul(s, w) u = Add(t, x) s2 = Tanh(u) }>""",
    "if with constants and an idle dropout": """
        y = If(c) <then_branch = a () => (T[n,3] p) { t = Mul(x, w) p = Dropout(t) },
                   else_branch = b () => (T[n,2] q) {
            low = Constant<value_ints = [0, 1]>() high = Constant<value_ints = [9, 3]>()
            q = Slice(x, low, high) }>""",
    "while loop": """
        two = Constant<value_int = 2>()
        y, z = Loop("", c, x, x) <body = b (int64 i, bool go, T[n,3] s, T[n,3] r)
                                       => (bool go2, T[n,3] s2, T[n,3] r2) {
            go2 = Less(i, two) s2 = Mul(s, r) t = Mul(r, w) r2 = Cos(t) }>""",
    "loop over the first rows": """
        last, rows = Loop(k, c, w) <body = b (int64 i, bool go, T[3] s)
                                           => (bool go2, T[3] s2, T[3] out) {
            go2 = Identity(go) row = Gather(x, i) s2 = Mul(s, row) out = Sin(s2) }>
        more = Add(x, last)
        y = Concat<axis = 0>(rows, more)""",
    "nested": """
        y = Loop(k, , x) <body = b (int64 i, bool go, T[n,3] s) => (bool go2, T[n,3] s2) {
            go2 = Identity(go)
            t = Loop(i, , s) <body = d (int64 j, bool on, T[n,3] r) => (bool on2, T[n,3] r2) {
                on2 = Identity(on) u = Mul(r, s) r2 = Sin(u) }>
            s2 = If(c) <then_branch = e () => (T[n,3] p) { p = Mul(t, w) },
                        else_branch = f () => (T[n,3] q) { q = Add(t, x) }> }>""",
    "scan": """
        last, rows = Scan(w, x) <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (T[3] s, T[3] row) => (T[3] s2, T[3] out) {
            t = Mul(s, row) s2 = Cos(t) out = Mul(s2, w) }>
        u = Transpose(rows)
        y = Mul(u, last)""",
    "scan that varies only by a capture": """
        d = Cast<to = 7>(x)
        y = Scan(d) <num_scan_inputs = 1, body = b (int64[3] row) => (T[3] out) {
            r = CastLike(row, w) t = Add(r, w) out = Sin(t) }>""",
    "sequence": """
        zero = Constant<value_int = 0>()
        s = SplitToSequence<axis = 1>(x)
        t = Mul(x, w)
        u = SequenceInsert(s, t, zero)
        v = SequenceErase(u)
        p = SequenceAt(s, zero)
        q = SequenceInsert(v, p)
        y = ConcatFromSequence<axis = 1>(q)""",
    "sequence read by a loop": """
        t = Mul(x, w)
        u = Sin(t)
        s = SequenceConstruct(x, t, u)
        m = SequenceLength(s)
        y = Loop(m, , x) <body = b (int64 i, bool go, T[n,3] r) => (bool go2, T[n,3] r2) {
            go2 = Identity(go) item = SequenceAt(s, i) r2 = Mul(r, item) }>""",
    "mapped sequence": """
        s = SequenceConstruct(x, x)
        t = SequenceMap(s, w) <body = b (T[n,3] p, T[3] q) => (T[n,3] r) { r = Mul(p, q) }>
        y = ConcatFromSequence<axis = 0>(t)""",
    "optional": """
        o = Optional(x)
        full = OptionalHasElement(o)
        p = OptionalGetElement(o)
        y = Where(full, p, w)""",
}
every_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)


@every_body
def test_lowering_keeps_the_result(body):
    lowered = legato.load(parse(body)).legalize()
    assert all(map(primitives.is_primitive, lowered.module.graph.walk()))
    onnx.checker.check_model(lowered.to_onnx())
    for given in (feeds(*setting) for setting in SETTINGS):
        expected = oracles.on_onnxruntime(parse(body), given)
        oracles.assert_close(oracles.on_onnxruntime(lowered.to_onnx(), given), expected)


@every_body
def test_gradient_equals_finite_differences_at_first_and_second_order(body):
    model = parse(body, kind="double")
    for setting in SETTINGS:
        given = feeds(*setting, np.float64)
        step, given = assert_matches_differences(model, given, ["x", "w"], None, "_grad", True)
        wrt, of = ["x", "w", "y_grad"], ["x_grad", "w_grad"]
        assert_matches_differences(step, given, wrt, of, "_second", True)


@every_body
def test_gradient_graph_runs_on_onnxruntime(body):
    for setting in SETTINGS:
        step, given, _ = seeded_gradient(parse(body), feeds(*setting), ["x", "w"])
        onnx.checker.check_model(step)
        oracles.assert_close(oracles.on_onnxruntime(step, given), Interpreter(step)(given))


@every_body
def test_runtime_runs_the_gradient_graph(body):
    for setting in SETTINGS:
        step, given, _ = seeded_gradient(parse(body), feeds(*setting), ["x", "w"])
        oracles.assert_close(legato.Session(step).run(None, given), Interpreter(step)(given))


def test_the_forward_loop_is_run_once():
    step = legato.load(parse(BODIES["counted loop"])).grad(wrt=["w"]).to_onnx()
    assert [node.op_type for node in step.graph.node].count("Loop") == 2


def test_scan_of_opset_8_has_a_batch_axis_and_lengths():
    model = onnx.parser.parse_model("""<ir_version: 4, opset_import: ["": 8]>
        main (int64[2] lengths, float[2,1] s, float[2,3,1] x) => (float[2,1] t, float[2,3,1] y) {
            t, y = Scan(lengths, s, x) <num_scan_inputs = 1, directions = [1],
                body = b (float[1] a, float[1] row) => (float[1] sum, float[1] out) {
                    sum = Add(a, row) out = Identity(sum) }> }""")
    given = {"lengths": np.array([3, 2]), "s": np.ones((2, 1), np.float32)}
    given["x"] = np.arange(6, dtype=np.float32).reshape(2, 3, 1)
    t, y = oracles.on_onnxruntime(legato.load(model).legalize().to_onnx(), given)
    assert t.ravel().tolist() == [4, 8]
    assert y[..., 0].tolist() == [[3, 4, 4], [5, 8, 0]]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("s2 = Concat<axis = 0>(s, x)", "state 's' is not a tensor of one shape"),
        ("r = RandomUniformLike(s) s2 = Mul(s, r)", "random RandomUniformLike"),
    ],
)
def test_a_loop_that_cannot_be_walked_back_is_refused(step, cause):
    body = f"""y = Loop(k, , x) <body = b (int64 i, bool go, T[?,3] s) => (bool go2, T[?,3] s2) {{
        go2 = Identity(go) {step} }}>"""
    with pytest.raises(UnsupportedError, match=cause):
        legato.load(parse(body)).grad(wrt=["x"])


def test_an_edit_within_a_sequence_of_unknown_length_is_refused_by_name():
    model = parse("s = SplitToSequence(x) t = SequenceErase(s) y = ConcatFromSequence<axis = 0>(t)")
    with pytest.raises(UnsupportedError, match=r"SequenceErase.*needs a fixed size"):
        legato.load(model).legalize()
