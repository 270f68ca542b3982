"""`--free` of a sequence's length, against the same model built at another length."""

import re
import warnings

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed


def built(body, n):
    constants = {
        "zero": [0], "one": [1], "two": [2], "six": [6], "end": [n], "last": n - 1,
        "early": [0, 2], "late": [0, 6], "all": [8 * n], "whole": [1, n, 8],
        "counted": np.arange(n, dtype="f")[:, None], "stored": noise(8, 8)[:n], "fifth": 5,
        "positions": np.arange(n), "odd": np.arange(1, 2 * n, 2), "table": noise(32, 8),
        "across": noise(8, 32), "causal": np.tri(n, dtype="f"),
        "bias": noise(8, 8)[:n, :n], "lower": np.tri(8, dtype="f")[:n],
        "merged": [2 * n, 4], "by_head": np.tile(noise(2, 4), (n, 1)),
        "quarters": [1, 2, n // 2, n],
    }  # fmt: skip
    used = {name: x for name, x in constants.items() if re.search(rf"\b{name}[,)]", body)}
    text = f"(float[1,{n},8] z) => (y) {{ x = Softmax<axis = 1>(z)  {body} }}"  # so it is no batch
    return parsed(text, **used)


SCORES = "t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)"
ANY_LENGTH = [
    "y = Gather<axis = 1>(x, last)",
    "y = Gather<axis = 1>(x, early)",
    "y = Gather<axis = 2>(x, late)",
    "y = Slice(x, one, six, two)",
    "y = Slice(x, one, end, one)",
    "n = Shape<start = 1, end = 2>(x)  y = Slice(x, one, n, one)",
    "i = ArgMax<axis = 1, keepdims = 0>(x)  y = Gather<axis = 1>(x, i)",
    "y = Add(x, counted)",
    f"{SCORES}  y = Mul(s, causal)",
    f"{SCORES}  y = Gather<axis = 1>(s, last)",
    "f = Reshape(x, all)  c = CumSum(f, zero)  y = Reshape(c, whole)",
    "f = Reshape(x, merged)  a = Add(f, by_head)  r = Reshape(a, whole)  y = Add(r, counted)",
]
UP_TO_THE_STORED_LENGTH = [
    "y = Add(x, stored)",
    "y = Mul(x, lower)",
    f"{SCORES}  y = Add(s, bias)",
    "p = Gather(table, odd)  y = Add(x, p)",
    "p = Gather<axis = 1>(across, positions)  t = Transpose<perm = [0, 2, 1]>(x)  y = Add(t, p)",
]


@pytest.mark.parametrize(
    ("body", "n"),
    [*((body, 11) for body in ANY_LENGTH), *((body, 5) for body in UP_TO_THE_STORED_LENGTH)],
)
def test_a_freed_length_equals_the_model_built_at_that_length(body, n):
    with warnings.catch_warnings(record=True, action="always") as said:
        result = legato.load(built(body, 8)).convert(free="z:1=n").to_onnx()
    assert any("is bounded" in str(each.message) for each in said) == (n < 8)
    feeds = {"z": noise(1, n, 8)}
    expected = oracles.on_onnxruntime(built(body, n), feeds)
    oracles.assert_close(oracles.on_onnxruntime(result, feeds), expected)


REFUSED = {
    "y = Gather<axis = 1>(x, late)": "its indices are for the old length",
    "y = Gather<axis = 1>(x, fifth)": "position 5 may count from the start or from the end",
    f"{SCORES}  y = Reshape(s, quarters)": "splits the axis",
    "r = RandomNormal<shape = [8, 8]>()  y = Add(x, r)": "",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_is_particular_to_the_old_length_is_refused(body):
    with pytest.raises(legato.LegatoError, match=f"cannot be sure how to free.*{REFUSED[body]}"):
        legato.load(built(body, 8)).convert(free="z:1=n")


def test_another_input_is_not_cut_to_the_length():
    model = parsed("(float[1,8] x, float[1,8] z) => (y) { y = Add(x, z) }")
    with pytest.raises(legato.LegatoError, match="if z has the axis too"):
        legato.load(model).convert(free="x:1=n")


def test_a_first_axis_is_a_length_if_its_name_says_so():
    model = legato.load(parsed("(float[8,2] x) => (y) { y = Gather(x, last) }", last=7))
    with pytest.raises(legato.LegatoError, match="the batch cannot be followed"):
        model.convert(free="x:0")
    result, x = model.convert(free="x:0=time").to_onnx(), noise(11, 2)
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x}), [x[-1]])
