"""Ops that move elements, or make them from sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import Dim, Expr, Node, Shape, Tensor, dims, shapes
from legato.ir.dtypes import BOOL, INT32, INT64
from legato.litert.table import translates
from legato.litert.translator import LONGEST, Translator, made_by

_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_NOTHING = (1, 1, 1)  # the bounds of an empty slice. XNNPACK reads a stop of 0 as "the end"


def narrowed(g: Translator, x: Tensor) -> Tensor:
    """Sizes or bounds in int32, where the largest ones still mean "the end"."""
    if not x.is_known:
        return x if x.dtype == INT32 else x.clip(-LONGEST, LONGEST).astype(INT32)
    return g.lengths(x.dims()) if x.rank else g.length(x.dims()[0])


def _before_reshapes(x: Tensor) -> Tensor:
    while source := made_by(x, *_RESHAPES):
        x = source.inputs[0]
    return x


def _by_constant(g: Translator, x: Tensor, shape: Shape) -> Tensor | None:
    """A RESHAPE to a stored shape, which XNNPACK needs. That has room for one symbolic size."""
    symbolic = sum(isinstance(n, Expr) for n in shape)
    if symbolic > 1 or (symbolic and 0 in shape):
        return None
    x = _before_reshapes(x)
    if x.shape == shape:
        return x
    if not shape:  # an empty tensor cannot be stored
        return g.builtin("RESHAPE", x, shape=(), newShape=())
    spelled = g.int32([-1 if isinstance(n, Expr) else n for n in shape])
    return g.builtin("RESHAPE", x, spelled, shape=shape)


@translates("Reshape")
def reshape(g: Translator, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = shapes.reshape(x, shape, allowzero=allowzero)
    if (y := _by_constant(g, x, wanted)) is not None:
        return y
    if shape.is_known:
        sizes = g.lengths([n if g.can_compute(n) else -1 for n in wanted])
    else:
        sizes = shape.astype(INT32)
        if not allowzero:
            own = (*x.shape, *[0] * len(wanted))[: len(wanted)]
            sizes = g.where(g.equal(sizes, 0), g.lengths(own), sizes)
    return g.builtin("RESHAPE", _before_reshapes(x), sizes, shape=wanted)


@translates("Squeeze")
def squeeze(g: Translator, x: Tensor, axes: Tensor | None = None) -> Tensor:
    shape = shapes.squeeze(x, axes)
    if (y := _by_constant(g, x, shape)) is not None:
        return y
    ones = (axis for axis, n in enumerate(x.shape) if n == 1)
    chosen = tuple(ones if axes is None else sorted(shapes.distinct_axes(axes.ints(), x.rank)))
    return g.builtin("SQUEEZE", x, shape=shape, squeezeDims=chosen)


@translates("Unsqueeze")
def unsqueeze(g: Translator, x: Tensor, axes: Tensor) -> Tensor:
    shape = shapes.unsqueeze(x, axes)
    if (y := _by_constant(g, x, shape)) is not None:
        return y
    for axis in sorted(shapes.distinct_axes(axes.ints(), len(shape))):
        grown = (*x.shape[:axis], 1, *x.shape[axis:])
        x = g.builtin("EXPAND_DIMS", x, g.int32(axis), shape=grown)
    return x


@translates("Transpose")
def transpose(g: Translator, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    perm = tuple(perm or range(x.rank)[::-1])
    if inner := made_by(x, "TRANSPOSE"):
        return inner.inputs[0].transpose(*(inner.inputs[1].ints()[axis] for axis in perm))
    shape = shapes.transpose(x, perm=perm)
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved) and (y := _by_constant(g, x, shape)) is not None:
        return y
    return g.builtin("TRANSPOSE", x, g.int32(perm), shape=shape)


@translates("Expand")
def expand(g: Translator, x: Tensor, shape: Tensor) -> Tensor:
    wanted = shapes.expand(x, shape)
    if dims.is_static(wanted) and dims.product(wanted) == x.size:
        return x.reshape(*wanted)
    if all(map(g.can_compute, wanted)):
        sizes = g.lengths(wanted)
    elif x.size == 1 and x.rank <= int(shape.size):
        sizes = narrowed(g, shape)
    else:
        sizes = g.builtin("BROADCAST_ARGS", g.shape_of(x), narrowed(g, shape), shape=[len(wanted)])
    return g.builtin("BROADCAST_TO", x, sizes, shape=wanted)


@translates("Tile")
def tile(g: Translator, x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.dims() if repeats.is_known else [dims.unknown() for _ in x.shape]
    shape = [n * count for n, count in zip(x.shape, counts)]
    return g.builtin("TILE", x, narrowed(g, repeats), shape=shape) if x.rank else x


@translates("Concat")
def concat(g: Translator, *parts: Tensor, axis: int) -> Tensor:
    shape = shapes.concat(*parts, axis=axis)
    first, *others = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if not others:
        return first
    return g.builtin("CONCATENATION", first, *others, shape=shape, axis=axis % len(shape))


def _is_even(split: Node) -> bool:
    """Whether all its parts are wanted, and have one fixed length."""
    if any(y is None or y.known_shape is None for y in split.outputs):
        return False
    lengths = {y.shape[split.attrs.get("axis", 0)] for y in split.outputs}
    return len(split.outputs) > 1 and len(lengths) == 1 and dims.is_static(lengths)


@translates("Split", fits=_is_even)
def split(
    g: Translator, x: Tensor, *_: Tensor | None, outputs: int, axis: int = 0, **attrs: int
) -> list[Tensor] | None:
    if not isinstance(x.shape[axis], int):
        return None
    part = Tensor(x.dtype, dims.replaced(x.shape, axis, x.shape[axis] // outputs))
    return g.builtins("SPLIT", [g.int32(axis % x.rank), x], [part] * outputs, numSplits=outputs)


def _spread(g: Translator, values: Tensor, axes: Tensor, rank: int, rest: int) -> Tensor:
    """An int32 vector with `values` at some axes, and `rest` at the others."""
    if axes.value is None or not values.is_known:
        return g.op("ScatterElements", g.int32([rest] * rank), axes, narrowed(g, values))
    given = dict(zip(shapes.distinct_axes(axes.ints(), rank), values.dims()))
    return g.lengths([given.get(axis, rest) for axis in range(rank)])


@translates("Slice")
def slice_(
    g: Translator,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    shape, count = shapes.slice_(x, starts, ends, axes, steps), int(starts.size)
    axes = g.const(range(count)) if axes is None else axes
    steps = g.const([1] * count) if steps is None else steps
    bounds = (starts, 0), (ends, LONGEST), (steps, 1)
    begin, end, strides = (_spread(g, given, axes, x.rank, rest) for given, rest in bounds)
    is_backward = strides.value is None or strides.value.min() < 0
    if is_backward and (begin.value is None or begin.value.min() < -1):
        begin = g.maximum(begin, -g.shape_of(x))  # ONNX then starts at the first element
    masks: dict[str, Any] = {}
    if begin.value is not None and end.value is not None and strides.value is not None:
        cuts = list(map(_cut, x.shape, begin.ints(), end.ints(), strides.ints()))
        begin, end, strides = (g.int32(column) for column in zip(*cuts))
        is_open = (abs(n) == LONGEST and n * step > 0 for _, n, step in cuts)
        masks["endMask"] = sum(flag << axis for axis, flag in enumerate(is_open))
    return g.builtin("STRIDED_SLICE", x, begin, end, strides, shape=shape, **masks)


def _cut(size: Dim, start: int, stop: int, step: int) -> tuple[int, int, int]:
    """Within a fixed axis, and counted from its front."""
    if not isinstance(size, int):
        return _NOTHING if stop == 0 and step > 0 else (start, stop, step)
    taken = shapes.slice_range(size, start, stop, step)
    if len(taken) < 2:
        return (taken[0], taken[0] + 1, 1) if taken else _NOTHING
    return taken.start, -LONGEST if taken.stop < 0 else taken.stop, step


def _has_builtin_mode(pad: Node) -> bool:
    """MIRROR_PAD reflects only once."""
    x, pads, mode = pad.inputs[0], pad.inputs[1], pad.attrs.get("mode", "constant")
    if pad.input(3) is not None or mode == "constant":
        return pad.input(3) is None
    if mode != "reflect" or pads.value is None or x.dtype == BOOL:
        return False
    sides = zip(x.shape * 2, pads.ints())
    return all(amount == 0 or (amount > 0 and dims.at_least(n, amount + 1)) for n, amount in sides)


@translates("Pad", fits=_has_builtin_mode)
def pad(
    g: Translator, x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    """LiteRT has no negative pads, so those are a slice afterwards."""
    shape, rank = shapes.pad(x, pads), x.rank
    if pads.is_known:
        added = [dims.maximum(n, 0) for n in pads.dims()]
        cropped = [more - n for more, n in zip(added, pads.dims())]
        padded = [n + a + b for n, a, b in zip(x.shape, added, added[rank:])]
        widths = g.lengths([n for pair in zip(added, added[rank:]) for n in pair]).reshape(rank, 2)
        if any(n != 0 for n in added):
            x = _padded(g, x, widths, value, mode, padded)
        if all(n == 0 for n in cropped):
            return x
        begin = g.lengths(cropped[:rank])
        sizes = g.lengths([n if n != m else -1 for n, m in zip(shape, padded)])
    else:
        sides = narrowed(g, pads).reshape(2, rank)
        begin, sizes = g.maximum(-sides[0], 0), g.shape_of(x) + sides[0] + sides[1]
        x = _padded(g, x, g.maximum(sides, 0).T, value, mode, shapes.pad(x, pads))
    return g.builtin("SLICE", x, begin, sizes, shape=shape)


def _padded(
    g: Translator, x: Tensor, widths: Tensor, value: Tensor | None, mode: str, shape: Sequence[Dim]
) -> Tensor:
    if mode == "reflect":
        return g.builtin("MIRROR_PAD", x, widths, shape=shape, mode="REFLECT")
    if value is None or (value.value is not None and not value.value.any()):
        return g.builtin("PAD", x, widths, shape=shape)
    return g.builtin("PADV2", x, widths, value.reshape(), shape=shape)


@translates("Shape")
def shape_(g: Translator, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return g.lengths(x.shape[start:end]).astype(INT64)


@translates("Range")
def range_(g: Translator, start: Tensor, limit: Tensor, delta: Tensor, **_: Any) -> Tensor:
    """From its length, since RANGE fails where it would be empty, and adds up rounding errors."""
    (length,) = shapes.range_(start, limit, delta)
    start, limit, delta = (x.reshape() for x in (start, limit, delta))
    if g.can_compute(length):
        count = g.length(length)
    elif start.is_float:
        count = g.maximum(g.op("Ceil", (limit - start) / delta), 0).astype(INT32)
    else:
        sign = g.where(delta < 0, g.const(-1, delta.dtype), 1)
        count = g.maximum((limit - start + delta - sign) / delta, 0).astype(INT32)
    if isinstance(length, int) and length <= 2**16:
        steps = g.const(np.arange(length, dtype=INT32))
    else:
        steps = g.builtin("RANGE", g.int32(0), count, g.int32(1), shape=[length])
    return steps.astype(start.dtype) * delta + start
