"""The elementwise ops on vectors, by their ONNX names. An attribute's value follows a dot."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from legato.runtime.codegen import Kernel, Value, elementary, libm, maximum, minimum, where


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    quotient = a // _harmless(b)
    return where(b == -1, -a, quotient) if a.dtype.kind == "i" else quotient


def _harmless(divisor: Value) -> Value:
    """With 1 for the integers that can trap. The loop reports a zero before it gets here."""
    traps = (divisor == 0) | (divisor == -1) if divisor.dtype.kind == "i" else divisor == 0
    return where(traps, 1, divisor)


def _remainder(a: Value, b: Value) -> Value:
    return libm("fmod", a, b) if a.dtype.kind == "f" else a % _harmless(b)


def _modulo(a: Value, b: Value) -> Value:
    rest = _remainder(a, b)
    result = where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return result.copysign(b) if a.dtype.kind == "f" else result


def power(k: Kernel, base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return libm("pow", base, exponent)
    lanes = max(base.lanes, exponent.lanes)
    result, square = k.variable(1, base.dtype, lanes), k.variable(base.splat(lanes))
    left = k.variable(where(exponent < 0, exponent & 1, exponent).splat(lanes))
    with k.loop(lambda: left.value.any()):
        result.value = where((left.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        left.value >>= 1
    return where((exponent < 0) & (abs(base) != 1), 0, result.value)


def _shift(apply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    beyond = (b < 0) | (b > last)
    shifted = apply(a, where(beyond, last, b))
    return where(beyond, apply(shifted, a.like(1)), shifted)


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x if x.dtype.kind == "f" else x.astype(np.float64)).astype(x.dtype)


LANE_BY_LANE = {"Pow", "Atan", "Mod", "Mod.1"}
OPS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _modulo,
    "Mod.1": _remainder,
    "Neg": operator.neg,
    "Abs": abs,
    "Relu": lambda x: maximum(x, 0),
    "Max": maximum,
    "Min": minimum,
    # With a second operand that is known not to be NaN.
    "Max.number": lambda x, bound: where(bound > x, bound, x),
    "Min.number": lambda x, bound: where(bound < x, bound, x),
    "Floor": Value.floor,
    "Round": Value.round,
    "Sqrt": Value.sqrt,
    "Exp": elementary.exp,
    "Log": elementary.log,
    "Erf": _on_floats(elementary.erf),
    "Tanh": elementary.tanh,
    "Sigmoid": elementary.sigmoid,
    "Sin": elementary.sin,
    "Cos": elementary.cos,
    "Atan": functools.partial(libm, "atan"),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Equal": operator.eq,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.invert,
    "Where": where,
    "BitwiseAnd": operator.and_,
    "BitwiseXor": operator.xor,
    "BitShift.LEFT": functools.partial(_shift, operator.lshift),
    "BitShift.RIGHT": functools.partial(_shift, operator.rshift),
}
