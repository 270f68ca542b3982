"""Arithmetic, comparisons, activations and casts."""

import math
from typing import Any

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Node, Tensor, dtypes, shapes
from legato.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from legato.litert.table import translates
from legato.litert.translator import Translator, made_by

_SAME_TYPE = {
    "Abs": "ABS", "Add": "ADD", "And": "LOGICAL_AND", "Ceil": "CEIL", "Cos": "COS", "Exp": "EXP",
    "Floor": "FLOOR", "HardSwish": "HARD_SWISH", "Log": "LOG", "Max": "MAXIMUM", "Min": "MINIMUM",
    "Mul": "MUL", "Neg": "NEG", "Not": "LOGICAL_NOT", "Or": "LOGICAL_OR", "PRelu": "PRELU",
    "Round": "ROUND", "Sin": "SIN", "Sqrt": "SQRT", "Sub": "SUB", "Tanh": "TANH",
}  # fmt: skip
_COMPARISONS = {
    "Equal": "EQUAL", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL", "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
}  # fmt: skip
_CLIPS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_UINT64 = np.dtype(np.uint64)
_TINY = np.finfo(FLOAT32).tiny
_HUGE = 1e20  # of a mask's fill
_SATURATED = 200  # beyond which a sigmoid is 0 or 1 in float32
_KEEPING_HUGE = (
    "ADD", "BROADCAST_TO", "CONCATENATION", "DIV", "EXPAND_DIMS", "MUL", "NEG", "PADV2",
    "REDUCE_MAX", "RESHAPE", "SELECT_V2", "SQUEEZE", "STRIDED_SLICE", "SUB", "TRANSPOSE",
)  # fmt: skip


def _broadcast(g: Translator, name: str, *inputs: Tensor, **options: Any) -> Tensor:
    return g.builtin(name, *inputs, shape=shapes.elementwise(*inputs), **options)


def _number(x: Tensor) -> float | None:
    return x.item() if x.value is not None and x.size == 1 else None


def _is_plain(node: Node) -> bool:
    return node.op not in ("Max", "Min") or len(node.inputs) == 2


@translates(*_SAME_TYPE, fits=_is_plain)
def same_type(g: Translator, *inputs: Tensor, op_type: str) -> Tensor:
    return _broadcast(g, _SAME_TYPE[op_type], *inputs)


@translates(*_COMPARISONS)
def comparison(g: Translator, a: Tensor, b: Tensor, *, op_type: str) -> Tensor:
    return _broadcast(g, _COMPARISONS[op_type], a, b, dtype=BOOL)


