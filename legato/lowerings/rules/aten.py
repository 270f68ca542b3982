"""PyTorch's own ops. Their inputs are the arguments of the aten schema, in order.

Adaptive pooling, the dropouts and binary cross entropy stand with their families.
"""

import math
from typing import Any

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import has_user_lowering, in_float32, lowering, rules_for
from legato.lowerings.rules.arithmetic import widened

ATEN = "org.pytorch.aten"


@lowering("ATen")
@lowering("ATen", domain=ATEN)
def by_name(
    g: Builder,
    *inputs: Tensor | None,
    operator: str,
    overload_name: str = "",
    outputs: int,
    **attrs: Any,
) -> list[Tensor]:
    """The generic node becomes the op that it names, so that all rules for that op apply."""
    op = f"{ATEN}::{operator.removeprefix('aten::')}"
    if not rules_for(op) and rules_for(op.removesuffix("_")):  # the in-place twin
        op = op.removesuffix("_")
    if rules_for(f"{op}.{overload_name}"):
        op = f"{op}.{overload_name}"
    elif overload_name not in ("", "default") and rules_for(op) and not has_user_lowering(op):
        raise UnsupportedError(f"the overload '{overload_name}' of {op} is not supported")
    return g.ops(op, outputs, *inputs, **attrs)


def _floating(x: Tensor) -> Tensor:
    return x if x.is_float else x.astype(dtypes.FLOAT32)


def _scalar(x: Tensor | None, default: float, like: Tensor) -> Tensor:
    """The exporter writes a scalar argument as int64 or float64, whatever the operand's type."""
    return like.g.const(default, like.dtype) if x is None else x.reshape().astype(like.dtype)


@lowering("rsqrt", domain=ATEN)
def rsqrt(g: Builder, x: Tensor) -> Tensor:
    return g.op("Reciprocal", g.sqrt(_floating(x)))


@lowering("log2", domain=ATEN)
def log2(g: Builder, x: Tensor) -> Tensor:
    x = _floating(x)
    return (g.log(widened(x)) / math.log(2)).astype(x.dtype)


@lowering("trunc", domain=ATEN)
@in_float32
def trunc(g: Builder, x: Tensor) -> Tensor:
    return g.where(x < 0, -g.floor(-x), g.floor(x)) if x.is_float else x


@lowering("threshold", domain=ATEN)
def threshold(g: Builder, x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return g.where(x <= _scalar(limit, 0, x), _scalar(value, 0, x), x)


@lowering("softplus", domain=ATEN)
@in_float32
def softplus(
    g: Builder, x: Tensor, beta: Tensor | None = None, limit: Tensor | None = None
) -> Tensor:
    beta = _scalar(beta, 1, x)
    return g.where(x * beta > _scalar(limit, 20, x), x, g.op("Softplus", x * beta) / beta)


@lowering("trace", domain=ATEN)
@in_float32
def trace(g: Builder, x: Tensor) -> Tensor:
    if x.rank != 2:
        raise ModelError(f"trace needs a matrix, not a tensor of rank {x.rank}")
    places = g.arange(dims.minimum(*x.shape)) * (x.shape[1] + 1)
    diagonal = g.gather(x.reshape(x.size), places)
    return g.sum(diagonal if x.is_float else diagonal.astype(dtypes.INT64))


@lowering("linear", domain=ATEN)
def linear(g: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x @ (weight if weight.rank == 1 else weight.mT)
    return y if bias is None else y + bias


@lowering("index_select", domain=ATEN)
def index_select(g: Builder, x: Tensor, dim: Tensor, index: Tensor) -> Tensor:
    if not x.rank:
        return g.gather(x.reshape(1), index.reshape())
    return g.gather(x, index.reshape(index.size), dim.item())
