"""A dtype is narrowed unless the model's own constants show that this changes its results."""

import re

import numpy as np
import pytest

from legato.errors import UnsupportedError
from tests.textual import assert_alike, noise, parsed

END = np.iinfo(np.int64).max
NO_INT64, NO_FLOAT64 = 'deny_dtypes = ["int64"]', 'deny_dtypes = ["float64"]'
LOOP = """y = Loop(steps, , x) <body = b (int64 i, bool go, int64[3] h) => (bool on, int64[3] k) {
    on = Identity(go) k = Mul(h, c) }>"""
BRANCH = """yes = Greater(steps, one) y = If(yes) <
    then_branch = t () => (int64[3] a) { a = Add(x, c) },
    else_branch = e () => (int64[3] b) { b = Neg(x) }>"""
HASH = '<domain: "my", opset_import: ["": 18]> Hash (a, b) => (d) { d = Mul(a, b) }'
SMALL = {"one": 1, "m": 1000, "first": [0], "ones": [1], "table": noise(8, 2)}


def model_of(dtype, result, body, c):
    text = f"({dtype}[3] x, int64 steps) => ({result} y) {{ {body} }} {HASH * ('my.' in body)}"
    used = {
        name: value for name, value in (SMALL | {"c": c}).items() if re.search(rf"\b{name}\b", body)
    }
    return parsed(text, domains=["my"] * ("my." in body), **used)


@pytest.mark.parametrize("target", [NO_INT64, 'io_dtypes = ["int32", "float32", "bool"]'])
@pytest.mark.parametrize(
    "result, body, c",
    [
        ("int64[3]", "a = Mul(x, c) y = Mod(a, m)", 2654435761),
        ("int64[3]", "a = Mul(x, c) y = Mod(a, m)", 1000003),
        ("int64[3]", "a = Mul(x, c) b = Mul(a, c) y = Div(b, m)", 300),
        ("int64[3]", "y = Mod(x, c)", 2**31),
        ("int64[3]", "y = Pow(x, c)", 40),
        ("int64[3]", "a = Add(x, c) y = Mul(a, a)", 10**5),
        ("int64[1]", "a = Add(x, c) y = ReduceSumSquare(a)", 10**5),
        ("int64[1]", "a = Add(x, c) y = ReduceSum(a)", 10**9),
        ("int64[3]", "a = Add(x, c) z = Sub(one, one) y = CumSum(a, z)", 10**9),
        ("int64[3]", "y = BitwiseAnd(x, c)", END),
        ("int64[3]", "y = Gather(c, x)", [1, 2**40, 3]),
        ("int64[3]", "a = Less(x, one) y = Where(a, c, x)", -END),
        ("int64[3]", "y = my.Hash(x, c)", 2654435761),
        ("int64[3]", LOOP, 31),
        ("int64[3]", BRANCH, 2**32),
        ("bool[3]", "y = Equal(x, c)", 5_000_000_001),
        ("bool[3]", "k = Constant<value_int=1700000000000>() y = Less(x, k)", 0),
        ("float[3,2]", "a = Sub(x, c) y = Gather(table, a)", 5_000_000_000),
        ("double[3]", "a = Cast<to=11>(x) y = Sub(a, c)", 1.7e12),
    ],
)
def test_integers_that_need_their_width_are_refused(legalize_for, target, result, body, c):
    with pytest.raises(UnsupportedError, match=r"the constant .*\d.* int32"):
        legalize_for(target, model_of("int64", result, body, c))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "result, body, c",
    [
        ("int64[3]", "a = Mul(x, c) b = Mul(a, x) y = Add(b, m)", 4096),
        ("int64[2]", "y = Slice(x, ones, c)", [END]),
        ("int64[2]", "e = Unsqueeze(c, first) y = Slice(x, ones, e)", 10**10),
        ("int64[2]", "n = Shape(x) e = Min(n, c) y = Slice(x, ones, e)", [10**10]),
        ("int64[3]", "y = Clip(x, one, c)", END),
        ("int64[3]", "y = Max(x, c)", -(2**31)),
        ("int64[1]", "a = Less(x, one) b = Where(a, c, x) y = ReduceMax(b)", -END - 1),
        ("float[3,2]", "a = Mul(x, c) b = Sub(a, a) y = Gather(table, b)", 640 * 640),
        ("int64[3]", LOOP, 2),
        ("int64[3]", "y = Pow(x, c)", 2),
        ("int64[1]", "a = Add(x, c) y = ReduceSum(a)", 50256),
        ("float[1]", "a = Cast<to=1>(x) b = Mul(a, c) y = ReduceSum(b, first)", np.float32(-1e9)),
    ],
)
def test_ids_and_open_ends_are_narrowed(legalize_for, result, body, c):
    model = model_of("int64", result, body, c)
    assert_alike(legalize_for(NO_INT64, model), model, x=np.array([0, 2, 7]), steps=np.array(2))


