"""The range that each channel of a rounded tensor needs, from a sweep over the float model."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from legato.ir import Node, Tensor, traits
from legato.quantizer.integer.layers import Readers
from legato.quantizer.integer.placement import Site
from legato.quantizer.integer.tails import Peaks, Tail, variance
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.sweep import Sweep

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

    below: Tail
    above: Tail
    variance: np.ndarray
    values: int  # how many each channel has had

    @property
    def is_usable(self) -> bool:
        return self.values > 0 and bool(np.isfinite(self.below.seen + self.above.seen).all())

    def in_bits(self, bits: int) -> "Range":
        """For a grid of another width, whose best headroom differs."""
        below, above = (tail._replace(levels=2**bits) for tail in (self.below, self.above))
        return self._replace(below=below, above=above)

    def reaches(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each channel needs to go below and above 0, if it has a step of its own."""
        span = self.below.seen + self.above.seen
        return self.below.reach(span), self.above.reach(span)

    def over(self, factors: np.ndarray) -> tuple[float, float]:
        """Of the whole tensor, once it is divided by them."""
        below, above = self.below.divided(factors), self.above.divided(factors)
        span = below.seen.max() + above.seen.max()
        return -below.common_reach(span), above.common_reach(span)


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
    sweep = job.sweep()
    tracked = job.progress.track(sites, "finding ranges")
    return {site: _range(job, sweep, site, readers) for site in tracked}


def _range(job: Rewrite, sweep: Sweep, site: Site, readers: Readers) -> Range:
    batches = partial(_channel_rows, job, sweep, site, readers)
    parts, levels = math.ceil(_FEWEST_PEAKS / len(job.samples or [0])), 2 ** (job.bits or 0)
    low, high, count = Peaks(), Peaks(), 0
    nonzero = total = squares = np.zeros(())
    for rows in batches():
        for part in np.array_split(rows, max(1, min(parts, len(rows)))):
            low.add(-part.min(0, initial=0))
            high.add(part.max(0, initial=0))
        with np.errstate(invalid="ignore", over="ignore"):
            total, squares = total + rows.sum(0), squares + np.einsum("ij,ij->j", rows, rows)
        nonzero, count = nonzero + np.count_nonzero(rows, 0), count + len(rows)
    least, most = _clipped_to(site.tensor)
    bounds = np.clip(_bounds_that_matter(site.tensor, readers), least, most)
    below = low.tail(max(-bounds[0], 0), nonzero, levels)
    above = high.tail(max(bounds[1], 0), nonzero, levels)
    if count > levels**2:  # with fewer, clipping hardly ever pays
        below = below.with_rare_values_optional(-rows for rows in batches())
        above = above.with_rare_values_optional(batches())
    return Range(below, above, variance(total, squares, count), count)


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
