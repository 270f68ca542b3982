"""The primitives that select, move and sum, in terms of other ops, for a target that lacks them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import Builder, Tensor, dims, dtypes, shapes
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.operands import is_dequantized, is_repeated
from legato.lowerings.registry import in_float32
from legato.lowerings.rules.padding import added_and_cut
from legato.lowerings.rules.reductions import reduced_axes


@substitute("Where")
def where_by_arithmetic(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype == dtypes.BOOL:
        return g.where(condition, a, b)
    if a.dtype in dtypes.INTEGERS:
        return b + condition.astype(a.dtype) * (a - b)
    return None


@substitute("Where")
def where_by_gather(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Picks from both sides, laid end to end. Unlike a product with a mask, it is exact at NaN."""
    shape = shapes.elementwise(condition, a, b)
    both = g.concat([g.expand(x, shape).reshape(-1) for x in (b, a)], 0)
    size = dims.product(shape)
    jumps = g.expand(condition.astype(np.int64), shape).reshape(size) * size
    return g.gather(both, g.arange(size) + jumps).reshape(*shape)


@substitute("Expand")
def expand_by_tile(g: TargetBuilder, x: Tensor, shape: Tensor) -> Tensor | None:
    wanted = shapes.expand(x, shape)
    if len(wanted) > (g.target.max_rank or len(wanted)):  # Tile's formula would add yet more axes
        return None
    x = g.unsqueeze(x, range(len(wanted) - x.rank))
    repeats = [1 if n == m else m if n == 1 else m // n for n, m in zip(x.shape, wanted)]
    return g.assume(g.op("Tile", x, g.sizes(repeats)), wanted)


@substitute("Expand")
def expand_by_product(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    ones = g.op("ConstantOfShape", shape, value=np.ones(1, x.dtype))
    return x & ones if x.dtype == dtypes.BOOL else x * ones


@substitute("Expand")
def expand_by_broadcasting(g: Builder, x: Tensor, shape: Tensor) -> Tensor | None:
    """A product with stored ones, which have only the axes that grow."""
    wanted = shapes.expand(x, shape)
    if not dims.is_static((*wanted, *x.shape)) or x.dtype == dtypes.BOOL:
        return None
    have = (1,) * (len(wanted) - x.rank) + x.shape
    return x * g.full([1 if n == m else m for n, m in zip(have, wanted)], 1, x.dtype)


@substitute("Expand")
def expand_by_gather(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    wanted = shapes.expand(x, shape)
    x = g.unsqueeze(x, range(len(wanted) - x.rank))
    for axis, (n, m) in enumerate(zip(x.shape, wanted)):
        if n != m:
            x = g.gather(x, g.arange(m) * 0 if n == 1 else g.arange(m) % n, axis)
    return g.assume(x, wanted)


def _reshaped(g: Builder, x: Tensor, shape: Sequence[dims.Dim]) -> Tensor:
    """Always a Reshape, where `g.reshape` may emit Squeeze or Unsqueeze."""
    spelled = [n if isinstance(n, int) and n else -1 for n in shape]
    if spelled.count(-1) <= 1:
        return g.assume(g.op("Reshape", x, g.const(spelled)), shape)
    return g.assume(g.op("Reshape", x, g.sizes(shape), allowzero=1), shape)


substitute("Squeeze")(lambda g, x, axes=None: _reshaped(g, x, shapes.squeeze(x, axes)))
substitute("Unsqueeze")(lambda g, x, axes: _reshaped(g, x, shapes.unsqueeze(x, axes)))


@substitute("Pad")
def pad_by_concat(
    g: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, *axes: Tensor, **attrs: str
) -> Tensor | None:
    if axes or attrs.get("mode", "constant") != "constant":
        return None
    fill = g.const(0, x.dtype) if value is None or value.size == 0 else value.reshape()
    added, cut = added_and_cut(g, pads)
    for axis in range(x.rank):
        before, after = (
            [] if n == 0 else [g.expand(fill, dims.replaced(x.shape, axis, n))]
            for n in added[axis :: x.rank]
        )
        x = g.concat([*before, x, *after], axis)
        first, last = cut[axis :: x.rank]
        x = g.narrow(x, axis, first, x.shape[axis] - first - last)
    return x


@substitute("Pad")
def fed_pads_by_gather(
    g: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, *axes: Tensor, **attrs: str
) -> Tensor | None:
    """With one Range for each axis, and so no empty tensor where a pad is 0."""
    if axes or pads.is_known:
        return None
    mode = attrs.get("mode", "constant")
    fill = g.const(0, x.dtype) if value is None or value.size == 0 else value.reshape()
    added, cut, sizes = g.maximum(pads, 0), g.maximum(-pads, 0), x.shape
    for axis, size in enumerate(sizes):
        before, after, first, last = (
            g.gather(y, index) for y in (added, cut) for index in (axis, x.rank + axis)
        )
        left = g.size(size) - first - last
        places = g.op("Range", g.size(0), before + left + after, g.size(1)) - before
        if mode == "constant":  # which is appended to the axis
            x = g.concat([x, g.expand(fill, dims.replaced(x.shape, axis, 1))], axis)
            places = g.where((places < 0) | ~(places < left), g.size(size), places + first)
        elif mode == "edge":
            places = g.minimum(g.maximum(places, 0), left - 1) + first
        elif mode == "wrap":
            places = places % left + first
        else:
            period = g.maximum(2 * left - 2, 1)
            places = g.minimum(places % period, period - places % period) + first
        x = g.gather(x, places, axis)
    return x


@substitute("CumSum")
@in_float32
def cumsum_by_doubling(
    g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    """Each step adds the sums so far to themselves, twice as far along as the step before."""
    along = dims.axis_index(axis.item(), x.rank)
    size = x.shape[along]

    def shifted(y: Tensor, distance: Tensor) -> Tensor:
        ahead, behind = (-distance, distance) if reverse else (distance, -distance)
        unit = g.const(np.eye(x.rank, dtype=np.int64)[along])
        padded = g.op("Pad", y, g.concat([unit * ahead, unit * behind], 0))
        return g.assume(padded, x.shape)

    if exclusive:
        x = shifted(x, g.size(dims.minimum(size, 1)))
    if isinstance(size, int):
        for step in range(max(size - 1, 0).bit_length()):
            x = x + shifted(x, g.size(2**step))
        return x
    steps = g.sum((g.const(2 ** np.arange(62)) < size).astype(np.int64))
    return g.loop(steps, [x, g.size(1)], lambda _, y, far: [y + shifted(y, far), far + far])[0]


@substitute("Range")
def range_upwards(
    g: Builder, start: Tensor, limit: Tensor, delta: Tensor, **attrs: int
) -> Tensor | None:
    if delta.value is None or delta.value >= 0:
        return None
    return 0 - g.op("Range", 0 - start, 0 - limit, g.const(-delta.value), **attrs)


@substitute("Range")
def range_by_cumsum(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, **_: int) -> Tensor:
    (count,) = shapes.range_(start, limit, delta)
    if not g.can_compute(count):
        steps = (limit - start).astype(np.float64) / delta.astype(np.float64)
        length = g.maximum(-g.floor(-steps), 0).astype(np.int64).reshape(1)
    else:
        length = g.sizes([count])
    ones = g.op("Expand", g.const(1), length)
    return start + g.cumsum(ones, 0, exclusive=1).astype(start.dtype) * delta


@substitute("ReduceSum")
@in_float32
def sum_by_matmul(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, **attrs: int
) -> Tensor:
    reduced = reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
    for axis in reduced:
        total = g.moveaxis(x, axis, -1) @ g.full((x.shape[axis], 1), 1, x.dtype)
        x = g.moveaxis(total, -1, axis)
    return x if keepdims else g.squeeze(x, reduced)


@substitute("AveragePool", "Pad", "ReduceMean", "ReduceSum")
def after_decoding(
    g: Builder, x: Tensor, *others: Tensor | None, op_type: str, **attrs: Any
) -> Tensor | None:
    """The Max keeps an engine from applying the op to the codes."""
    return g.op(op_type, g.op("Max", x, x), *others, **attrs) if is_dequantized(x) else None


@substitute("Conv", "MatMul")
def product_of_copies(
    g: Builder, a: Tensor, b: Tensor, *bias: Tensor | None, op_type: str, **attrs: Any
) -> Tensor | None:
    """An engine may skip the repeating of an operand, even along the axis that is summed."""
    if not (is_repeated(a) or is_repeated(b)):
        return None
    copies = (g.op("Max", x, x) if is_repeated(x) else x for x in (a, b))
    return g.op(op_type, *copies, *bias, **attrs)


@substitute("MatMul")
def matmul_by_gemm(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    if b.rank != 2:
        return None
    rows = a.reshape(dims.product(a.shape[:-1]), a.shape[-1])
    return g.op("Gemm", rows, b).reshape(*shapes.matmul(a, b))


@substitute("MatMul")
def matmul_by_einsum(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    is_alike = min(a.rank, b.rank) > 1 and a.shape[:-2] == b.shape[:-2]
    return g.op("Einsum", a, b, equation="...ij,...jk->...ik") if is_alike else None
