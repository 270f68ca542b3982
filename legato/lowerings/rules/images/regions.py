"""Pooling over regions of interest.

All regions are read at once, at (row sample, column sample, region, bin row, bin column). Each bin
has as many samples as the largest one needs, and those it has no use for repeat its last.
"""

from collections.abc import Sequence

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.arithmetic import ceil, clamp
from legato.lowerings.rules.images.interpolation import neighbours, read_pixels, weighted_pixels

_ONES = (1,) * 5
_SAMPLES = (0, 1)


def _per_region(vector: Tensor) -> Tensor:
    return vector.reshape(1, 1, vector.shape[0], 1, 1)


def _bins(g: Builder, count: int, axis: int, like: Tensor) -> Tensor:
    return g.iota(dims.replaced(_ONES, 3 + axis, count), 3 + axis, like.dtype)


def _samples(g: Builder, counts: Tensor, axis: int) -> Tensor:
    """0, 1, ... up to the largest of `counts`, and at least one."""
    most = g.max(g.pad(counts.reshape(counts.size), [0], [1], 1)).astype(dtypes.INT64)
    steps = g.op("Range", g.size(0), most, g.size(1)).astype(counts.dtype)
    return g.unsqueeze(steps, [i for i in range(len(_ONES)) if i != axis])


@lowering("RoiAlign")
@in_float32
def roi_align(
    g: Builder,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode.lower() not in ("avg", "max"):
        raise ModelError(f"mode '{mode}' is not valid")
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 * is_centred
    axes, shares, grid = [], g.const(1, x.dtype), (output_height, output_width)
    for axis, (size, bins) in enumerate(zip(x.shape[2:], grid, strict=True)):
        start, end = (_per_region(g.gather(corners, i - axis, 1)) for i in (1, 3))
        width = (end - start if is_centred else g.maximum(end - start, 1)) / bins
        count = g.const([sampling_ratio], x.dtype)
        count = count if sampling_ratio > 0 else ceil(g, g.stop_gradient(width))
        sample, divisor = _samples(g, count, axis), g.maximum(count, 1)
        within_bin = (g.minimum(sample, divisor - 1) + 0.5) * width / divisor
        points = start + _bins(g, bins, axis, x) * width + within_bin
        near = neighbours(g, clamp(g, points, 0, size - 1))
        is_read = (points >= -1) & (points <= size) & (count > 0)
        axes.append(near._replace(positions=g.where(is_read, near.positions, -1)))
        shares = shares * (sample < count).astype(x.dtype) / divisor
    weighted = weighted_pixels(g, x, _per_region(batch_indices), axes)
    if mode.lower() == "max":  # of the weighted pixels and not of the samples, as in ONNX's test
        return g.moveaxis(g.max(weighted, range(4)), -1, 1)
    shares = g.unsqueeze(shares, 5)
    samples = g.sum(weighted, (0, 1))
    if sampling_ratio <= 0:  # a sample that is only repeated may be infinite
        samples = g.where(shares > 0, samples, 0)
    return g.moveaxis(g.sum(samples * shares, _SAMPLES), -1, 1)


@lowering("MaxRoiPool")
@in_float32
def max_roi_pool(
    g: Builder, x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    rois = g.stop_gradient(rois)
    corners = g.sign(rois) * g.floor(abs(rois) * spatial_scale + 0.5)
    positions = []
    for axis, (size, bins) in enumerate(zip(x.shape[2:], pooled_shape, strict=True)):
        first, last = (_per_region(g.gather(corners, i - axis, 1)) for i in (2, 4))
        width, index = g.maximum(last - first + 1, 1) / bins, _bins(g, bins, axis, x)
        start = g.maximum(first + g.floor(index * width), 0)
        end = g.minimum(first + ceil(g, (index + 1) * width), size)
        steps = g.minimum(start + _samples(g, end - start, axis), end - 1)
        positions.append(g.where(start < end, steps, -1))  # an empty bin reads 0
    images = _per_region(g.gather(rois, 0, 1)).astype(dtypes.INT64)
    return g.moveaxis(g.max(read_pixels(g, x, images, positions), _SAMPLES), -1, 1)
