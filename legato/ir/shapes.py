"""The primitives' shape rules. Each takes the op's inputs and attributes and checks them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from legato.errors import ModelError
from legato.ir import dims
from legato.ir.dims import Dim, Shape, axis_index, replaced, show
from legato.ir.tensor import Tensor, UnknownType, UnknownValue
from legato.ir.window import Window

FAR = 2**31 - 1  # exporters write this or more for "to the end"


def _unknown(rank: Dim) -> Shape:
    if not isinstance(rank, int):
        raise UnknownType("the rank is only known at run time")
    if not 0 <= rank <= 64:
        raise ModelError(f"a rank of {rank} is not possible")
    return tuple(dims.unknown() for _ in range(rank))


def _elements(vector: Tensor) -> Shape:
    """A vector of sizes, with a new symbol for each that is not known."""
    try:
        return vector.dims()
    except UnknownValue:
        return _unknown(vector.size)


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    indices = [axis_index(axis, rank) for axis in axes]
    if len(set(indices)) < len(indices):
        raise ModelError(f"axes {list(axes)} name an axis twice")
    return indices


def elementwise(*inputs: Tensor, **_: Any) -> Shape:
    first = inputs[0].shape
    if all(x.shape == first for x in inputs[1:]):
        return first
    return dims.broadcast(*(x.shape for x in inputs))


def like_first(x: Tensor, *_: Any, **__: Any) -> Shape:
    return x.shape


def cumsum(x: Tensor, axis: Tensor, **_: int) -> Shape:
    if axis.value is not None:
        axis_index(axis.item(), x.rank)
    return x.shape


def reduced_axes(rank: int, axes: Sequence[int] | None, noop_with_empty_axes: int) -> list[int]:
    if axes is None or not len(axes):
        return [] if noop_with_empty_axes else list(range(rank))
    return sorted({axis_index(axis, rank) for axis in axes})


def _reduced(shape: Shape, axes: Sequence[int], keepdims: int) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def reduce(
    x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    if axes is not None and axes.value is None and axes.size != 0:
        return _unknown(x.rank if keepdims else x.rank - axes.size)
    given = None if axes is None or axes.size == 0 else axes.ints()
    return _reduced(x.shape, reduced_axes(x.rank, given, noop_with_empty_axes), keepdims)


def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Shape:
    return _reduced(x.shape, [axis_index(axis, x.rank)], keepdims)


def top_k(x: Tensor, k: Tensor, *, axis: int = -1, **_: int) -> Shape:
    (count,), size = _elements(k), x.shape[axis_index(axis, x.rank)]
    if isinstance(count, int) and (count < 0 or (isinstance(size, int) and count > size)):
        raise ModelError(f"k is {count}, but the axis has {size} elements")
    return replaced(x.shape, axis, count)


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Shape:
    wanted = list(_elements(shape))
    if not allowzero and 0 in wanted:
        known = x.known_shape or _unknown(len(wanted))
        if 0 in wanted[len(known) :]:
            raise ModelError(f"cannot reshape {show(known)} to {show(wanted)}")
        wanted = [known[i] if n == 0 else n for i, n in enumerate(wanted)]
    size = dims.unknown() if x.known_shape is None else x.size
    if wanted.count(-1) == 1:
        rest = dims.product(n for n in wanted if n != -1)
        missing = dims.exact_quotient(size, rest)
        if missing is not None or not dims.is_static((size, rest)):
            wanted[wanted.index(-1)] = dims.unknown() if missing is None else missing
    negative = any(isinstance(n, int) and n < 0 for n in wanted)
    if negative or (dims.is_static((size, *wanted)) and dims.product(wanted) != size):
        raise ModelError(f"cannot reshape {show(x.shape)} to {show(wanted)}")
    return tuple(wanted)


def reshape_groups(before: Shape, after: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that provably hold the same elements on both sides of a Reshape."""
    while before or after:
        taken, given = _next_group(before, after)
        yield before[:taken], after[:given]
        before, after = before[taken:], after[given:]


