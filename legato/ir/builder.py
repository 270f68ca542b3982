"""The vocabulary that rules are written in.

Sizes are `Dim`s: a rule does its arithmetic on `x.shape` as on ints, and the builder turns what is
not static into Shape reads. Any op can be emitted with `op`; the methods here are shorthands.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from legato.ir import dims, dtypes
from legato.ir.control import Body
from legato.ir.dims import Dim, Expr, Symbol, axis_index
from legato.ir.emitter import Emitter
from legato.ir.subscripts import END, subscripted
from legato.ir.tensor import Tensor

Operand: TypeAlias = Tensor | Dim | float | np.ndarray
Axes: TypeAlias = int | Iterable[int] | None

STOP_GRADIENT = "legato::StopGradient"


def _unary(op: str) -> Callable[[Builder, Tensor], Tensor]:
    return lambda g, x: g.op(op, x)


def _binary(op: str) -> Callable[[Builder, Operand, Operand], Tensor]:
    return lambda g, a, b: g.binary(op, a, b)


def _reduction(op: str) -> Callable[..., Tensor]:
    def reduce(
        g: Builder, x: Tensor, axes: Axes = None, keepdims: bool | int = False, *, axis: Axes = None
    ) -> Tensor:
        """Over all axes for None, and over none for an empty list. `axis` is NumPy's name."""
        if axes is not None and axis is not None:
            raise TypeError("give axes or axis, not both")
        if g.promotes and not x.is_float and (x.dtype == dtypes.BOOL or op == "ReduceMean"):
            x = g.promoted(x, g.float_dtype)
        chosen = axis_list(axes if axis is None else axis, x.rank)
        return g.op(op, x, g.const(chosen), keepdims=int(keepdims)) if chosen else x

    return reduce


def axis_list(axes: Axes, rank: int) -> list[int]:
    given = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    return sorted({axis_index(axis, rank) for axis in given})


