"""Ops on tensors of fewer axes, for a target that limits the rank.

Each rule reshapes its operands, and reshapes the result back. Where that has too many axes, the
next such rule reads what is behind it, and the Reshape dies.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from legato.ir import Builder, Dim, Tensor, dims, shapes, traits
from legato.ir.dims import product
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.layouts import PACKING, resembles_packing, resembles_unpacking
from legato.lowerings.rules.reductions import reduced_axes


def viewed(x: Tensor, *shape: Dim) -> Tensor:
    """Reshaped, from the tensor behind any reshapes that made it."""
    source = x.behind(traits.RESHAPES)
    return (x if source.known_shape is None else source).reshape(*shape)


def around(x: Tensor, first: int, last: int | None = None) -> Tensor:
    """With three axes: those before `first`, those up to `last`, and the rest, each merged."""
    stop = 1 + (first if last is None else last)
    return viewed(x, *map(product, (x.shape[:first], x.shape[first:stop], x.shape[stop:])))


def runs(values: Sequence[int]) -> list[list[int]]:
    """The runs of consecutive values: [4, 5, 0] gives [[4, 5], [0]]."""
    groups = itertools.groupby(enumerate(values), lambda entry: entry[1] - entry[0])
    return [[value for _, value in group] for _, group in groups]


def _aligned(x: Tensor, rank: int) -> dims.Shape:
    return (1,) * (rank - x.rank) + x.shape


@substitute(*traits.ELEMENTWISE)
def with_merged_axes(g: Builder, *inputs: Tensor, op_type: str, **attrs: Any) -> Tensor | None:
    """Neighbouring axes merge where each operand has both, or is broadcast along both."""
    shape = shapes.elementwise(*inputs)
    columns = [c for c in zip(shape, *(_aligned(x, len(shape)) for x in inputs)) if c[0] != 1]
    if any(n not in (1, column[0]) for column in columns for n in column):
        return None
    groups = itertools.groupby(columns, lambda column: [n == 1 for n in column])
    merged = [list(map(product, zip(*group))) for _, group in groups] or [[1] * (1 + len(inputs))]
    if len(merged) == len(shape):
        return None
    operands = (viewed(x, *sizes) for x, sizes in zip(inputs, list(zip(*merged))[1:]))
    return g.op(op_type, *operands, **attrs).reshape(*shape)


@substitute(*traits.ELEMENTWISE)
def with_equal_ranks(g: Builder, *inputs: Tensor, op_type: str, **attrs: Any) -> Tensor | None:
    rank = max(x.rank for x in inputs)
    if all(x.rank == rank for x in inputs):
        return None
    return g.op(op_type, *(g.unsqueeze(x, range(rank - x.rank)) for x in inputs), **attrs)


@substitute(*traits.ELEMENTWISE)
def without_broadcasting(g: Builder, *inputs: Tensor, op_type: str, **attrs: Any) -> Tensor | None:
    shape = shapes.elementwise(*inputs)
    if all(x.shape == shape for x in inputs):
        return None
    whole = [g.expand(x, shape) for x in inputs]
    if len(shape) > 2 and dims.is_static(shape):
        whole = [viewed(x, product(shape)) for x in whole]
    return g.op(op_type, *whole, **attrs).reshape(*shape)


@substitute("QuantizeLinear", "DequantizeLinear")
def rounding_of_source(
    g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, op_type: str, **attrs: Any
) -> Tensor | None:
    source = x.behind(traits.RESHAPES)
    if source is x or source.known_shape is None or scale.size != 1 or attrs.get("block_size"):
        return None
    attrs.pop("axis", None)
    return g.op(op_type, source, scale, zero, **attrs).reshape(*x.shape)


@substitute("Reshape")
def reshape_of_source(g: Builder, x: Tensor, shape: Tensor, **attrs: int) -> Tensor | None:
    wanted = shapes.reshape(x, shape, **attrs)
    is_chained = x.behind(traits.RESHAPES) is not x
    return viewed(x, *wanted) if is_chained and all(map(g.can_compute, wanted)) else None


@substitute("Reshape")
def reshape_without_inferring(g: Builder, x: Tensor, shape: Tensor, **attrs: int) -> Tensor | None:
    if shape.value is None or -1 not in (given := list(shape.ints())):
        return None
    size = shapes.reshape(x, shape, **attrs)[axis := given.index(-1)]
    if not isinstance(size, int) or size == 0:
        return None
    return g.op("Reshape", x, g.const([*given[:axis], size, *given[axis + 1 :]]), **attrs)


@substitute("Reshape")
def reshape_without_allowzero(
    g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0
) -> Tensor | None:
    wanted = shapes.reshape(x, shape, allowzero=allowzero)
    is_safe = all(dims.at_least(n, 1) for n in wanted)
    return g.assume(g.op("Reshape", x, g.sizes(wanted)), wanted) if is_safe else None


@substitute("Reshape", inexact="for empty tensors")
def reshape_of_nonempty(g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Any:
    wanted = shapes.reshape(x, shape, allowzero=allowzero)
    if 0 in wanted or not all(map(g.can_compute, wanted)):
        return g.op("Reshape", x, shape) if allowzero and 0 not in wanted else None
    return g.assume(g.op("Reshape", x, g.sizes(wanted)), wanted)


@substitute("Reshape", "Unsqueeze")
def between_negations(
    g: Builder, x: Tensor, *operands: Tensor, op_type: str, **attrs: Any
) -> Tensor | None:
    """They keep a compiler from fusing a product with the reshapes around it."""
    if not x.is_float or x.made_by("MatMul") is None:
        return None
    return -g.op(op_type, -x, *operands, **attrs)


@substitute("Expand")
def expand_axis_by_axis(g: Builder, x: Tensor, shape: Tensor) -> Tensor | None:
    wanted = shapes.expand(x, shape)
    have = _aligned(x, len(wanted))
    if len(wanted) <= 3 or any(n not in (1, m) for n, m in zip(have, wanted)):
        return None
    x = viewed(x, *have)
    for run in runs([axis for axis, n in enumerate(have) if n != wanted[axis]]):
        part, grown = around(x, run[0], run[-1]), wanted[run[0] : run[-1] + 1]
        y = g.expand(part, dims.replaced(part.shape, 1, product(grown)))
        x = y.reshape(*x.shape[: run[0]], *grown, *x.shape[run[-1] + 1 :])
    return x


def _blocks(x: Tensor, perm: Sequence[int]) -> tuple[list[Dim], list[int]]:
    """The sizes of the groups of axes that move as one, and their permutation."""
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    moved = runs([kept.index(axis) for axis in perm if axis in kept])
    blocks = sorted(moved)
    sizes = [product(x.shape[kept[place]] for place in block) for block in blocks]
    return sizes, [blocks.index(block) for block in moved]


@substitute("Transpose")
def transpose_of_blocks(g: Builder, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor | None:
    perm = perm or range(x.rank)[::-1]
    sizes, order = _blocks(x, perm)
    if len(sizes) == x.rank:
        return None
    y = viewed(x, *sizes).transpose(*order) if len(sizes) > 1 else x
    return viewed(y, *(x.shape[axis] for axis in perm))


@substitute("Transpose")
def transpose_in_steps(g: Builder, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor | None:
    """Each step takes one block to the end, which needs three axes."""
    perm = perm or range(x.rank)[::-1]
    sizes, order = _blocks(x, perm)
    if x.rank <= 3:
        return None
    y, now = x, list(range(len(sizes)))
    settled = next((n for n in range(1, len(order)) if order[n] < order[n - 1]), len(order))
    for block in order[settled:]:
        at = now.index(block)
        groups = (now[:at], [block], now[at + 1 :])
        y = viewed(y, *(product(sizes[b] for b in group) for group in groups)).transpose(0, 2, 1)
        now.append(now.pop(at))
    return viewed(y, *(x.shape[axis] for axis in perm))


@substitute("Transpose")
def transpose_of_flat_copy(g: Builder, x: Tensor, **attrs: Any) -> Tensor | None:
    """An engine must unpack an image to compute on it as a vector."""
    if not resembles_unpacking(g.draft("Transpose", 1, x, **attrs)):
        return None
    flat = x.reshape(-1)
    return g.op("Transpose", g.op("Max", flat, flat).reshape(*x.shape), **attrs)


@substitute(*PACKING)
def apart_from_transpose(
    g: Builder, x: Tensor, *others: Tensor | None, op_type: str, **attrs: Any
) -> Tensor | None:
    """The Max keeps an engine from merging the Transpose with its packing of the image."""
    if not resembles_packing(g.draft(op_type, 1, x, *others, **attrs)):
        return None
    return g.op(op_type, g.op("Max", x, x), *others, **attrs)


@substitute(*traits.FOLDS, "ReduceMean")
def reduce_with_three_axes(
    g: Builder, x: Tensor, axes: Tensor | None = None, *, op_type: str, **attrs: int
) -> Tensor | None:
    if op_type == "ReduceMean" and not x.is_float:
        return None
    return by_runs(x, axes, lambda part: g.op(op_type, part, g.const([1])), **attrs)


def by_runs(
    x: Tensor, axes: Tensor | None, reduce: Callable[..., Tensor], keepdims: int = 1, **attrs: int
) -> Tensor:
    """A reduction, with a call of `reduce` on the middle of three axes for each run of axes."""
    chosen = reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
    for run in runs(chosen):
        shape = [1 if axis in run else n for axis, n in enumerate(x.shape)]
        x = viewed(reduce(around(x, run[0], run[-1])), *shape)
    return viewed(x, *(n for axis, n in enumerate(x.shape) if keepdims or axis not in chosen))


@substitute(*traits.SOFTMAXES)
def softmax_on_last_axis(g: Builder, x: Tensor, *, op_type: str, axis: int = -1) -> Tensor:
    last = g.moveaxis(x, axis, -1)
    rows = viewed(last, product(last.shape[:-1]), last.shape[-1])
    return g.moveaxis(g.op(op_type, rows, axis=1).reshape(*last.shape), -1, axis)


@substitute("ArgMax")
def arg_max_with_three_axes(
    g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, **attrs: int
) -> Tensor:
    y = g.op("ArgMax", around(x, dims.axis_index(axis, x.rank)), axis=1, **attrs)
    return y.reshape(*shapes.arg_max(x, axis=axis, keepdims=keepdims))


@substitute("CumProd", "CumSum")
def scan_of_every_axis(
    g: Builder, x: Tensor, axis: Tensor, *, op_type: str, **attrs: int
) -> Tensor | None:
    """For a target that needs a constant axis: the run picks among all the results."""
    if axis.value is not None:
        return None
    chosen = axis.reshape()
    y = g.op(op_type, x, g.size(0), **attrs)
    for each in range(1, x.rank):
        is_chosen = g.equal(chosen, each) | g.equal(chosen, each - x.rank)
        y = g.where(is_chosen, g.op(op_type, x, g.size(each), **attrs), y)
    return y


@substitute("CumSum")
def cumsum_with_three_axes(g: Builder, x: Tensor, axis: Tensor, **attrs: int) -> Tensor:
    return g.cumsum(around(x, dims.axis_index(axis.item(), x.rank)), 1, **attrs).reshape(*x.shape)


@substitute("Concat")
def concat_with_three_axes(g: Builder, *parts: Tensor, axis: int) -> Tensor:
    shape = shapes.concat(*parts, axis=axis)
    along = dims.axis_index(axis, len(shape))
    return g.concat([around(x, along) for x in parts], 1).reshape(*shape)


@substitute("Concat")
def concat_without_empty_parts(g: Builder, *parts: Tensor, axis: int) -> Tensor | None:
    kept = [x for x in parts if x.shape[axis] != 0]
    return g.concat(kept, axis) if 0 < len(kept) < len(parts) else None


def slices(x: Tensor, *operands: Tensor | None) -> list[tuple[int, Dim, Dim, int]]:
    """The axis, start, end and step of each cut that a Slice makes."""
    starts, ends, axes, steps = (*operands, None, None)[:4]
    assert starts is not None and ends is not None
    count = int(starts.size)
    chosen = shapes.distinct_axes(range(count) if axes is None else axes.ints(), x.rank)
    return list(
        zip(chosen, starts.dims(), ends.dims(), [1] * count if steps is None else steps.ints())
    )


@substitute("Slice")
def slice_with_three_axes(g: Builder, x: Tensor, *operands: Tensor | None) -> Tensor:
    for axis, start, end, step in slices(x, *operands):
        y = g.op("Slice", around(x, axis), *(g.sizes([n]) for n in (start, end, 1, step)))
        x = y.reshape(*dims.replaced(x.shape, axis, y.shape[1]))
    return x


@substitute("Pad")
def pad_with_four_axes(
    g: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, *axes: Any, **attrs: str
) -> Tensor | None:
    """The padded axis becomes an image's height."""
    if axes:
        return None
    amounts = pads.dims()
    for axis, (before, after) in enumerate(zip(amounts, amounts[x.rank :])):
        if before != 0 or after != 0:
            image = viewed(x, 1, *around(x, axis).shape)
            y = g.op("Pad", image, g.sizes([0, 0, before, 0, 0, 0, after, 0]), value, **attrs)
            x = y.reshape(*dims.replaced(x.shape, axis, x.shape[axis] + before + after))
    return x


