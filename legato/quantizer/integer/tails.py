"""Where a range should end, given the highest values that were seen.

After n values, a new one passes the highest with a chance of about 1/n. Take its excess to be
exponential, with the spread of the batches' peaks as its mean. A grid that goes d further then
clips off a mean square of `2 spread² exp(-d / spread) / n`, and rounds off `step² / 12`. The range
is that with the least sum. So a pooled vector gets much headroom, and a large picture loses its
rarest values.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_TRIALS = 32
_RARE = 1e-4  # the share of the values that may be clipped


class Tail(NamedTuple):
    """One side of 0, in magnitudes, for each channel."""

    seen: np.ndarray
    spread: np.ndarray
    least: np.ndarray  # that the range must reach
    most: np.ndarray  # beyond which the readers see no difference
    values: np.ndarray  # how many were not 0
    levels: int

    def with_rare_values_optional(self, batches: Iterable[np.ndarray]) -> "Tail":
        """It may end up to a spread short, unless values pile up there, as white pixels do."""
        short = np.float32(self.seen - self.spread)
        beyond = sum((np.count_nonzero(rows > short, 0) for rows in batches), np.zeros(()))
        share = np.minimum(_RARE * self.values / np.maximum(beyond, 1), 1)
        return self._replace(least=self.seen - share * self.spread)

    def divided(self, factors: np.ndarray) -> "Tail":
        seen, spread, least = (x / factors for x in (self.seen, self.spread, self.least))
        most = self.most / np.where(np.isinf(factors), 1, factors)
        return self._replace(seen=seen, spread=spread, least=least, most=most)

    def reach(self, span: np.ndarray) -> np.ndarray:
        """For channels that each have a grid of their own, of about this length."""
        odds = 12 * self.levels**2 * self.spread / np.where(span > 0, span * self.values, 1)
        best = self.seen + self.spread * np.log(np.where(odds > 0, odds, 1))
        return np.clip(best, self.least, self.most)

    def common_reach(self, span: np.ndarray) -> float:
        """For channels that share a grid."""
        ends = np.linspace(self.least.max(), self.reach(span).max(), _TRIALS)[:, None]
        excess = (self.seen - ends) / np.where(self.spread > 0, self.spread, np.inf)
        clipped = 2 * np.square(self.spread) * np.exp(excess) / self.values * (ends < self.most)
        rounded = np.square((span - self.seen.max() + ends) / self.levels) / 12
        return float(ends[(clipped + rounded).sum(1).argmin(), 0])


class Peaks:
    """Each channel's peak in each batch."""

    def __init__(self) -> None:
        self._batches = 0
        self._highest = self._sum = self._squares = np.zeros(())

    def add(self, peaks: np.ndarray) -> None:
        self._batches += 1
        self._highest = np.maximum(self._highest, peaks)
        self._sum = self._sum + peaks
        self._squares = self._squares + np.square(peaks, dtype=np.float64)

    def tail(self, most: float, values: np.ndarray, levels: int) -> Tail:
        seen = np.minimum(self._highest, most)
        spread = np.sqrt(variance(self._sum, self._squares, self._batches))
        spread = np.where((seen < most) & np.isfinite(spread), spread, 0)
        return Tail(seen, spread, seen, np.full_like(seen, most), np.maximum(values, 1), levels)


def variance(total: np.ndarray, squares: np.ndarray, count: int) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.maximum(squares / count - np.square(total / count), 0)