@pytest.mark.parametrize(
    "result, body, c",
    [
        ("double[3]", "y = Sub(x, c)", 1_700_000_000.0),
        ("double[3]", "y = Add(x, c)", [0, 0, -2_460_000.5]),
        ("double[3]", "y = Add(x, c)", 1_700_000_003.0),
        ("bool[3]", "y = Greater(x, c)", 1_700_000_003.0),
        ("double[3]", "k = Constant<value=double {1e-6}>() a = Sub(x, c) y = Div(a, k)", 122.42),
        ("double[3]", "y = Add(x, c)", -1e9),
        ("double[3]", "k = Constant<value=double {3600}>() a = Div(x, k) y = Sub(a, c)", 472222.5),
        ("double[3]", "y = Max(x, c)", 1_700_000_003.0),
        ("double[3]", "k = Gather(c, steps) y = Sub(x, k)", [1.7e9, 1.6e9]),
        ("double[3]", "y = Mod<fmod=1>(x, c)", 86_400.0),
        ("double[3]", "y = Mul(x, c)", 3e60),
        ("double[3]", "y = Div(x, c)", 1e-60),
        ("double[3]", "a = Max(x, c) y = Log(a)", 1e-300),
    ],
)
def test_floats_that_need_their_width_are_refused(legalize_for, result, body, c):
    with pytest.raises(UnsupportedError, match=r"the constant 'c' .*float32"):
        legalize_for(NO_FLOAT64, model_of("double", result, body, c))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "body, c",
    [
        ("a = Add(x, c) y = Softmax(a)", [0, 0, 1.0 - 2**32]),
        ("y = Add(x, c)", [0, 0, -1e9]),
        ("a = Relu(x) b = Mul(a, c) y = Softmax(b)", np.finfo(float).min),
        ("k = Constant<value=double {3.1e7}>() a = Sub(x, c) y = Div(a, k)", 5.3e7),
        ("a = Mul(x, c) y = Add(a, c)", 5.3e7),
        ("y = Sub(x, c)", 20_000.5),
        ("k = Constant<value=double {3.1e7}>() a = Div(x, k) y = Sub(a, c)", 1.7),
        ("y = Min(x, c)", 2.0**31 - 1),
        ("y = Mod<fmod=1>(x, c)", 360.0),
    ],
)
def test_masks_and_ordinary_scalers_are_narrowed(legalize_for, body, c):
    model = model_of("double", "double[3]", body, c)
    feeds = {"x": np.array([-1, 0.25, 0.5]), "steps": np.array(0)}
    assert_alike(legalize_for(NO_FLOAT64, model), model, 1e-5, **feeds)


def test_an_op_that_lacks_the_dtype_is_replaced_by_one_that_has_it(legalize_for):
    model = model_of("double", "double[3]", "y = Sub(x, c)", 1_700_000_003.0)
    written = legalize_for('[operands]\nSub.dtypes = ["float32"]', model)
    assert_alike(written, model, x=1_700_000_003.0 + np.arange(3), steps=np.array(0))


@pytest.mark.filterwarnings("ignore")
def test_the_host_gets_what_needs_the_width(legalize_for):
    body = "a = Sub(x, c) b = Cast<to=1>(a) y = Tanh(b)"
    parts = legalize_for(NO_FLOAT64, model_of("double", "float[3]", body, 1.7e9), split=True)
    on_host = next(part for name, part in parts.items() if "host" in name)
    assert "Sub" in {node.op_type for node in on_host.graph.node}


def test_an_engine_that_computes_in_32_bits_gets_only_what_fits(legalize_for):
    target, body = 'narrow_dtypes = ["int64", "float64"]', "a = Mul(x, c) y = Mod(a, m)"
    assert len(legalize_for(target, model_of("int64", "int64[3]", body, 768)).graph.node) == 2
    with pytest.raises(UnsupportedError, match=r"'c' \(1000003\).* int32"):
        legalize_for(target, model_of("int64", "int64[3]", body, 1000003))
    with pytest.raises(UnsupportedError, match=r"'c' .* float32"):
        legalize_for(target, model_of("double", "double[3]", "y = Sub(x, c)", 1.7e9))


@pytest.mark.parametrize("c", [1e9, 2.0**52])
def test_an_offset_that_is_added_and_taken_off_again_needs_its_width(legalize_for, c):
    model = model_of("double", "double[3]", "a = Add(x, c) y = Sub(a, c)", c)
    with pytest.raises(UnsupportedError, match="apart"):
        legalize_for(NO_FLOAT64, model)
