"""What data is told of the model that it feeds, such as the sizes of its embedding tables."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from legato.data.companions import CONFIG, Companions
from legato.data.ranges import takes_non_finite
from legato.errors import InputError
from legato.inputs.tokens import GROUPED_ATTENTION, TokenInputs
from legato.ir import Graph, Tensor, traits
from legato.quantized.formats import computing

_POSITION_TABLE = re.compile(r"(?<!relative_)position|pos_emb|wpe|cos_cache", re.IGNORECASE)
_GATHERS = {"Gather", *computing("Gather")}
_EMBED_AND_NORMALIZE = "com.microsoft::EmbedLayerNormalization"
_FUSED = {_EMBED_AND_NORMALIZE, *computing(_EMBED_AND_NORMALIZE)}
_SAME_VALUES = (traits.VIEWS - {"Slice"}) | traits.CASTS | {"Flatten"}

# The types of model that number their tokens from just after the padding token's number.
_LIKE_ROBERTA = re.compile(
    "roberta|camembert|longformer|mpnet|data2vec-text|^(esm|ibert|luke|xmod|clap_text_model)$"
)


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
    normalized: Mapping[str, Any] = field(default_factory=dict)  # inputs that the graph normalizes
    is_streamed: bool = False  # whether each sample is read once, and checked only then
    is_version_1: bool = False  # whether files are read as by the release of that `preprocessing`
    now: datetime = field(default_factory=datetime.now)  # for a chat template that tells the date

    @property
    def has_labels(self) -> bool:
        return self.labels is not LabelKind.NONE

    @cached_property
    def companions(self) -> Companions:
        return Companions(self.path, self.preprocessing.get("files", {}), self.tokenizer)

    @cached_property
    def tokens(self) -> TokenInputs:
        stored = self.preprocessing.get("tokens", {}).get("first_position")
        first = first_position(self.companions.settings(CONFIG)) if stored is None else stored
        return TokenInputs(self.graph, first)

    @cached_property
    def most_tokens(self) -> int | None:
        """That the graph can take, if it has a limit."""
        rows = most_positions(self.graph)
        return None if rows is None else rows - self.tokens.first_position

    @cached_property
    def table_sizes(self) -> dict[Tensor, int]:
        return table_sizes(self.graph)

    @cached_property
    def non_finite_inputs(self) -> set[Tensor]:
        """Those to which NaN or an infinity means something."""
        return {x for x in self.graph.inputs if takes_non_finite(self.graph, x)}

    def only_input(self, what: str) -> Tensor:
        if len(self.inputs) != 1:
            names = ", ".join(f"'{x.name}'" for x in self.inputs)
            raise InputError(f"{what} can feed one input, and the model needs {names}; use an .npz")
        return self.inputs[0]


def table_sizes(graph: Graph) -> dict[Tensor, int]:
    """For each tensor whose values are all looked up, the rows of the smallest such table."""
    sizes: dict[Tensor, int] = {}
    for node in graph.walk():
        if node.op in _GATHERS:
            table, indices = node.inputs[:2]
        elif node.op in _FUSED:
            table, indices = node.inputs[2], node.inputs[0]
        else:
            continue
        axis = node.attrs.get("axis", node.attrs.get("gather_axis", 0))
        if table.known_shape and isinstance(rows := table.shape[axis], int):
            source = indices.behind(_SAME_VALUES)
            sizes[source] = min(rows, sizes.get(source, rows))
    return sizes


def first_position(config: Mapping[str, Any]) -> int:
    if not _LIKE_ROBERTA.search(str(config.get("model_type"))):
        return 0
    padding = config.get("pad_token_id")
    return 1 + (padding if isinstance(padding, int) else 1)


def most_positions(graph: Graph) -> int | None:
    """The rows of the model's table of positions, if it has one."""
    lookups = (node for node in graph.walk() if node.op in (*_GATHERS, *_FUSED, GROUPED_ATTENTION))
    operands = (x for node in lookups for x in node.reads())
    tables = (x.stored for x in operands if _POSITION_TABLE.search(x.name or ""))
    rows = (len(table) for table in tables if table is not None and table.ndim == 2)
    return min((count for count in rows if count > 1), default=None)
