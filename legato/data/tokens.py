"""The inputs of a language model, which only their names tell apart, and how to fill them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from legato.errors import InputError
from legato.frontends.arrays import Arrays
from legato.ir import Dim, Graph, Node, Tensor, dims, dtypes, traits
from legato.ir.graph import users

_ROLES = {
    "mask": r"mask",
    "types": r"token_type|segment_ids",
    "positions": r"position_ids",
    "cache": r"past|^(key|value)_cache",
    "switch": r"use_cache",
}
_POSITION_TABLE = re.compile(r"(?<!relative_)position|pos_emb|wpe|cos_cache", re.IGNORECASE)
_GROUPED_ATTENTION = "com.microsoft::GroupQueryAttention"
_EMBEDDINGS = ("com.microsoft::EmbedLayerNormalization", "com.microsoft::QEmbedLayerNormalization")
_SAME_VALUES = traits.VIEWS | traits.CASTS | {"Flatten"}


class Tokens(NamedTuple):
    """Each is (samples, tokens)."""

    ids: np.ndarray
    mask: np.ndarray
    types: np.ndarray


def role(x: Tensor) -> str | None:
    name = str(x.name).lower()
    return next((role for role, words in _ROLES.items() if re.search(words, name)), None)


class TokenInputs:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._readers = users(graph.walk())
        plain = [x for x in inputs if not role(x) and x.known_dtype in dtypes.INTEGERS]
        plain = [x for x in plain if x.known_shape is None or x.rank == 2]
        plain.sort(key=lambda x: x.name != "input_ids")
        self.ids = plain[0] if plain else None
        self.others = {x: kind for x in inputs if (kind := role(x))}
        self.mask = next((x for x, kind in self.others.items() if kind == "mask"), None)
        self._caches: dict[Tensor, tuple[int, ...]] = {}

    def filled(self, tokens: Tokens, inputs: Sequence[Tensor]) -> Arrays:
        """As for a first prompt, with nothing in the caches."""
        count = len(tokens.ids)

        def array(x: Tensor) -> np.ndarray:
            match self.others.get(x):
                case "mask":
                    return tokens.mask
                case "types":
                    return tokens.types
                case "positions":
                    return np.maximum(np.cumsum(tokens.mask, 1) - 1, 0)
                case "cache":
                    return np.zeros([count if n < 0 else n for n in self._cache_shape(x)])
                case "switch":
                    return np.zeros(x.static_shape)
            return tokens.ids

        return {str(x.name): np.asarray(array(x), x.dtype, order="C") for x in inputs}

    def _cache_shape(self, x: Tensor) -> tuple[int, ...]:
        """With -1 for the batch. Its last axes are the past tokens and a head's width."""
        if x not in self._caches:
            if x.rank < 3:
                raise InputError(f"cannot make an empty cache of '{x.name}'; use an .npz")
            *leading, past, width = x.shape
            if dims.is_static([past]) and "past" in str(width):  # keys may be stored transposed
                sizes = (int(past), 0)
            else:
                sizes = (past if isinstance(past, int) else 0, self._width(x, width))
            self._caches[x] = (*(n if isinstance(n, int) else -1 for n in leading), *sizes)
        return self._caches[x]

    def _width(self, cache: Tensor, declared: Dim) -> int:
        found = [declared]
        for node in self._readers[cache]:
            if node.op == _GROUPED_ATTENTION:
                heads = node.attrs["num_heads"]
                heads += 2 * node.attrs["kv_num_heads"] if node.input(1) is None else 0
                found.append(node.inputs[0].shape[-1] // heads)
            elif node.op == "Concat":
                found += [x.shape[-1] for x in node.inputs if x.known_shape]
        if (width := next((n for n in found if isinstance(n, int)), None)) is None:
            remedy = f"give it with `legato convert --dim {declared}=N`"
            raise InputError(f"the last size of the cache '{cache.name}' is not known; {remedy}")
        return width

    def table_size(self, x: Tensor) -> int | None:
        """The rows of the smallest table in which the values of an input are looked up."""
        return min((n for n in self._tables(x) if isinstance(n, int)), default=None)

    def _tables(self, x: Tensor) -> Iterator[Dim]:
        for node in self._readers[x]:
            if node.op in _SAME_VALUES - {"Slice"} and node.inputs[0] is x:
                yield from self._tables(node.output)
            elif node.op in _EMBEDDINGS and node.inputs[0] is x:
                yield node.inputs[2].shape[0]
            elif _looks_up(node) and node.inputs[1] is x and node.inputs[0].known_shape:
                yield node.inputs[0].shape[node.attrs.get("axis", node.attrs.get("gather_axis", 0))]

    def most_positions(self) -> int | None:
        """The rows of the model's table of positions, if it has one."""
        tables = (
            x.stored
            for x, nodes in self._readers.items()
            if x.stored is not None and _POSITION_TABLE.search(x.name or "")
            if any(_looks_up(n) or n.op in (_GROUPED_ATTENTION, *_EMBEDDINGS) for n in nodes)
        )
        return min((len(t) for t in tables if t.ndim == 2 and len(t) > 1), default=None)


def _looks_up(node: Node) -> bool:
    return node.op in ("Gather", "com.microsoft::GatherBlockQuantized")
