"""Resize, one axis at a time.

A scale is kept as a ratio of integers wherever it can be, so that a point that lies exactly between
two pixels is found to lie there.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, DType, Tensor, dtypes, shapes
from legato.ir.dtypes import FLOAT32, INT64
from legato.ir.tensor import UnknownValue
from legato.lowerings.registry import lowering, record_of
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.guards import required
from legato.lowerings.rules.images import interpolation
from legato.lowerings.rules.windows import taps

# The settings under which enlarging by a whole factor repeats each pixel.
REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


class _Scale(NamedTuple):
    """An axis grows by `up / down` to `length`. They are int64 scalars, or else float32 ones."""

    up: Tensor
    down: Tensor
    length: Dim

    def whole_factor(self, size: Dim) -> int | None:
        """The scale, if it is known to be a whole number."""
        try:
            (up,), (down,) = self.up.dims(), self.down.dims()
        except UnknownValue:
            return None
        factor = 1 if up == down else up // down if down != 0 else 0
        is_whole = self.up.dtype == INT64 and up == factor * down and self.length == factor * size
        return factor if is_whole and isinstance(factor, int) else None


def _as_dim(g: Builder, scalar: Tensor) -> Dim:
    try:
        return scalar.dims()[0]
    except UnknownValue:
        return g.op("Range", g.size(0), scalar, g.size(1)).shape[0]


def _simplest_ratio(scale: np.float32) -> Fraction:
    """What a float32 stands for: 0.7 times 10 is 7, though the float32 0.7 is less than 7/10."""
    if not 0 < scale < np.inf:
        raise ModelError(f"scales must be positive, not {scale}")
    ratios = (Fraction(float(scale)).limit_denominator(10**digits) for digits in itertools.count())
    return next(ratio for ratio in ratios if np.float32(float(ratio)) == scale)


def _from_scales(g: Builder, scales: Tensor, lengths: Sequence[Dim]) -> list[_Scale]:
    if scales.value is not None:
        ratios = (_simplest_ratio(s).as_integer_ratio() for s in scales.value.astype(FLOAT32))
        return [_Scale(g.size(p), g.size(q), n * p // q) for (p, q), n in zip(ratios, lengths)]
    scales = required(g, scales, scales > 0, "scales must be positive")
    ups = (g.gather(g.stop_gradient(scales), i) for i in range(len(lengths)))
    return [
        _Scale(up, g.const(1.0), _as_dim(g, (up * n).astype(INT64))) for up, n in zip(ups, lengths)
    ]


def _from_sizes(g: Builder, sizes: Tensor, lengths: Sequence[Dim], policy: str) -> list[_Scale]:
    ratios = [(g.gather(sizes, i), g.size(n)) for i, n in enumerate(lengths)]
    if policy == "stretch":
        return [_Scale(up, down, _as_dim(g, up)) for up, down in ratios]
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"keep_aspect_ratio_policy '{policy}' is not valid")
    up, down = ratios[0]
    for p, q in ratios[1:]:
        is_better = p * down < up * q if policy == "not_larger" else p * down > up * q
        up, down = g.where(is_better, p, up), g.where(is_better, q, down)
    return [_Scale(up, down, _as_dim(g, (up * (2 * n) + down) / (down * 2))) for n in lengths]


def _points(g: Builder, scale: _Scale, size: Dim, transformation: str) -> tuple[Tensor, Tensor]:
    """Where each output lies in the input, as numerators and their denominator."""
    up, down, length = scale
    steps = g.arange(length, up.dtype)
    centres = (steps * 2 + 1) * down
    if transformation == "half_pixel":
        return centres - up, up * 2
    if transformation == "pytorch_half_pixel":
        return g.where(g.size(length) > 1, centres - up, 0), up * 2
    if transformation == "half_pixel_symmetric":
        return centres + up * (size - 1) - down * length, up * 2
    if transformation == "tf_half_pixel_for_nn":
        return centres, up * 2
    if transformation == "asymmetric":
        return steps * down, up
    if transformation == "align_corners":
        return steps * (size - 1), g.tensor(length - 1, up.dtype)
    raise ModelError(f"coordinate_transformation_mode '{transformation}' is not valid")


def _cropped_points(g: Builder, start: Tensor, end: Tensor, length: Dim, size: Dim) -> Tensor:
    gaps = g.tensor(length - 1, start.dtype)
    spread = g.arange(length, start.dtype) * (end - start) * (size - 1) / g.maximum(gaps, 1)
    return g.where(gaps > 0, start * (size - 1) + spread, (start + end) * (size - 1) / 2)


def _split(g: Builder, points: Tensor, divisor: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """The pixel at or below each point, and the fraction of the way to the next."""
    divisor = g.where(divisor > 0, divisor, 1)
    if points.is_float:
        below = g.floor(g.stop_gradient(points / divisor))
        return below.astype(INT64), (points / divisor - below).astype(dtype)
    rest = points % divisor
    return (points - rest) / divisor, rest.astype(dtype) / divisor.astype(dtype)


def _nearest(g: Builder, below: Tensor, fraction: Tensor, mode: str) -> Tensor:
    if mode == "floor":
        return below
    if mode not in ("round_prefer_floor", "round_prefer_ceil", "ceil"):
        raise ModelError(f"nearest_mode '{mode}' is not valid")
    threshold = 0 if mode == "ceil" else 0.5
    goes_up = fraction >= threshold if mode == "round_prefer_ceil" else fraction > threshold
    return below + goes_up.astype(INT64)


class _Filter(NamedTuple):
    """The attributes that say how an axis is read between its pixels."""

    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    def apply(
        self, g: Builder, x: Tensor, axis: int, below: Tensor, fraction: Tensor, scale: _Scale
    ) -> Tensor:
        size = x.shape[axis]
        if self.mode == "nearest":
            nearest = _nearest(g, below, fraction, self.nearest_mode)
            return g.gather(x, taps.clamped(g, nearest, size), axis)
        support = interpolation.RADIUS[self.mode]
        radius: Dim = support
        stretch = g.const(1, x.dtype)
        if self.antialias:  # the kernel widens by as much as the axis shrinks
            up, down = (g.maximum(n.astype(FLOAT32), 1e-9) for n in scale[:2])
            radius = _as_dim(g, -g.floor(g.maximum(down / up, 1) * -support).astype(INT64))
            stretch = g.minimum(scale.up.astype(x.dtype) / down.astype(x.dtype), 1)
        offsets = interpolation.neighbour_offsets(g, radius, fraction)
        distances = interpolation.distances(g, offsets, fraction) * stretch
        weights = interpolation.kernel_weights(g, distances, self.mode, self.cubic_coeff_a)
        positions = below + offsets.astype(INT64)
        if self.antialias:
            weights = g.where(distances < support, weights, 0)
        if self.exclude_outside:
            weights = g.where(taps.within(positions, size), weights, 0)
        if self.antialias or self.exclude_outside:
            total = g.sum(weights, 0, keepdims=True)
            weights = weights / g.where(g.equal(total, 0), 1, total)
        # 0 times infinity is NaN, so a tap without weight adds a trace of a pixel that has some.
        is_idle = g.equal(weights, 0)
        positions = taps.clamped(g, g.where(is_idle, below, positions), size)
        weights = weights + is_idle.astype(x.dtype) * 2.0**-60
        weights = weights.reshape(*weights.shape, *(1,) * (x.rank - axis - 1))
        if self.antialias:
            return g.sum(g.gather(x, positions, axis) * weights, axis)
        first, *others = (
            g.gather(x, g.gather(positions, i), axis) * g.gather(weights, i)
            for i in range(2 * support)
        )
        return sum(others, first)


def _repeated(g: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = g.expand(g.unsqueeze(x, axis + 1), (*head, size, times, *tail))
    return copies.reshape(*head, size * times, *tail)


def _is_given(operand: Tensor | None) -> bool:
    return operand is not None and operand.size != 0


def _factors(
    g: Builder, scales: Tensor | None, sizes: Tensor | None, lengths: Sequence[Dim], policy: str
) -> list[_Scale]:
    given = sizes if _is_given(sizes) else scales
    if given is None or (given.is_static and given.size != len(lengths)):
        raise ModelError(f"it needs either scales or sizes, one for each of {len(lengths)} axes")
    if given is sizes:
        return _from_sizes(g, given, lengths, policy)
    return _from_scales(g, given, lengths)


@lowering("Resize")
def resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    **attrs: Any,
) -> Tensor:
    kernel = record_of(_Filter, attrs)
    is_nearest = kernel.mode == "nearest"
    if not is_nearest and kernel.mode not in interpolation.RADIUS:
        raise ModelError(f"mode '{kernel.mode}' is not valid")
    axes = shapes.distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    lengths = [x.shape[axis] for axis in axes]
    factors = _factors(g, scales, sizes, lengths, keep_aspect_ratio_policy)
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    if crops and not _is_given(roi):
        raise ModelError("tf_crop_and_resize needs a roi")
    wide = dtypes.accumulator(x.dtype) if x.is_float else FLOAT32
    y, inside = x if is_nearest else x.astype(wide), g.const(True)
    # The last axis is the slowest to gather along, so it goes first, before an image has grown.
    for index, axis in sorted(enumerate(axes), key=lambda entry: -entry[1]):
        scale, size = factors[index], lengths[index]
        factor = scale.whole_factor(size)
        if crops and roi is not None:
            start, end = (g.gather(roi, i) for i in (index, index + len(axes)))
            if factor == 1 and start.value is not None and (start.item(), end.item()) == (0, 1):
                continue
            start, end = (t.astype(dtypes.accumulator(t.dtype)) for t in (start, end))
            points = _cropped_points(g, start, end, scale.length, size)
            inside &= taps.per_channel((points >= 0) & (points <= size - 1), x.rank - axis - 1)
            below, fraction = _split(g, points, g.const(1, points.dtype), wide)
        elif factor == 1:
            continue
        elif factor and is_nearest and (transformation, kernel.nearest_mode) in REPEATING:
            y = _repeated(g, y, axis, factor)
            continue
        else:
            below, fraction = _split(g, *_points(g, scale, size, transformation), wide)
        y = kernel.apply(g, y, axis, below, fraction, scale)
    y = g.where(inside, y, extrapolation_value) if crops else y
    if y.dtype != x.dtype and x.dtype in dtypes.INTEGERS:
        y = clamp(g, g.round(y), dtypes.lowest(x.dtype), dtypes.highest(x.dtype))
    return y.astype(x.dtype)


@lowering("Upsample")
def upsample(g: Builder, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """Also opset 10's Resize, whose nearest pixel is the next one on an axis that shrinks."""
    attrs = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return g.op("Resize", x, None, scales, **attrs)
    for bound, rounding in ((g.minimum, "ceil"), (g.maximum, "floor")):
        part = bound(scales, 1)
        if part.value is None or (part.value != 1).any():
            x = g.op("Resize", x, None, part, nearest_mode=rounding, **attrs)
    return x
