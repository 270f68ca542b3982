"""Reductions, and their running forms."""

from collections.abc import Callable, Sequence

import numpy as np

from legato.ir import Builder, Dim, Tensor, dims, dtypes, shapes
from legato.lowerings.registry import formulas, in_float32, lowering

_LEAST_UNIT = 2.0**-10


def reduced_axes(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int = 0) -> list[int]:
    given = None if axes is None or axes.size == 0 else axes.ints()
    return shapes.reduced_axes(x.rank, given, noop_with_empty_axes)


def _real(x: Tensor) -> Tensor:
    return x if x.is_float else x.astype(dtypes.FLOAT64)


def _mirrored(x: Tensor) -> Tensor:
    """In the opposite order, without overflow. It is its own inverse."""
    if x.is_float:
        return -x
    if x.dtype == dtypes.BOOL:
        return ~x
    return dtypes.lowest(x.dtype) + dtypes.highest(x.dtype) - x


formulas(
    ArgMin=lambda g, x, **kw: g.op("ArgMax", _mirrored(x), **kw),
    ReduceMin=lambda g, x, *axes, **kw: _mirrored(g.op("ReduceMax", _mirrored(x), *axes, **kw)),
    ReduceL1=lambda g, x, *axes, **kw: g.op("ReduceSum", abs(x), *axes, **kw),
    ReduceSumSquare=in_float32(lambda g, x, *axes, **kw: g.op("ReduceSum", x * x, *axes, **kw)),
)


@lowering("ReduceMean")
@in_float32
def reduce_mean(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, **attrs: int
) -> Tensor:
    chosen = reduced_axes(x, axes, **attrs)
    count = dims.product(x.shape[axis] for axis in chosen)
    if x.is_float and g.in_halves and isinstance(count, int) and count:
        return g.sum(x * count**-0.5, chosen, keepdims) * count**-0.5  # the sum may overflow
    if x.is_float:
        return g.sum(x, chosen, keepdims) / count
    return _integer_mean(g, x, chosen, keepdims, dims.maximum(count, 1))


def _integer_mean(g: Builder, x: Tensor, axes: list[int], keepdims: int, count: Dim) -> Tensor:
    """Rounds toward zero. Quotients and remainders are summed apart, so that nothing overflows."""
    wide = x if x.dtype.itemsize == 8 else x.astype(dtypes.INT64)
    quotients = wide / count
    rest = g.sum((wide - quotients * count).astype(dtypes.INT64), axes, keepdims)
    fraction = rest % count
    floor = g.sum(quotients, axes, keepdims) + ((rest - fraction) / count).astype(wide.dtype)
    return (floor + ((floor < 0) & (fraction > 0)).astype(wide.dtype)).astype(x.dtype)


def norm_root(g: Builder, total: Tensor, p: float) -> Tensor:
    """The p-th root of a sum of powers. At 0 a root's slope is infinite, and a norm's is 0."""
    is_zero = g.equal(total, 0)
    total = g.where(is_zero, 1, total)
    return g.where(is_zero, 0, g.sqrt(total) if p == 2 else total ** (1 / p))


def unit_of(g: Builder, x: Tensor, axes: Sequence[int], least: float = 0) -> Tensor:
    """A divisor after which the squares that matter neither overflow nor vanish in float16."""
    return g.maximum(g.max(abs(x), axes, keepdims=True), max(least, _LEAST_UNIT))


@lowering("ReduceL2")
@in_float32
def reduce_l2(g: Builder, x: Tensor, axes: Tensor | None = None, **attrs: int) -> Tensor:
    if g.in_halves and x.is_float and x.size != 0:
        chosen = reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
        scaled = x / (unit := unit_of(g, x, chosen))
        y = g.sqrt(g.sum(scaled * scaled, chosen, keepdims=True)) * unit
        return y if attrs.get("keepdims", 1) else g.squeeze(y, chosen)
    return norm_root(g, g.op("ReduceSumSquare", _real(x), axes, **attrs), 2).astype(x.dtype)


@lowering("ReduceLogSum")
@in_float32
def reduce_log_sum(g: Builder, x: Tensor, axes: Tensor | None = None, **attrs: int) -> Tensor:
    return g.log(g.op("ReduceSum", _real(x), axes, **attrs)).astype(x.dtype)


def _shift(g: Builder, largest: Tensor) -> Tensor:
    """What to subtract to keep exp in range. Subtracting an infinity would make NaN."""
    largest = g.stop_gradient(largest)
    return g.where(abs(largest) < np.inf, largest, 0)


@lowering("ReduceLogSumExp")
@in_float32
def reduce_log_sum_exp(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, **attrs: int
) -> Tensor:
    chosen, real = reduced_axes(x, axes, **attrs), _real(x)
    shift = _shift(g, g.max(real, chosen, keepdims=True))
    y = g.log(g.sum(g.exp(real - shift), chosen, keepdims=True)) + shift
    return (y if keepdims else g.squeeze(y, chosen)).astype(x.dtype)


@lowering("ArgMax")
def arg_max(
    g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor | None:
    if not select_last_index:
        return None
    from_end = g.op("ArgMax", g.flip(x, axis), axis=axis, keepdims=keepdims)
    return g.size(x.shape[axis] - 1) - from_end


def _delayed(g: Builder, x: Tensor, axis: int, distance: Tensor, fill: float) -> Tensor:
    """`x` moved along an axis toward its end."""
    source = g.iota(x.shape, axis) - distance
    before_start = source < 0
    moved = g.gather(x, g.where(before_start, 0, source).reshape(x.shape[axis]), axis)
    return g.where(before_start, fill, moved)


def _running(
    g: Builder, x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor], neutral: float
) -> Tensor:
    """Every prefix under an associative op, in log2(n) rounds that each double the reach."""
    reaches = g.const(2 ** np.arange(40, dtype=np.int64))
    rounds = g.sum((reaches < x.shape[axis]).astype(dtypes.INT64))

    def double(i: Tensor, y: Tensor) -> list[Tensor]:
        return [combine(y, _delayed(g, y, axis, g.gather(reaches, i), neutral))]

    return g.loop(rounds, [x], double)[0]


def _around(g: Builder, x: Tensor, axis: Tensor) -> Tensor:
    """`x` as (before, along, after) an axis that is only known at run time."""
    place, sizes = axis.astype(dtypes.INT64).reshape() % x.rank, g.sizes(x.shape)
    positions = g.arange(x.rank)
    parts = g.stack([positions < place, g.equal(positions, place), positions > place], 0)
    return g.op("Reshape", x, g.prod(g.where(parts, sizes, 1), 1), allowzero=1)


@lowering("CumProd")
@in_float32
def cum_prod(
    g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    if axis.value is None:
        y = g.op("CumProd", _around(g, x, axis), g.size(1), exclusive=exclusive, reverse=reverse)
        return g.reshape(y, x.shape)
    along = dims.axis_index(axis.item(), x.rank)
    flipped = [along] if reverse else []
    factors = g.flip(x, flipped)
    if exclusive:
        factors = _delayed(g, factors, along, g.size(1), 1)
    return g.flip(_running(g, factors, along, Tensor.__mul__, 1), flipped)


@lowering("LogCumSumExp")
@in_float32
def log_cum_sum_exp(g: Builder, x: Tensor, *, axis: int = 0) -> Tensor:
    """One shift for the whole axis would lose the prefixes that lie far below its maximum."""

    def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
        shift = _shift(g, g.maximum(a, b))
        return g.log(g.exp(a - shift) + g.exp(b - shift)) + shift

    return _running(g, x, dims.axis_index(axis, x.rank), log_add_exp, -np.inf)
