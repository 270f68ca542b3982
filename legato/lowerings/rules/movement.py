"""Ops that make, move or reshape elements without arithmetic."""

import itertools
from collections.abc import Sequence

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Shape, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.guards import is_fed, required


def counts(g: Builder, x: Tensor) -> Shape:
    """The elements of a tensor of sizes as dimensions, also if only the run will tell them."""
    if x.value is not None or x.content is not None:
        return x.dims()
    flat = x.astype(dtypes.INT64).reshape(-1)
    ranges = (g.op("Range", g.size(0), g.gather(flat, i), g.size(1)) for i in range(x.size))
    return tuple(steps.shape[0] for steps in ranges)


def _not_negative(g: Builder, x: Tensor, name: str) -> Tensor:
    return x if x.content is not None else required(g, x, x > -1, f"{name} cannot be negative")


def from_the_front(g: Builder, indices: Tensor, size: Dim) -> Tensor:
    """Indices with the negative ones counted from the end. Nothing is checked."""
    indices = indices.astype(dtypes.INT64)
    return g.where(indices < 0, indices + size, indices)


@lowering("ConstantOfShape")
def constant_of_shape(g: Builder, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    return g.op("Expand", g.const(0.0 if value is None else value.reshape(())), shape)


@lowering("Shape")
def part_of_shape(
    g: Builder, x: Tensor, *, start: int = 0, end: int | None = None
) -> Tensor | None:
    if start == 0 and end is None:
        return None
    stop = np.iinfo(np.int64).max if end is None else end
    return g.op("Slice", g.op("Shape", x), g.const([start]), g.const([stop]))


@lowering("Size")
def size(g: Builder, x: Tensor) -> Tensor:
    if x.known_shape is None:
        return g.op("ReduceProd", g.op("Shape", x), keepdims=0)
    return g.size(x.size)


@lowering("Flatten")
def flatten(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


def split_lengths(g: Builder, total: Dim, sizes: Tensor | None, parts: int) -> Shape:
    """Without sizes, the parts are equal but for a shorter last one."""
    if sizes is None:
        part = dims.ceil_div(total, parts)
        lengths = (*[part] * (parts - 1), total - part * (parts - 1))
    else:
        if is_fed(sizes):
            holds = (sizes > -1) & g.equal(g.sum(sizes.astype(dtypes.INT64)), total)
            sizes = required(g, sizes, holds, "the sizes of the parts must add up to the axis")
        lengths = counts(g, sizes)
    if len(lengths) != parts or any(isinstance(n, int) and n < 0 for n in lengths):
        raise ModelError(f"cannot split {total} elements into {parts} parts of {list(lengths)}")
    dims.same(sum(lengths), total, "the sum of the parts and the size of the axis")
    return lengths


def cut(g: Builder, x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    starts = itertools.accumulate(lengths, initial=0)
    return [g.narrow(x, axis, start, length) for start, length in zip(starts, lengths)]


@lowering("Split")
def split(
    g: Builder,
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    lengths = split_lengths(g, x.shape[dims.axis_index(axis, x.rank)], sizes, outputs)
    return cut(g, x, axis, lengths)


@lowering("Tile")
def tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    times = counts(g, _not_negative(g, repeats, "repeats"))
    if len(times) != x.rank:
        raise ModelError(f"{len(times)} repeats do not fit rank {x.rank}")
    tiled = [axis for axis, count in enumerate(times) if count != 1]
    spread = g.unsqueeze(x, [axis + i for i, axis in enumerate(tiled)])
    copies = [m for count, n in zip(times, x.shape) for m in ([n] if count == 1 else [count, n])]
    return g.reshape(g.expand(spread, copies), [count * n for count, n in zip(times, x.shape)])


def _blocks(size: Dim, block: int) -> Dim:
    if block < 1 or (isinstance(size, int) and size % block):
        raise ModelError(f"blocks of {block} do not divide a size of {size}")
    return size // block


def _is_depth_last(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"mode must be DCR or CRD, not '{mode}'")
    return mode == "DCR"


@lowering("DepthToSpace")
def depth_to_space(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, h, w), b = x.shape, blocksize
    c = _blocks(channels, b * b)
    if _is_depth_last(mode):
        y = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, c, h * b, w * b)


@lowering("SpaceToDepth")
def space_to_depth(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, height, width), b = x.shape, blocksize
    h, w = _blocks(height, b), _blocks(width, b)
    perm = (0, 3, 5, 1, 2, 4) if _is_depth_last(mode) else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h, b, w, b).transpose(*perm).reshape(n, c * b * b, h, w)


def _diagonals(g: Builder, shape: Shape) -> Tensor:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return g.iota(shape, 1) - g.iota(shape, 0)


@lowering("Trilu")
def trilu(g: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals, edge = _diagonals(g, x.shape[-2:]), 0 if k is None else k.reshape()
    return g.where(diagonals < edge if upper else diagonals > edge, 0, x)


@lowering("EyeLike")
def eye_like(g: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ModelError(f"the input must be a matrix, not of shape {dims.show(x.shape)}")
    ones = g.equal(_diagonals(g, x.shape), k)
    return ones.astype(x.dtype if dtype is None else dtypes.from_onnx(dtype))


@lowering("OneHot")
def one_hot(
    g: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    (classes,) = counts(g, _not_negative(g, depth.reshape(), "the depth"))
    hot = g.unsqueeze(from_the_front(g, indices, classes), axis)
    is_on = g.equal(hot, g.iota(dims.replaced(hot.shape, axis, classes), axis))
    return g.where(is_on, g.gather(values, 1), g.gather(values, 0))
