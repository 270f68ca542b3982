"""What a run is going to do: all that `--dry-run` prints."""

import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Any

from legato.messages import some


@dataclass(frozen=True)
class TrainedWeight:
    dtype: str  # in the file
    shape: tuple[int, ...]
    elements: int  # several of which may be packed into a byte


@dataclass(frozen=True)
class DryRun:
    objective: str
    samples: int
    shapes: dict[str, tuple[int, ...]]  # of the first batch
    trained: dict[str, TrainedWeight]
    frozen: dict[str, TrainedWeight]

    @staticmethod
    def summary(weights: dict[str, TrainedWeight]) -> str:
        """Names that differ only in their numbers are shown once."""
        if not weights:
            return "nothing"
        kinds = [
            names[0] if len(names := list(group)) == 1 else kind
            for kind, group in itertools.groupby(sorted(weights, key=_kind), _kind)
        ]
        elements = sum(weight.elements for weight in weights.values())
        tensors = f"{len(weights)} tensor{'s' * (len(weights) != 1)}"
        return f"{tensors} of {elements:,} elements: {some(kinds, 4)}"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _kind(name: str) -> str:
    return re.sub(r"(?<![A-Z\d])\d+", "*", name)
