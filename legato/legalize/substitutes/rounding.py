"""Floor and Round from each other, from a cast or from sums. Ceil is a Floor by its formula."""

import numpy as np

from legato.ir import Builder, Tensor, dtypes
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.registry import in_float32
from legato.lowerings.rules.arithmetic import clamp

substitute("Floor")(lambda g, x: -g.op("Ceil", -x))


def _first_whole(x: Tensor) -> float:
    """From this size on, every float is a whole number."""
    return 2.0 ** np.finfo(x.dtype).nmant


def _bounded(g: Builder, x: Tensor) -> Tensor:
    """A finite number with the same fraction."""
    return clamp(g, x, -_first_whole(x), _first_whole(x))


@substitute("Floor")
@in_float32
def floor_by_round(g: Builder, x: Tensor) -> Tensor:
    nearest = g.round(x)
    return nearest - (x < nearest).astype(x.dtype)


def _floor_from(g: Builder, x: Tensor, fraction: Tensor) -> Tensor:
    """`fraction` is what `x` has more than a whole number next to it, on either side."""
    huge = 2.0 ** (np.finfo(x.dtype).maxexp - 2)
    borrowed = g.minimum(g.maximum(fraction * -huge, 0) * huge, 1)  # twice, for subnormal numbers
    return (x - fraction) - borrowed


@substitute("Floor")
@in_float32
def floor_by_cast(g: TargetBuilder, x: Tensor) -> Tensor | None:
    whole = dtypes.INT64 if x.dtype == dtypes.FLOAT64 else dtypes.INT32
    if g.target.deny_dtypes & {whole, x.dtype}:
        return None
    near = _bounded(g, x)
    return _floor_from(g, x, near - near.astype(whole).astype(x.dtype))


@substitute("Floor")
@in_float32
def floor_without_comparing(g: TargetBuilder, x: Tensor) -> Tensor | None:
    if x.dtype in g.target.deny_dtypes:
        return None
    near = _bounded(g, x)
    return _floor_from(g, x, near - g.round(near))


@substitute("Round")
@in_float32
def round_by_floor(g: Builder, x: Tensor) -> Tensor:
    """The nearest even number, and a step away from it if `x` is further than a half."""
    near = _bounded(g, x)
    even = 2 * g.floor(near * 0.5 + 0.5)
    half = (near - even) * 0.5
    return x - (near - (even + g.floor(0.25 + half) - g.floor(0.25 - half)))


@substitute("Round")
@in_float32
def round_by_sum(g: TargetBuilder, x: Tensor) -> Tensor | None:
    """A sum that has no digits left for the fraction rounds it away, with ties to even.

    It needs a device that computes in the declared dtype, so a Floor is preferred. The term that
    is added has the sign of `x` and is no constant, which an optimizer would cancel.
    """
    if g.target.has("Floor") or g.target.has("Ceil") or x.dtype in g.target.deny_dtypes:
        return None
    if g.in_halves:
        return None
    near = _bounded(g, x)
    large = _bounded(g, near * (8 * _first_whole(x)))
    return x - (near - ((near + large) - large))