def _next_group(before: Shape, after: Shape) -> tuple[int, int]:
    starts_with_one = [int(shape[:1] == (1,)) for shape in (before, after)]
    if any(starts_with_one):
        return starts_with_one[0], starts_with_one[1]
    for taken in range(1, len(before) + 1):
        for given in range(1, len(after) + 1):
            if dims.product(before[:taken]) == dims.product(after[:given]):
                return taken, given
    return len(before), len(after)


def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Shape:
    if perm is not None and sorted(perm) != list(range(x.rank)):
        raise ModelError(f"perm {list(perm)} is not a permutation of {x.rank} axes")
    return x.shape[::-1] if perm is None else tuple(x.shape[axis] for axis in perm)


def expand(x: Tensor, shape: Tensor) -> Shape:
    return dims.broadcast(x.shape, _elements(shape))


def slice_range(size: int, start: int, stop: int, step: int) -> range:
    start, stop = (bound + size if bound < 0 else bound for bound in (start, stop))
    if step > 0:
        return range(min(max(start, 0), size), min(max(stop, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(stop, -1), size - 1), step)


def slice_bound(bound: Dim, size: Dim) -> Dim | None:
    """Where a bound of a forward slice falls, if its sign is known."""
    if bound == size or bound == 0:
        return bound
    if isinstance(bound, int) and abs(bound) >= FAR and not isinstance(size, int):
        return size if bound > 0 else 0
    if dims.at_least(-1, bound):
        return dims.maximum(size + bound, 0)
    return dims.minimum(bound, size) if dims.at_least(bound, 0) else None


def _slice_length(size: Dim, start: Dim, stop: Dim, step: int) -> Dim:
    if step == 0:
        raise ModelError("a slice's step is 0")
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        return len(slice_range(size, start, stop, step))
    if step < 0:
        whole = (start == -1 or dims.at_least(start, FAR)) and dims.at_least(-FAR, stop)
        return dims.ceil_div(size, -step) if whole else dims.unknown()
    first, last = slice_bound(start, size), slice_bound(stop, size)
    if first is None or last is None:
        return dims.unknown()
    if last == size and dims.at_least(start, 0):
        first = start
    return dims.ceil_div(last if first == 0 else dims.maximum(last - first, 0), step)


def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Shape:
    shape = list(x.shape)
    if not starts.is_static or (axes is not None and axes.value is None):
        return _unknown(x.rank)
    indices = distinct_axes(range(starts.size) if axes is None else axes.ints(), x.rank)
    lengths = {x.size for x in (starts, ends, axes, steps) if x is not None and x.is_static}
    if len(lengths) > 1:
        raise ModelError("its starts, ends, axes and steps differ in length")
    try:
        strides = (1,) * len(indices) if steps is None else steps.ints()
        for axis, *bounds in zip(indices, starts.dims(), ends.dims(), strides, strict=True):
            shape[axis] = _slice_length(shape[axis], *bounds)  # type: ignore[arg-type]
    except UnknownValue:
        return tuple(dims.unknown() if i in indices else n for i, n in enumerate(shape))
    return tuple(shape)


def pad(x: Tensor, pads: Tensor, *_: Tensor | None, mode: str = "constant") -> Shape:
    try:
        amounts = pads.dims()
    except UnknownValue:
        return _unknown(x.rank)
    if len(amounts) != 2 * x.rank:
        raise ModelError(f"{len(amounts)} pads do not fit rank {x.rank}")
    return tuple(n + a + b for n, a, b in zip(x.shape, amounts, amounts[x.rank :]))


def concat(*inputs: Tensor, axis: int) -> Shape:
    shape = list(inputs[0].shape)
    axis = axis_index(axis, len(shape))
    for x in inputs[1:]:
        if x.rank != len(shape):
            raise ModelError(f"cannot join {show(inputs[0].shape)} and {show(x.shape)}")
        for i, n in enumerate(x.shape):
            shape[i] = shape[i] + n if i == axis else dims.same(shape[i], n, f"sizes of axis {i}")
    return tuple(shape)


def squeeze(x: Tensor, axes: Tensor | None = None) -> Shape:
    if axes is None or axes.size == 0:
        if not dims.is_static(x.shape):
            raise UnknownType("any symbolic axis may be squeezed")
        return tuple(n for n in x.shape if n != 1)
    if axes.value is None:
        return _unknown(x.rank - axes.size)
    indices = [axis_index(axis, x.rank) for axis in axes.ints()]
    if any(isinstance(x.shape[i], int) and x.shape[i] != 1 for i in indices):
        raise ModelError(f"cannot squeeze axes {indices} of {show(x.shape)}")
    return _reduced(x.shape, indices, keepdims=0)


def unsqueeze(x: Tensor, axes: Tensor) -> Shape:
    if axes.value is None:
        return _unknown(x.rank + axes.size)
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes.ints(), x.rank + axes.value.size)):
        shape.insert(axis, 1)
    return tuple(shape)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Shape:
    return replaced(x.shape, axis, *indices.shape)


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Shape:
    axis = axis_index(axis, x.rank)
    beyond = (
        i != axis and dims.at_least(m, n + 1)
        for i, (n, m) in enumerate(zip(x.shape, indices.shape))
    )
    if indices.rank != x.rank or any(beyond):
        raise ModelError(f"indices {show(indices.shape)} do not fit data {show(x.shape)}")
    return indices.shape


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Shape:
    for n, m in zip(gather_elements(x, indices, axis=axis), updates.shape_of_rank(x.rank)):
        dims.same(n, m, "the sizes of indices and updates")
    return x.shape