@substitute("Gather")
def gather_by_a_vector(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along, flat = dims.axis_index(axis, x.rank), viewed(indices, indices.size)
    y = g.gather(x, flat, along) if x.rank <= 3 else g.gather(around(x, along), flat, 1)
    return y.reshape(*shapes.gather(x, indices, axis=axis))


def fitted(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The data of a GatherElements, cropped to the indices' shape on all other axes."""
    for other, n in enumerate(indices.shape):
        x = x if other == axis else g.narrow(x, other, 0, n)
    return x


@substitute("GatherElements")
def elements_with_three_axes(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = dims.axis_index(axis, x.rank)
    operands = (around(fitted(g, x, indices, along), along), around(indices, along))
    return g.op("GatherElements", *operands, axis=1).reshape(*indices.shape)


@substitute("MatMul")
def matmul_of_matrices(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    if b.rank > 2 or a.rank == b.rank == 2:
        return None
    rows = viewed(a, product(a.shape[:-1]), a.shape[-1])
    return (rows @ viewed(b, b.shape[0], product(b.shape[1:]))).reshape(*shapes.matmul(a, b))


@substitute("MatMul")
def matmul_with_one_batch_axis(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    shape = shapes.matmul(a, b)
    a, b = g.unsqueeze(a, [0] if a.rank == 1 else []), g.unsqueeze(b, [1] if b.rank == 1 else [])
    batch = dims.broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (
        viewed(g.expand(x, (*batch, *x.shape[-2:])), product(batch), *x.shape[-2:]) for x in (a, b)
    )
    return (a @ b).reshape(*shape)
