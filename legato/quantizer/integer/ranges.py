"""The range that each channel of a rounded tensor needs, from a sweep over the float model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from legato.ir import Node, Tensor
from legato.quantizer.integer.layers import Readers
from legato.quantizer.integer.placement import Site
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.sweep import Sweep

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


def channel_rows(job: Rewrite, sweep: Sweep, site: Site) -> Iterator[np.ndarray]:
    """For each batch, a matrix with a column for each channel."""
    if site.axis == -1:
        return job.vectors(sweep, site.tensor)
    return (np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]) for x in sweep.values(site.tensor))


def find_ranges(job: Rewrite, sites: list[Site], readers: Readers) -> dict[Site, Range]:
    sweep, ranges = job.sweep(), {}
    for site in job.progress.track(sites, "finding ranges"):
        low = high = np.zeros((), np.float32)
        count = 0
        for rows in channel_rows(job, sweep, site):
            low = np.minimum(low, rows.min(0, initial=0))
            high = np.maximum(high, rows.max(0, initial=0))
            count += len(rows)
        least, most = _bounds_that_matter(site.tensor, readers)
        ranges[site] = Range(np.maximum(low, min(least, 0)), np.minimum(high, max(most, 0)), count)
    return ranges


def _bounds_that_matter(x: Tensor, readers: Readers) -> tuple[float, float]:
    """Its readers give the same for any value beyond them."""
    bounds = [_ALL if node is None else _sloped(node, x) for node in readers.of(x)]
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _sloped(node: Node, x: Tensor) -> tuple[float, float]:
    if node.op == "HardSigmoid" and (alpha := node.attrs.get("alpha", 0.2)) > 0:
        beta = node.attrs.get("beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    if node.op == "Mul":  # by a gate of its own, as in SiLU
        gate = (node.inputs[1] if node.inputs[0] is x else node.inputs[0]).node
        if gate and gate.op in ("Sigmoid", "HardSigmoid") and gate.inputs[0] is x:
            return _sloped(gate, x)[0], math.inf
    return _SLOPED.get(node.op, _ALL)