def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Shape:
    return (dims.unknown() if x.known_shape is None else len(x.shape[start:end]),)


def range_(start: Tensor, limit: Tensor, delta: Tensor, **_: int) -> Shape:
    if delta.value is not None and delta.item() == 0:
        raise ModelError("a range's step is 0")
    try:
        if start.is_float:
            first, last, step = (float(bound.item()) for bound in (start, limit, delta))
            return (max(math.ceil((last - first) / step), 0),)
        (low,), (high,), (stride,) = start.dims(), limit.dims(), delta.ints()
    except UnknownValue:
        return _unknown(1)
    return (dims.ceil_div(dims.maximum(high - low if stride > 0 else low - high, 0), abs(stride)),)


def non_zero(x: Tensor) -> Shape:
    return (x.rank, dims.unknown())


def matmul(a: Tensor, b: Tensor) -> Shape:
    if not a.rank or not b.rank:
        raise ModelError("MatMul takes no scalars")
    depth = b.shape[-2:][0]
    dims.same(a.shape[-1], depth, f"the inner sizes of {show(a.shape)} and {show(b.shape)}")
    batch = dims.broadcast(a.shape[:-2], b.shape[:-2])
    return batch + a.shape[-2:-1] + (b.shape[-1:] if b.rank > 1 else ())


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    if x.rank != w.rank or x.rank < 3:
        raise ModelError(f"weights {show(w.shape)} do not fit input {show(x.shape)}")
    for count, side in ((x.shape[1], "input"), (w.shape[0], "output")):
        if group < 1 or (isinstance(count, int) and count % group):
            raise ModelError(f"group {group} does not divide {count} {side} channels")
    dims.same(x.shape[1], w.shape[1] * group, "the input's and the weights' channel counts")
    if bias is not None:
        dims.same(bias.size, w.shape[0], "the bias's and the weights' channel counts")
    window = Window.of(w.shape[2:], attrs.get("strides"), attrs.get("dilations"), attrs.get("pads"))
    sizes = window.output(x.shape[2:])
    if any(isinstance(n, int) and n < 0 for n in sizes):
        raise ModelError(f"the kernel {show(window.extents)} is larger than the padded input")
    return (x.shape[0], w.shape[0], *sizes)
