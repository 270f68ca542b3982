"""What is minimized when the user does not say, and whether the labels suit it."""

from dataclasses import dataclass, replace

import numpy as np

from legato.autodiff import losses
from legato.autodiff.forward import Forward
from legato.autodiff.options import BY_CLASS, REDUCTIONS, WITH_CLASSES, StepOptions
from legato.autodiff.selection import choose_results
from legato.errors import InputError
from legato.frontends.arrays import Arrays
from legato.ir import Dim, Module, Node, Tensor
from legato.training.data import chunks, require_array

_CROSS_ENTROPIES = ("cross-entropy", "soft-cross-entropy")
# The losses that are taken on the input of such a last node.
_ON_LOGITS = {
    "Sigmoid": ("bce-logits",),
    "Softmax": _CROSS_ENTROPIES,
    "LogSoftmax": _CROSS_ENTROPIES,
}


@dataclass(frozen=True)
class Objective:
    options: StepOptions  # with the loss, its tensor and its class axis settled
    description: str
    classes: Dim | None = None

    def weight(self, labels: np.ndarray | None, samples: np.ndarray) -> int:
        """What the loss of some samples is the mean over, up to a constant factor."""
        if labels is not None and self.options.loss in BY_CLASS:
            return int(np.count_nonzero(labels[samples].astype(np.int64) != losses.IGNORED))
        return len(samples)

    def check(self, labels: np.ndarray) -> None:
        for start, chunk in chunks(labels):
            if self.options.loss in BY_CLASS:
                classes = self.classes if isinstance(self.classes, int) else np.inf
                bad = (chunk >= classes) | (
                    (chunk < 0) & (chunk.astype(np.int64) != losses.IGNORED)
                )
                allowed = f"classes run from 0 to {classes - 1}, and {losses.IGNORED} is ignored"
            elif self.options.loss in ("bce-logits", "soft-cross-entropy"):
                bad, allowed = ~((chunk >= 0) & (chunk <= 1)), "probabilities lie between 0 and 1"
            else:
                bad, allowed = ~np.isfinite(chunk), "it must be finite"
            if bad.any():
                place = tuple(np.argwhere(bad)[0])
                found = f"'labels' holds {chunk[place]} at sample {start + place[0]}"
                raise InputError(f"{found}, which is out of range: {allowed}")


def choose_objective(module: Module, options: StepOptions, arrays: Arrays) -> Objective:
    forward = Forward(module)
    results = choose_results(forward.build(), forward.named, options.of)
    (name, y), loss, axis = next(iter(results.items())), options.loss, options.class_axis
    if loss in REDUCTIONS or len(results) > 1:
        loss = loss or "mean"
        return Objective(replace(options, loss=loss), f"the {loss} of {', '.join(results)}")
    if loss is None and not y.rank:
        return Objective(replace(options, loss="mean"), f"the model's own '{name}'")

    last = _last_activation(y)
    if loss is None:
        loss = _default_loss(last, require_array(arrays, "labels"))
    where = f"'{name}'"
    if last is not None and loss in _ON_LOGITS[last.op] and last.inputs[0].name in forward.named:
        name, y = str(last.inputs[0].name), last.inputs[0]
        where = f"the logits '{name}', before the final {last.op}"
        if axis is None and last.op != "Sigmoid":
            axis = last.attrs.get("axis", 1 if last.is_legacy else -1)
    classes = None
    if loss in WITH_CLASSES:
        axis = losses.class_axis(y, axis)
        classes = y.shape[axis]
        if classes == 1 or y.rank == 1:
            remedy = "use --loss bce-logits for yes or no, or --loss mse for a quantity"
            raise InputError(f"'{name}' has one score a sample, too few for {loss}; {remedy}")
    settled = replace(options, of=name, loss=loss, class_axis=axis)
    return Objective(settled, f"{loss} on {where}", classes)


def _last_activation(y: Tensor) -> Node | None:
    y = y.behind({"Identity", "Cast"})
    return y.node if y.node is not None and y.node.op in _ON_LOGITS else None


def _default_loss(last: Node | None, labels: np.ndarray) -> str:
    if last is not None and last.op == "Sigmoid":
        return "bce-logits"
    if labels.dtype.kind in "iub":
        return "cross-entropy"
    return "mse" if last is None else "soft-cross-entropy"
