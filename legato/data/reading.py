"""What data is told of the model that it feeds, and of how it is to be read."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from legato.data.embeddings import table_sizes
from legato.errors import InputError
from legato.inputs.tokens import TokenInputs
from legato.ir import Graph, Tensor


class LabelKind(enum.Enum):
    """What a column of labels, or the folders of images, are read as."""

    NONE = enum.auto()  # they are not read, and need not be there
    CLASSES = enum.auto()
    NUMBERS = enum.auto()
    EITHER = enum.auto()  # numbers if all are, and the model names no classes


@dataclass(frozen=True)
class Reading:
    """With the defaults, batches hold the model's inputs and nothing else."""

    graph: Graph  # typed
    inputs: list[Tensor]  # those of its inputs that must be fed
    path: Path | None = None  # of the model, for the files beside it
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # as the model stores it
    columns: Mapping[str, str] = field(default_factory=dict)  # a column's name for each role
    tokenizer: Path | None = None
    max_length: int | None = None
    in_pairs: bool = False  # whether each sample comes with its positive
    labels: LabelKind = LabelKind.NONE
    classes: list[str] | None = None  # in the model's order

    @property
    def has_labels(self) -> bool:
        return self.labels is not LabelKind.NONE

    @cached_property
    def tokens(self) -> TokenInputs:
        return TokenInputs(self.graph)

    @cached_property
    def table_sizes(self) -> dict[Tensor, int]:
        return table_sizes(self.graph)

    def only_input(self, what: str) -> Tensor:
        if len(self.inputs) != 1:
            names = ", ".join(f"'{x.name}'" for x in self.inputs)
            raise InputError(f"{what} can feed one input, and the model needs {names}; use an .npz")
        return self.inputs[0]
