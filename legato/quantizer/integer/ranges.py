"""The range that each channel of a rounded tensor needs, from a sweep over the float model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from legato.ir import Node, Tensor, traits
from legato.quantizer.integer.layers import Readers
from legato.quantizer.integer.placement import Site
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.sweep import Sweep

_HEADROOM = 1.0  # in standard deviations of the peaks
_FEWEST_PEAKS = 16  # batches are cut into parts to give so many
_ALL = (-math.inf, math.inf)
# Beyond these bounds an activation is flat, or within 0.0005 of it.
_SLOPED = {
    "Gelu": (-4.0, math.inf),
    "HardSwish": (-3.0, math.inf),
    "Relu": (0.0, math.inf),
    "Sigmoid": (-10.0, 10.0),
    "Tanh": (-5.0, 5.0),
}


class Range(NamedTuple):
    """For each channel. It includes 0, which padding needs."""

    low: np.ndarray
    high: np.ndarray
    values: int  # how many each channel has had

    @property
    def is_usable(self) -> bool:
        return self.values > 0 and bool(np.isfinite(self.high - self.low).all())

    def over(self, factors: np.ndarray) -> tuple[float, float]:
        """Of the whole tensor, once it is divided by them."""
        return (self.low / factors).min(), (self.high / factors).max()


def _channel_rows(job: Rewrite, sweep: Sweep, site: Site, readers: Readers) -> Iterator[np.ndarray]:
    """For each batch, a matrix with a column for each channel."""
    if site.axis is None:
        softmax = readers.only(site.tensor, "Softmax")
        arrays = iter(sweep.values(site.tensor))
        if softmax:
            arrays = (_scores_that_matter(x, softmax.attrs.get("axis", -1), job) for x in arrays)
        return (x.reshape(-1, 1) for x in arrays)
    if site.axis == -1:
        return job.vectors(sweep, site.tensor)
    return (np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]) for x in sweep.values(site.tensor))


def _scores_that_matter(scores: np.ndarray, axis: int, job: Rewrite) -> np.ndarray:
    """Those that are far below the best, raised to where together they weigh less than a level."""
    depth = math.log(max(1, scores.shape[axis]) * 2 ** (job.bits or 0))
    return np.maximum(scores, scores.max(axis, keepdims=True, initial=-np.inf) - depth)


def find_ranges(job: Rewrite, sites: list[Site], readers: Readers) -> dict[Site, Range]:
    sweep, ranges = job.sweep(), {}
    parts = math.ceil(_FEWEST_PEAKS / len(job.samples or [0]))
    for site in job.progress.track(sites, "finding ranges"):
        low, high, count = _Peaks(), _Peaks(), 0
        for rows in _channel_rows(job, sweep, site, readers):
            for part in np.array_split(rows, max(1, min(parts, len(rows)))):
                low.add(-part.min(0, initial=0))
                high.add(part.max(0, initial=0))
            count += len(rows)
        least, most = _clipped_to(site.tensor)
        bounds = np.clip(_bounds_that_matter(site.tensor, readers), least, most)
        below, above = low.expected(max(-bounds[0], 0)), high.expected(max(bounds[1], 0))
        ranges[site] = Range(-below, above, count)
    return ranges


class _Peaks:
    """Each channel's peak in each batch. The more they vary, the further new samples may go."""

    def __init__(self) -> None:
        self._batches = 0
        self._highest = self._sum = self._squares = np.zeros(())

    def add(self, peaks: np.ndarray) -> None:
        self._batches += 1
        self._highest = np.maximum(self._highest, peaks)
        self._sum = self._sum + peaks
        self._squares = self._squares + np.square(peaks, dtype=np.float64)

    def expected(self, most: float) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            variance = self._squares / self._batches - np.square(self._sum / self._batches)
        highest = self._highest + _HEADROOM * np.sqrt(np.maximum(variance, 0))
        return np.minimum(highest, most).astype(np.float32)


def _clipped_to(x: Tensor) -> list[float]:
    """Engines drop a Clip only before a pair whose range lies within its bounds."""
    clip = x.made_by("Clip")
    given = (None, None) if clip is None else (clip.input(1), clip.input(2))
    stored = (None if bound is None else bound.stored for bound in given)
    return [end if array is None else array.item() for array, end in zip(stored, _ALL)]


def _bounds_that_matter(x: Tensor, readers: Readers) -> tuple[float, float]:
    """Its readers give the same for any value beyond them."""
    bounds = []
    for node in readers.of(x):
        if node and node.op in traits.VIEWS:
            bounds.append(_bounds_that_matter(node.output, readers))
        else:
            bounds.append(_ALL if node is None else sloped_range(node, x))
    lows, highs = zip(*bounds or [_ALL])
    return min(lows), max(highs)


def sloped_range(node: Node, x: Tensor) -> tuple[float, float]:
    if node.op == "HardSigmoid" and (alpha := node.attrs.get("alpha", 0.2)) > 0:
        beta = node.attrs.get("beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    if node.op == "Mul":  # by a gate of its own, as in SiLU
        gate = (node.inputs[1] if node.inputs[0] is x else node.inputs[0]).node
        if gate and gate.op in ("Sigmoid", "HardSigmoid") and gate.inputs[0] is x:
            return sloped_range(gate, x)[0], math.inf
    return _SLOPED.get(node.op, _ALL)
