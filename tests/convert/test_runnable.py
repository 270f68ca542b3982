"""`--dim` refuses the sizes at which onnxruntime fails on any input, and no others."""

import re

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed

CONSTANTS = {
    "zero": 0, "one": 1, "five": 5, "last": [-1], "table": noise(2000, 2), "pairs": [[0, 0, 5]],
    "early": -6, "w": noise(1, 1, 6), "wide": [[[5]]], "new": noise(1, 1, 1), "six": noise(6),
    "yes": True, "fifth": [5], "far": [9],
}  # fmt: skip
POSITIONS = "n = Size(x)  r = Range(zero, n, one)"
BODY = "body = b (int64 i, bool c) => (bool d, float[] e) { d = Identity(c)  e = %s }"
BRANCHES = """m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
    then_branch = t () => (float[] p) { p = Gather<axis = 2>(x, five) },
    else_branch = e () => (float[] q) { q = %s }>"""
CASES = {  # a length at which it fails, and one at which it runs
    "y = Gather<axis = 2>(x, five)": (5, 6),
    "y = Gather<axis = -1>(x, early)": (5, 6),
    "y = GatherND(x, pairs)": (5, 6),
    "y = GatherElements<axis = 2>(x, wide)": (5, 6),
    "y = ScatterElements<axis = 2>(x, wide, new)": (5, 6),
    f"{POSITIONS}  y = Gather(table, r)": (2001, 2000),
    f"{POSITIONS}  a = Add(r, five)  u = Unsqueeze(a, last)  y = GatherND(table, u)": (1996, 1995),
    "n = Size(x)  d = Sub(n, five)  y = Div(n, d)": (5, 6),
    "y = Conv(x, w)": (5, 6),
    "s = Slice(x, fifth, far, last)  y = ArgMax<axis = 2>(s)": (5, 6),
    "y = local.Pick(x, five)": (5, 6),
    f"y = Loop(five, yes) <{BODY % 'Add(x, six)'}>": (5, 6),
    f"y = Loop(five, yes) <{BODY % 'Gather<axis = 2>(x, five)'}>": (5, 6),
    BRANCHES % "Gather<axis = 2>(x, early)": (5, 6),
}
PICK = '<domain: "local", opset_import: ["": 18]> Pick (a, i) => (b) { b = Gather<axis = 2>(a, i) }'


def built(body):
    used = {name: x for name, x in CONSTANTS.items() if re.search(rf"\b{name}[,)]", body)}
    text = f"(float[1,1,n] x) => (y) {{ {body} }} {PICK * ('local' in body)}"
    return parsed(text, domains=["local"], **used)


@pytest.mark.parametrize("body", CASES)
def test_a_size_at_which_it_cannot_run_is_refused(body):
    model, (bad, good) = built(body), CASES[body]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracles.on_onnxruntime(model, {"x": noise(1, 1, bad)})
    with pytest.raises(legato.LegatoError, match="node '"):
        legato.load(model).convert(dims={"n": bad})
    fixed, feeds = legato.load(model).convert(dims={"n": good}).to_onnx(), {"x": noise(1, 1, good)}
    oracles.assert_close(oracles.on_onnxruntime(fixed, feeds), oracles.on_onnxruntime(model, feeds))


def test_a_fault_in_a_branch_that_need_not_run_is_no_reason():
    fixed = (
        legato.load(built(BRANCHES % "Gather<axis = 2>(x, one)")).convert(dims={"n": 5}).to_onnx()
    )
    assert not oracles.on_onnxruntime(fixed, {"x": np.zeros((1, 1, 5), "f")})[0].any()
