"""A layer's codes and bias, fitted so that its rounded input gives the float model's result.

The weights are first refitted by ridge regression, which makes up for the errors of earlier layers,
then rounded with error feedback. The bias takes the mean of the error that is left.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from legato.quantizer.feedback import Feedback
from legato.quantizer.integer.grids import Grid
from legato.quantizer.integer.layers import Layer
from legato.quantizer.integer.saturation import SafeRounding, neighbours, safe_steps
from legato.quantizer.moments import Moments
from legato.quantizer.rewrite import Rewrite

_LARGEST_BIAS = 2**29  # in steps, which leaves the int32 sums their room

Examples = tuple[np.ndarray, np.ndarray]  # inputs and targets, as (groups, rows, -1)


class Fitted(NamedTuple):
    codes: np.ndarray  # in the layout of the weight
    steps: np.ndarray  # for each output, or one for all
    bias: np.ndarray


def fitted(job: Rewrite, layer: Layer, operand: Grid, result_factors: np.ndarray) -> Fitted:
    weights = layer.matrices(np.nan_to_num(operand.factors, posinf=0))
    moments = Moments(centered=layer.bias is not None)
    residuals = ((x, y - x @ weights.mT) for x, y in _examples(job, layer, operand))
    correction = _correction(moments, residuals, len(job.samples or ()), layer.bias is not None)
    x_mean, residual_mean = moments.means()
    y_mean = residual_mean + x_mean @ weights.mT
    weights = weights + correction

    depth, channels = weights.shape[-1], layer.filters.shape[-1]
    scheme = job.target.scheme
    saturates = scheme.saturates and not layer.is_depthwise
    pairs = neighbours(depth, channels) if saturates else [[]] * depth
    bias = (y_mean - x_mean @ weights.mT)[:, 0]
    finest = np.float32(np.abs(bias) / operand.step / _LARGEST_BIAS)
    steps = np.maximum(safe_steps(weights, pairs), finest)
    is_by_channel = layer.product.op in scheme.by_channel
    steps = steps if is_by_channel else np.full_like(steps, steps.max())
    rounding = SafeRounding(steps, pairs)
    rounded = Feedback(moments.gram()).rounded(weights, rounding)
    bias = np.float32(y_mean - x_mean @ rounded.mT).ravel()
    codes = layer.as_weight(rounding.codes)
    steps = steps.ravel() / result_factors if is_by_channel else np.asarray(steps.max())
    return Fitted(codes, steps, bias / result_factors)


def _correction(
    moments: Moments, residuals: Iterator[Examples], batches: int, has_bias: bool
) -> np.ndarray:
    """What regression adds to the weights. `moments` takes all the examples.

    It is fitted on three quarters of them, and shrunk to the part that helps on the rest. With few
    samples, most of it would only fit their noise.
    """
    parts = (part for x, y in residuals for part in zip(_quarters(x), _quarters(y)))
    for x, y in islice(parts, 3 * batches):
        moments.add(x, y)
    correction = moments.fit()
    x_mean, y_mean = (np.float32(mean * has_bias) for mean in moments.means())
    agreement = length = 0.0
    for x, y in parts:
        predicted = (x - x_mean) @ correction.mT
        agreement += float(np.vdot(predicted, y - y_mean))
        length += float(np.vdot(predicted, predicted))
        moments.add(x, y)
    return correction * (min(agreement / length, 1) if agreement > 0 and length > 0 else 0)


def _quarters(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 4, -2)


def _examples(job: Rewrite, layer: Layer, operand: Grid) -> Iterator[Examples]:
    """Rows of its input as it will be, and of its result as it should be without the outliers."""
    x, y = layer.product.inputs[0], layer.nodes[-1].output
    if layer.is_conv:
        random = np.random.default_rng(0)
        for rough, exact in zip(job.rough(x).values(x), job.exact.values(y)):
            if exact.size:
                rough, exact = np.moveaxis(rough, 1, -1), np.moveaxis(exact, 1, -1)
                yield layer.windows(operand.rounded(rough), exact, random)
    else:
        for rough, exact in zip(job.vectors(job.rough(x), x), job.vectors(job.exact, y)):
            aside = rough[:, operand.outliers] @ layer.filters[:, operand.outliers].T
            yield operand.rounded(rough)[None], (exact - aside)[None]
