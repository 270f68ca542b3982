"""Plainer formulas for the runtime alone.

An op's lowering must keep its gradient and be quick on other runtimes, where a selection is slow.
Neither matters to a loop that is about to be compiled. Two primitives have a formula here in the
place of a kernel.
"""

import math
from collections.abc import Callable
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Tensor, Window, dims, dtypes
from legato.lowerings.registry import in_float32
from legato.lowerings.rules.guards import REQUIRE, require_now
from legato.lowerings.rules.windows import pooling
from legato.runtime.encodings import WEIGHT
from legato.runtime.ops.pooling import WINDOW_SUMS

_MOST_TAPS = 64  # that are added one by one


def leaky_relu(g: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return g.where(x < 0, x * alpha, x)


@in_float32
def hard_sigmoid(g: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return g.minimum(g.maximum(x * alpha + beta, 0), 1)


@in_float32
def hard_swish(g: Builder, x: Tensor) -> Tensor:
    return x * g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@in_float32
def average_pool(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    """Small windows are a fold over their taps, where the formula would gather each."""
    window: Any = Window.for_pooling(x.shape[2:], **attrs)
    is_view = window.kernel == window.strides and not window.is_padded
    if is_view or math.prod(window.kernel) > _MOST_TAPS or x.is_constant or x.made_by(WEIGHT):
        return pooling.average_pool(g, x, **attrs)
    return g.op(WINDOW_SUMS, x, **attrs) / pooling.divisors(g, x, **attrs)


def arg_max(
    g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    """NaN is the largest of all."""
    size = x.shape[dims.axis_index(axis, x.rank)]
    if size == 0:
        raise ModelError("its axis is empty")
    is_best = g.equal(x, g.max(x, axis, keepdims=True)) | ~g.equal(x, x)
    if select_last_index:
        return g.max(g.where(is_best, g.iota(x.shape, axis), 0), axis, keepdims)
    return g.min(g.where(is_best, g.iota(x.shape, axis), size), axis, keepdims)


def non_zero(g: Builder, x: Tensor) -> Tensor:
    """Each element that counts is put behind those before it. Only the cut waits for the count."""
    counts = x.reshape(x.size).astype(dtypes.BOOL)
    ones, positions = counts.astype(dtypes.INT64), g.arange(x.size)
    places = g.where(counts, g.cumsum(ones, 0, exclusive=1), x.size)
    packed = g.op("ScatterElements", g.full([x.size + 1], 0, dtypes.INT64), places, positions)
    found = g.op("Slice", packed, g.sizes([0]), g.sum(ones, keepdims=True))
    rows: list[Tensor] = []
    for size in reversed(x.shape[1:]):
        rows.insert(0, found % size)
        found = found / size
    return g.narrow(g.stack([found, *rows], 0), 0, 0, x.rank)


SHORTCUTS: dict[str, Callable[..., object]] = {
    REQUIRE: require_now,
    "ArgMax": arg_max,
    "NonZero": non_zero,
    "AveragePool": average_pool,
    "LeakyRelu": leaky_relu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
}
