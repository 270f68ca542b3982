"""Elementwise arithmetic.

Piecewise functions are spelled with Min, Max and masks of 0 and 1 where they can be: on data of
mixed signs, onnxruntime's Where takes ten times as long as a mask and a product.
"""

import functools
import operator

import numpy as np

from legato.ir import Builder, Operand, Tensor, dtypes
from legato.lowerings.registry import formulas, in_float32, lowering


def blend(condition: Tensor, a: Operand, b: Operand, dtype: dtypes.DType) -> Tensor:
    """Where, for operands that are finite."""
    mask = condition.astype(dtype)
    return mask * a + (1 - mask) * b


def clamp(g: Builder, x: Tensor, low: Operand, high: Operand) -> Tensor:
    """Clip, for where the slope at the bounds does not matter."""
    return g.minimum(g.maximum(x, low), high)


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, and any other type as it is."""
    return x.astype(dtypes.accumulator(x.dtype))


@lowering("Abs")
def absolute(g: Builder, x: Tensor) -> Tensor:
    if x.is_float:
        return 0 - g.minimum(x, -x)  # +0 for either zero, where the tie also makes the slope 0
    return x if x.dtype.kind == "u" else x * g.sign(x)


@lowering("Sign")
def sign(g: Builder, x: Tensor) -> Tensor:
    if x.is_float:
        fraction = clamp(g, x, -0.5, 0.5)  # keeps NaN, which comparisons would lose
        return g.floor(fraction) - g.floor(-fraction)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@lowering("Ceil")
def ceil(g: Builder, x: Tensor) -> Tensor:
    return -g.floor(-x)


formulas(Reciprocal=lambda g, x: 1 / x)
formulas(
    in_float32,
    Sum=lambda g, *terms: functools.reduce(operator.add, terms),
    Mean=lambda g, *terms: functools.reduce(operator.add, terms) / len(terms),
)


@lowering("Max", "Min")
def extreme(g: Builder, *inputs: Tensor, op_type: str) -> Tensor | None:
    """As those of two floats or as a selection, since opset 11 has them for floats only."""
    if len(inputs) != 2:
        return functools.reduce(functools.partial(g.op, op_type), inputs)
    a, b = inputs
    if a.is_float and a.dtype == b.dtype:
        return None
    return g.where(a < b, *((b, a) if op_type == "Max" else (a, b)))


@lowering("Pow")
def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor | None:
    """Mixed types meet in one that holds both."""
    if base.dtype == exponent.dtype:
        return None
    common = np.promote_types(*(dtypes.accumulator(x.dtype) for x in (base, exponent)))
    if base.is_float and exponent.is_constant:
        narrow, value = dtypes.accumulator(base.dtype), exponent.numpy()
        common = narrow if np.array_equal(value.astype(narrow), value) else common
    elif not base.is_float and not exponent.is_float:
        common = dtypes.INT64
    return (base.astype(common) ** exponent.astype(common)).astype(base.dtype)


@lowering("CastLike")
def cast_like(g: Builder, x: Tensor, like: Tensor, **rounding: int | str) -> Tensor:
    if like.dtype in dtypes.ORDINARY:
        return x.astype(like.dtype)
    return g.op("Cast", x, to=dtypes.to_onnx(like.dtype), **rounding)
