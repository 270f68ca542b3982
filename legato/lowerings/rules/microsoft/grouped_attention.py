"""onnxruntime's GroupQueryAttention, with its rotary embedding and its cache."""

import operator
from dataclasses import dataclass

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.arithmetic import clamp
from legato.lowerings.rules.attention import (
    attend,
    merge_heads,
    per_sample,
    restricted,
    share,
    split_heads,
)
from legato.lowerings.rules.microsoft.attention import parts
from legato.lowerings.rules.microsoft.fused import MICROSOFT
from legato.lowerings.rules.windows.taps import within
from legato.quantized.bits import unpacked


@dataclass
class _Cache:
    """Keys or values: what was kept from earlier steps, and this step's."""

    g: Builder
    past: Tensor | None
    new: Tensor
    scale: Tensor | None  # of a quantized cache
    bits: int

    def rows(self, kept: Tensor, slots: Tensor) -> Tensor:
        """Some slots of a sequence of each sample's `kept` past rows, the new ones, then zeros."""
        g, new = self.g, self._encoded()
        is_new = g.squeeze(within(slots - kept, new.shape[2]), 1)
        rows = g.where(is_new[..., None], _at(g, new, slots - kept), 0)
        if self.past is None:
            return rows
        _, heads, _, width = self.past.shape_of_rank(4)
        dims.same(heads, new.shape[1], "the numbers of heads in the cache and in the new tokens")
        dims.same(width, new.shape[3], "the widths of a head in the cache and in the new tokens")
        return g.where(g.squeeze(slots < kept, 1)[..., None], _at(g, self.past, slots), rows)

    def _steps(self, scale: Tensor) -> Tensor:
        _, heads, _, width = self.new.shape
        return scale.reshape() if scale.size == 1 else scale.reshape(heads, 1, width)

    def _encoded(self) -> Tensor:
        if self.scale is None:
            return self.new
        is_float8 = self.past is not None and self.past.dtype not in dtypes.INTEGERS
        if is_float8 or self.bits not in (4, 8):
            raise UnsupportedError("a quantized cache must hold integers of 4 or 8 bits")
        g, half = self.g, 1 << (self.bits - 1)
        levels = g.round(self.new.astype(self.scale.dtype) / self._steps(self.scale))
        levels = clamp(g, levels, -half, half - 1)
        if self.bits == 8:
            return levels.astype(np.int8)
        pairs = (levels + half).reshape(*levels.shape[:3], levels.shape[3] // 2, 2)
        return g.sum(pairs * np.array([1, 16]), -1).astype(np.uint8)

    def decoded(self, rows: Tensor) -> Tensor:
        if self.scale is None:
            return rows
        dtype = self.scale.dtype
        levels = rows.astype(dtype) if self.bits == 8 else unpacked(self.g, rows, 4, dtype) - 8
        return levels * self._steps(self.scale)


def _at(g: Builder, rows: Tensor, places: Tensor) -> Tensor:
    """Each sample's rows at its places. A place that is outside gives any row."""
    if not dims.at_least(rows.shape[2], 1):
        rows = g.pad(rows, [0, 0], [1, 0])
    batch, heads, count, width = rows.shape
    places = g.reshape(places, (dims.product(places.shape[:-1]), 1, places.shape[-1]))
    places = g.where(within(places, count), places, 0)
    starts = g.arange(batch * heads).reshape(batch, heads, 1) * count
    return g.gather(rows.reshape(batch * heads * count, width), starts + places)


def _slid(
    g: Builder, caches: list[_Cache], kept: Tensor, lengths: Tensor, capacity: Dim, window: int
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Of windowed caches: the places of the rows that are seen, those rows, and the rows kept.

    `kept` and `lengths` count each sample's tokens before and after this step.
    """
    if window < 1 or dims.at_least(window - 1, capacity):
        raise ModelError("a windowed cache needs a local_window_size that fits in it")
    slack = capacity - window + 1  # which a full cache frees all at once
    # How many tokens it has let go, before and after this step.
    gone, going = (g.where(n < capacity, 0, (n - window) / slack * slack) for n in (kept, lengths))
    slots, kept = g.arange(capacity + caches[0].new.shape[2]), kept - gone
    seen = [cache.rows(kept, slots) for cache in caches]
    present = [cache.rows(kept, going - gone + g.arange(capacity)) for cache in caches]
    return gone + slots, seen, present


def _rotated(
    g: Builder, x: Tensor, cos: Tensor | None, sin: Tensor | None, places: Tensor, interleaved: int
) -> Tensor:
    if cos is None or sin is None:
        raise ModelError("do_rotary needs cos_cache and sin_cache")
    turned = operator.index(2 * cos.shape_of_rank(2)[1])
    return g.op(
        "RotaryEmbedding", x, cos, sin, places, interleaved=interleaved, rotary_embedding_dim=turned
    )


def _normalized(g: Builder, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else g.op("RMSNormalization", x, weight, epsilon=epsilon)


def _columns(g: Builder, bias: Tensor, places: Tensor) -> Tensor:
    """Each sample's own columns of a bias. Those past its end belong to no key."""
    shape = (places.shape[0], *bias.shape_of_rank(4)[1:3])
    places = g.expand(g.where(places < bias.shape[3], places, 0), (*shape, places.shape[3]))
    return g.op("GatherElements", g.expand(bias, (*shape, bias.shape[3])), places, axis=3)


def _padded(g: Builder, bias: Tensor, keys: Dim) -> Tensor:
    padded = g.pad(bias, [0], [keys - bias.shape_of_rank(4)[3]])
    return g.assume(padded, (*bias.shape[:3], keys))


@lowering("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
) -> list[Tensor]:
    """The cache may be a buffer of which each sample fills its own share."""
    if (k_quant_type == "NONE", v_quant_type == "NONE") != (k_scale is None, v_scale is None):
        raise ModelError("a cache needs a scale if, and only if, it is quantized")
    if key is None or value is None:
        width = share(query.shape_of_rank(3)[2], num_heads + 2 * kv_num_heads)
        query, key, value = parts(g, query, [num_heads * width, *[kv_num_heads * width] * 2])
    q, k = split_heads(query, num_heads), split_heads(key, kv_num_heads)
    q = _normalized(g, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(g, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    (batch, _, queries, _), fresh = q.shape, k.shape[2]
    lengths, longest = per_sample(g, last_places) + 1, longest.reshape().astype(dtypes.INT64)

    def before(count: Dim) -> Tensor:
        """How many tokens precede the last `count`. A first prompt may be padded beyond its end."""
        start = lengths - (count if query_lengths is None else per_sample(g, query_lengths))
        return g.where(start < 0, 0, start)

    query_places = before(queries) + g.iota((queries, 1), 0)
    if do_rotary:
        if position_ids is None:
            position_ids = query_places.reshape(batch, queries)
        elif query_lengths is None:  # of a first prompt's positions only the first counts
            counted = g.gather(position_ids.reshape(-1), 0) + g.arange(queries)
            position_ids = g.where(g.equal(longest, queries), counted, position_ids)
        q = _rotated(g, q, cos, sin, position_ids, rotary_interleaved)
        k = _rotated(g, k, cos, sin, g.narrow(position_ids, 1, 0, fresh), rotary_interleaved)
    caches = [
        _Cache(g, past_key, k, k_scale, kv_cache_bit_width),
        _Cache(g, past_value, split_heads(value, kv_num_heads), v_scale, kv_cache_bit_width),
    ]
    capacity = 0 if past_key is None else past_key.shape_of_rank(4)[2]
    if sliding_window_cache:
        if qk_output:
            raise UnsupportedError("qk_output is not supported with sliding_window_cache")
        kept = before(fresh)
        places, seen, present = _slid(g, caches, kept, lengths, capacity, local_window_size)
        bias = None if bias is None else _columns(g, bias, places)
    else:
        places = g.op("Range", g.size(0), g.where(longest < capacity, capacity, longest), g.size(1))
        seen = present = [cache.rows(before(fresh), places) for cache in caches]
        bias = None if bias is None else _padded(g, bias, places.size)
    conditions = [places < lengths]
    conditions += [places <= query_places] if causal else []
    conditions += [places > query_places - local_window_size] if local_window_size >= 0 else []
    if sink is None and smooth_softmax == 1:
        sink = g.const([0], q.dtype)
    k, v = (cache.decoded(rows) for cache, rows in zip(caches, seen))
    bias = restricted(g, bias, conditions, q)
    result = attend(g, q, k, v, bias, scale=scale or None, softcap=softcap, sink=sink)
    scores = g.where(g.equal(result.biased, -np.inf), 0, result.biased)
    scores = result.probabilities if qk_output == 2 else scores
    scores = g.op("Slice", scores, g.sizes([0]), longest.reshape(1), g.sizes([3]))
    return [merge_heads(result.output), *present, scores]
