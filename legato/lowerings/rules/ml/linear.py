"""The linear models and support vector machines of `ai.onnx.ml`.

Where the specification is silent, as on the second score of a binary model, they follow
onnxruntime, for which exporters write.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.ir.dtypes import FLOAT32
from legato.lowerings.registry import lowering, record_of
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.ml.features import ML, as_rows
from legato.lowerings.rules.ml.scores import best_label, binary_label, class_labels, transformed

# The constants of libsvm's coupling of pairwise probabilities.
_MOST_ROUNDS, _TOLERANCE, _LEAST_PROBABILITY = 100, 0.005, 1e-7


def _matrix(values: Sequence[float], rows: int, name: str) -> np.ndarray:
    """An attribute that lists a matrix row by row."""
    if rows < 1 or len(values) % rows:
        raise ModelError(f"{len(values)} {name} do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, len(values) // rows)


def _linear(
    g: Builder, x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    y = as_rows(g, x).astype(FLOAT32) @ g.const(_matrix(coefficients, count, "coefficients").T)
    if not intercepts:
        return y
    dims.same(len(intercepts), count, "the numbers of intercepts and of scores")
    return y + g.const(intercepts, FLOAT32)


@lowering("LinearRegressor", domain=ML)
def linear_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    y = _linear(g, x, coefficients, intercepts, targets)
    return transformed(g, y, post_transform) if targets > 1 or post_transform == "PROBIT" else y


@lowering("LinearClassifier", domain=ML)
def linear_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(coefficients) // max(int(x.shape[-1]), 1)
    scores = _linear(g, x, coefficients, intercepts, count)
    if count > 1:
        return [best_label(g, labels, scores), transformed(g, scores, post_transform)]
    dims.same(len(labels), 2, "the numbers of labels and of classes")
    if post_transform == "PROBIT":
        raise UnsupportedError("PROBIT of a binary model's one score is not defined")
    return [binary_label(g, labels, scores > 0), g.concat([1 - scores, scores], 1)]


class _Supports(NamedTuple):
    """The attributes that give a machine's support vectors and its kernel."""

    support_vectors: Sequence[float] = ()
    kernel_type: str = "LINEAR"
    kernel_params: Sequence[float] = ()

    def kernel(self, g: Builder, x: Tensor, count: int) -> Tensor:
        """Between each sample and each of the `count` vectors."""
        vectors = _matrix(self.support_vectors, count, "values of support vectors")
        if len(self.kernel_params) not in (0, 3):
            raise ModelError("kernel_params must be gamma, coef0 and the degree")
        gamma, offset, degree = self.kernel_params or (0.0, 0.0, 0.0)
        rows = as_rows(g, x).astype(FLOAT32)
        dims.same(rows.shape[1], vectors.shape[1], "the widths of the input and of the vectors")
        if self.kernel_type == "RBF":  # by differences, as a product of large features would cancel
            apart = rows[:, None] - vectors
            return g.exp((apart * apart).sum(2) * -gamma)
        products = rows @ g.const(vectors.T)
        match self.kernel_type:
            case "LINEAR":
                return products
            case "POLY":
                return (products * gamma + offset) ** degree
            case "SIGMOID":
                return g.tanh(products * gamma + offset)
        raise ModelError(f"there is no kernel_type '{self.kernel_type}'")


@lowering("SVMRegressor", domain=ML)
def svm_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **attrs: Any,
) -> Tensor:
    """`post_transform` changes nothing."""
    supports = record_of(_Supports, attrs)
    x = supports.kernel(g, x, n_supports) if n_supports else x
    y = _linear(g, x, coefficients, rho[:1], 1)
    return g.where(y > 0, g.const(1.0), -1) if one_class else y


def _contest_weights(coefficients: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """(contests, vectors), from libsvm's table, which has a row for each other class."""
    own = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))
    first, second = np.triu_indices(len(counts), 1)  # the two classes of each contest
    weights = np.zeros((len(first), sum(counts)), np.float32)
    for row, i, j in zip(weights, first, second):
        row[own[i]], row[own[j]] = coefficients[j - 1, own[i]], coefficients[i, own[j]]
    return weights


def _coupled(g: Builder, wins: Tensor, classes: int) -> Tensor:
    """The classes' probabilities from those that the first class of each contest wins.

    This is the second method of Wu, Lin and Weng (2004), with libsvm's rule for when to stop.
    """
    samples, eye = wins.shape[0], np.eye(classes, dtype=np.float32)
    first, second = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * len(first))
    places[first, second] = np.arange(len(first))
    places[second, first] = np.arange(len(first)) + len(first)
    beats = g.gather(g.pad(g.concat([wins, 1 - wins], 1), [0], [1]), places, 1)
    q = g.sum(beats * beats, 1, keepdims=True) * eye - beats * beats.mT

    def excess(p: Tensor) -> Tensor:
        qp = (q * p[:, None]).sum(2)
        return (p * qp).sum(1, keepdims=True) - qp

    def sweep(_: Tensor, going: Tensor, p: Tensor) -> list[Tensor]:
        is_off = g.max(abs(excess(p)), 1, keepdims=True) >= _TOLERANCE / classes
        better = p
        for i in range(classes):
            change = g.narrow(excess(better), 1, i, 1) / g.narrow(g.gather(q, i, 1), 1, i, 1)
            better = (better + change * eye[i]) / (1 + change)
        return [g.max(is_off.astype(dtypes.INT32)) > 0, g.where(is_off, better, p)]

    start = g.full((samples, classes), 1 / classes, FLOAT32)
    return g.op("Loop", g.size(_MOST_ROUNDS), g.const(True), start, body=sweep)


@lowering("SVMClassifier", domain=ML)
def svm_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
    **attrs: Any,
) -> list[Tensor]:
    """Each two classes have a contest, and the label is the one that wins the most."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes, total, supports = len(labels), sum(vectors_per_class), record_of(_Supports, attrs)
    if not total:
        scores = _linear(g, x, coefficients, [rho[0]] * classes, classes)
        return [best_label(g, labels, scores), transformed(g, scores, post_transform)]
    dims.same(len(vectors_per_class), classes, "the numbers of classes and of vectors_per_class")
    table = _matrix(coefficients, classes - 1, "coefficients")
    dims.same(table.shape[1], total, "the numbers of coefficients in a row and of vectors")
    weights = _contest_weights(table, vectors_per_class)
    dims.same(len(rho), len(weights), "the numbers of rho and of pairs of classes")
    scores = supports.kernel(g, x, total) @ g.const(weights.T) + g.const(rho, FLOAT32)
    eye = np.eye(classes, dtype=np.float32)
    first, second = (eye[side] for side in np.triu_indices(classes, 1))
    votes = (scores > 0).astype(FLOAT32) @ g.const(first - second) + second.sum(0)
    if prob_a:
        wins = g.sigmoid(-(scores * g.const(prob_a, FLOAT32) + g.const(prob_b, FLOAT32)))
        scores = _coupled(g, clamp(g, wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes)
    elif classes == 2:
        other = -scores if post_transform == "NONE" else 1 - scores
        return [best_label(g, labels, votes), g.concat([other, scores], 1)]
    return [best_label(g, labels, votes), transformed(g, scores, post_transform)]
