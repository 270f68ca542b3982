"""What a gradient graph is asked to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from legato.errors import LegatoError
from legato.messages import require_choice, require_number

Patterns = str | Sequence[str] | None
Losses = str | Callable[..., Any] | Sequence[Any] | None  # `terms.py` reads them

SUFFIX = "_grad"
OPTIMIZERS = ("sgd", "adam", "adamw")
MODES = ("reverse", "forward", "jacobian")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class StepOptions:
    """The flags of `legato grad`."""

    wrt: Patterns = None
    freeze: Patterns = None
    of: Patterns = None
    loss: Losses = None
    class_axis: int | None = None
    optimizer: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    training: bool = False
    seed: int = 0
    suffix: str = SUFFIX
    precision: str = "float32"
    class_weights: Sequence[float] | None = None
    label_smoothing: float = 0
    freeze_statistics: bool = False
    recompute: bool = False
    mode: str = "reverse"
    per_sample: bool = False

    def __post_init__(self) -> None:
        require_choice("--optimizer", self.optimizer, OPTIMIZERS)
        require_choice("--precision", self.precision, PRECISIONS)
        require_number("--momentum", self.momentum, 0)
        require_number("--weight-decay", self.weight_decay, 0)
        require_number("--clip-norm", self.clip_norm, 0)
        for weight in () if self.class_weights is None else self.class_weights:
            require_number("each of --class-weights", weight, 0)
        if not 0 <= self.label_smoothing <= 1:
            raise LegatoError(f"--label-smoothing must lie in 0 to 1, not {self.label_smoothing}")
        if self.clip_norm == 0:
            raise LegatoError("--clip-norm 0 would zero every gradient; leave it out for no limit")
        if self.momentum is not None and self.optimizer != "sgd":
            raise LegatoError("--momentum needs --optimizer sgd")
        if self.weight_decay is not None and self.optimizer is None:
            raise LegatoError("--weight-decay needs an --optimizer")
        if not self.suffix:
            raise LegatoError("--suffix may not be empty")
        self._check_mode()

    def _check_mode(self) -> None:
        require_choice("--mode", self.mode, MODES)
        if self.per_sample and (self.mode != "reverse" or not self.loss):
            raise LegatoError("--per-sample needs a --loss, and reverse mode")
        if self.per_sample or self.mode != "reverse":
            asked = "--per-sample" if self.per_sample else f"--mode {self.mode}"
            others = {
                "--optimizer": self.optimizer,
                "--clip-norm": self.clip_norm,
                "--recompute": self.recompute,
            }
            for flag in filter(others.get, others):
                raise LegatoError(f"{flag} cannot go with {asked}")


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
