"""Rounding with error feedback (GPTQ): weights yet to be rounded make up for those that were.

With the Gram matrix factored as U D U', where U is upper triangular with a unit diagonal, column k
is rounded from `w[k] + (w - rounded)[:k] @ U[:k, k]`. That needs no inverse.
"""

from collections.abc import Callable

import numpy as np

# From a column's index and its wanted values (..., outputs), the nearest values on the grid.
Nearest = Callable[[int, np.ndarray], np.ndarray]

_BLOCK = 64  # columns that take the errors of earlier blocks in one product


class Feedback:
    """For inputs with a Gram matrix (..., depth, depth). Those that vary most are rounded first."""

    def __init__(self, gram: np.ndarray) -> None:
        variances = np.einsum("...ii->...i", gram).reshape(-1, gram.shape[-1]).mean(0)
        rising = np.argsort(variances, kind="stable")
        lower = np.linalg.cholesky(gram[..., rising, :][..., rising])
        lower /= np.einsum("...ii->...i", lower)[..., None, :].copy()
        self._order = rising[::-1]
        self._shares = np.ascontiguousarray(lower[..., ::-1, ::-1].mT, np.float32)

    def rounded(self, weights: np.ndarray, nearest: Nearest) -> np.ndarray:
        """Weights (..., outputs, depth) on their grid, as floats."""
        columns = np.ascontiguousarray(weights.mT[..., self._order, :], np.float32)
        errors, result = np.empty_like(columns), np.empty_like(columns)
        for start in range(0, len(self._order), _BLOCK):
            block = slice(start, start + _BLOCK)
            earlier = self._shares[..., block, :start] @ errors[..., :start, :]
            wanted = columns[..., block, :] + earlier
            for i, k in enumerate(self._order[block].tolist(), start):
                recent = self._shares[..., i : i + 1, start:i] @ errors[..., start:i, :]
                result[..., k, :] = nearest(k, wanted[..., i - start, :] + recent[..., 0, :])
                errors[..., i, :] = columns[..., i, :] - result[..., k, :]
        return result.mT


def rounded(weights: np.ndarray, gram: np.ndarray, nearest: Nearest) -> np.ndarray:
    return Feedback(gram).rounded(weights, nearest)
