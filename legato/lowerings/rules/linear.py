"""Matrix products and the determinant."""

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.arithmetic import widened


def _scaled(x: Tensor, factor: float) -> Tensor:
    if x.is_float or factor == int(factor):
        return x * factor
    return x.astype(dtypes.FLOAT64) * factor


@lowering("Gemm")
def gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise ModelError(f"B must be a matrix, not of shape {dims.show(b.shape)}")
    dtype = a.dtype
    if alpha != 1:  # the product may fit in half precision only once it is scaled
        a, b = widened(a), widened(b)
    y = _scaled((a.mT if transA and a.rank > 1 else a) @ (b.mT if transB else b), alpha)
    if c is not None and beta != 0:
        bias = _scaled(c, beta)
        common = max(y.dtype, bias.dtype, key=lambda kind: (kind in dtypes.FLOATS, kind.itemsize))
        y = g.assume(y.astype(common) + bias.astype(common), y.shape)
    return y.astype(dtype)


@lowering("GroupedMatMul")
def grouped_matmul(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int = 0,
) -> Tensor:
    """Deals the selections into equal tiles, each of one group, for one batched product.

    Tiles are as high as an even split, so there are at most twice as many as groups, and at most
    half the work goes into padding however the groups are loaded.
    """
    count, groups = indices.size, weights.shape[0]
    height, tiles = dims.maximum(dims.ceil_div(count, groups), 1), dims.minimum(count, 2 * groups)
    group = indices.astype(dtypes.INT64).reshape(count)
    member = g.equal(group[:, None], g.arange(groups)).astype(dtypes.INT64)
    place = g.sum(g.cumsum(member, 0, exclusive=1) * member, 1)
    first_tile = g.cumsum((g.sum(member, 0) + (height - 1)) / height, 0, exclusive=1)
    slot = g.gather(first_tile, group) * height + place

    def dealt(size: dims.Dim, places: Tensor, values: Tensor) -> Tensor:
        return g.op("ScatterElements", g.full([size], 0, dtypes.INT64), places, values)

    token = g.expand(g.iota(indices.shape, 0), indices.shape).reshape(count)
    rows = g.gather(x, dealt(tiles * height, slot, token).reshape(tiles, height))
    matrices = g.gather(weights, dealt(tiles, slot / height, group))
    products = rows @ (matrices.mT if transB else matrices)
    y = g.gather(products.reshape(tiles * height, products.shape[2]), slot.reshape(*indices.shape))
    return y if bias is None else y + g.gather(bias, indices)


@lowering("Det")
@in_float32
def det(g: Builder, x: Tensor) -> Tensor:
    """Gaussian elimination, with masks in place of swaps.

    Each pivot is the largest element left. So zero pivots come last, which makes the gradient
    right for singular matrices too. Where picks the lines, as a product would spread an infinity.
    """
    if x.rank < 2:
        raise ModelError(f"Det takes matrices, not the shape {dims.show(x.shape)}")
    batch, n = x.shape[:-2], dims.same(x.shape[-2], x.shape[-1], "the sides of the matrix")
    count = dims.product(batch)
    if n == 0:
        return g.full(batch, 1, x.dtype)

    def choose(left: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """A mask for the line at `index`, and the sign of moving it before the others left."""
        lines = g.arange(n)
        passed = g.sum(left * (lines < index).astype(x.dtype), 1)
        return g.equal(lines, index).astype(x.dtype), 1 - 2 * (passed - 2 * g.floor(passed / 2))

    def eliminate(_: Tensor, a: Tensor, rows: Tensor, columns: Tensor, y: Tensor) -> list[Tensor]:
        left = rows[:, :, None] * columns[:, None]
        size = g.where((left > 0) & (abs(a) > 0), abs(a), left - 1)  # a NaN waits its turn
        best = g.op("ArgMax", size.reshape(count, n * n), axis=1)
        (row, row_sign), (column, column_sign) = choose(rows, best / n), choose(columns, best % n)
        in_row, in_column = row[:, :, None] > 0, column[:, None] > 0
        across = g.sum(g.where(in_row, a, 0), 1, keepdims=True)
        down, pivot = (g.sum(g.where(in_column, b, 0), 2, keepdims=True) for b in (a, across))
        a = a - down / g.where(g.equal(pivot, 0), 1, pivot) * across
        return [a, rows - row, columns - column, y * pivot.reshape(count) * row_sign * column_sign]

    every = g.full([count, n], 1, x.dtype)
    start = [x.reshape(count, n, n), every, every, g.full([count], 1, x.dtype)]
    return g.reshape(g.loop(n, start, eliminate)[-1], batch)
