"""A factor for each channel, so that narrow channels get their share of a tensor's 256 levels.

A layer takes the factors of its operand and of its result into its weights. Positive factors pass
through sums, maxima and Relu, so all tensors that those connect have the same ones. Only where a
float op makes or reads the tensor do they cost a Mul.

A channel's influence is its range times the length of the weights that read it. The factors split
the spread of the influences between the activation and those weights, as SmoothQuant does.
"""

from collections import defaultdict

import numpy as np

from legato.quantizer.integer.grids import NO_FACTORS
from legato.quantizer.integer.layers import Layer, Readers
from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.ranges import Range
from legato.quantizer.rewrite import Rewrite

# How much of the spread leaves the activation. A depthwise filter has a scale for each channel, so
# it loses nothing by taking more.
_STRENGTH, _DEPTHWISE_STRENGTH = 0.5, 0.8
# A channel that is quiet in the samples may not be so later, least of all if they are few. So it
# counts as having at least this share of the greatest influence, and this many over its values.
_LEAST_SHARE, _DOUBT = 0.01, 5
_WORTH_A_MUL = 1.5  # the largest factor over the smallest
_SHORTEST = 1e-8  # of the longest weights


def find_factors(
    job: Rewrite, units: list[Unit], ranges: dict[Site, Range], readers: Readers
) -> dict[Site, np.ndarray]:
    """A tensor is divided by its factors before it is rounded."""
    results = {site for unit in units for site in unit.results}
    fixed = {site for unit in units if unit.nodes[-1].op == "Clip" for site in unit.results}
    layers = defaultdict(list)
    for unit in units:
        if unit.layer:
            layers[unit.operands[0]].append(unit.layer)
            if unit.layer.is_tied:
                fixed.update(unit.sites)
            elif unit.nodes[0].op not in job.target.scheme.by_channel:
                fixed.update(unit.results)
    factors: dict[Site, np.ndarray] = {}
    for region in _regions(units):
        site, *others = region
        # Where a sum or a float op reads the rounded values too, the weights do not tell it all.
        has_more_readers = site in results and len(readers.of(site.tensor)) > len(layers[site])
        reading = [] if others or has_more_readers else layers[site]
        found = factors_for([ranges[x] for x in region], reading)
        factors |= dict.fromkeys(region, found if fixed.isdisjoint(region) else NO_FACTORS)
    return factors


def factors_for(ranges: list[Range], layers: list[Layer]) -> np.ndarray:
    """For tensors that must have the same ones, and the layers that read them."""
    spans = np.array([_relative(each.high - each.low) for each in ranges]).max(0)
    is_depthwise = any(layer.is_depthwise for layer in layers)
    lengths = np.ones_like(spans) if is_depthwise or not layers else _lengths(layers)
    least = max(_LEAST_SHARE, _DOUBT / min(each.values for each in ranges))
    influences = np.maximum(_relative(spans * lengths), least)
    strength = _DEPTHWISE_STRENGTH if is_depthwise else _STRENGTH
    factors = influences**strength / lengths
    if factors.max() <= _WORTH_A_MUL * factors.min():
        return NO_FACTORS
    return (factors / np.median(factors)).astype(np.float32)


def _lengths(layers: list[Layer]) -> np.ndarray:
    """Of all the weights that read each channel."""
    squares = np.zeros(())
    for layer in layers:
        grouped = layer.filters.reshape(layer.groups, -1, layer.filters.shape[-1])
        squares = squares + np.square(grouped, dtype=np.float64).sum(1).ravel()
    return np.maximum(_relative(np.sqrt(squares)), _SHORTEST)


def _relative(x: np.ndarray) -> np.ndarray:
    return x / (x.max() or 1)


def _regions(units: list[Unit]) -> list[frozenset[Site]]:
    region_of = {site: frozenset([site]) for unit in units for site in unit.sites}
    for unit in units:
        if unit.layer is None:
            joined = frozenset[Site]().union(*(region_of[site] for site in unit.sites))
            region_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(region_of.values()))
