"""exp, log, tanh, erf, sin, cos and the sigmoid, as arithmetic on whole vectors.

In float32 they are within a few units in the last place, and keep NaN, infinity and the sign of
zero. float64 goes to the C library, lane by lane.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from legato.runtime.codegen import cpu
from legato.runtime.codegen.listing import Raw
from legato.runtime.codegen.vector import Value, fma, libm, maximum, minimum, where

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# Fitted for the least relative error. Each starts with the constant term.
_EXP = (0.5, 0.16666576, 0.041666463, 0.008363187, 0.0013933658)  # (exp(x) - 1 - x) / x²
_TANH_OVER = (1.0, 0.13379717, 0.0034940336, 2.0583466e-05, 1.33190525e-08)
_TANH_UNDER = (1.0, 0.46713033, 0.025871068, 0.0003283091, 7.762011e-07)
_ERF_OVER = (1.1283791, 0.1904074, 0.05274885, 0.0037656582, 0.00028488392, 2.0500834e-06)
_ERF_UNDER = (1.0, 0.5020769, 0.1141095, 0.014969299, 0.001162546, 3.8091737e-05)
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # Taylor's, of sin(x) / x

# 1 / 2π in pieces whose products with any float32 are exact in float64, and then the rest.
_TURN_DIGITS = ("28BE60D", "B939105", "4A7F09D", "5F47D4D", "377036D", "8A5664F10E4107F")
*_TURN_PIECES, _TURN_REST = (
    float.fromhex(f"0x0.{digits}p-{28 * i}") for i, digits in enumerate(_TURN_DIGITS)
)


def _float32_only(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    @functools.wraps(function)
    def either(x: Value) -> Value:
        return function(x) if x.dtype == np.float32 else libm(function.__name__, x)

    return either


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bitcast(np.float32)


def _has_scaling(x: Value) -> bool:
    return cpu.vector_bytes() == 64 and x.lanes % cpu.lanes(x.dtype) == 0


def _scaled(x: Value, exponent: Value, mask: Value) -> Value:
    """`x * 2**exponent`, or 0 outside the mask, by AVX-512's one instruction for that."""
    if x.lanes > cpu.lanes(x.dtype):
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (_scaled(*(y.shuffle(half) for y in (x, exponent, mask))) for half in halves)
        return low.shuffle(range(x.lanes), high)
    bits, rounding = Raw("i16", x.code.let(f"bitcast {mask} to i16")), Raw("i32", "4")  # as usual
    operands = x, exponent, x.like(0), bits, rounding
    name = x.code.call_external(x.type, "llvm.x86.avx512.mask.scalef.ps.512", *operands)
    return Value(x.code, name, x.dtype, x.lanes)


@_float32_only
def exp(x: Value) -> Value:
    vanishes = x < -104.0  # computing these would make denormals, which are slow
    x = minimum(x, 89.0) if _has_scaling(x) else where(vanishes, 0, minimum(x, 89.0))
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    exact, small = fma(whole, -_LN2_HIGH, x), whole * -_LN2_LOW
    rest = exact + small
    mantissa = fma(_polynomial(rest, _EXP), rest * rest, small) + exact + 1
    if _has_scaling(x):
        return _scaled(mantissa, whole, ~vanishes)
    exponent = shifted.bitcast(np.int32) - int(np.float32(_ROUNDER).view(np.int32))
    half = exponent >> 1  # in two steps, since the exponents at both ends have no normal float
    y = mantissa * _power_of_two(half) * _power_of_two(exponent - half)
    return where(vanishes, 0, y)


@_float32_only
def log(x: Value) -> Value:
    is_denormal = x < np.finfo(np.float32).tiny
    bits = where(is_denormal, x * 2.0**23, x).bitcast(np.int32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    excess = (bits - (exponent << 23)).bitcast(np.float32) - 1  # of a mantissa within √½ and √2
    s = excess / (excess + 2)
    series = s * s * _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))  # of 2 atanh(s) / s - 2
    scale = where(is_denormal, exponent - 23, exponent).astype(np.float32)
    y = fma(scale, _LN2_HIGH, fma(scale, _LN2_LOW, fma(s, series - excess, excess)))
    return where(x > 0, where(x < math.inf, y, x), where(x == 0, x.like(-math.inf), math.nan))


def _saturating(x: Value, over: Sequence[float], under: Sequence[float], limit: float) -> Value:
    """An odd rational function that is ±1 from `limit` on."""
    square = x * x
    y = x * _polynomial(square, over) / _polynomial(square, under)
    return where(square > limit**2, x.like(1).copysign(x), maximum(minimum(y, 1), -1))


@_float32_only
def tanh(x: Value) -> Value:
    return _saturating(x, _TANH_OVER, _TANH_UNDER, 9.02)


@_float32_only
def erf(x: Value) -> Value:
    return _saturating(x, _ERF_OVER, _ERF_UNDER, 3.92)


def _sine(x: Value, ahead: float) -> Value:
    """Of an angle that is so many turns `ahead`. Whole turns drop out exactly, in float64."""
    wide = x.astype(np.float64)
    turns = fma(wide, _TURN_REST, ahead)
    for piece in _TURN_PIECES:
        product = wide * piece
        turns += product - product.round()
    turns -= turns.round()
    mirrored = where(abs(turns) > 0.25, turns.like(0.5).copysign(turns) - turns, turns)
    angle = mirrored * math.tau
    return (angle * _polynomial(angle * angle, _SINE)).astype(np.float32)


@_float32_only
def sin(x: Value) -> Value:
    return where(x == 0, x, _sine(x, 0))


@_float32_only
def cos(x: Value) -> Value:
    return _sine(x, 0.25)


def sigmoid(x: Value) -> Value:
    decay = exp(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)
