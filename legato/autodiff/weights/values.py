"""What an array's elements show: learned ones look random, and computed ones follow a rule."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

_BARRED = -1e4  # a score from here down gets no attention
_LOW = -50  # and from here down, if all others are 0
_LEAST_BINS, _LEAST_ELEMENTS = 8, 25  # smaller arrays may look computed by chance
_LINES, _LENGTH = 32, 48  # of the sample that is taken along each axis
_LEAST_PLACES = 12  # at which a rule must be tried, so that it cannot hold by chance
_MOST = 0.7  # the share of places, and of lines, that must follow it


def is_vector(array: np.ndarray) -> bool:
    """Whether at most one axis is longer than 1."""
    return array.size == max(array.shape, default=1)


def is_uniform(array: np.ndarray) -> bool:
    return array.flat[0] == array.flat[-1] and bool((array == array.flat[0]).all())


def bars_some(array: np.ndarray) -> bool:
    return bool((array <= _BARRED).any())


def is_mask(array: np.ndarray) -> bool:
    """Whether it holds zeros and ones, or zeros and scores that bar attention."""
    if array.flat[0] not in (0, 1) and not array.flat[0] <= _LOW:
        return False
    if (is_low := array <= _LOW).any():
        is_enough = bars_some(array) or (array.size > 3 and not is_low.all())
        return is_enough and bool((is_low | (array == 0)).all())
    return array.size > 3 and not is_uniform(array) and bool(((array == 0) | (array == 1)).all())


def is_count(array: np.ndarray) -> bool:
    """Whether it is the vector 0, 1, 2 and so on."""
    is_long = is_vector(array) and array.size >= _LEAST_BINS
    return is_long and np.array_equal(array.ravel(), np.arange(array.size))


def is_pooling(array: np.ndarray) -> bool:
    """Whether it only sums some elements up, as a graph's adjacency or a mel filter bank does.

    An identity is none: weights begin so.
    """
    if array.size < _LEAST_ELEMENTS or (array.flat[:_LENGTH] < 0).any() or (array < 0).any():
        return False
    return max(array.shape[:2]) < int(np.count_nonzero(array)) <= _MOST * array.size


def is_one_filter(array: np.ndarray) -> bool:
    """Whether it is the same kernel for each channel, as for blurring or for finding edges."""
    if array.ndim < 3 or len(array) < 2 or array.shape[1] != 1 or is_uniform(array):
        return False
    return bool(np.count_nonzero(array[0]) > 1 and (array == array[0]).all())


def is_sine_table(array: np.ndarray) -> bool:
    """Whether it is a matrix of sinusoids of several frequencies, as positions or a DFT have."""
    if array.squeeze().ndim != 2:
        return False
    for lines, rounding in _samples(array):
        factors = _recurrence(lines, rounding)
        if factors.size and np.ptp(factors) > 0.1 and np.count_nonzero(lines) > lines.size / 2:
            return True
    return False


def is_regular(array: np.ndarray) -> bool:
    """Whether it is made of runs, ramps, powers or sinusoids, as grids and windows are."""
    return any(
        _recurrence(lines, rounding).size or _recurrence(np.diff(lines), rounding).size
        for lines, rounding in _samples(array)
    )


def _samples(array: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Along each axis, some lines that vary, and how far rounding may have moved each."""
    for axis in np.flatnonzero(np.array(array.shape) > 3):
        starts = np.moveaxis(array, axis, -1)[None, ..., :_LENGTH]
        count = starts[..., 0].size
        picked = np.linspace(0, count - 1, min(count, _LINES)).astype(int)
        lines = starts[np.unravel_index(picked, starts.shape[:-1])].astype(float)
        lines = lines[np.isfinite(lines).all(1)]
        rounding = 2 * float(ml_dtypes.finfo(array.dtype).eps) * abs(lines).max(1, keepdims=True)
        varies = np.ptp(lines, axis=1) > 30 * rounding[:, 0]
        yield lines[varies], rounding[varies]


def _recurrence(lines: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """The `c` of each line in which `x[i - 1] + x[i + 1] = c * x[i]`, or none unless most have one.

    It is 2 for a run or a ramp, `2 * cos(w)` for a sinusoid, and `r + 1 / r` for the powers of r.
    """
    middles, sums = lines[:, 1:-1], lines[:, 2:] + lines[:, :-2]
    if middles.size < _LEAST_PLACES or middles.shape[1] < 2:
        return np.zeros(0)
    # The median of the ratios at the larger half of the elements, which are the exact ones.
    largest = np.argsort(-abs(middles), axis=1)[:, : max(1, middles.shape[1] // 2)]
    ratios = np.take_along_axis(sums / np.where(middles == 0, 1, middles), largest, 1)
    factors = np.median(ratios, axis=1, keepdims=True)
    allowed = 1e-4 * np.ptp(lines, axis=1, keepdims=True) + 2 * rounding
    follows = (abs(sums - factors * middles) <= allowed).mean(1) >= _MOST
    return factors[follows, 0] if follows.mean() >= _MOST else np.zeros(0)
