"""LayerNormalization and RMSNormalization, where an exporter has spelled them out.

A norm is first raised with a scale of ones. Its own scale and bias are folded in as they are met.
"""

from collections.abc import Iterator

import numpy as np

from legato.convert.fuse.fuser import FLOAT, Fuser, fusion
from legato.ir import Node, Tensor, dims, dtypes
from legato.ir.match import KNOWN, SCALAR, Match, Pattern, op, var


def _uncast(x: Tensor) -> Tensor:
    while (cast := x.made_by("Cast")) and cast.inputs[0].known_dtype == x.known_dtype:
        x = cast.inputs[0]
    return x


def _numerator_again(y: Tensor, bound: Match) -> Iterator[Match]:
    """Exporters compute `x - mean` twice, and cast a tensor to the type that it has."""
    a, b = _uncast(y), _uncast(bound["numerator"])
    first, second = a.made_by("Sub"), b.made_by("Sub")
    if a is b or (first and second and first.inputs == second.inputs):
        yield bound


def _mean(x: Pattern, name: str) -> Pattern:
    mean = op("ReduceMean", x, KNOWN).named(name)
    return mean.given(lambda found: _first_axis(found.node(name)))


def _first_axis(mean: Node) -> int | None:
    """Counted from the end, if the mean is over the last axes and keeps them."""
    x, axes = mean.inputs
    if x.known_shape is None or not mean.attrs.get("keepdims", 1):
        return None
    chosen = sorted(axis % x.rank - x.rank for axis in axes.ints())
    return chosen[0] if chosen and chosen == list(range(-len(chosen), 0)) else None


def _over_root_mean_square(numerator: Pattern) -> Pattern:
    d, again = numerator.named("numerator"), Pattern(_numerator_again)
    variance = _mean(again * again | again**2, "mean_square") + SCALAR.named("epsilon")
    root = op("Sqrt", variance)
    return d / root | d * (1 / root | op("Reciprocal", root) | variance**-0.5)


# The two ops take their statistics in float32.
_X = FLOAT.where(lambda x: x.dtype != dtypes.FLOAT64).named("x")
_ONES = KNOWN.where(lambda x: (x.numpy() == 1).all())


@fusion(_over_root_mean_square(_X - _mean(_X, "mean")), needs="LayerNormalization")
def layer_norm(g: Fuser, found: Match) -> Tensor | None:
    if _first_axis(found.node("mean")) != _first_axis(found.node("mean_square")):
        return None
    return _norm(g, "LayerNormalization", found)


@fusion(_over_root_mean_square(_X), needs="RMSNormalization")
def rms_norm(g: Fuser, found: Match) -> Tensor | None:
    return _norm(g, "RMSNormalization", found)


def _norm(g: Fuser, name: str, found: Match) -> Tensor | None:
    x, axis = found["x"], _first_axis(found.node("mean_square"))
    if not dims.is_static(x.shape[axis:]):
        return None
    ones = g.const(np.ones(tuple(map(int, x.shape[axis:])), x.dtype))
    return g.op(name, x, ones, axis=axis, epsilon=float(found["epsilon"].item()))


_UNSCALED = op(("LayerNormalization", "RMSNormalization"), var("x"), _ONES.named("scale"))
_SCALED = op("LayerNormalization", var("x"), var("scale"))


@fusion(_UNSCALED.named("norm") * var("parameter"), absorbs="norm")
def scale_of_norm(g: Fuser, found: Match) -> Tensor | None:
    scale = _like_scale(g, found)
    return None if scale is None else g.again(found.node("norm"), found["x"], scale)


@fusion(_SCALED.named("norm") + var("parameter"), absorbs="norm")
def bias_of_norm(g: Fuser, found: Match) -> Tensor | None:
    bias = _like_scale(g, found)
    return None if bias is None else g.again(found.node("norm"), found["x"], found["scale"], bias)


def _like_scale(g: Fuser, found: Match) -> Tensor | None:
    """The parameter in the shape of the norm's scale, if it fits and the norm has no bias yet."""
    parameter, scale = found["parameter"], found["scale"]
    padded = (1,) * (parameter.rank - scale.rank) + scale.shape
    fits = parameter.shape == padded and parameter.rank <= found["norm"].rank
    has_bias = found.node("norm").input(2) is not None
    return g.reshape(parameter, scale.shape) if fits and not has_bias else None
