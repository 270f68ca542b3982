"""A factor for each channel, so that narrow channels get their share of a tensor's 256 levels.

A layer takes the factors of its operand and of its result into its weights. Positive factors pass
through sums, maxima and Relu, so all tensors that those connect have the same ones. Only where a
float op makes or reads the tensor do they cost a Mul.

A channel's influence is its range times the length of the weights that read it. The factors split
the spread of the influences between the activation and those weights, as SmoothQuant does, at the
strength that gives the least error. At most half of the spread leaves the activation, since a
feature that is quiet in the samples fires on other data. If no weights lose by it, each channel
gets all the levels.

In a transformer, a few channels have a hundred times the influence of the others, which is too much
for both. Such outliers get an infinite factor, and a small float product of their own.
"""

from collections import defaultdict

import numpy as np

from legato.quantizer.integer.grids import NO_FACTORS
from legato.quantizer.integer.layers import Layer, Readers
from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.ranges import Range
from legato.quantizer.rewrite import Rewrite

_STRENGTHS = np.linspace(0, 0.5, 6)  # how much of the spread leaves the activation
_FEEDBACK = 0.5  # the share of the weights' squared error that rounding with feedback leaves
# A channel's influence is at least the mean one times this, over its values that were not 0.
_DOUBT = 5
_SHARES_BELOW_ZERO = np.linspace(0.02, 0.98, 49)[:, None]
_WORTH_A_MUL = 1.5  # the largest factor over the smallest
_SHORTEST = 1e-8  # of the longest weights
_MOST_OUTLIERS = 0.02  # of the channels
_WORTH_A_PRODUCT = 1.5  # by which outliers must divide the squared error
_WORTH_DOUBLING = 1.1  # and by which twice as many must divide it again
_JUDGED_OUTPUTS = 512  # the most of a layer from which its error is estimated


def find_factors(
    job: Rewrite, units: list[Unit], ranges: dict[Site, Range], readers: Readers
) -> dict[Site, np.ndarray]:
    """A tensor is divided by its factors before it is rounded."""
    results = {site for unit in units for site in unit.results}
    fixed = {site for unit in units if unit.nodes[-1].op == "Clip" for site in unit.results}
    in_integers = {site for unit in units if unit.results for site in unit.sites}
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
        if not fixed.isdisjoint(region):
            found = NO_FACTORS
        elif site in in_integers:
            found = factors_for([ranges[x] for x in region], reading)
        else:
            found = _factors_with_outliers(ranges[site], reading)
        factors |= dict.fromkeys(region, found)
    return factors


def factors_for(ranges: list[Range], layers: list[Layer]) -> np.ndarray:
    """For tensors that must have the same ones, and the layers that read them."""
    needs = [_needs(each) for each in ranges]
    shares = np.array([_relative(each) for each in needs]).max(0)
    # A depthwise filter has a scale for each channel, so factors cost it nothing.
    if dense := [layer for layer in layers if not layer.is_depthwise]:
        return _normalized(_Balance(shares * needs[0].max(), ranges[0], dense).best()[1])
    return _normalized(_doubted(shares, ranges[0]))


def _factors_with_outliers(found: Range, layers: list[Layer]) -> np.ndarray:
    balance = _Balance(_needs(found), found, layers)
    (to_beat, factors), count = balance.best(), 1
    to_beat /= _WORTH_A_PRODUCT
    while count <= _MOST_OUTLIERS * len(factors):
        error, trial = balance.best(outliers=count)
        if error < to_beat:
            to_beat, factors = error, trial
        to_beat, count = to_beat / _WORTH_DOUBLING, 2 * count
    return _normalized(factors)


def _normalized(factors: np.ndarray) -> np.ndarray:
    if factors.max() <= _WORTH_A_MUL * factors.min():
        return NO_FACTORS
    return (factors / np.median(factors)).astype(np.float32)


def _needs(found: Range) -> np.ndarray:
    """The length of the grid that holds each channel, with 0 at the place that suits them best."""
    below, above = found.reaches()
    spans = below + above
    if not spans.any():
        return np.ones_like(spans)
    needs = np.maximum(below / _SHARES_BELOW_ZERO, above / (1 - _SHARES_BELOW_ZERO))
    waste = np.square(needs[:, spans > 0] / spans[spans > 0]).sum(1)
    return needs[waste.argmin()]


def _doubted(influences: np.ndarray, found: Range) -> np.ndarray:
    return np.maximum(influences, influences.mean() * np.minimum(_DOUBT / found.above.values, 1))


class _Balance:
    """Estimates the squared error that rounding a tensor and its readers' weights will cause."""

    def __init__(self, needs: np.ndarray, found: Range, layers: list[Layer]) -> None:
        self._needs, self._range = needs, found
        self._squares = np.zeros(len(needs))  # of all the weights that read each channel
        # Each layer's largest weights (groups, some outputs, channels), and how many each is for.
        self._peaks: list[tuple[np.ndarray, float]] = []
        for layer in layers:
            outputs, *_, channels = layer.filters.shape
            weights = layer.filters.reshape(layer.groups, outputs // layer.groups, -1, channels)
            self._squares += np.square(weights).sum((1, 2), np.float64).ravel()
            peaks = np.abs(weights[:, :: 1 + outputs // _JUDGED_OUTPUTS]).max(2)
            self._peaks.append((peaks, weights.size / peaks.size))

    def best(self, outliers: int = 0) -> tuple[float, np.ndarray]:
        """The least error, and the factors that give it."""
        lengths = np.maximum(_relative(np.sqrt(self._squares)), _SHORTEST)
        influences = _doubted(_relative(self._needs * lengths), self._range)
        is_rounded = np.ones(len(lengths), bool)
        is_rounded[np.argsort(-influences, kind="stable")[:outliers]] = False
        trials = [influences**strength / lengths for strength in _STRENGTHS]
        errors = [self._error(trial, is_rounded) for trial in trials]
        return min(errors), np.where(is_rounded, trials[np.argmin(errors)], np.inf)

    def _error(self, factors: np.ndarray, is_rounded: np.ndarray) -> float:
        step = (self._needs / factors)[is_rounded].max() / self._range.above.levels
        error = step**2 * (self._squares * np.square(factors))[is_rounded].sum()
        variances = self._range.variance / np.square(factors) * is_rounded
        for peaks, count in self._peaks:
            by_group = (len(peaks), 1, -1)
            steps = (peaks * np.float32(factors * is_rounded).reshape(by_group)).max(-1) / 127
            products = np.square(steps, dtype=np.float64) * variances.reshape(by_group).sum(-1)
            error += _FEEDBACK * count * products.sum()
        return error


def _relative(x: np.ndarray) -> np.ndarray:
    return x / (x.max() or 1)


def _regions(units: list[Unit]) -> list[frozenset[Site]]:
    region_of = {site: frozenset([site]) for unit in units for site in unit.sites}
    for unit in units:
        if unit.layer is None:
            joined = frozenset[Site]().union(*(region_of[site] for site in unit.sites))
            region_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(region_of.values()))
