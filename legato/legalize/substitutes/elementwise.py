"""Elementwise primitives in terms of other ops, for a target that lacks them."""

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from legato.ir import Builder, DType, Tensor, dtypes, shapes
from legato.legalize.quotients import remainder
from legato.legalize.substitutes.registry import NEAR_ZERO, substitute
from legato.legalize.targets.lookalikes import LOOKALIKES
from legato.lowerings.registry import in_float32
from legato.lowerings.rules.arithmetic import clamp

_LARGEST_EXPONENT = 64

substitute("Neg")(lambda g, x: x * -1)
substitute("Neg")(lambda g, x: 0 - x)
substitute("Sub")(lambda g, a, b: a + -b)
substitute("Add")(lambda g, a, b: a - -b)
substitute("Div")(in_float32(lambda g, a, b: a * g.op("Reciprocal", b) if a.is_float else None))
substitute("Div")(in_float32(lambda g, a, b: a * b**-1 if a.is_float else None))
substitute("Mul")(lambda g, a, b: a * g.op("Max", b, b) if a is b else None)  # and no square
substitute("Pow")(lambda g, x, y: g.op("Max", x, x) ** y if x.made_by("Sub") else None)  # unfused
substitute("Sqrt")(lambda g, x: x**0.5)
substitute("Cos")(in_float32(lambda g, x: 1 - 2 * g.sin(x / 2) * g.sin(x / 2)))
substitute("Less")(lambda g, a, b: g.op("Greater", b, a))
substitute("Equal")(lambda g, a, b: (a <= b) & (a >= b) if a.dtype != dtypes.BOOL else None)
substitute("Not")(lambda g, x: g.equal(x, False))
substitute("Not")(lambda g, x: (1 - x.astype(dtypes.FLOAT32)).astype(dtypes.BOOL))
substitute("And")(lambda g, a, b: ~(~a | ~b))
substitute("And")(lambda g, a, b: (a.astype(np.float32) * b.astype(np.float32)).astype(bool))
substitute("BitCast")(lambda g, x, to: g.op("Cast", x, to=to) if x.dtype == dtypes.BOOL else None)
substitute("Sigmoid")(in_float32(lambda g, x: 1 / (1 + g.exp(-x))))
substitute("Sigmoid")(in_float32(lambda g, x: 0.5 * g.tanh(0.5 * x) + 0.5))
substitute("Exp")(lambda g, x: g.const(math.e, x.dtype) ** x)
substitute("ReduceMax")(
    lambda g, x, *axes, **attrs: -g.op("ReduceMin", -x, *axes, **attrs) if x.is_float else None
)


