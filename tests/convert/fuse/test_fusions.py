"""`--fuse`: what is folded or raised, what is left alone, and that the results stay."""

import numpy as np
import pytest

import legato
from legato.convert.fuse import fuser
from legato.ir.match import op, var
from tests.textual import assert_alike, noise, op_types, parsed

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-3, "root": 2**0.5}
NUMBERS |= {"zero": 0, "rsqrt": -0.5, "inverse_root": 0.70711, "quarter": 0.25, "huge": 3e38}
NUMBERS |= {"more": 3.5, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "w": noise(4, 4, 3, 3), "halves": noise(4, 2, 3, 3), "b": noise(4, seed=1), "m": noise(6, 6),
    "v": 1 + abs(noise(4)), "channels": noise(4, 1, 1, seed=2), "g": noise(6), "flat": [-1, 6],
    "around": [0, 0, 1, 2, 0, 0, 0, 1], "last": [-1], "second": [1],
    "crop": [0, 0, -1, 0, 0, 0, 0, 0], "more_samples": [1, 0, 0, 0, 0, 0, 0, 0], "sides": [1, 2],
    "last_two": [-2, -1], "ones": np.ones(6, "f"), "plane": noise(5, 6), "deep_g": noise(1, 1, 6),
    "deeper_g": noise(1, 1, 1, 1, 6), "deeper_half": np.full((1,) * 5, 0.5, "f"),
    "deeper_root": np.full((1,) * 5, 2**0.5, "f"),
    "narrow": noise(1, 4, 3, 3), "columns": noise(4), "column": noise(6, 1), "cube": noise(1, 1, 6),
    "start": 0, "deep_one": np.ones((1,) * 4, "f"),
}  # fmt: skip
CENTERED = "u = ReduceMean(x, AXES)  d = Sub(x, u)  p = Pow(d, two)  s = ReduceMean(p, AXES)"
LAYER_NORM = (
    f"{CENTERED}  e = Add(s, tiny)  r = Sqrt(e)  n = Div(d, r)  a = Mul(n, g) y = Add(a, g)"
)
GELU = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  p = Mul(x, a)  y = Mul(p, half)"
TANH_GELU = (
    "c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  i = Mul(s, slope)  t = Tanh(i)"
    "  a = Add(t, one)  h = Mul(x, half)  y = Mul(h, a)"
)
GATE = "d = Mul(inverse_root, x)  e = Erf(d)  a = Add(one, e)"
NORM = LAYER_NORM.replace("AXES", "last")
RMS = "p = Pow(x, two)  s = ReduceMean(p, last)  e = Add(tiny, s)  r = Sqrt(e)  y = Div(x, r)"
NORMALIZED = "c = Conv(x, w)  y = BatchNormalization(c, b, b, b, v)"
FUSED = {
    NORMALIZED: "Conv",
    "c = ConvTranspose<group = 2>(x, halves, b)"
    "  y = BatchNormalization(c, b, v, b, v)": "ConvTranspose",
    "c = Conv(x, w, b)  d = Mul(channels, c)  e = Div(d, two)  y = Sub(e, channels)": "Conv",
    "s = Mul(x, channels)  y = Conv<pads = [1, 1, 1, 1]>(s, w)": "Conv",
    "p = Pad(x, around)  y = Conv<pads = [1, 0, 0, 1]>(p, w)": "Conv",
    "f = Reshape(x, flat)  p = MatMul(f, m)  y = Add(g, p)": "Reshape Gemm",
    "s = Div(x, two)  y = Conv<group = 2>(s, halves)": "Conv",
    "c = Conv(x, w)  y = Add(channels, c)": "Conv",
    'p = Pad(x, around, zero)  y = Conv<auto_pad = "VALID">(p, w)': "Conv",
    NORM: "LayerNormalization",
    NORM.replace("Mul(n, g)", "Mul(deep_g, n)"): "Reshape LayerNormalization",
    NORM.replace("Div(d, r)", "Div(again, r)").replace(
        "  p =", "  again = Sub(x, u)  p ="
    ): "LayerNormalization",
    NORM.replace("p = Pow(d", "c = Cast<to = 1>(d)  p = Pow(c"): "LayerNormalization",
    LAYER_NORM.replace("AXES", "last_two").replace(", g)", ", plane)"): "LayerNormalization",
    NORM.replace(
        "ReduceMean(x, last)", "ReduceMean(x, last_two)"
    ): "ReduceMean Sub RMSNormalization Add",
    RMS: "RMSNormalization",
    RMS.replace("y = Div(x, r)", "i = Reciprocal(r)  y = Mul(i, x)"): "RMSNormalization",
    RMS.replace("Sqrt(e)", "Pow(e, rsqrt)").replace("Div", "Mul"): "RMSNormalization",
    "p = Mul(x, x)  s = ReduceMean(p, last)  e = Add(s, tiny)  r = Sqrt(e)  i = Div(one, r)"
    "  n = Mul(x, i)  y = Mul(g, n)": "RMSNormalization",
    GELU: "Gelu",
    f"{GATE}  h = Mul(half, a)  y = Mul(x, h)": "Gelu",
    f"{GATE}  p = Mul(a, x)  y = Div(p, two)": "Gelu",
    f"{GATE}  h = Mul(x, quarter)  k = Mul(two, a)  y = Mul(k, h)": "Gelu",
    f"z = Mul(x, g)  {GELU.replace('(x', '(z')}": "Mul Gelu",
    TANH_GELU: "Gelu",
    TANH_GELU.replace("c = Pow(x, three)", "q = Mul(x, x)  c = Mul(q, x)"): "Gelu",
}
X_MAX = "x_max = ReduceMax<keepdims = 0>(x)"
LEFT = [
    "c = Conv(x, w)  n = BatchNormalization(c, b, b, b, v)  y = Add(c, n)",
    "c = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Mul(c, g)",
    "c = Conv(x, w)  y = Div(two, c)",
    "p = Pad(x, around, one)  y = Conv(p, w)",
    'p = Pad<mode = "reflect">(x, around)  y = Conv(p, w)',
    "p = MatMul(x, m)  y = Add(p, g)",
    LAYER_NORM.replace("AXES", "second"),
    GELU.replace("root", "two"),
    GELU.replace("half", "two"),
    GELU.replace("half", "deeper_half"),
    GELU.replace("root", "deeper_root"),
    GELU.replace("Mul(p, half)", "Div(p, zero)"),
    GELU.replace("Div(x", "Sub(x"),
    GELU.replace("d = Div(x, root)", "k = Add(x, root)  d = Div(x, k)"),
    GELU.replace("d = Div(x", "k = Neg(x)  d = Div(k"),
    GELU.replace("p = Mul(x", "k = Neg(x)  p = Mul(k"),
    GELU.replace("Add(e, one)", "Add(e, two)"),
    TANH_GELU.replace("three", "two"),
    TANH_GELU.replace("Tanh", "Erf"),
    RMS.replace("two", "one"),
    RMS.replace("last", "second"),
    RMS.replace("p = Pow(x", "k = Abs(x)  p = Pow(k"),
    RMS.replace("y = Div(x, r)", "i = Div(two, r)  y = Mul(x, i)"),
    "h = Cast<to = 10>(x)  c = Cast<to = 1>(h)  " + RMS.replace("Pow(x", "Pow(c"),
    "a = Sub(x, g)  c = Sub(x, one)  " + RMS.replace("Pow(x", "Pow(a").replace("Div(x", "Div(c"),
    "n = LayerNormalization(x, g)  y = Mul(n, g)",
    "n = LayerNormalization(x, ones, g)  y = Mul(n, g)",
    "n = LayerNormalization(x, g, g)  y = Add(n, g)",
    "n = LayerNormalization(x, ones)  y = Mul(n, plane)",
    "n = LayerNormalization(x, ones)  y = Add(n, deeper_g)",
    "n, u = LayerNormalization(x, ones)  a = Mul(n, g)  y = Add(a, u)",
    "c = Conv(x, w)  y = Sub(channels, c)",
    "c = Conv(x, w)  y = Mul(c, columns)",
    "c = Conv(x, w)  y = Add(c, deeper_half)",
    "c = Conv(x, narrow)  y = Mul(c, channels)",
    "c = Conv(x, w)  y = Div(c, zero)",
    f"{X_MAX}  k = Mul(b, x_max)  c = Conv(x, w, k)  y = Mul(c, two)",
    "s = Mul(x, g)  y = Conv(s, w)",
    "s = Mul(x, channels)  y = Conv<group = 2>(s, halves)",
    "u = ReduceMax(x, second)  s = Mul(u, channels)  y = Conv(s, w)",
    "z = Gather(x, start)  s = Mul(z, deep_one)  y = Conv(s, w)",
    "z = Mul(x, zero)  a = Abs(z)  s = Mul(a, huge)  y = Conv(s, w)",
    "p = Pad(x, crop)  y = Conv(p, w)",
    "p = Pad(x, more_samples)  y = Conv(p, w)",
    'p = Pad(x, sides, "", last)  y = Conv(p, w)',
    'p = Pad(x, around)  y = Conv<auto_pad = "SAME_UPPER">(p, w)',
    f"{X_MAX}  p = Pad(x, around, x_max)  y = Conv(p, w)",
    "f = Reshape(x, flat)  p = MatMul(f, m)  y = Add(p, cube)",
    "f = Reshape(x, flat)  p = MatMul(f, column)  y = Add(p, g)",
    "f = Reshape(x, flat)  p = MatMul(f, g)  y = Add(p, one)",
    "i = Cast<to = 7>(m)  p = MatMul(i, i)  y = Add(p, last)",
]


