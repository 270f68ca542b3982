"""The sizes of a model's embedding tables, which bound its tokens and the length of a text."""

import re

from legato.inputs.caches import GROUPED_ATTENTION
from legato.ir import Graph, Tensor, traits
from legato.quantized.formats import computing

_POSITION_TABLE = re.compile(r"(?<!relative_)position|pos_emb|wpe|cos_cache", re.IGNORECASE)
_GATHERS = {"Gather", *computing("Gather")}
_EMBED_AND_NORMALIZE = "com.microsoft::EmbedLayerNormalization"
_FUSED = {_EMBED_AND_NORMALIZE, *computing(_EMBED_AND_NORMALIZE)}
_SAME_VALUES = (traits.VIEWS - {"Slice"}) | traits.CASTS | {"Flatten"}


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


def most_positions(graph: Graph) -> int | None:
    """The rows of the model's table of positions, if it has one."""
    lookups = (node for node in graph.walk() if node.op in (*_GATHERS, *_FUSED, GROUPED_ATTENTION))
    operands = (x for node in lookups for x in node.reads())
    tables = (x.stored for x in operands if _POSITION_TABLE.search(x.name or ""))
    rows = (len(table) for table in tables if table is not None and table.ndim == 2)
    return min((count for count in rows if count > 1), default=None)