class Builder(Emitter):
    exp, log, sqrt, erf = map(_unary, ("Exp", "Log", "Sqrt", "Erf"))
    tanh, sigmoid, sin, cos = map(_unary, ("Tanh", "Sigmoid", "Sin", "Cos"))
    atan, floor, round, sign = map(_unary, ("Atan", "Floor", "Round", "Sign"))
    abs, relu, softplus = map(_unary, ("Abs", "Relu", "Softplus"))
    maximum, minimum, equal = map(_binary, ("Max", "Min", "Equal"))
    sum, prod, mean = map(_reduction, ("ReduceSum", "ReduceProd", "ReduceMean"))
    max, min = map(_reduction, ("ReduceMax", "ReduceMin"))
    stop_gradient = _unary(STOP_GRADIENT)
    subscripted = staticmethod(subscripted)

    float_dtype: Any = None  # what integers and bools are promoted to, within `promoting`

    @contextlib.contextmanager
    def promoting(self, dtype: dtypes.DType) -> Iterator[None]:
        """Within it, operands may differ in dtype, as in NumPy. Rules stay strict."""
        self.float_dtype = dtype
        try:
            yield
        finally:
            self.float_dtype = None

    @property
    def promotes(self) -> bool:
        return self.float_dtype is not None and not self._under_way

    def promoted(self, x: Tensor, dtype: dtypes.DType) -> Tensor:
        return x.astype(dtype)

    def _common_dtype(self, *operands: Operand) -> dtypes.DType:
        """A literal counts by its kind alone. Bools count as floats, so that their sums divide."""
        typed = [x.dtype for x in operands if isinstance(x, Tensor)]
        literals = [x for x in operands if not isinstance(x, Tensor | Expr)]
        if any(isinstance(x, bool) for x in literals) and typed != [dtypes.BOOL]:
            raise TypeError("== and != of tensors give one bool; compare elements with g.equal")
        if floats := [dtype for dtype in typed if dtype in dtypes.FLOATS]:
            return max(floats, key=lambda dtype: dtype.itemsize)
        kinds = {dtype.kind for dtype in typed} | {np.asarray(x).dtype.kind for x in literals}
        if "f" in kinds or ("b" in kinds and len(kinds) > 1):
            return self.float_dtype
        return np.result_type(*typed)

    def tensor(self, value: Operand, dtype: Any = None) -> Tensor:
        """A number, an array or a dimension as a tensor. A tensor stays as it is."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Expr):
            return self.size(value).astype(dtypes.INT64 if dtype is None else dtype)
        return self.const(value, dtype)

    def _alike(self, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
        if self.promotes and (isinstance(a, Tensor) or isinstance(b, Tensor)):
            common = self._common_dtype(a, b)
            a, b = (self.promoted(x, common) if isinstance(x, Tensor) else x for x in (a, b))
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a, b
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), None)
        return self.tensor(a, dtype), self.tensor(b, dtype)

    def binary(self, op: str, a: Operand, b: Operand, **attrs: Any) -> Tensor:
        return self.op(op, *self._alike(a, b), **attrs)

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        a, b = self._alike(a, b)
        if a.known_dtype == dtypes.BOOL:  # which few runtimes' Where takes
            return (condition & a) | (~condition & b)
        return self.op("Where", condition, a, b)

    def size(self, dim: Dim) -> Tensor:
        """A dimension as an int64 scalar."""
        return self.squeeze(self.sizes([dim]), 0)

    def sizes(self, shape: Iterable[Dim]) -> Tensor:
        """Dimensions as an int64 vector."""
        shape = tuple(shape)
        if dims.is_static(shape):
            return self.const(shape, np.int64)
        if (vector := self.recall(("sizes", shape))) is None:
            if len(shape) == 1:
                vector = self._evaluate(shape[0])  # type: ignore[arg-type]
            else:
                vector = self.concat([self.sizes([dim]) for dim in shape], 0)
            vector.content = np.array(shape, object)
            self.remember(("sizes", shape), vector)
        return vector

    def _evaluate(self, dim: Expr) -> Tensor:
        terms = [
            functools.reduce(operator.mul, map(self._symbol, monomial), self.sizes([factor]))
            for monomial, factor in sorted(dim.terms.items(), key=str)
        ]
        return functools.reduce(operator.add, terms)

    def _symbol(self, symbol: Symbol) -> Tensor:
        if symbol.is_atom:
            x, axis = self.source(symbol)
            return self.gather(self.op("Shape", x), self.const([axis]))
        a, *others = (self.sizes([arg]) for arg in symbol.args)
        for b in others:
            if symbol.kind == "//":
                a = a / (b if b.is_constant else self.where(b < 1, 1, b))
            elif symbol.kind == "broadcast":
                a = self.where(self.equal(a, 1), b, a)
            else:  # Max and Min take integers only from opset 12
                a = self.where(a < b, *((b, a) if symbol.kind == "max" else (a, b)))
        return a

    def full(self, shape: Sequence[Dim], value: Operand, dtype: Any) -> Tensor:
        return self.expand(self.tensor(value, dtype), shape)

    def zeros_like(self, x: Tensor) -> Tensor:
        return self.full(x.shape, 0, x.dtype)

    def arange(self, count: Dim, dtype: Any = np.int64) -> Tensor:
        steps = self.op("Range", self.size(0), self.size(count), self.size(1))
        return self.assume(steps, [count]).astype(dtype)

    def iota(self, shape: Sequence[Dim], axis: int, dtype: Any = np.int64) -> Tensor:
        """The positions along one axis, with size 1 along all others."""
        ones, axis = (1,) * len(shape), axis_index(axis, len(shape))
        return self.reshape(self.arange(shape[axis], dtype), dims.replaced(ones, axis, shape[axis]))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """One size may be -1, and 0 means 0. Right for empty tensors too."""
        shape = tuple(n if isinstance(n, Expr) else int(n) for n in shape)
        if -1 in shape:
            rest = dims.product(n for n in shape if n != -1)
            shape = tuple(x.size // rest if n == -1 else n for n in shape)
        if shape == x.known_shape:
            return x
        symbolic = [i for i, n in enumerate(shape) if isinstance(n, Expr)]
        old = x.known_shape or ()
        if symbolic and (ones := _added_ones(old, shape)):
            return self.unsqueeze(x, ones)
        if symbolic and (ones := _added_ones(shape, old)):
            return self.squeeze(x, ones)
        # A computed 0 needs allowzero and opset 14, so prefer the two spellings that avoid it.
        copied = all(shape[i : i + 1] == old[i : i + 1] for i in symbolic)
        if 0 not in shape and (copied or len(symbolic) == 1):
            spelled = [n if isinstance(n, int) else 0 if copied else -1 for n in shape]
            y = self.op("Reshape", x, self.sizes(spelled))
        else:
            y = self.op("Reshape", x, self.sizes(shape), allowzero=1)
        return self.assume(y, shape)

    def expand(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Broadcast to exactly `shape`."""
        if x.known_shape == tuple(shape):
            return x
        return self.assume(self.op("Expand", x, self.sizes(shape)), shape)

    def unsqueeze(self, x: Tensor, axis: int | Iterable[int]) -> Tensor:
        """The axes count in the result."""
        added = list(axis) if isinstance(axis, Iterable) else [axis]
        chosen = axis_list(added, x.rank + len(added))
        return self.op("Unsqueeze", x, self.const(chosen)) if chosen else x

    def squeeze(self, x: Tensor, axis: int | Iterable[int]) -> Tensor:
        chosen = axis_list(axis, x.rank)
        return self.op("Squeeze", x, self.const(chosen)) if chosen else x

    def moveaxis(self, x: Tensor, source: int, destination: int) -> Tensor:
        perm = list(range(x.rank))
        perm.insert(axis_index(destination, x.rank), perm.pop(axis_index(source, x.rank)))
        return x.transpose(*perm)

    def narrow(self, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """`length` elements from `start`, `step` apart. They must lie within the axis."""
        if start == 0 and length == x.shape[axis] and step == 1:
            return x
        bounds = (start, start + length * step, axis_index(axis, x.rank), step)
        y = self.op("Slice", x, *(self.sizes([bound]) for bound in bounds))
        return self.assume(y, dims.replaced(x.shape, axis, length))

    def flip(self, x: Tensor, axis: Axes) -> Tensor:
        chosen = axis_list(axis, x.rank)
        starts, ends = self.const([-1] * len(chosen)), self.const([-END] * len(chosen))
        return self.op("Slice", x, starts, ends, self.const(chosen), starts) if chosen else x

    def pad(
        self, x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: Operand = 0
    ) -> Tensor:
        """Pad the last `len(before)` axes with a constant. A negative amount crops."""
        leading = (0,) * (x.rank - len(before))
        pads = self.sizes((*leading, *before, *leading, *after))
        return self.op("Pad", x, pads, self.tensor(value, x.dtype))

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.op("Concat", *parts, axis=axis)

    concatenate = concat

    def stack(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    def gather(self, x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
        return self.op("Gather", x, self.tensor(indices, np.int64), axis=axis)

    def scatter_add(self, x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0) -> Tensor:
        """`x` plus `updates` at `indices` along one axis. The indices broadcast to the updates."""
        spread = self.expand(indices, updates.shape)
        return self.op("ScatterElements", x, spread, updates, axis=axis, reduction="add")

    def cumsum(self, x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return self.op("CumSum", x, self.size(axis), exclusive=exclusive, reverse=reverse)

    def softmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return self.op("Softmax", x, axis=axis)

    def log_softmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return self.op("LogSoftmax", x, axis=axis)

    def take_along_axis(self, x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
        return self.op("GatherElements", x, indices, axis=axis)

    def cond(self, condition: Tensor, outputs: int, then: Body, otherwise: Body) -> list[Tensor]:
        return self.ops("If", outputs, condition, then_branch=then, else_branch=otherwise)

    def loop(
        self, count: Tensor | Dim, carried: Sequence[Tensor], step: Body, stacked: int = 0
    ) -> list[Tensor]:
        """Run `step(i, *carried)` `count` times.

        It returns the new carried values and then `stacked` more. The results are the last carried
        values, and then the others stacked along a new first axis.
        """

        def body(i: Tensor, going: Tensor, *state: Tensor) -> list[Tensor]:
            return [going, *step(i, *state)]

        inputs = (self.tensor(count, np.int64), self.const(True), *carried)
        return self.ops("Loop", len(carried) + stacked, *inputs, body=body)


def _added_ones(short: Sequence[Dim], long: Sequence[Dim]) -> list[int]:
    """Where `long` has the axes of size 1 that `short` lacks, if that is all the difference."""
    added, rest = [], list(short)
    for axis, n in enumerate(long):
        if rest and rest[0] == n:
            rest.pop(0)
        elif n == 1:
            added.append(axis)
        else:
            return []
    return [] if rest else added