@translates("Where")
def where(g: Translator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _broadcast(g, "SELECT_V2", condition, a, b, dtype=a.dtype)


@translates("Div")
def divide(g: Translator, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == INT64:
        return _long_quotient(g, a - g.op("Mod", a, b, fmod=1), b)
    root = made_by(b, "SQRT")
    if root and _number(a) == 1 and a.rank <= b.rank and _has_epsilon(root.inputs[0]):
        return g.builtin("RSQRT", *root.inputs)
    return _broadcast(g, "DIV", a, b)


def _has_epsilon(x: Tensor) -> bool:
    """Whether a constant keeps it from 0, whose RSQRT is NaN on XNNPACK."""
    node = made_by(x, "ADD", "MAXIMUM")
    return node is not None and any((_number(each) or 0) >= _TINY for each in node.inputs)


def _long_quotient(g: Translator, multiple: Tensor, divisor: Tensor) -> Tensor:
    """LiteRT divides no int64. Each division of the rest in float32 gives 22 more exact bits."""

    def roughly(rest: Tensor) -> Tensor:
        return g.round(rest.astype(FLOAT32) / divisor.astype(FLOAT32)).astype(INT64)

    quotient = roughly(multiple)
    for _ in range(2):
        quotient += roughly(multiple - quotient * divisor)
    return quotient


@translates("Mod")
def remainder(g: Translator, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod and a.is_float:
        magnitude = _broadcast(g, "FLOOR_MOD", abs(a), abs(b))
        return g.where(a < 0, -magnitude, magnitude)
    floored = _broadcast(g, "FLOOR_MOD", a, b)
    if not fmod:
        return floored
    is_right = g.equal(floored, 0) | g.equal(a < 0, b < 0)
    return g.where(is_right, floored, floored - b)


@translates("Pow", fits=lambda node: node.inputs[0].dtype == node.inputs[1].dtype)
def power(g: Translator, x: Tensor, exponent: Tensor) -> Tensor:
    if (n := _number(exponent)) in (2, 3) and exponent.rank <= x.rank:
        return x * x if n == 2 else x * x * x
    if x.is_float:
        return _broadcast(g, "POW", x, exponent)
    # By squaring, since POW fails at a negative exponent and has no int64.
    y, square, rest = g.tensor(1, x.dtype), x, g.maximum(exponent, -exponent)
    bits = 6 if exponent.value is None else int(abs(exponent.value).max(initial=1)).bit_length()
    for bit in range(bits):
        y = g.where(rest % 2 ** (bit + 1) < 2**bit, y, y * square)
        square = square * square
    # Beyond those bits only the powers of -1, 0 and 1 do not overflow.
    y = g.where((exponent > 0) & g.equal(x, 0), 0, y)
    return g.where((exponent < 0) & ((x > 1) | (x < -1)), 0, y)


@translates("Sigmoid")
def sigmoid(g: Translator, x: Tensor) -> Tensor:
    """XNNPACK's gives NaN from 4e26 on, which logits reach where a mask has filled them."""
    return g.builtin("LOGISTIC", x.clip(-_SATURATED, _SATURATED) if _is_masked(x) else x)


def _is_masked(x: Tensor, depth: int = 6) -> bool:
    """Whether a huge constant flows into it."""
    if x.value is not None:
        return x.is_float and bool((abs(x.value) >= _HUGE).any())
    node = made_by(x, *_KEEPING_HUGE) if depth else None
    return node is not None and any(_is_masked(each, depth - 1) for each in node.inputs)


@translates("Atan")
def arctangent(g: Translator, x: Tensor) -> Tensor:
    return g.builtin("ATAN2", x, g.full(x.shape, 1, x.dtype))


@translates("Relu")
def relu(g: Translator, x: Tensor) -> Tensor:
    return g.builtin("RELU", x) if x.is_float else g.maximum(x, 0)


@translates("Clip")
def clip(g: Translator, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = -math.inf if low is None else _number(low), math.inf if high is None else _number(high)
    if x.is_float and bounds in _CLIPS:
        return g.builtin(_CLIPS[bounds], x)  # type: ignore[index]
    x = x if low is None else g.maximum(x, low.reshape())
    return x if high is None else g.minimum(x, high.reshape())


@translates("HardSigmoid")
def hard_sigmoid(g: Translator, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """Scaled so that it ends in RELU6, which the sum takes in."""
    slope = 1 if math.isclose(alpha, 1 / 6, rel_tol=1e-6) else 6 * alpha
    return (x * slope + 6 * beta).clip(0, 6) * (1 / 6)


@translates("LeakyRelu")
def leaky_relu(g: Translator, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return g.builtin("LEAKY_RELU", x, alpha=alpha)


@translates("Elu")
def elu(g: Translator, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.builtin("ELU", x)


@translates("Gelu")
def gelu(g: Translator, x: Tensor, *, approximate: str = "none") -> Tensor:
    return g.builtin("GELU", x, approximate=approximate == "tanh")


@translates("Cast")
def cast(g: Translator, x: Tensor, *, to: int, **_: Any) -> Tensor:
    dtype = dtypes.from_onnx(to)
    if lacking := {x.dtype, dtype} - dtypes.ORDINARY:
        raise UnsupportedError(
            f"LiteRT casts no {'strings' if object in lacking else min(lacking)}"
        )
    if (wide := made_by(x, "CAST")) and wide.inputs[0].dtype == dtype == INT32 and x.dtype == INT64:
        return wide.inputs[0]
    if dtype == INT32 and x.content is not None and x.rank == 1:
        return g.lengths(x.dims())
    if dtype == _UINT64:
        return bit_cast(g, _signed_bits(g, x), to=to)
    if x.dtype == _UINT64:
        bits = g.builtin("BITCAST", x, dtype=INT64)
        if dtype not in dtypes.FLOATS:
            return bits.astype(dtype)
        return (bits.astype(FLOAT32) + (bits < 0).astype(FLOAT32) * 2.0**64).astype(dtype)
    return g.builtin("CAST", x, dtype=dtype)


def _signed_bits(g: Translator, x: Tensor) -> Tensor:
    """The int64 that has the bits of a number as uint64."""
    if x.is_float:
        x = x.astype(FLOAT32)
        x = g.where(x < 2.0**63, x, x - 2.0**64)
    return x.astype(INT64)


@translates("BitCast")
def bit_cast(g: Translator, x: Tensor, *, to: int) -> Tensor:
    return g.builtin("BITCAST", x, dtype=dtypes.from_onnx(to))


@translates("BitwiseAnd", "BitwiseXor")
def bitwise(g: Translator, a: Tensor, b: Tensor, *, op_type: str) -> Tensor:
    """On int64, Xor takes each half by itself."""
    shape = shapes.elementwise(a, b)
    if op_type == "BitwiseAnd":
        mask = _number(b)
        if mask is not None and 0 < mask < 2**30 and not int(mask) & int(mask) + 1:
            return a % (b + 1)
        return g.builtin("STABLEHLO_AND", g.expand(a, shape), g.expand(b, shape))
    if a.dtype != INT64:
        return _broadcast(g, "BITWISE_XOR", a, b)
    halves = (g.builtin("BITCAST", x, dtype=INT32, shape=(*x.shape, 2)) for x in (a, b))
    return g.builtin("BITCAST", _broadcast(g, "BITWISE_XOR", *halves), dtype=INT64, shape=shape)


@translates("BitShift")
def shift(g: Translator, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    """A product with a power of two, or a quotient that is rounded down."""
    bits = 8 * x.dtype.itemsize
    count = g.where(count < 0, bits, g.minimum(count, bits))
    powers = np.append(np.ones((), x.dtype) << np.arange(bits, dtype=x.dtype), x.dtype.type(0))
    if direction == "LEFT":
        return x * g.gather(g.const(powers), count)
    divisor = g.gather(g.const(powers), g.minimum(count, bits - 2))
    sign = -(x < 0).astype(x.dtype)
    return g.where(count < bits - 1, (x - x % divisor) / divisor, sign)


@translates("RandomUniformLike")
def random_uniform(
    g: Translator,
    x: Tensor,
    *,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    **_: int,
) -> Tensor:
    """With two seeds of 0, LiteRT draws its own."""
    seeds = {} if seed is None else {"seed": int(np.float32(seed).view(INT32)), "seed2": 1}
    unit = g.builtin("RANDOM_UNIFORM", g.shape_of(x), shape=x.shape, dtype=FLOAT32, **seeds)
    return unit * (high - low) + low
