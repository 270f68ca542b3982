"""The comparer: how far one array is from another, and how far it may be."""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from legato.ir import DType, dims, dtypes
from legato.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from legato.messages import require_number, some

# The error that is allowed by default, as a share of an element's magnitude.
SHARES = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
MASKED = 1e30  # a larger value stands for infinity, and says nothing about a tensor's magnitude
_MASK = -9e3  # the -10,000 of older masks, with a score added
_GAP = 32  # values so many times above all that are below them are of another kind


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * magnitude`. Given only one, the other is 0."""

    rtol: float | None = None
    atol: float | None = None
    precision: DType = FLOAT64  # the coarsest type that the models compute in
    least_share: float = 0  # below which the default `rtol` does not go
    least_magnitude: float = 0
    # If given, an element is held to the magnitude of its own rows and columns, as a score beside
    # pixel coordinates must be. Since sums cancel, it may still be off by so many roundings of
    # the larger values.
    roundings: float | None = None

    def __post_init__(self) -> None:
        require_number("--rtol", self.rtol, 0)
        require_number("--atol", self.atol, 0)

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None

    def share(self, dtype: DType) -> float:
        """The `rtol` of a tensor. Only floats have one."""
        if dtype not in SHARES:
            return 0
        if not self.is_default:
            return self.rtol or 0
        return max(SHARES[dtype], SHARES[self.precision], self.least_share)

    def allowed(self, got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The error that each element may have. Every check takes its bound from here."""
        share = max(self.share(got.dtype), self.share(expected.dtype))
        sizes = magnitudes(expected)
        if share and self.roundings is not None:
            rounding = ml_dtypes.finfo(coarsest([got.dtype, expected.dtype, self.precision])).eps
            least = sizes * min(self.roundings * float(rounding) / share, 1)
            sizes = np.clip(_slice_magnitudes(expected), least, sizes)
        bound = (self.atol or 0) + share * np.maximum(sizes, self.least_magnitude, dtype=float)
        return np.broadcast_to(bound, expected.shape)


# Of the probe's samples, whose operands are near 1. It allows for an engine's fast kernels.
PROBED = Tolerance(least_share=3e-4, least_magnitude=1)
# Winograd's method loses more, at sizes that no condition of a target can name.
PROBED_CONVOLUTION = Tolerance(least_share=1e-3, least_magnitude=1)
# Of an engine that computes in float16.
PROBED_IN_HALVES = Tolerance(precision=FLOAT16, least_magnitude=1)
# Of a model at two batch sizes, for which the runtime may choose different kernels.
FREED = Tolerance(least_share=1e-3, least_magnitude=1e-3, roundings=256)


def coarsest(types: Iterable[DType | None]) -> DType:
    """The float type among some that has the largest rounding error, or float64."""
    return max(set(SHARES).intersection(types), key=SHARES.__getitem__, default=FLOAT64)


@dataclass(frozen=True)
class Difference:
    """Of one tensor from what was expected of it. The index and values are the worst element's."""

    name: str
    error: float = 0  # the largest
    relative: float = 0  # the largest of the errors, each over its element's magnitude
    allowed: float = 0
    share_off: float = 0  # of the elements
    index: tuple[int, ...] | None = None
    got: Any = None
    expected: Any = None
    mismatch: str | None = None  # why the elements could not be compared

    @property
    def agrees(self) -> bool:
        return not self.share_off

    @classmethod
    def total(cls, name: str, mismatch: str) -> Difference:
        return cls(name, math.inf, math.inf, share_off=1, mismatch=mismatch)

    def __str__(self) -> str:
        if self.mismatch or self.index is None:
            return self.mismatch or "equal"
        got, expected = (
            f"{x:.9g}" if isinstance(x, float) else x for x in (self.got, self.expected)
        )
        return (
            f"{100 * self.share_off:.3g}% of its elements are off by more than {self.allowed:.2g}; "
            f"the worst, at {list(self.index)}, is {got} where {expected} was expected"
        )


def difference(
    name: str, got: Any, expected: Any, tolerance: Tolerance, mixed: bool = False
) -> Difference:
    """NaN and infinity must match in place. If `mixed`, floats may differ in width."""
    if (ours := structure(got)) != (theirs := structure(expected)) and ours and theirs:
        return Difference.total(name, f"it holds {some(ours)} where {some(theirs)} was expected")
    got, expected = as_array(got), as_array(expected)
    if got.shape != expected.shape:
        shapes = dims.show(got.shape), dims.show(expected.shape)
        return Difference.total(name, "its shape is {} where {} was expected".format(*shapes))
    if got.dtype != expected.dtype and not (mixed and {got.dtype, expected.dtype} <= dtypes.FLOATS):
        return Difference.total(name, f"it is {got.dtype} where {expected.dtype} was expected")
    errors = gaps(got, expected)
    if not errors.any():
        return Difference(name)
    allowed = tolerance.allowed(got, expected)
    is_off = errors > allowed
    worst = np.where(is_off, errors, 0).argmax() if is_off.any() else errors.argmax()
    index = tuple(map(int, np.unravel_index(worst, errors.shape)))
    with np.errstate(all="ignore"):
        relative = np.max(errors / magnitudes(expected), initial=0, where=errors > 0)
    figures = map(float, (errors.max(), relative, allowed[index], is_off.mean()))
    error, relative, bound, share_off = figures
    return Difference(
        name, error, relative, bound, share_off, index, got.item(index), expected.item(index)
    )


def structure(value: Any) -> list[str]:
    """What `as_array` drops: the keys of a map, and the shapes in a sequence."""
    if isinstance(value, dict):
        return [f"key {key}" for key in sorted(value)]
    parts = value if isinstance(value, list) else []
    return [text for part in parts for text in structure(part) or [dims.show(np.shape(part))]]


def as_array(value: Any) -> np.ndarray:
    """A sequence or a map is compared by its elements, in order."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)], np.float32)
    if isinstance(value, list) and value:
        return np.concatenate([as_array(part).ravel() for part in value])
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def magnitude(array: np.ndarray) -> float:
    """The largest absolute value, but for infinity and what masks use in its place."""
    if array.dtype not in dtypes.FLOATS:
        return 0
    sizes = np.abs(array.astype(dtypes.accumulator(array.dtype), copy=False))
    ordinary = float(sizes.max(initial=0, where=sizes < MASKED))
    return ordinary or float(sizes.max(initial=0, where=np.isfinite(sizes)))


def magnitudes(array: np.ndarray) -> np.ndarray:
    """For each element, the largest absolute value of its kind. One number, if there is one kind.

    A wide gap parts two kinds, as it does a mask from the scores that it leaves.
    """
    if array.dtype not in dtypes.FLOATS or not array.size:
        return np.zeros(())
    sizes = _sizes(array)
    if sizes.max() / _GAP <= sizes.min():
        return sizes.max()
    ordered = np.sort(sizes, axis=None)
    tops = ordered[np.append(ordered[1:] / _GAP > ordered[:-1], True)]
    return tops[np.searchsorted(tops, sizes)] if len(tops) > 1 else tops[0]


def _slice_magnitudes(array: np.ndarray) -> np.ndarray:
    """For each element, the least magnitude among the slices that it lies in, one for each axis."""
    sizes, axes = _sizes(array), range(array.ndim)
    tops = (sizes.max(tuple(set(axes) - {axis}), keepdims=True, initial=0) for axis in axes)
    return functools.reduce(np.minimum, tops, sizes.max(initial=0))


def _sizes(array: np.ndarray) -> np.ndarray:
    """Absolute values, none of them below 1 unless all are.

    Kernels for such as Sigmoid and Gelu are exact to a share of 1, and not of a small result.
    """
    array = array.astype(dtypes.accumulator(array.dtype), copy=False)
    least = min(magnitude(np.where(array > _MASK, array, 0)) or magnitude(array), 1)
    return np.maximum(np.where(np.isfinite(array), np.abs(array), 0), least)


def gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The distance of each pair of elements: infinite where just one of them is finite."""
    if a.dtype == object:
        return np.where(a == b, 0, np.inf)
    if a.dtype in dtypes.INTEGERS:  # float64 cannot tell all of them apart
        return np.where(a == b, 0, np.maximum(np.abs(a.astype(float) - b.astype(float)), 1))
    wide = FLOAT64 if FLOAT64 in (a.dtype, b.dtype) else FLOAT32
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        errors = np.asarray(np.abs(a - b))
        huge = ~(np.abs(b) < MASKED)
        if huge.any():  # these are held to their own size
            errors[huge & np.isclose(a, b, rtol=SHARES[wide], equal_nan=True)] = 0
    errors[np.isnan(errors)] = np.inf
    return errors


def passing_flags(found: list[Difference]) -> str:
    return " or ".join(f"--{key} {value:g}" for key, value in least_tolerances(found).items())


def least_tolerances(found: list[Difference]) -> dict[str, float]:
    """The least `rtol`, and the least `atol`, that would pass. Some differences pass none."""
    least = {
        "rtol": max((each.relative for each in found), default=0),
        "atol": max((each.error for each in found), default=0),
    }
    above = decimal.Context(prec=2).next_plus  # the next number of two digits
    return {key: float(above(decimal.Decimal(x))) for key, x in least.items() if x < math.inf}
