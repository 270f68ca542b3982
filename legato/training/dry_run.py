"""What a run is going to do: all that `--dry-run` prints."""

import dataclasses
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from legato.messages import some


@dataclass(frozen=True)
class TrainedWeight:
    dtype: str  # in the file
    shape: tuple[int, ...]
    elements: int  # several of which may be packed into a byte
    reason: str | None = None  # why it is frozen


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

    def frozen_summaries(self) -> list[str]:
        """One for each reason."""
        groups: dict[str | None, dict[str, TrainedWeight]] = defaultdict(dict)
        for name, weight in self.frozen.items():
            groups[weight.reason][name] = weight
        return [f"{self.summary(group)} ({why})" for why, group in groups.items()] or ["nothing"]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _kind(name: str) -> str:
    return re.sub(r"(?<![A-Z\d])\d+", "*", name)