def fused_ops(body, opset=23):
    model = parsed(f"(float[n,4,5,6] x) => (y) {{ {body} }}", opset, **CONSTANTS)
    result = legato.load(model).convert(fuse=True).to_onnx()
    assert_alike(result, model, x=noise(2, 4, 5, 6, seed=3))
    ops = ([n.op_type for n in m.graph.node if n.op_type != "Constant"] for m in (model, result))
    return tuple(ops)


@pytest.mark.parametrize("body", FUSED)
def test_a_pattern_becomes_one_node(body):
    assert fused_ops(body)[1] == FUSED[body].split()


@pytest.mark.parametrize(("body", "opset"), [*((body, 23) for body in LEFT), (GELU, 19)])
def test_what_only_resembles_one_is_left_alone(body, opset):
    before, after = fused_ops(body, opset)
    assert before == after


@pytest.mark.parametrize(
    ("x", "body"),
    [
        ("double[2,6]", "c = Cast<to = 11>(tiny)  " + RMS.replace("tiny", "c")),
        ("float[2,n]", RMS),
        ("float[6,6]", RMS.replace("ReduceMean", "ReduceMean<keepdims = 0>")),
        ("float[]", RMS),
        ("float[2]", TANH_GELU.replace("three", "more")),
        ("float[2,4,5,6]", NORMALIZED.replace("ion(", "ion<training_mode = 1>(")),
    ],
    ids=["float64", "open size", "axes dropped", "unknown rank", "no cube", "batch statistics"],
)  # fmt: skip
def test_what_the_larger_op_would_compute_otherwise_is_left_alone(x, body):
    model = parsed(f"({x} x) => (y) {{ {body} }}", 23, **CONSTANTS)
    assert op_types(model) == op_types(legato.load(model).convert(fuse=True).to_onnx())


