"""NumPy's basic indexing, `x[:, 3]`, as Slice, Gather and Unsqueeze."""

from typing import Any

import numpy as np

from legato.ir.dims import Dim, Expr
from legato.ir.tensor import Tensor

END = np.iinfo(np.int64).max  # a bound past the end of any axis


def subscripted(x: Tensor, key: Any) -> Tensor:
    """`key` holds ints, symbolic sizes, slices, None and at most one ellipsis."""
    axis = 0
    for part in _with_every_axis(key, x.rank):
        if part is None:
            x = x.g.unsqueeze(x, axis)
            axis += 1
        elif isinstance(part, slice):
            x = _sliced(x, axis, part)
            axis += 1
        else:
            x = _picked(x, axis, part)
    return x


def _with_every_axis(key: Any, rank: int) -> list[Any]:
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    named = sum(part is not None for part in parts) - len(ellipses)
    if named > rank or len(ellipses) > 1:
        raise IndexError(f"the index {key} does not fit a tensor of rank {rank}")
    for place in ellipses:
        parts[place : place + 1] = [slice(None)] * (rank - named)
    return parts


def _position(index: Any) -> Dim:
    if isinstance(index, bool) or not isinstance(index, int | np.integer | Expr):
        raise TypeError(f"an index must be an int, not {type(index).__name__}; see g.gather")
    return index if isinstance(index, Expr) else int(index)


def _picked(x: Tensor, axis: int, index: Any) -> Tensor:
    index, size = _position(index), x.shape[axis]
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise IndexError(f"index {index} is out of range for an axis of size {size}")
    return x.g.gather(x, index, axis)


def _sliced(x: Tensor, axis: int, cut: slice) -> Tensor:
    start, stop = (None if bound is None else _position(bound) for bound in (cut.start, cut.stop))
    step = 1 if cut.step is None else int(_position(cut.step))
    if step < 0:  # ONNX clamps the start of a backward slice otherwise than NumPy
        x, step = x.g.flip(x, axis), -step
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    bounds = (0 if start is None else start, END if stop is None else stop, axis, step)
    if bounds == (0, END, axis, 1):
        return x
    return x.g.op("Slice", x, *(x.g.sizes([bound]) for bound in bounds))
