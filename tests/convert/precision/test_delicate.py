"""Exactly which nodes a graph's structure keeps in float32. A node is named for its result."""

import re

import numpy as np
import pytest

import legato
from tests.textual import noise, parsed

NUMBERS = {"two": 2, "three": 3, "tiny": 1e-12, "huge": -3e38, "vast": 1e6, "infinite": -np.inf}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "w": noise(8, 8), "g": noise(8), "thin": noise(2, 8), "pair": noise(8, 2), "last": [-1],
    "outer": noise(1, 8), "kernel": noise(8, 8, 1), "nothing": noise(0, 8),
    "yes": True, "none": 0, "million": 10**6, "bytes": np.int8([1, 2]),
    "double": np.float32([1, 2]),
}  # fmt: skip
BRANCH = """If(yes) <then_branch = t () => (p) { p = Add(x, huge) },
    else_branch = e () => (q) { q = Neg(x) }>"""

NORMS_AND_SUMS = {
    "n = LayerNormalization(x, g)  y = Relu(n)": "n",
    "n = LpNormalization(x)  y = Relu(n)": "n",
    "d = DequantizeLinear(bytes, two)  y = Mul(d, d)": "d",
    "r = Relu(x)  e = Exp(r)  s = ReduceSum(e)  q = Div(e, s)  y = Neg(q)": "e s q",
    "s = ReduceSum(x)  a = Abs(s)  h = Div(a, two)  q = Div(x, h)  y = Neg(q)": "s a h q",
    "s = CumSum(x, none)  y = Softmax(s)": "s",
    "s = CumSum(x, none)  y = MatMul(s, w)": "s",
    "s = ReduceSum(x, last)  y = MatMul(s, outer)": "s y",
    "s = Shape(x)  c = Cast<to = 1>(s)  y = Div(c, two)": "c y",
    "b = Less(x, two)  c = Cast<to = 1>(b)  y = Mul(c, x)": "",
    "r = Range(two, three, two)  y = Neg(r)": "r y",
    "s = CumSum(x, none)  u = Unsqueeze(s, last)  y = Conv(u, kernel)": "s u",
}
EXTREME_CONSTANTS = {
    "a = Add(x, tiny)  q = Div(x, a)  y = Neg(q)": "a q",
    "m = MatMul(x, w)  p = PRelu(m, tiny)  y = Neg(p)": "p",
    "a = Add(x, huge)  b = Mul(a, x)  c = Add(b, x)  s = Softmax(c)  y = Neg(s)": "a b c s",
    "a = Add(x, huge)  b = Max(a, x)  y = Add(b, x)": "a b",
    "y = Add(x, vast)": "y",
    "i = ArgMax(x)  a = Add(i, million)  y = Gather(x, a)": "",
    "y = Add(x, infinite)": "",
    "y = Concat<axis = 0>(x, nothing)": "",
    "s = Shape(x)  c = ConstantOfShape<value = float[1] {-3e38}>(s)  y = Add(x, c)": "c y",
    "s = Shape(x)  c = ConstantOfShape<value = float[1] {3}>(s)  y = Add(x, c)": "",
    f"b = {BRANCH}  y = Add(b, x)": "p y",
}
ANGLES_AND_INDICES = {
    "m = MatMul(x, w)  a = Mul(m, two)  y = Sin(a)": "m a y",
    "h = MatMul(x, w)  r = Relu(h)  m = MatMul(r, w)  a = Mul(m, two)  y = Sin(a)": "a y",
    "m = MatMul(x, w)  a = Mul(m, two)  y = Floor(a)": "a y",
    "p = MatMul(x, pair)  m = MatMul(p, thin)  y = Floor(m)": "m y",
    "t = Transpose(x)  m = Gemm<transA = 1>(t, w)  y = Floor(m)": "y",
    "u = Unsqueeze(x, last)  c = Conv(u, kernel)  y = Floor(c)": "y",
    'm = Einsum<equation = "ij,jk->ik">(x, w)  y = Floor(m)': "y",
    'm = Einsum<equation = "...i,j->...ij">(x, g)  y = Floor(m)': "m y",
    "a = Mul(x, two)  y = Cast<to = 7>(a)": "a y",
    f"b = {BRANCH.replace('Add(x, huge)', 'Abs(x)')}  y = Floor(b)": "p q y",
    "a = Mul(x, two)  y = Cast<to = 9>(a)": "",
    "a = Mul(x, two)  y = ArgMax(a)": "",
    'a = Mul(x, two)  s = Abs(double)  y = Resize(a, "", s)': "s",
}
SPECTRA = {
    "p = Pow(x, two)  m = MatMul(p, w)  l = Log(m)  k = Abs(l)  y = Sqrt(k)": "p m l",
    "p = Pow(x, three)  y = Log(p)": "",
    "p = Mul(x, x)  a = Add(p, x)  y = Log(a)": "",
    "p = Mul(x, x)  s = Softmax(p)  y = Log(s)": "",
    "p = ReduceSumSquare<axes = [0]>(x)  m = MatMul(p, w)  y = Log(m)": "p m y",
    "p = Mul(x, x)  s = CumSum(p, none)  m = MatMul(s, w)  y = Log(m)": "p s m y",
}
OTHERS = {
    "a = Neg(x)  s = SplitToSequence(a)  c = ConcatFromSequence<axis = 0>(s)  y = Neg(c)": "s c",
    "r = RandomNormal<shape = [8]>()  y = Add(x, r)": "r",
    "m = com.microsoft.FusedMatMul(x, w)  y = Neg(m)": "m",
    "a = Neg(x)  m = com.microsoft.FusedMatMul(a, w)  y = Floor(m)": "m y",
}
KEPT = NORMS_AND_SUMS | EXTREME_CONSTANTS | ANGLES_AND_INDICES | SPECTRA | OTHERS


@pytest.mark.parametrize("body", KEPT)
def test_these_nodes_stay_in_float32_and_no_others(body):
    used = {name: x for name, x in CONSTANTS.items() if re.search(rf"\b{name}[,)]", body)}
    model = parsed(f"(float[n,8] x) => (y) {{ {body} }}", 17 if "Square" in body else 18, **used)
    model.opset_import.add(domain="com.microsoft", version=1)
    branches = [a.g for node in model.graph.node for a in node.attribute]
    for node in (node for graph in (model.graph, *branches) for node in graph.node):
        node.name = node.output[0]
    kept = legato.load(model).convert(dtype="float16").kept
    assert {name for names in kept.values() for name in names} == set(KEPT[body].split())
