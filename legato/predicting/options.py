"""The options of `predict`, with their defaults. Each field is a keyword and a flag."""

from dataclasses import dataclass

from legato.autodiff.options import Patterns
from legato.messages import require_choice
from legato.training.options import DataOptions, require_count

ANSWERS = CLASS, CLASSES, NUMBERS = "class", "classes", "numbers"


@dataclass(frozen=True)
class PredictOptions(DataOptions):
    of: Patterns = None
    answer: str | None = None
    batch_size: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("--answer", self.answer, ANSWERS)
        for name in ("batch_size", "threads"):
            require_count(name, getattr(self, name))