@substitute(*LOOKALIKES)
def apart_from_operands(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    """Max(x, x) ends a formula that an engine would take for one that it fuses."""
    node = g.draft(op_type, 1, *inputs)
    if not any(holds(node) for holds in LOOKALIKES[op_type].values()):
        return None
    return g.op(op_type, *(x if x.is_stored else g.op("Max", x, x) for x in inputs))


def _is_fixed(x: Tensor) -> bool:
    """Whether it is a constant, or a scalar initializer, as which exporters store literals."""
    return x.is_constant or (x.value is not None and not x.rank)


@substitute("Max")
def max_by_relu(g: Builder, x: Tensor, *others: Tensor) -> Tensor | None:
    is_zero = all(_is_fixed(b) and not b.rank and b.item() == 0 for b in others)
    return g.op("Relu", x) if len(others) == 1 and is_zero else None


@substitute("Max", "Min")
def extreme_by_the_other(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    """max(a, b) = -min(-a, -b). Integers are mirrored by -1 - x, which cannot overflow."""
    other = "Min" if op_type == "Max" else "Max"
    if len(inputs) != 2 or inputs[0].dtype.kind in "ub":
        return None
    if inputs[0].is_float:
        return -g.op(other, *(-x for x in inputs))
    return -1 - g.op(other, *(-1 - x for x in inputs))


@substitute("Max", "Min")
def extreme_by_where(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    if len(inputs) != 2:
        return None
    a, b = inputs
    wins = b < a if op_type == "Max" else a < b
    return g.where(wins | g.op("IsNaN", a) if a.is_float else wins, a, b)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients go from the highest power down."""
    first, second, *others = coefficients
    return functools.reduce(lambda y, c: y * x + c, others, x * first + second)


@substitute("Tanh")
@in_float32
def tanh(g: Builder, x: Tensor) -> Tensor:
    """A series near 0, where the formula would cancel."""
    near = x * _polynomial(x * x, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1))
    limit = 0.04 if x.dtype == dtypes.FLOAT64 else 0.25
    return g.where(x * x < limit**2, near, 2 * g.sigmoid(2 * x) - 1)


substitute("Tanh", inexact=NEAR_ZERO)(in_float32(lambda g, x: 2 * g.sigmoid(2 * x) - 1))


@substitute("Erf")
@in_float32
def erf(g: Builder, x: Tensor) -> Tensor:
    """x times a polynomial in 1 / (1 + x^2 / 9), which is as accurate as the dtype."""
    degree, end = (30, 6.0) if x.dtype == dtypes.FLOAT64 else (13, 4.0)
    x = clamp(g, x, -end, end)
    low = 1 / (1 + end**2 / 9)

    def ratio(u: float) -> float:
        at = 3 * math.sqrt(1 / (low + (u + 1) / 2 * (1 - low)) - 1)
        return math.erf(at) / at

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(ratio), degree)
    u = (18 / (1 - low)) / (9 + x * x) - (1 + low) / (1 - low)
    return x * _polynomial(u, np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist())


@substitute("Atan")
@in_float32
def atan(g: Builder, x: Tensor) -> Tensor:
    """Three halvings of the angle bring it to where a short series is exact."""
    end = 250 if g.in_halves else 1e17  # whose square is finite
    x = clamp(g, x, -end, end)
    for _ in range(3):
        x = x / (1 + g.sqrt(1 + x * x))
    terms = range(12 if x.dtype == dtypes.FLOAT64 else 5)
    return 8 * x * _polynomial(x * x, [(-1) ** n / (2 * n + 1) for n in reversed(terms)])


def _parts_of_a_turn(dtype: DType) -> list[float]:
    """They sum to 2 pi. All but the last are so short that their multiples are exact."""
    bits, count = (24, 3) if dtype == dtypes.FLOAT64 else (6, 5)
    parts, rest = [], Fraction("6.283185307179586476925286766559005768394")
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        parts.append(round(rest / unit) * unit)
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


@substitute("Sin")
@in_float32
def sin(g: Builder, x: Tensor) -> Tensor:
    """Whole turns are taken off, and the angle is mirrored to where Taylor's series is short.

    Beyond a million radians in float32, the error is that of the angle's last digit.
    """
    turns = g.round(x * (1 / math.tau))
    for part in _parts_of_a_turn(x.dtype):
        x = x - turns * part
    x = clamp(g, x, -1.5 * math.pi, 1.5 * math.pi)
    x = g.maximum(g.minimum(x, math.pi - x), -math.pi - x)
    terms = reversed(range(11 if x.dtype == dtypes.FLOAT64 else 7))
    return x * _polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])


@substitute("Log", inexact=NEAR_ZERO)
@in_float32
def log_by_newton(g: Builder, x: Tensor) -> Tensor | None:
    """A high root is nearly 1 plus the logarithm over its degree. Newton's method does the rest."""
    if g.in_halves:  # in which such a root is 1
        return None
    root, degree = x, 2 ** (14 if x.dtype == dtypes.FLOAT64 else 11)
    for _ in range(degree.bit_length() - 1):
        root = g.sqrt(root)
    root = root * root  # which is +0 for either zero
    rough = (root - 1 / root) * (degree / 4)  # already right at 0 and at infinity
    info = np.finfo(x.dtype)
    bound = 1.1 * -math.log(info.smallest_subnormal)
    y = start = clamp(g, rough, -bound, bound)
    x = g.minimum(x, info.max)
    for _ in range(6 if x.dtype == dtypes.FLOAT64 else 3):
        half = g.exp(y * -0.5)  # in two factors, each of which is finite
        y = y + (x * half * half - 1)
    return y + (rough - start)


@substitute("Pow")
@in_float32
def power_by_products(g: Builder, x: Tensor, exponent: Tensor) -> Tensor | None:
    """Exponentiation by squaring, for a constant exponent that is a multiple of 1/2."""
    if not _is_fixed(exponent) or exponent.size != 1 or x.dtype != exponent.dtype:
        return None
    n = float(exponent.item())
    if not abs(n) <= _LARGEST_EXPONENT or n % 0.5 or (n < 0 and not x.is_float):
        return None
    factors, square, whole = [g.sqrt(x)] if n % 1 else [], x, int(abs(n))
    while whole:
        factors += [square] * (whole % 2)
        whole //= 2
        square = square * square if whole else square
    y = functools.reduce(operator.mul, factors) if factors else g.full(x.shape, 1, x.dtype)
    return g.expand(1 / y if n < 0 else y, shapes.elementwise(x, exponent))


@substitute("Pow")
@in_float32
def power_by_logarithm(g: Builder, x: Tensor, exponent: Tensor) -> Tensor | None:
    """Right if the base is positive, or if the exponent is no whole number."""
    is_fraction = _is_fixed(exponent) and bool(np.all(exponent.numpy() % 1))
    is_positive = _is_fixed(x) and bool(np.all((x.numpy() > 0) & (x.numpy() != 1)))
    is_possible = x.is_float and x.dtype == exponent.dtype and (is_fraction or is_positive)
    return g.exp(exponent * g.log(x)) if is_possible else None


@substitute("Mul")
def without_distributing(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    """An engine may compute `(x - c) * k` as `x * k - c * k`, which is not 0 where x is c."""
    return g.op("Mul", g.op("Max", a, a), b) if a.made_by("Sub") else None


def _with_sign_of_divisor(g: Builder, rest: Tensor, b: Tensor) -> Tensor:
    return g.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@substitute("Mod")
def floored_mod(g: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor | None:
    """From the truncated remainder. Floats have only that one before opset 28."""
    if a.is_float and fmod:
        return None
    rest = g.op("Mod", a, b, fmod=1) if a.is_float else a - a / b * b
    return rest if fmod or a.dtype.kind == "u" else _with_sign_of_divisor(g, rest, b)


@substitute("Mod", inexact="where the quotient has more digits than its dtype, or at huge divisors")
@in_float32
def mod_by_quotient(g: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor | None:
    """The rounded quotient may be one off, which shows in the remainder."""
    if not a.is_float or g.in_halves:
        return None
    x, y = abs(a), abs(b)
    rest = remainder(x, y, g.floor(x / y))
    rest = g.where(rest < 0, rest + y, g.where(rest < y, rest, rest - y))
    rest = g.where(x < y, a, g.where(a < 0, -rest, rest))
    return rest if fmod else _with_sign_of_divisor(g, rest, b)


@substitute("BitShift")
def signed_shift(g: Builder, x: Tensor, count: Tensor, *, direction: str) -> Tensor | None:
    """On the unsigned type, which is all that opsets before 28 shift."""
    if x.dtype.kind != "i":
        return None
    unsigned, bits = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    flips = x < 0 if direction == "RIGHT" else g.const(False)  # ~(~x >> n) brings ones in
    operands = (g.where(flips, -1 - x, x).astype(unsigned), count.astype(unsigned))
    y = g.op("BitShift", *operands, direction=direction).astype(x.dtype)
    y = g.where((count < 0) | (count >= bits), 0, y)
    return g.where(flips, -1 - y, y)
