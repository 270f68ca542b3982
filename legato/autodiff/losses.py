"""The table of losses: each is a builder formula, and says what its labels are."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from legato.errors import LegatoError
from legato.ir import Builder, Tensor, dims, dtypes

IGNORED = -100
SIMILARITY_SCALE = 20
LENGTHS = "input_lengths"  # the number of frames of each sample, for `ctc`
BLANK = 0  # the class that `ctc` reads as no symbol
_IMPOSSIBLE = -1e30  # a log-probability; -inf would give NaN slopes


class Labels(enum.Enum):
    NONE = enum.auto()
    CLASSES = enum.auto()  # integers, in the output's shape without the class axis
    SEQUENCES = enum.auto()  # a row of classes for each sample, padded with IGNORED
    PROBABILITIES = enum.auto()  # like the output
    VALUES = enum.auto()  # like the output


class Classes(NamedTuple):
    """Where the scores have their classes, and how those count."""

    axis: int
    weights: tuple[float, ...] | None = None
    smoothing: float = 0


@dataclass(frozen=True)
class Loss:
    """`formula(g, y, labels)` is a scalar. With `has_classes`, it also takes `Classes`."""

    formula: Callable[..., Tensor]
    labels: Labels
    has_classes: bool = False
    flags: tuple[str, ...] = ()  # those that it reads, beside --class-axis
    applies: str | None = None  # the activation that turns its operand into probabilities


def class_axis(y: Tensor, given: int | None) -> int:
    if not y.rank:
        raise LegatoError("a scalar has no class axis; name the scores with --of")
    if given is not None and not -y.rank <= given < y.rank:
        raise LegatoError(f"--class-axis {given} is out of range for shape {dims.show(y.shape)}")
    return ((-1 if y.rank <= 3 else 1) if given is None else given) % y.rank


def mse(g: Builder, y: Tensor, labels: Tensor) -> Tensor:
    error = y - labels
    return g.mean(error * error)


def bce_logits(g: Builder, y: Tensor, labels: Tensor) -> Tensor:
    return g.mean(g.op("org.pytorch.aten::binary_cross_entropy_with_logits", y, labels))


def cross_entropy(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    return _by_class(g, "SoftmaxCrossEntropyLoss", y, labels, classes)


def nll(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    return _by_class(g, "NegativeLogLikelihoodLoss", y, labels, classes._replace(smoothing=0))


def next_token(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    """Cross-entropy against the next label. Shifting the scores would copy far more."""
    _require_rank("next-token", y, 3, "(samples, tokens, vocabulary)")
    padded = g.pad(labels, [0], [1], IGNORED)
    return cross_entropy(g, y, g.narrow(padded, 1, 1, labels.shape[1]), classes)


def _by_class(g: Builder, op: str, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    """The mean over the labels that count, or 0 if none does."""
    if classes.axis != 1:
        y = g.moveaxis(y, classes.axis, -1).reshape(-1, y.shape[classes.axis])
        labels = labels.reshape(-1)
    weights = None if classes.weights is None else g.const(classes.weights, y.dtype)
    summed = g.op(op, y, labels, weights, ignore_index=IGNORED, reduction="sum")
    is_ignored = g.equal(labels, IGNORED)
    if classes.smoothing:
        every = g.sum(_weighted(g, g.op("LogSoftmax", y, axis=1), 1, classes), 1)
        uniform = -g.sum(g.where(is_ignored, 0, every)) / y.shape[1]
        summed = summed * (1 - classes.smoothing) + uniform * classes.smoothing
    counted = (~is_ignored).astype(y.dtype)
    if weights is not None:
        counted *= g.gather(weights, g.where(is_ignored, 0, labels))
    return _over(g, summed, g.sum(counted))


def _weighted(g: Builder, x: Tensor, axis: int, classes: Classes) -> Tensor:
    if classes.weights is None:
        return x
    return x * g.unsqueeze(g.const(classes.weights, x.dtype), range(1, x.rank - axis))


def _over(g: Builder, summed: Tensor, count: Tensor) -> Tensor:
    return summed / g.where(count > 0, count, 1)


def soft_cross_entropy(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    axis, smoothing = classes.axis, classes.smoothing
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / g.tensor(y.shape[axis], y.dtype)
    log_prob = _weighted(g, g.op("LogSoftmax", y, axis=axis), axis, classes)
    return -g.mean(g.sum(labels * log_prob, axis))


def kl(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    """Labels that are all zero, as for padding, do not count."""
    is_possible = labels > 0
    ratio = g.log(g.where(is_possible, labels, 1)) - g.op("LogSoftmax", y, axis=classes.axis)
    count = g.sum((g.sum(labels, classes.axis) > 0).astype(y.dtype))
    return _over(g, g.sum(g.where(is_possible, labels * ratio, 0)), count)


def contrastive(g: Builder, y: Tensor, labels: None) -> Tensor:
    """Each row of the batch's first half is to pick its partner from the second."""
    _require_rank("contrastive", y, 2, "(samples, features), as from --head embed")
    pairs = y.shape[0] // 2
    halves = unit_length(g, y).reshape(2, pairs, y.shape[1])
    scores = g.gather(halves, 0) @ g.gather(halves, 1).mT * SIMILARITY_SCALE
    return g.op("SoftmaxCrossEntropyLoss", scores, g.arange(pairs))


