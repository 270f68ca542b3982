"""The sums over a layer's inputs from which its weights are fitted and rounded."""

import numpy as np

_ROWS = 2048  # that are multiplied together, over all groups
_DAMPING, _DAMPING_FOR_FEW = 0.01, 0.2  # of the mean variance; the latter times depth over rows


class Moments:
    """Of inputs (..., rows, depth) and targets (..., rows, outputs). Leading axes are groups.

    If `centered`, they are taken around the means, which a bias can make up for.
    `median_damping` is a share of the median variance, by which the damping is raised.
    """

    def __init__(self, centered: bool = False, median_damping: float = 0) -> None:
        self._centered, self._median_damping = centered, median_damping
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self.count = 0
        # Sums are of the distance from the first rows' mean, which float32 holds more precisely.
        self._origin = self._x = self._t = self._xx = self._xt = np.zeros((), np.float32)

    def add(self, x: np.ndarray, targets: np.ndarray) -> None:
        if x.size:
            self._waiting.append((x, targets))
        if sum(rows.size // rows.shape[-1] for rows, _ in self._waiting) >= _ROWS:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        x, targets = (np.concatenate(parts, -2) for parts in zip(*self._waiting))
        self._waiting = []
        if self._centered and not self.count:
            self._origin = x.mean(-2, keepdims=True)
        x = x - self._origin
        self.count += x.shape[-2]
        self._x = self._x + x.sum(-2, np.float64, keepdims=True)
        self._t = self._t + targets.sum(-2, np.float64, keepdims=True)
        self._xx = self._xx + x.mT @ x
        self._xt = self._xt + x.mT @ targets

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the inputs and of the targets, each as one row."""
        self._flush()
        return self._origin + self._x / self.count, self._t / self.count

    def gram(self) -> np.ndarray:
        """The mean of x'x, with a diagonal that is raised the more, the fewer the rows were."""
        self._flush()
        gram = self._mean_product(self._xx, self._x)
        diagonal = np.einsum("...ii->...i", gram)
        damping = _DAMPING + _DAMPING_FOR_FEW * gram.shape[-1] / self.count
        level = diagonal.mean(-1, keepdims=True)
        more = self._median_damping * np.median(diagonal, -1, keepdims=True)
        diagonal += np.where(level > 0, damping * level + more, 1)
        return gram

    def fit(self) -> np.ndarray:
        """The weights (..., outputs, depth) that best give the targets, by ridge regression."""
        return np.linalg.solve(self.gram(), self._mean_product(self._xt, self._t)).mT

    def _mean_product(self, products: np.ndarray, sums: np.ndarray) -> np.ndarray:
        mean = products / self.count
        if self._centered:
            mean -= np.float32(self._x / self.count).mT * np.float32(sums / self.count)
        return mean
