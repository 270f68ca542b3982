"""A language model's inputs, which only their names tell apart, and how they must agree.

                 in the cache    new
    tokens        _  a  b        c  d  _
    mask          0  1  1        1  1  0
    positions                    2  3  3

The mask covers the past and the new tokens. A token's position is the number of tokens before
it, so padding on either side moves none. Padding repeats the position before it. RoBERTa and its
kin add an offset, their `first_position`.
"""

import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from legato.errors import InputError
from legato.inputs.feeding import required_inputs
from legato.ir import Arrays, Dim, Graph, Node, Tensor, dtypes, users
from legato.messages import shell_word

GROUPED_ATTENTION = "com.microsoft::GroupQueryAttention"


class TokenRole(enum.Enum):
    """What goes with the tokens, by a pattern for its name. The first that fits counts."""

    MASK = "mask"
    TYPES = "token_type|segment_ids"
    POSITIONS = "position_ids"
    CACHE = "past|^(key|value)_cache"
    SWITCH = "use_cache"


_CUSTOMARY = ("input_ids", "inputs_embeds", "attention_mask", "decoder_attention_mask")


class Tokens(NamedTuple):
    """New tokens. Each array is (samples, tokens)."""

    ids: np.ndarray
    mask: np.ndarray  # False for padding
    types: np.ndarray
    past_mask: np.ndarray | None = None  # the same for what is in the cache
    taught: np.ndarray | None = None  # the tokens that a loss scores, if not all of the mask's

    @property
    def scored(self) -> np.ndarray:
        return self.mask if self.taught is None else self.taught


class CacheSizes(NamedTuple):
    """A decoder's axes, each as a size or a name."""

    batch: int | str
    past: int | str
    new: int | str
    total: int | str  # of the mask


def count_positions(mask: np.ndarray, new: int) -> np.ndarray:
    """The positions of the last `new` tokens under a mask."""
    return np.maximum(np.cumsum(mask, -1) - 1, 0)[..., mask.shape[-1] - new :]


class TokenInputs:
    """Any of `ids`, `mask`, `types` and `cache` may be None. The graph need not be typed."""

    def __init__(self, graph: Graph, first_position: int = 0) -> None:
        self._graph, self.first_position = graph, first_position
        inputs = sorted(required_inputs(graph).values(), key=_precedence)
        named = {x: role for x in inputs if (role := _role(x))}
        self.ids = _first(x for x in inputs if x not in named and _may_hold_ids(x))
        # A decoder may also take an encoder's mask and cache, which are about other tokens.
        others = {named.get(x) for x in inputs if x is not self.ids}
        has_context = None in others or TokenRole.CACHE in others
        is_encoder = self.ids is not None and ("encoder" in _name(self.ids) or not has_context)
        own = [x for x in inputs if is_encoder or "encoder" not in _name(x)]
        self.roles = {x: r for x, r in named.items() if x in own or r is TokenRole.CACHE}
        self.mask = _first(x for x in own if named.get(x) is TokenRole.MASK)
        self.types = _first(x for x in own if named.get(x) is TokenRole.TYPES)
        self.cache = _first(x for x in own if named.get(x) is TokenRole.CACHE and _rank(x) > 2)
        by_token = (x for x in own if x is self.ids or _name(x).endswith(("_ids", "_embeds")))
        self.new = _first(x for x in by_token if _rank(x) > 1)

    @property
    def fixed_length(self) -> int | None:
        """The number of new tokens, if the model takes no other."""
        length = self.ids.shape[1] if self.ids is not None and self.ids.known_shape else None
        return length if isinstance(length, int) else None

    def of_role(self, role: TokenRole) -> list[Tensor]:
        return [x for x, its in self.roles.items() if its is role]

    def cache_sizes(self, shapes: Mapping[str, Sequence[int | str]]) -> CacheSizes | None:
        """None unless the model has a cache, and a mask over that and the new tokens."""
        if self.cache is None or self.new is None or self.mask is None or _rank(self.mask) != 2:
            return None
        batch, total = shapes[str(self.mask.name)]
        past = shapes[str(self.cache.name)][past_axis(self.cache)]
        return CacheSizes(batch, past, shapes[str(self.new.name)][1], total)

    def whole_mask(self, feeds: Arrays, shape: Sequence[int]) -> np.ndarray:
        """The mask of the past and of new tokens of this shape. If none is fed, all count."""
        rows, new = tuple(shape[:-1]), shape[-1]
        mask, cache = _fed(self.mask, feeds), _fed(self.cache, feeds)
        past = 0 if self.cache is None or cache is None else cache.shape[past_axis(self.cache)]
        length = mask.shape[-1] if mask is not None and mask.ndim and mask.shape[:-1] == rows else 0
        if mask is None or not new <= length <= past + new:
            return np.ones((*rows, past + new), bool)
        # A cache that is updated in place fills from the left: move its newest tokens to the end.
        is_in_place = new < length <= past
        return np.sort(mask != 0) if is_in_place else mask != 0

    def read(self, feeds: Arrays) -> Tokens | None:
        """The tokens that some arrays hold."""
        ids, types = _fed(self.ids, feeds), _fed(self.types, feeds)
        if ids is None:
            return None
        whole = self.whole_mask(feeds, ids.shape)
        past_mask, mask = np.split(whole, [whole.shape[-1] - ids.shape[-1]], -1)
        return Tokens(ids, mask, np.zeros_like(ids) if types is None else types, past_mask)

    def filled(self, tokens: Tokens, inputs: Iterable[Tensor]) -> Arrays:
        """Arrays for some of `ids` and the inputs in `roles`. A cache among them is empty."""
        new, mask = tokens.ids.shape[-1], tokens.mask
        if tokens.past_mask is not None:
            mask = np.concatenate([tokens.past_mask, mask], -1)

        def array(x: Tensor) -> np.ndarray:
            match self.roles.get(x):
                case TokenRole.MASK:
                    return mask
                case TokenRole.TYPES:
                    return tokens.types
                case TokenRole.POSITIONS:
                    return self.first_position + count_positions(mask, new)
                case TokenRole.CACHE:
                    return np.zeros(empty_shape(x, self._readers[x], len(mask)))
                case TokenRole.SWITCH:
                    return np.full(x.static_shape, mask.shape[-1] > new)
            return tokens.ids

        return {str(x.name): np.asarray(array(x), x.dtype, order="C") for x in inputs}

    @cached_property
    def _readers(self) -> dict[Tensor, list[Node]]:
        return users(self._graph.walk())


