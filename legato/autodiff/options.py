"""What a gradient graph is asked to compute."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato.errors import LegatoError
from legato.messages import require_choice, require_number

Patterns = str | Sequence[str] | None

SUFFIX = "_grad"
REDUCTIONS = ("sum", "mean")
BY_CLASS = ("cross-entropy", "nll")  # the losses whose labels are class numbers
WITH_CLASSES = (*BY_CLASS, "soft-cross-entropy")
LOSSES = (*REDUCTIONS, *WITH_CLASSES, "bce-logits", "mse", "l1")
OPTIMIZERS = ("sgd", "adam", "adamw")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class StepOptions:
    """The flags of `legato grad`."""

    wrt: Patterns = None
    freeze: Patterns = None
    of: Patterns = None
    loss: str | None = None
    class_axis: int | None = None
    optimizer: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    training: bool = False
    seed: int = 0
    suffix: str = SUFFIX
    precision: str = "float32"

    def __post_init__(self) -> None:
        require_choice("--loss", self.loss, LOSSES)
        require_choice("--optimizer", self.optimizer, OPTIMIZERS)
        require_choice("--precision", self.precision, PRECISIONS)
        require_number("--momentum", self.momentum, 0)
        require_number("--weight-decay", self.weight_decay, 0)
        require_number("--clip-norm", self.clip_norm, 0)
        if self.clip_norm == 0:
            raise LegatoError("--clip-norm 0 would zero every gradient; leave it out for no limit")
        if self.momentum is not None and self.optimizer != "sgd":
            raise LegatoError("--momentum needs --optimizer sgd")
        if self.weight_decay is not None and self.optimizer is None:
            raise LegatoError("--weight-decay needs an --optimizer")
        if not self.suffix:
            raise LegatoError("--suffix may not be empty")


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
