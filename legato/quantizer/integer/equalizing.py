"""A factor for each channel, so that narrow channels get their share of a tensor's 256 levels.

A layer takes the factors of its operand and of its result into its weights. Positive factors pass
through sums, maxima and Relu, so all tensors that those connect have the same ones. Only where a
float op makes or reads the tensor do they cost a Mul.
"""

import numpy as np

from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.ranges import Range

_FEWEST_VALUES = 500  # of a channel, for its range to say enough
_FEWEST_CHANNELS = 5
_NARROWEST = 0.01  # a channel that is quiet in the samples may not be so later
# How far the ranges are levelled. The rest of the spread stays out of the readers' weights, but
# a depthwise filter has a scale of its own for each channel.
_STRENGTH, _DEPTHWISE_STRENGTH = 0.5, 0.8


def find_factors(units: list[Unit], ranges: dict[Site, Range]) -> dict[Site, np.ndarray]:
    """A tensor is divided by its factors before it is rounded."""
    fixed = {site for unit in units if unit.layer and unit.layer.is_tied for site in unit.sites}
    fixed |= {unit.sites[-1] for unit in units if unit.nodes[-1].op == "Clip"}
    depthwise = {unit.operands[0] for unit in units if unit.layer and unit.layer.is_depthwise}
    factors: dict[Site, np.ndarray] = {}
    for region in _regions(units):
        spans = np.array([ranges[site].high - ranges[site].low for site in region])
        widest = np.maximum(spans.max(1, keepdims=True), np.finfo(np.float32).tiny)
        shares = np.maximum((spans / widest).max(0), _NARROWEST)
        is_known = min(ranges[site].values for site in region) >= _FEWEST_VALUES
        if not is_known or len(shares) < _FEWEST_CHANNELS or not fixed.isdisjoint(region):
            shares = np.ones_like(shares)
        strength = _DEPTHWISE_STRENGTH if depthwise.issuperset(region) else _STRENGTH
        factors |= dict.fromkeys(region, shares**strength)
    return factors


def _regions(units: list[Unit]) -> list[frozenset[Site]]:
    region_of = {site: frozenset([site]) for unit in units for site in unit.sites}
    for unit in units:
        if unit.layer is None:
            joined = frozenset[Site]().union(*(region_of[site] for site in unit.sites))
            region_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(region_of.values()))
