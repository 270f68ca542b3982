"""Choosing a layer's codes by the samples, in three steps.

1. The weights are refitted, to make up for the errors of the layers before them.
2. Each input gets a factor, so that those which vary most meet finer levels, as in AWQ.
3. The weights are rounded with error feedback.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from legato.ir import Node, Tensor, needed
from legato.quantizer.blockwise.grids import BlockCodes, Levels
from legato.quantizer.feedback import Feedback
from legato.quantizer.integer.layers import Readers
from legato.quantizer.moments import Moments
from legato.quantizer.rewrite import Rewrite

# Of the median variance. Other texts than the samples use directions that the samples hardly do.
_DAMPING = 0.4
_LARGEST_FACTOR = 8
_AT_ONCE = 1 << 23  # weights
# They begin by adding their first two inputs.
_SUMS = (
    "Add",
    "com.microsoft::SkipLayerNormalization",
    "com.microsoft::SkipSimplifiedLayerNormalization",
)


class Calibration(NamedTuple):
    """What the samples say of a layer's input. A drift is the float model's value less ours."""

    variances: np.ndarray
    feedback: Feedback
    drifts: np.ndarray  # predicts from the input its own drift, and then that of the residual


class Fitter:
    def __init__(self, job: Rewrite) -> None:
        self._job, self._readers = job, Readers(job.module.graph)
        self._latest: dict[tuple[Tensor, Tensor | None], Calibration] = {}

    def fitted(self, node: Node, rows: np.ndarray, levels: Levels) -> tuple[BlockCodes, np.ndarray]:
        """The codes, and the factors by which the layer's input must be multiplied."""
        key = node.inputs[0], self._residual(node, len(rows))
        if key not in self._latest:  # queries, keys and values follow each other
            self._latest = {key: self._calibrated(*key)}
        calibration = self._latest[key]
        own, of_residual = np.split(calibration.drifts, [rows.shape[1]])
        factors, parts = _factors(rows, calibration.variances), []
        for part in pieces(rows):
            weights = rows[part] + rows[part] @ own
            if len(of_residual):
                weights += of_residual[part]
            parts.append(_rounded(weights, factors, calibration, levels))
        return BlockCodes.joined(parts), factors

    def _residual(self, node: Node, width: int) -> Tensor | None:
        """The earlier tensor to which the layer's result is added, element by element."""
        x, other = node.inputs[0], self._addend(node)
        if other is None or other.node not in needed(self._job.module.graph.nodes, [x])[0]:
            return None
        shapes = [(*shape[:-1], width) for shape in self._job.exact.values(x).shapes]
        return other if self._job.exact.values(other).shapes == shapes else None

    def _addend(self, node: Node) -> Tensor | None:
        """The first tensor that is added to a product, and is no bias."""
        if node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
            return None
        y, other = node.output, node.input(2)
        while other is None or other.is_stored:
            total = self._readers.only(y, *_SUMS)
            if total is None or total.inputs[:2].count(y) != 1:
                return None
            other = total.inputs[total.inputs[0] is y]
            if total.op != "Add":
                break
            y = total.output
        return None if other.is_stored else other

    def _calibrated(self, x: Tensor, residual: Tensor | None) -> Calibration:
        moments = Moments(median_damping=_DAMPING)
        sources = [self._job.rows(each) for each in (x, residual) if each is not None]
        for pairs in zip(*sources):
            moments.add(pairs[0][1], np.hstack([exact - rough for exact, rough in pairs]))
        gram = moments.gram()
        fit = moments.fit().astype(np.float32)
        return Calibration(gram.diagonal().copy(), Feedback(gram), fit)


def table_factors(job: Rewrite, products: list[Node], rows: np.ndarray) -> np.ndarray:
    """For the inputs of a tied table's products, whose outliers would spoil a rounding to bytes."""
    sweep, squares = job.sweep(), np.zeros(rows.shape[1])
    for node in products:
        for x in job.vectors(sweep, node.inputs[0]):
            squares += np.einsum("nk,nk->k", x, x, dtype=np.float64)
    return _factors(rows, squares + (_DAMPING * np.median(squares) or 1))


def pieces(rows: np.ndarray) -> Iterator[slice]:
    """So that a vocabulary's matrix takes no more memory than a layer's."""
    count = max(1, _AT_ONCE // rows.shape[1])
    return (slice(start, start + count) for start in range(0, len(rows), count))


def _factors(rows: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """An input's error grows with its variance and its factor; its weights' range shrinks by it."""
    squares = np.einsum("nk,nk->k", rows, rows, dtype=np.float64)
    logs = np.log(np.maximum(squares, 1e-30) / variances) / 4
    return np.exp(logs - np.median(logs)).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR).astype("f")


def _rounded(
    weights: np.ndarray, factors: np.ndarray, calibration: Calibration, levels: Levels
) -> BlockCodes:
    grid = levels.grid(weights / factors, calibration.variances * factors**2)

    def nearest(k: int, column: np.ndarray) -> np.ndarray:
        return grid.nearest(k, column / factors[k]) * factors[k]

    return grid.encoded(calibration.feedback.rounded(weights, nearest) / factors)
