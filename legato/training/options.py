"""The options of training, with their defaults. Each field is a keyword and a flag."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

from legato.autodiff.options import StepOptions
from legato.errors import LegatoError
from legato.messages import require_choice, require_number

SCHEDULES = ("constant", "cosine")
HEADS = ("classify", "regress", "embed")
POOLS = ("mean", "first", "max")
BATCH_SIZE = 32
BATCH_TOKENS = 2048  # the most in a default batch of a model that scores each token
LEARNING_RATE = 0.001
PRETRAINED_RATE = 5e-5  # at which a trained network is tuned, and not wrecked

Rates = float | str | Mapping[str, float] | Iterable[float | str] | None
Columns = str | Iterable[str] | Mapping[str, str] | None


def require_count(name: str, count: int | None, least: int = 1) -> None:
    if count is not None and not (isinstance(count, Integral) and int(count) >= least):
        flag = name.replace("_", "-")
        raise LegatoError(f"--{flag} must be a whole number from {least} up, not {count}")


@dataclass(frozen=True)
class TrainingStep(StepOptions):
    """What a step computes. These are the defaults that differ from those of `legato grad`."""

    optimizer: str = "adamw"
    training: bool = True
    # The user never sees the step graph, so these are fixed.
    suffix: str = field(default=":train", init=False)
    mode: str = field(default="reverse", init=False)
    per_sample: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimizer", self.optimizer or TrainingStep.optimizer)
        super().__post_init__()


@dataclass(frozen=True)
class Adaptation:
    """What is added to the model."""

    head: str | None = None
    features: str | None = None
    pool: str = "mean"
    lora: int | None = None
    lora_alpha: float | None = None

    def __post_init__(self) -> None:
        require_choice("--head", self.head, HEADS)
        require_choice("--pool", self.pool, POOLS)
        require_count("lora", self.lora)
        require_number("--lora-alpha", self.lora_alpha, 0)
        if self.head is None and (self.features is not None or self.pool != "mean"):
            raise LegatoError("--features and --pool need a --head")
        if self.lora_alpha is not None and (self.lora is None or not self.lora_alpha):
            raise LegatoError("--lora-alpha needs --lora, and must be above 0")


@dataclass(frozen=True)
class DataOptions:
    """How tables and texts are read."""

    columns: Columns = None
    tokenizer: str | os.PathLike[str] | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        require_count("max_length", self.max_length)


def read_rates(given: Rates) -> tuple[float | None, dict[str, float]]:
    """`--lr`: the plain rate, and those by glob."""
    if isinstance(given, Mapping):
        given = [f"{glob}={rate}" for glob, rate in given.items()]
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    rates: dict[str, float] = {}
    for each in given if is_several else [] if given is None else [given]:  # type: ignore[union-attr]
        glob, _, number = each.rpartition("=") if isinstance(each, str) else ("", "", each)
        try:
            rates[glob] = float(number)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise LegatoError(f"--lr takes X or GLOB=X, not '{each}'") from None
        require_number("--lr", rates[glob], 0)
    return rates.pop("", None), rates


@dataclass(frozen=True)
class RunOptions:
    """How the loop goes."""

    lr: Rates = None
    epochs: int = 1
    batch_size: int | None = None  # over all ranks
    accumulate: int = 1
    warmup: int = 0
    schedule: str = "constant"
    shuffle: bool = True
    threads: int | None = None
    checkpoint_seconds: float = 300
    keep_best: bool = False
    patience: int | None = None

    def __post_init__(self) -> None:
        require_choice("--schedule", self.schedule, SCHEDULES)
        read_rates(self.lr)
        require_number("--checkpoint-seconds", self.checkpoint_seconds, 0)
        for name in ("epochs", "batch_size", "accumulate", "threads", "patience"):
            require_count(name, getattr(self, name))
        require_count("warmup", self.warmup, 0)

    def scheduled(self, rate: float, step: int, steps: int) -> float:
        """A learning rate at a step, counted from 0."""
        if step < self.warmup:
            return rate * (step + 1) / self.warmup
        if self.schedule == "cosine":
            angle = math.pi * (step - self.warmup) / (steps - self.warmup)
            return rate * (1 + math.cos(angle)) / 2
        return rate
