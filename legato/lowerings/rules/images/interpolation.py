"""Interpolation weights, and reading an image between its pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.rules.windows import taps

RADIUS = {"linear": 1, "cubic": 2}  # how many pixels on each side have a weight


class Neighbours(NamedTuple):
    """The pixels that some points read along one axis. The first axis counts a point's pixels."""

    positions: Tensor
    weights: Tensor


def neighbour_offsets(g: Builder, radius: Dim, like: Tensor) -> Tensor:
    """From the pixel at or below a point, along a new axis before those of `like`."""
    return (g.iota((2 * radius, *like.shape), 0) + (1 - radius)).astype(like.dtype)


def distances(g: Builder, offsets: Tensor, fraction: Tensor) -> Tensor:
    """Not by Abs, whose slope of 0 at 0 would be wrong for a point that lies on a pixel."""
    return (offsets - fraction) * ((offsets > 0).astype(offsets.dtype) * 2 - 1)


def kernel_weights(g: Builder, d: Tensor, mode: str, a: float = -0.75) -> Tensor:
    """The triangle, or Keys' cubic with the coefficient `a`, at distances within the radius."""
    if mode == "linear":
        return 1 - d
    return g.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def neighbours(g: Builder, points: Tensor, mode: str = "linear") -> Neighbours:
    """The positions are whole numbers of the points' type, and may lie outside the image."""
    if mode == "nearest":
        nearest = g.unsqueeze(g.round(g.stop_gradient(points)), 0)
        return Neighbours(nearest, g.full((1,) * nearest.rank, 1, points.dtype))
    below = g.floor(g.stop_gradient(points))
    offsets = neighbour_offsets(g, RADIUS[mode], points)
    positions, fraction = below + offsets, points - below
    return Neighbours(positions, kernel_weights(g, distances(g, offsets, fraction), mode))


def read_pixels(g: Builder, x: Tensor, images: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """The channels of `x` at `images` and `positions`, which broadcast; 0 outside the image.

    The channels come last, so that Gather copies whole rows.
    """
    batch, channels, *sizes = x.shape
    pixels = batch * dims.product(sizes)
    row, valid = images, g.const(True)
    for position, size in zip(positions, sizes, strict=True):
        inside = taps.within(position, size)  # before the cast, which NaN would not survive
        row = row * size + g.where(inside, position, 0).astype(dtypes.INT64)
        valid = valid & inside
    rows = g.pad(g.moveaxis(x, 1, -1).reshape(pixels, channels), [0, 0], [1, 0])
    return g.gather(rows, g.where(valid, row, pixels))


def weighted_pixels(g: Builder, x: Tensor, images: Tensor, axes: Sequence[Neighbours]) -> Tensor:
    """Each point's weighted neighbours, as (one axis for each of `axes`, *points, channels)."""
    positions, weights = [], g.const(1, x.dtype)
    for axis, near in enumerate(axes):
        others = [i for i in range(len(axes)) if i != axis]
        positions.append(g.unsqueeze(near.positions, others))
        weights = weights * g.unsqueeze(near.weights, others)
    return read_pixels(g, x, images, positions) * weights[..., None]


def interpolate(g: Builder, x: Tensor, images: Tensor, axes: Sequence[Neighbours]) -> Tensor:
    """The values at the points, as (*points, channels)."""
    return g.sum(weighted_pixels(g, x, images, axes), range(len(axes)))