def _name(x: Tensor) -> str:
    return str(x.name).lower()


def _rank(x: Tensor) -> int:
    return len(x.known_shape or ())


def _role(x: Tensor) -> TokenRole | None:
    return next((role for role in TokenRole if re.search(role.value, _name(x))), None)


def _precedence(x: Tensor) -> int:
    return _CUSTOMARY.index(x.name) if x.name in _CUSTOMARY else len(_CUSTOMARY)


def _may_hold_ids(x: Tensor) -> bool:
    return x.known_dtype in dtypes.INTEGERS and (x.known_shape is None or x.rank == 2)


def _first(inputs: Iterable[Tensor]) -> Tensor | None:
    return next(iter(inputs), None)


def _fed(x: Tensor | None, feeds: Arrays) -> np.ndarray | None:
    return None if x is None else feeds.get(str(x.name))


def past_axis(cache: Tensor) -> int:
    """The axis of the tokens: the last but one, unless only another has "past" in its name."""
    usual = cache.rank - 2
    named = [axis for axis in range(1, cache.rank) if "past" in str(cache.shape[axis])]
    return named[0] if named and usual not in named else usual


def empty_shape(cache: Tensor, readers: Sequence[Node], samples: int) -> list[int]:
    """The shape of a cache that holds no tokens yet."""
    if cache.rank < 3:
        raise InputError(f"cannot make an empty cache of '{cache.name}'; use an .npz")
    past, last = past_axis(cache), cache.rank - 1
    head = last - 1 if past == last else last  # keys may be stored transposed
    width = next((n for n in _widths(cache, head, readers) if isinstance(n, int)), None)
    if width is None:
        remedy = f"give it with `legato convert --dim {shell_word(f'{cache.shape[head]}=N')}`"
        raise InputError(f"the width of a head in the cache '{cache.name}' is not known; {remedy}")
    free = {past: 0, head: width}
    return [n if isinstance(n, int) else free.get(i, samples) for i, n in enumerate(cache.shape)]


def _widths(cache: Tensor, axis: int, readers: Sequence[Node]) -> Iterator[Dim]:
    """The width of a head, as it is declared and as each reader needs it."""
    yield cache.shape[axis]
    for node in readers:
        if node.op == GROUPED_ATTENTION and node.inputs[0].known_shape:
            yield grouped_width(node, node.inputs[0].shape[-1])
        elif node.op == "Concat":
            yield from (x.shape[axis] for x in node.inputs if x.known_shape)


def grouped_width(attention: Node, query_width: Dim) -> Dim:
    """Grouped attention's cache is as wide as a head, or half that at two values to a byte."""
    heads = attention.attrs["num_heads"]
    if attention.input(1) is None:  # the keys and values are packed with the query
        heads += 2 * attention.attrs["kv_num_heads"]
    to_a_byte = 2 if attention.attrs.get("kv_cache_bit_width") == 4 else 1
    return query_width // (heads * to_a_byte)
