"""The comparer: how far one array is from another, and how far it may be."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato.ir import DType, dims, dtypes
from legato.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from legato.messages import require_number

# The error that is allowed by default, as a share of a tensor's magnitude.
SHARES = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
MASKED = 1e30  # a larger value stands for infinity, and says nothing about a tensor's magnitude


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * magnitude`. Given only one, the other is 0."""

    rtol: float | None = None
    atol: float | None = None
    precision: DType = FLOAT64  # the coarsest type that the models compute in
    least_share: float = 0  # below which the default `rtol` does not go
    least_magnitude: float = 0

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

    def allowed(self, got: np.ndarray, expected: np.ndarray) -> float:
        """The error that each element may have. Every check takes its bound from here."""
        share = max(self.share(got.dtype), self.share(expected.dtype))
        return (self.atol or 0) + share * max(magnitude(expected), self.least_magnitude)


# Of the probe's samples, whose operands are near 1. It allows for an engine's fast kernels.
PROBED = Tolerance(least_share=3e-4, least_magnitude=1)
# Winograd's method loses more, at sizes that no condition of a target can name.
PROBED_CONVOLUTION = Tolerance(least_share=1e-3, least_magnitude=1)
# Of a model at two batch sizes, for which the runtime may choose different kernels.
FREED = Tolerance(least_share=1e-3, least_magnitude=1e-3)


def coarsest(types: Iterable[DType | None]) -> DType:
    """The float type among some that has the largest rounding error, or float64."""
    return max(set(SHARES).intersection(types), key=SHARES.__getitem__, default=FLOAT64)


@dataclass(frozen=True)
class Difference:
    """Of one tensor from what was expected of it. The index and values are the worst element's."""

    name: str
    error: float = 0
    relative: float = 0  # the error over the magnitude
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
    got, expected = as_array(got), as_array(expected)
    if got.shape != expected.shape:
        shapes = dims.show(got.shape), dims.show(expected.shape)
        return Difference.total(name, "its shape is {} where {} was expected".format(*shapes))
    if got.dtype != expected.dtype and not (mixed and {got.dtype, expected.dtype} <= dtypes.FLOATS):
        return Difference.total(name, f"it is {got.dtype} where {expected.dtype} was expected")
    errors, allowed = gaps(got, expected), tolerance.allowed(got, expected)
    if not errors.any():
        return Difference(name, allowed=allowed)
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    error, off = float(errors[index]), np.count_nonzero(errors > allowed) / errors.size
    relative = error / size if (size := magnitude(expected)) else math.inf
    return Difference(
        name, error, relative, allowed, float(off), index, got.item(index), expected.item(index)
    )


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
