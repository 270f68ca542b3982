"""The primitives in NumPy, for folding constants. Elementwise ones are NumPy's own ufuncs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array

from legato.errors import ModelError
from legato.host.memory import require_memory
from legato.ir import dtypes, shapes
from legato.ir.window import Window


def _wide(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype), copy=False)


def divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype in dtypes.FLOATS else (a - np.fmod(a, b)) // b


def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def power(a: Array, b: Array) -> Array:
    if a.dtype in dtypes.FLOATS:
        return np.power(a, b)
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, whole)


def erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def cast(x: Array, *, to: int, **_: Any) -> Array:
    return x.astype(dtypes.from_onnx(to))


def bit_cast(x: Array, *, to: int) -> Array:
    return np.array(x).view(dtypes.from_onnx(to))


def shift(a: Array, b: Array, *, direction: str) -> Array:
    return np.left_shift(a, b) if direction == "LEFT" else np.right_shift(a, b)


def reduction(ufunc: np.ufunc) -> Callable[..., Array]:
    def reduce(
        x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        given = None if axes is None else axes.ravel().tolist()
        axis = tuple(shapes.reduced_axes(x.ndim, given, noop_with_empty_axes))
        initial = dtypes.lowest(x.dtype) if ufunc is np.maximum else ufunc.identity
        return ufunc.reduce(_wide(x), axis, keepdims=bool(keepdims), initial=initial)

    return reduce


def arg_max(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return np.argmax(x, axis, keepdims=bool(keepdims))


def cumsum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    total = np.cumsum(np.moveaxis(_wide(x), axis.item(), 0)[order], 0)
    if exclusive:
        total = np.concatenate([np.zeros_like(total[:1]), total[:-1]])
    return np.moveaxis(total[order], 0, axis.item())


def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, **_: int) -> tuple[Array, Array]:
    """Equal values come in the order of their indices."""
    if largest:
        backwards = np.argsort(np.flip(_wide(x), axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(_wide(x), axis, kind="stable")
    indices = np.take(order, np.arange(k.item()), axis)
    return np.take_along_axis(x, indices, axis), indices


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[i])
        taken = shapes.slice_range(x.shape[axis], int(starts[i]), int(ends[i]), step)
        stop = taken.stop if taken.stop >= 0 else None
        index[axis] = slice(taken.start, stop, step) if taken else slice(0)
    return x[tuple(index)]


def pad(x: Array, pads: Array, value: Array | None = None, *_: None, **__: str) -> Array:
    sides = pads.reshape(2, -1).T
    fill = 0 if value is None or not value.size else value.item()
    widths = zip(x.shape, np.maximum(sides, 0).tolist())
    require_memory(x.itemsize * math.prod(n + a + b for n, (a, b) in widths))
    padded = np.pad(x, np.maximum(sides, 0), constant_values=fill) if x.ndim else x
    crops = zip(np.maximum(-sides, 0), padded.shape)
    return padded[tuple(slice(a, n - b) for (a, b), n in crops)]


def _checked(indices: Array, size: int) -> Array:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise ModelError(f"index {outside.flat[0]} is out of range for an axis of size {size}")
    return indices


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.take(x, _checked(indices, x.shape[axis]), axis)


def _coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = _checked(indices, x.shape[axis])
    return tuple(grid)


def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_coordinates(x, indices, axis)]


SCATTER_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    result = np.array(_wide(x))
    if reduction == "none":
        result[_coordinates(x, indices, axis)] = updates
    else:
        SCATTER_REDUCTIONS[reduction].at(result, _coordinates(x, indices, axis), _wide(updates))
    return result


def non_zero(x: Array) -> Array:
    return np.argwhere(x).T


def matmul(a: Array, b: Array) -> Array:
    return _wide(a) @ _wide(b)


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    **_: Any,
) -> Array:
    window = Window.of(w.shape[2:], strides, dilations, pads)
    sizes: Any = window.output(x.shape[2:])
    x = pad(_wide(x), np.array([0, 0, *window.before, 0, 0, *window.after]))
    x = x.reshape(len(x), group, w.shape[1], *x.shape[2:])
    filters = _wide(w).reshape(group, len(w) // group, *w.shape[1:])
    y = np.zeros((len(x), *filters.shape[:2], *sizes), x.dtype)
    for tap in np.ndindex(*w.shape[2:]):
        axes = zip(tap, window.dilations, window.strides, sizes)
        taken: Any = (..., *(slice(t * d, t * d + n * s, s) for t, d, s, n in axes))
        read = x[taken]
        y += np.einsum("ngc...,gmc->ngm...", read, filters[(..., *tap)])
    y = y.reshape(len(x), len(w), *sizes)
    return y if bias is None else y + _wide(bias).reshape(-1, *[1] * window.rank)
