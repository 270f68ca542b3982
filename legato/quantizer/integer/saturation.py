"""Weights that x86 without VNNI multiplies exactly.

There, engines add the products of two neighbouring bytes in 16 bits, which saturate. Activations
reach 255, so the sum is safe if the two weights sum to at most 128 in magnitude. That costs about
half a bit, where weights of 7 bits cost a whole one.
"""

import numpy as np

_LARGEST, _LARGEST_SUM = 127, 128


def neighbours(depth: int, channels: int) -> list[list[int]]:
    """For each place along a depth that runs over taps and then channels, those added to it.

    With an odd number of channels, some engines pair across taps and others start anew at each.
    """
    if channels % 2 and depth > channels:
        return [[j for j in (k - 1, k + 1) if 0 <= j < depth] for k in range(depth)]
    return [[k ^ 1] if k ^ 1 < depth else [] for k in range(depth)]


def safe_steps(weights: np.ndarray, pairs: list[list[int]]) -> np.ndarray:
    """For each row of (..., outputs, depth), the step at which nothing needs clipping."""
    first = [k for k, others in enumerate(pairs) if k + 1 in others]
    sums = weights[..., first] + weights[..., [k + 1 for k in first]]
    largest = np.maximum(np.abs(weights).max(-1), np.abs(sums).max(-1, initial=0))
    return np.where(largest > 0, largest / _LARGEST, 1e-12).astype(np.float32)


class SafeRounding:
    """Rounds columns in any order, each within what its rounded neighbours leave to it."""

    def __init__(self, steps: np.ndarray, pairs: list[list[int]]) -> None:
        self._steps, self._pairs = steps, pairs
        self._codes = np.zeros((len(pairs), *steps.shape), np.int8)

    def __call__(self, k: int, wanted: np.ndarray) -> np.ndarray:
        levels = np.clip(np.rint(wanted / self._steps), -_LARGEST, _LARGEST)
        for other in self._pairs[k]:
            taken = self._codes[other].astype(np.float32)
            levels = np.minimum(np.maximum(levels, -_LARGEST_SUM - taken), _LARGEST_SUM - taken)
        self._codes[k] = levels
        return levels * self._steps

    @property
    def codes(self) -> np.ndarray:
        return np.moveaxis(self._codes, 0, -1)
