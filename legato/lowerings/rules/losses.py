"""Losses."""

from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.aten import ATEN

SURPRISAL = "legato::Surprisal"
_REDUCTIONS = ("none", "mean", "sum")  # in the order of PyTorch's codes


@lowering(SURPRISAL)
def surprisal(
    g: Builder,
    log_prob: Tensor,
    labels: Tensor,
    ignored: Tensor | None = None,
    scores: Tensor | None = None,
) -> Tensor:
    """Minus the log-probability of each label along axis 1, and 0 where it is ignored.

    If `log_prob` is the LogSoftmax of `scores`, passing these sends the gradient straight to them.
    """
    picked = g.op("GatherElements", log_prob, g.unsqueeze(labels, 1), axis=1)
    loss = -g.squeeze(picked, 1)
    return loss if ignored is None else g.where(ignored, 0, loss)


def _reduced(g: Builder, loss: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ModelError(f"the reduction must be none, mean or sum, not '{reduction}'")
    if reduction == "mean" and g.in_halves and loss.size != 0:  # where a sum may overflow
        return g.mean(loss) if weights is None else g.mean(loss) / g.mean(weights)
    if reduction == "mean":
        return g.sum(loss) / (loss.size if weights is None else g.sum(weights))
    return g.sum(loss) if reduction == "sum" else loss


def _label_loss(
    g: Builder,
    log_prob: Tensor,
    scores: Tensor | None,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if labels.rank != log_prob.rank - 1:
        raise ModelError(f"the labels must have rank {log_prob.rank - 1}, not {labels.rank}")
    batch, classes, *rest = log_prob.shape
    for a, b in zip(labels.shape, (batch, *rest)):
        dims.same(a, b, "the sizes of the labels and the scores")
    # Gathering would take too few labels in silence; reshaping does not.
    labels = g.reshape(labels.astype(dtypes.INT64), (batch, *rest))
    ignored = None if ignore_index is None else g.equal(labels, ignore_index)
    labels = g.where(labels < 0, classes, labels)  # out of range, and not counted from the end
    if ignored is not None:
        labels = g.where(ignored, 0, labels)
    loss = g.op(SURPRISAL, log_prob, labels, ignored, scores)
    if weight is None:
        counted = None if ignored is None else (~ignored).astype(loss.dtype)
        return _reduced(g, loss, reduction, counted)
    dims.same(weight.size, classes, "the numbers of weights and classes")
    weights = g.gather(weight, labels)
    if ignored is not None:
        weights = g.where(ignored, 0, weights)
    return _reduced(g, loss * weights, reduction, weights)


@lowering("NegativeLogLikelihoodLoss")
@in_float32
def negative_log_likelihood(g: Builder, log_prob: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
    return _label_loss(g, log_prob, None, *inputs, **attrs)


@lowering("SoftmaxCrossEntropyLoss")
@in_float32
def softmax_cross_entropy(
    g: Builder, scores: Tensor, *inputs: Tensor, **attrs: Any
) -> tuple[Tensor, Tensor]:
    log_prob = g.op("LogSoftmax", scores, axis=1)
    return _label_loss(g, log_prob, scores, *inputs, **attrs), log_prob


@lowering("binary_cross_entropy_with_logits", domain=ATEN)
@in_float32
def binary_cross_entropy_with_logits(
    g: Builder,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: Tensor | None = None,
) -> Tensor:
    code = 1 if reduction is None else reduction.item()
    if code not in (0, 1, 2):
        raise ModelError(f"the reduction must be 0 (none), 1 (mean) or 2 (sum), not {code}")
    target = target.astype(x.dtype)
    positive = target if pos_weight is None else target * pos_weight.astype(x.dtype)
    loss = positive * g.op("Softplus", -x) + (1 - target) * g.op("Softplus", x)
    if weight is not None:
        loss *= weight.astype(x.dtype)
    return _reduced(g, g.assume(loss, x.shape), _REDUCTIONS[code])