def test_a_long_chain_before_erf_is_not_followed_to_its_end():
    squarings = "  ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(40))
    text = f"(float[2] x) => (y) {{ s0 = Neg(x)  {squarings}  {GELU.replace('Div(x', 'Div(s40')} }}"
    result = legato.load(parsed(text, 23, **CONSTANTS)).convert(fuse=True)
    assert "Gelu" not in op_types(result.to_onnx())


def test_a_result_that_is_an_output_is_not_computed_twice():
    model = parsed("(float[2,6] x) => (p, y) { p = MatMul(x, m)  y = Add(p, g) }", **CONSTANTS)
    assert op_types(legato.load(model).convert(fuse=True).to_onnx()) == {"MatMul", "Add"}


def test_the_fused_node_and_its_weights_keep_their_names():
    text = """(float[2,4,5,6] x) => (y) { c = Conv(x, w, b)  s = Mul(c, two)  a = Add(s, one)
        f = Flatten<axis = 3>(a)  p = MatMul(f, matrix)  y = Add(p, b) }"""
    model = parsed(text, matrix=noise(4, 4), **CONSTANTS)
    graph = legato.load(model).convert(fuse=True).to_onnx().graph
    assert [node.name for node in graph.node] == ["n0", "n3", "n4"]
    assert graph.node[0].input[1] == "w"


@pytest.mark.parametrize(("outputs", "ops"), [("y", {"Identity"}), ("y, mask", {"Dropout"})])
def test_a_new_fusion_is_one_function(monkeypatch, outputs, ops):
    monkeypatch.setattr(fuser, "_FUSIONS", [])
    monkeypatch.setattr(fuser, "import_all", lambda package: None)

    @fuser.fusion(op("Dropout", var("x")))
    def no_dropout(g, found):
        return found["x"]

    model = parsed(f"(float[2] x) => ({outputs}) {{ {outputs} = Dropout(x) }}")
    assert op_types(legato.load(model).convert(fuse=True).to_onnx()) == ops
