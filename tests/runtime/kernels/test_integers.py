"""Every integer type and bool through the elementwise ops, against Python's exact arithmetic."""

import itertools
import operator

import numpy as np
import onnx
import pytest

import legato
from legato.errors import InputError
from legato.ir import dtypes
from tests.textual import parsed

INTEGERS = sorted(dtype.name for dtype in dtypes.INTEGERS)
every_integer = pytest.mark.parametrize("dtype", INTEGERS)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ARITHMETIC = {
    "Add(a, b)": operator.add,
    "Sub(a, b)": operator.sub,
    "Mul(a, b)": operator.mul,
    "Div(a, b)": truncated,
    "Mod(a, b)": operator.mod,
    "Mod<fmod = 1>(a, b)": lambda a, b: a - truncated(a, b) * b,
    "Max(a, b)": max,
    "Min(a, b)": min,
    "Abs(a)": lambda a, b: abs(a),
    "Sign(a)": lambda a, b: (a > 0) - (a < 0),
    "BitwiseAnd(a, b)": operator.and_,
    "BitwiseOr(a, b)": operator.or_,
    "BitwiseXor(a, b)": operator.xor,
    "BitwiseNot(a)": lambda a, b: ~a,
}
SIGNED = {"Neg(a)": lambda a, b: -a, "Relu(a)": lambda a, b: max(a, 0)}
SHIFTS = {
    'BitShift<direction = "LEFT">(a, b)': lambda a, b: a << min(b, 64),
    'BitShift<direction = "RIGHT">(a, b)': operator.rshift,
}
COMPARISONS = {
    "Equal(a, b)": operator.eq,
    "Less(a, b)": operator.lt,
    "LessOrEqual(a, b)": operator.le,
    "Greater(a, b)": operator.gt,
    "GreaterOrEqual(a, b)": operator.ge,
}
LOGIC = {
    "And(a, b)": operator.and_,
    "Or(a, b)": operator.or_,
    "Xor(a, b)": operator.xor,
    "Equal(a, b)": operator.eq,
    "Not(a)": lambda a, b: not a,
    "Where(b, a, b)": lambda a, b: a if b else b,
}


def edges(dtype):
    low, high = dtypes.lowest(np.dtype(dtype)), dtypes.highest(np.dtype(dtype))
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 63, 64, high // 2 + 1, high - 1, high]
    return sorted({value for value in values if low <= value <= high})


def wrapped(values, dtype):
    exact = np.array([value % 2**64 for value in values], np.uint64)
    return exact.astype(dtype)


def run(calls, pairs, dtype):
    names = [f"y{i}" for i in range(len(calls))]
    body = " ".join(f"{name} = {call}" for name, call in zip(names, calls))
    model = parsed(f"({dtype}[n] a, {dtype}[n] b) => ({', '.join(names)}) {{ {body} }}")
    a, b = np.array(pairs, dtype).T
    return legato.Session(model).run(None, {"a": a, "b": b})


def check(truths, pairs, dtype, result_dtype):
    for (call, truth), got in zip(truths.items(), run(truths, pairs, dtype)):
        expected = wrapped(itertools.starmap(truth, pairs), result_dtype)
        np.testing.assert_array_equal(got, expected, call, strict=True)


@every_integer
def test_arithmetic_wraps_around(dtype):
    pairs = [(a, b) for a in edges(dtype) for b in edges(dtype) if b]
    check(ARITHMETIC | (SHIFTS if dtype.startswith("u") else SIGNED), pairs, dtype, dtype)


@every_integer
def test_comparisons_mind_the_sign(dtype):
    check(COMPARISONS, list(itertools.product(edges(dtype), repeat=2)), dtype, bool)


def test_logic():
    check(LOGIC, list(itertools.product([False, True], repeat=2)) * 19, "bool", bool)


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_casts_equal_numpys(dtype):
    targets = [*INTEGERS, "bool", "float32", "float64"]
    calls = [f"Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(t))}>(a)" for t in targets]
    x = np.array(edges(dtype), dtype)
    for target, got in zip(targets, run(calls, list(zip(x, x)), dtype)):
        np.testing.assert_array_equal(got, x.astype(target), strict=True)


@pytest.mark.parametrize("call", ["Div(a, b)", "Mod(a, b)"])
def test_division_by_zero_is_an_error(call):
    with pytest.raises(InputError, match="division by zero"):
        run([call], [(1, 1)] * 40 + [(1, 0)], "int32")
