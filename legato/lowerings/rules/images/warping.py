"""Ops that read an image at points that are computed."""

from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, Window, dims, dtypes, shapes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.images.interpolation import interpolate, neighbours
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.convolution import apply_filters


def _folded(g: Builder, positions: Tensor, size: Dim, padding: str, align_corners: int) -> Tensor:
    """The pixels that stand in for those outside the image."""
    if padding == "zeros":
        return positions
    if padding == "border":
        return clamp(g, positions, 0, size - 1)
    if padding != "reflection":
        raise ModelError(f"padding_mode '{padding}' is not valid")
    period = g.tensor(dims.maximum(2 * size - 2 * align_corners, 1), positions.dtype)
    rest = positions - g.floor(positions / period) * period
    return g.minimum(rest, period - (1 - align_corners) - rest)


@lowering("GridSample")
def grid_sample(
    g: Builder,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    if mode not in ("nearest", "linear", "cubic"):
        raise ModelError(f"mode '{mode}' is not valid")
    dims.same(grid.shape[-1], x.rank - 2, "the grid's coordinates and the input's spatial axes")
    wide = dtypes.accumulator(x.dtype if x.is_float else grid.dtype)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = g.gather(grid.astype(wide), x.rank - 3 - axis, grid.rank - 1) + 1
        points = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        near = neighbours(g, points, mode)
        positions = _folded(g, near.positions, size, padding_mode, align_corners)
        axes.append(near._replace(positions=positions))
    y = interpolate(g, x.astype(wide), g.iota(grid.shape[:-1], 0), axes)
    return g.moveaxis(y, -1, 1).astype(x.dtype)


@lowering("AffineGrid")
@in_float32
def affine_grid(g: Builder, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes = size.dims()[2:]
    columns = []
    for axis, n in enumerate(sizes):
        steps = 2 * g.iota(sizes, axis, theta.dtype)
        unit = steps / dims.maximum(n - 1, 1) if align_corners else (steps + 1) / n
        columns.append(g.expand(unit - 1, sizes))
    points = g.stack([*columns[::-1], g.full(sizes, 1, theta.dtype)], -1)
    grid = points.reshape(1, dims.product(sizes), len(sizes) + 1) @ theta.mT
    return grid.reshape(theta.shape[0], *sizes, len(sizes))


@lowering("DeformConv")
@in_float32
def deform_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attrs: Any,
) -> Tensor:
    batch, channels, *sizes = x.shape
    window = Window.for_conv(sizes, w.shape[2:], **attrs)
    shape = shapes.conv(x, w, bias, group=group, **window.attributes)
    # Each offset group is an image of its own, read at (taps, windows) points.
    points = (batch * offset_group, dims.product(window.kernel), dims.product(shape[2:]))
    offset = offset.reshape(*points[:2], window.rank, points[2])
    tables, axes = taps.window_tables(g, window, shape[2:]), []
    for axis, before in enumerate(window.before):
        regular = taps.flat_table(g, tables, [int(i == axis) for i in range(window.rank)]) - before
        axes.append(neighbours(g, g.gather(offset, axis, 2) + regular.astype(x.dtype)))
    images = x.reshape(points[0], channels // offset_group, *sizes)
    read = interpolate(g, images, g.iota(points, 0), axes)
    read = read if mask is None else read * mask.reshape(*points, 1)
    patches = g.moveaxis(read, -1, 1).reshape(batch, channels, *points[1:])
    return g.reshape(apply_filters(g, patches, w, bias, group), shape)