def unit_length(g: Builder, x: Tensor) -> Tensor:
    return x / g.sqrt(g.maximum(g.sum(x * x, -1, keepdims=True), 1e-24))


def dice(g: Builder, y: Tensor, labels: Tensor, classes: Classes) -> Tensor:
    """The mean over samples and classes. Labels like the output are masks, each with a sigmoid."""
    axis = classes.axis
    if labels.rank == y.rank:
        predicted, truth = g.sigmoid(y), labels.astype(y.dtype)
    else:
        labels = g.unsqueeze(labels, axis)
        predicted = g.where(g.equal(labels, IGNORED), 0, g.op("Softmax", y, axis=axis))
        truth = g.equal(labels, g.iota(y.shape, axis)).astype(y.dtype)
    pixels = [other for other in range(1, y.rank) if other != axis]
    overlap, both = g.sum(predicted * truth, pixels), g.sum(predicted + truth, pixels)
    return 1 - g.mean((2 * overlap + 1) / (both + 1))


def ctc(
    g: Builder, y: Tensor, labels: Tensor, classes: Classes, input_lengths: Tensor | None = None
) -> Tensor:
    """The forward algorithm of Graves et al., over the labels with a blank around each.

    The frames from a sample's length on do not count, whatever they hold.
    """
    _require_rank("ctc", y, 3, "(samples, frames, classes)")
    y = g.moveaxis(y, classes.axis, -1)
    (samples, frames, _), states = y.shape, 2 * labels.shape[1] + 1
    ends = None if input_lengths is None else g.expand(input_lengths, [samples])[:, None]
    if ends is not None:
        y = g.where(g.iota(y.shape, 1) < ends[..., None], y, 0)
    log_prob = g.op("LogSoftmax", y, axis=-1)
    is_label = ~g.equal(labels, IGNORED)
    length = g.sum(is_label.astype(dtypes.INT64), 1, keepdims=True)
    symbols = g.where(is_label, labels, BLANK)
    spaced = g.stack([g.full(symbols.shape, BLANK, symbols.dtype), symbols], 2)
    path = g.pad(spaced.reshape(samples, states - 1), [0], [1], BLANK)

    def earlier(x: Tensor, by: int, fill: float) -> Tensor:
        return g.narrow(g.pad(x, [by], [0], fill), 1, 0, states)

    may_skip = ~g.equal(path, earlier(path, 2, BLANK))

    def step(frame: Tensor, alpha: Tensor) -> list[Tensor]:
        skipped = g.where(may_skip, earlier(alpha, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        ways = g.stack([alpha, earlier(alpha, 1, _IMPOSSIBLE), skipped], 2)
        emitted = g.op("GatherElements", g.gather(log_prob, frame, 1), path, axis=1)
        later = _log_sum_exp(g, ways) + emitted
        return [
            g.assume(later if ends is None else g.where(frame < ends, later, alpha), alpha.shape)
        ]

    place = g.expand(g.iota(path.shape, 1), path.shape)
    start = g.where(g.equal(place, 0), g.const(0, y.dtype), _IMPOSSIBLE)
    (alpha,) = g.loop(frames, [start], step)
    is_end = g.equal(place, 2 * length) | g.equal(place, 2 * length - 1)
    surprisal = -_log_sum_exp(g, g.where(is_end, alpha, _IMPOSSIBLE))
    surprisal = g.where(surprisal > -_IMPOSSIBLE / 2, np.inf, surprisal)
    return g.mean(surprisal / g.maximum(g.squeeze(length, 1).astype(y.dtype), 1))


def _log_sum_exp(g: Builder, x: Tensor) -> Tensor:
    peak = g.stop_gradient(g.max(x, -1, keepdims=True))
    return g.log(g.sum(g.exp(x - peak), -1)) + g.squeeze(peak, -1)


def _require_rank(name: str, y: Tensor, rank: int, wanted: str) -> None:
    if y.rank != rank:
        raise LegatoError(f"--loss {name} needs the shape {wanted}, not {dims.show(y.shape)}")


_WEIGHTS, _BOTH = ("--class-weights",), ("--class-weights", "--label-smoothing")
LOSSES = {
    "sum": Loss(lambda g, y, _: g.sum(y), Labels.NONE),
    "mean": Loss(lambda g, y, _: g.mean(y), Labels.NONE),
    "mse": Loss(mse, Labels.VALUES),
    "l1": Loss(lambda g, y, labels: g.mean(abs(y - labels)), Labels.VALUES),
    "bce-logits": Loss(bce_logits, Labels.PROBABILITIES, applies="Sigmoid"),
    "cross-entropy": Loss(cross_entropy, Labels.CLASSES, True, _BOTH, "Softmax"),
    "nll": Loss(nll, Labels.CLASSES, True, _WEIGHTS, "Exp"),
    "next-token": Loss(next_token, Labels.CLASSES, True, _BOTH, "Softmax"),
    "soft-cross-entropy": Loss(soft_cross_entropy, Labels.PROBABILITIES, True, _BOTH, "Softmax"),
    "kl": Loss(kl, Labels.PROBABILITIES, True, applies="Softmax"),
    "contrastive": Loss(contrastive, Labels.NONE),
    "dice": Loss(dice, Labels.CLASSES, True, applies="Softmax"),
    "ctc": Loss(ctc, Labels.SEQUENCES, True, applies="Softmax"),
}
