"""The ranges that a region's tensors need, and whether a patch gives the region's results.

No data is at hand. A function of one tensor is computed at every level of that tensor. Any other
region is computed on noise that fills the ranges of its inputs.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Module, Node, Tensor
from legato.legalize.quantized.evaluation import Evaluator, Values, makers
from legato.legalize.quantized.grids import Grid
from legato.legalize.quantized.regions import Region

_HEADROOM = 2  # times the range that noise reaches
_SPREADS = (1 / 8, 1 / 32)  # of usual activations, as a share of their range
# The shares of elements at the low end and at the high end. The others are 0.
_MIXTURES = ((1, 0), (0, 1), (0.5, 0.5), (1 / 32, 1 / 32), (1 / 1024, 1 / 1024))
_STEPS_ALLOWED = {1: 1, 2: 32}  # by the bytes of a result's codes

Draw = Callable[[Grid, tuple[int, ...]], np.ndarray]


class Trials:
    def __init__(self, module: Module, region: Region) -> None:
        self.module, self.region = module, region
        self._is_function = region.is_function
        self._random = np.random.default_rng(0)

    def span(self, y: Tensor) -> tuple[float, float]:
        low, high = self._spans[y]
        headroom = 1 if self._is_function else _HEADROOM
        return low * headroom, high * headroom

    def passes(self, nodes: list[Node]) -> bool:
        """Whether these nodes are within a step of 8 bits, or a few of 16, of its results."""
        evaluate = self._evaluator(nodes)
        for given, expected in zip(self._usual, self.expected):
            got = evaluate(given)
            for y, grid in self.region.results.items():
                assert grid is not None
                error = np.clip(got[y], *grid.ends) - np.clip(expected[y], *grid.ends)
                error = abs(error[~np.isnan(expected[y])]).astype(np.float64) / grid.scale
                size = error.max(initial=0) if self._is_function else _root_mean_square(error)
                if not size <= _STEPS_ALLOWED[grid.dtype.itemsize]:
                    return False
        return True

    @cached_property
    def expected(self) -> list[Values]:
        """The region's results on the usual inputs. A function has one: the levels in order."""
        computed = map(self._exact, self._usual)
        return [{y: values[y] for y in self.region.results} for values in computed]

    @cached_property
    def _exact(self) -> Evaluator:
        return self._evaluator(self.region.nodes)

    def _evaluator(self, nodes: list[Node]) -> Evaluator:
        made = {y for node in nodes for y in node.results()}
        read = (x for node in nodes for x in node.reads() if x not in made)
        constants = (maker for x in read if x not in self.region.inputs for maker in makers(x))
        return Evaluator(self.module, [*dict.fromkeys(constants), *nodes], self._usual[0])

    @cached_property
    def _spans(self) -> dict[Tensor, tuple[float, float]]:
        spans: dict[Tensor, tuple[float, float]] = {}
        for given in (*self._usual, *self._extreme()):
            for y, array in self._exact(given).items():
                if y.is_float:
                    finite = array[abs(array) < np.finfo(np.float32).max]
                    low, high = spans.get(y, (0, 0))
                    spans[y] = float(finite.min(initial=low)), float(finite.max(initial=high))
        return spans

    @cached_property
    def _usual(self) -> list[Values]:
        if self._is_function:
            return [self._drawn(lambda grid, _: grid.levels())]
        noise = [self._drawn(self._normal(spread)) for spread in _SPREADS]
        return [*noise, self._drawn(lambda _, shape: np.zeros(shape))]

    def _extreme(self) -> Iterator[Values]:
        """Each end of the range, both ends at random, and a few spikes."""
        for share_low, share_high in () if self._is_function else _MIXTURES:
            yield self._drawn(self._mixture(share_low, share_high))

    def _normal(self, spread: float) -> Draw:
        return lambda grid, shape: self._random.normal(0, spread * np.ptp(grid.ends), shape)

    def _mixture(self, share_low: float, share_high: float) -> Draw:
        shares = share_low, share_high, 1 - share_low - share_high
        return lambda grid, shape: self._random.choice([*grid.ends, 0], shape, p=shares)

    def _drawn(self, draw: Draw) -> Values:
        values = {}
        for x, grid in self.region.inputs.items():
            if grid is None or not (x.is_static or self._is_function):
                raise UnsupportedError("its ranges depend on sizes or indices that are not known")
            values[x] = grid.rounded(draw(grid, x.static_shape if x.is_static else ()))
        return values


def _root_mean_square(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x * x))) if x.size else 0
