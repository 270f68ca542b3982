"""`--fuse`: what is folded or raised, what is left alone, and that the results stay."""

import numpy as np
import pytest

import legato
from tests.textual import assert_alike, noise, parsed

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-3, "root": 2**0.5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "w": noise(4, 4, 3, 3), "halves": noise(4, 2, 3, 3), "b": noise(4, seed=1), "m": noise(6, 6),
    "v": 1 + abs(noise(4)), "channels": noise(4, 1, 1, seed=2), "g": noise(6), "flat": [-1, 6],
    "around": [0, 0, 1, 2, 0, 0, 0, 1], "last": [-1], "second": [1],
}  # fmt: skip
CENTERED = "u = ReduceMean(x, AXES)  d = Sub(x, u)  p = Pow(d, two)  s = ReduceMean(p, AXES)"
LAYER_NORM = (
    f"{CENTERED}  e = Add(s, tiny)  r = Sqrt(e)  n = Div(d, r)  a = Mul(n, g) y = Add(a, g)"
)
GELU = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  p = Mul(x, a)  y = Mul(p, half)"
FUSED = {
    "c = Conv(x, w)  y = BatchNormalization(c, b, b, b, v)": "Conv",
    "c = ConvTranspose<group = 2>(x, halves, b)"
    "  y = BatchNormalization(c, b, v, b, v)": "ConvTranspose",
    "c = Conv(x, w, b)  d = Mul(channels, c)  e = Div(d, two)  y = Sub(e, channels)": "Conv",
    "s = Mul(x, channels)  y = Conv<pads = [1, 1, 1, 1]>(s, w)": "Conv",
    "p = Pad(x, around)  y = Conv<pads = [1, 0, 0, 1]>(p, w)": "Conv",
    "f = Reshape(x, flat)  p = MatMul(f, m)  y = Add(g, p)": "Reshape Gemm",
    LAYER_NORM.replace("AXES", "last"): "LayerNormalization",
    "p = Mul(x, x)  s = ReduceMean(p, last)  e = Add(s, tiny)  r = Sqrt(e)  i = Div(one, r)"
    "  n = Mul(x, i)  y = Mul(g, n)": "RMSNormalization",
    GELU: "Gelu",
    "c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  i = Mul(s, slope)  t = Tanh(i)"
    "  a = Add(t, one)  h = Mul(x, half)  y = Mul(h, a)": "Gelu",
}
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
