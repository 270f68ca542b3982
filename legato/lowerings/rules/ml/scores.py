"""What the models of `ai.onnx.ml` share: the transforms of their scores, and their labels."""

import math
from collections.abc import Sequence

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # TreeEnsemble's order
_WINITZKI = 0.147  # the constant of his approximation to the inverse of erf
_NEARLY_ZERO = 1e-7


def _probit(g: Builder, p: Tensor) -> Tensor:
    """By the approximation that onnxruntime and ONNX's reference both use."""
    x = p * 2 - 1
    log = g.log((1 - x) * (1 + x))
    middle = log / 2 + 2 / (math.pi * _WINITZKI)
    square = g.sqrt(middle * middle - log / _WINITZKI) - middle
    return g.sign(x) * g.sqrt(g.maximum(square, 0) * 2)


def transformed(g: Builder, scores: Tensor, post_transform: str) -> Tensor:
    match post_transform:
        case "NONE":
            return scores
        case "SOFTMAX":
            return g.op("Softmax", scores, axis=-1)
        case "LOGISTIC":
            return g.sigmoid(scores)
        case "SOFTMAX_ZERO":  # a score of zero stays
            largest = g.max(scores, -1, keepdims=True)
            is_zero = abs(scores) <= _NEARLY_ZERO
            powers = g.where(is_zero, scores * g.exp(-largest), g.exp(scores - largest))
            return powers / g.sum(powers, -1, keepdims=True)
        case "PROBIT":
            return _probit(g, scores)
    raise ModelError(f"there is no post_transform '{post_transform}'")


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> np.ndarray:
    if bool(numbers) == bool(strings):
        raise ModelError("it needs class labels, either numbers or strings")
    return np.array(strings, object) if strings else np.array(numbers, np.int64)


def best_label(g: Builder, labels: np.ndarray, scores: Tensor) -> Tensor:
    dims.same(len(labels), scores.shape[1], "the numbers of labels and of classes")
    return g.gather(g.const(labels), g.op("ArgMax", scores, axis=1, keepdims=0))


def binary_label(g: Builder, labels: np.ndarray, is_positive: Tensor) -> Tensor:
    """`is_positive` is a column."""
    return g.gather(g.const(labels), g.squeeze(is_positive, 1).astype(dtypes.INT64))
