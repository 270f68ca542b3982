"""Outputs as the columns `prediction` and `probability`."""

import math
from typing import Any

import numpy as np

from legato.data.row_files import Columns
from legato.errors import warn
from legato.ir import Arrays
from legato.predicting.meaning import Meaning
from legato.predicting.options import CLASSES, NUMBERS

_OWN_LABELS = ("label", "output_label")  # as scikit-learn's exporter calls the decision


def answers(meaning: Meaning, outputs: Arrays, tokens: list[list[str]]) -> Columns:
    """`tokens` has those of each text, if they get a class each."""
    y = outputs[meaning.output.name]
    y = y.reshape(len(y), *(y.shape[1 + axis] for axis in meaning.output.long_axes))
    if meaning.kind == NUMBERS:
        is_class = meaning.names is not None and y.ndim == 1 and y.dtype.kind in "iu"
        return {"prediction": [_name(meaning, n) for n in y.tolist()] if is_class else list(y)}
    if not meaning.is_by_token:
        return _classes(meaning, y.reshape(len(y), -1), _own_choices(meaning, outputs))
    lengths = list(map(len, tokens)) or [y.shape[1]] * len(y)
    rows = [_classes(meaning, scores[:length], None) for scores, length in zip(y, lengths)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {"tokens": tokens} | columns if tokens else columns


def _own_choices(meaning: Meaning, outputs: Arrays) -> list[int] | None:
    """A support vector machine decides by votes, and k-means by the smallest of its scores."""
    labels = next((outputs[name] for name in _OWN_LABELS if name in outputs), None)
    if labels is None or labels.size != len(labels):
        return None
    numbers = {label: number for number, label in enumerate(meaning.own_labels)}
    spelled = list(map(str, labels.ravel()))
    return [numbers[label] for label in spelled] if numbers.keys() >= set(spelled) else None


def _classes(meaning: Meaning, scores: np.ndarray, own: list[int] | None) -> Columns:
    chances = _chances(meaning, scores.astype(np.float64))
    picks: list[Any]
    if meaning.kind == CLASSES:
        picks = [np.flatnonzero(row > 0.5).tolist() for row in chances]
        predictions: list[Any] = [[_name(meaning, n) for n in pick] for pick in picks]
    else:
        best = (chances if meaning.is_yes_or_no else scores).argmax(1)
        picks = own or best.tolist()
        if meaning.activation is None and (meaning.is_classical or picks != best.tolist()):
            chances = _shares(scores, chances.shape)  # the scores are no logits
        predictions = [_name(meaning, pick) for pick in picks]
    shown = [row[pick].tolist() for row, pick in zip(chances.round(6), picks)]
    shown = [None if isinstance(each, float) and math.isnan(each) else each for each in shown]
    for row in np.flatnonzero(np.isnan(scores).any(1)):
        warn(f"'{meaning.output.name}' holds NaN for some samples, which get no prediction")
        predictions[row] = shown[row] = None
    return {"prediction": predictions, "probability": shown}


def _chances(meaning: Meaning, scores: np.ndarray) -> np.ndarray:
    are_apart = meaning.kind == CLASSES or meaning.is_yes_or_no
    chances = probabilities(scores, meaning.activation, are_apart)
    return np.hstack([1 - chances, chances]) if meaning.is_yes_or_no else chances


def _shares(scores: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The rows that are probabilities as they stand, such as a forest's votes, and else NaN."""
    are_shares = (scores >= 0).all(1) & np.isclose(scores.sum(1), 1, atol=1e-3)
    return np.where(are_shares[:, None] & (scores.shape == shape), scores, np.full(shape, np.nan))


def probabilities(scores: np.ndarray, activation: str | None, are_apart: bool) -> np.ndarray:
    """Of the classes along the last axis. Unless each is judged apart, they share a total of 1."""
    with np.errstate(invalid="ignore"):
        if activation is not None:
            chances = np.exp(scores) if activation == "LogSoftmax" else scores
        elif are_apart:
            chances = np.exp(-np.logaddexp(0, -scores))
        else:
            chances = np.exp(scores - scores.max(-1, keepdims=True))
        return chances if are_apart else chances / np.maximum(chances.sum(-1, keepdims=True), 1)


def _name(meaning: Meaning, number: int) -> str | int:
    names = meaning.names or ()
    return names[number] if 0 <= number < len(names) else number
