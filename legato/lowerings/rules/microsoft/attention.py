"""onnxruntime's attention ops: each arranges its operands for `attend`."""

import math
from collections.abc import Sequence
from typing import Any

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.attention import (
    Attended,
    appended,
    attend,
    band,
    merge_heads,
    per_sample,
    restricted,
    split_heads,
)
from legato.lowerings.rules.microsoft.fused import MICROSOFT, plus
from legato.lowerings.rules.movement import cut

_FILTER = -10000.0


def _refuse_given(**features: object) -> None:
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"'{name}' is not supported")


def parts(g: Builder, x: Tensor, sizes: Sequence[Dim]) -> list[Tensor]:
    """Consecutive pieces of the last axis."""
    dims.same(x.shape[-1], sum(sizes), "the packed width and the sum of its parts")
    return cut(g, x, -1, sizes)


def _unpadded(g: Builder, mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Which keys a mask lets through.

    A vector holds the end of each sample. If it is twice as long, their starts follow.
    """
    if mask.rank > 3:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    if mask.rank > 1:
        return g.unsqueeze(mask > 0, range(1, 5 - mask.rank))
    before_end = g.arange(keys) < per_sample(g, g.narrow(mask, 0, 0, batch))
    if mask.size == batch:
        return before_end
    starts = g.narrow(g.pad(mask.astype(dtypes.INT64), [0], [batch]), 0, batch, batch)
    starts = g.where(g.equal(g.size(mask.size), 2 * batch), starts, 0)
    return before_end & (g.arange(keys) >= per_sample(g, starts))


def _filtered_attention(
    g: Builder,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    past: Dim,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    **unknown: object,
) -> Attended:
    """A padded key is not excluded: its score is lowered by a finite amount."""
    if unknown:
        raise UnsupportedError(f"attribute '{min(unknown)}' is not supported")
    q, k, v = qkv
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    may_mask_rows = bias is not None or not math.isfinite(mask_filter_value)
    bias = restricted(g, bias, [], q)
    if mask is not None:
        zero = g.const(0, dtypes.accumulator(q.dtype))
        penalty = g.where(_unpadded(g, mask, batch, keys), zero, mask_filter_value)
        bias = penalty if bias is None else bias + penalty
    if unidirectional:  # the last query sees all keys, even where they outnumber the queries
        offset = g.where(g.iota((queries, 1), 0) < queries - 1, past, keys)
        bias = restricted(g, bias, band(g, queries, keys, offset, right=0), q)
    return attend(g, q, k, v, bias, scale=scale or None, may_mask_rows=may_mask_rows)


@lowering("Attention", domain=MICROSOFT)
def projected_attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    **attrs: Any,
) -> list[Tensor]:
    weights.shape_of_rank(2)
    qkv = plus(x @ weights, bias)
    return attention_of_packed(g, qkv, mask, past, attention_bias, num_heads, outputs, **attrs)


def attention_of_packed(
    g: Builder,
    qkv: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    num_heads: int,
    outputs: int,
    *,
    qkv_hidden_sizes: Sequence[Dim] = (),
    rotary_embedding_dim: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    """Queries, keys and values lie side by side along the last axis."""
    for name in ("do_rotary", "past_present_share_buffer"):
        _refuse_given(**{name: attrs.pop(name, 0)})
    sizes = qkv_hidden_sizes or [qkv.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in parts(g, qkv, sizes))
    if past is not None:
        k, v = appended(g, g.gather(past, 0), k), appended(g, g.gather(past, 1), v)
    cached = 0 if past is None else past.shape_of_rank(5)[3]
    y = merge_heads(_filtered_attention(g, (q, k, v), mask, attention_bias, cached, **attrs).output)
    return [y, g.stack([k, v], 0)] if outputs > 1 else [y]


def _interleaved(g: Builder, x: Tensor) -> list[Tensor]:
    """(..., heads, parts, width) as one (..., heads * width) for each part."""
    *leading, heads, count, width = x.shape_of_rank(4, 5)
    return [g.narrow(x, -2, i, 1).reshape(*leading, heads * width) for i in range(count)]


def _with_bias(g: Builder, qkv: Sequence[Tensor], bias: Tensor | None) -> Sequence[Tensor]:
    """Keys and values that are split into heads come from a cache, and have had their bias."""
    if bias is None:
        return qkv
    hidden = qkv[0].shape[-1]
    pieces = parts(g, bias, (hidden, hidden, bias.size - 2 * hidden))
    return [x if x.rank == 4 else x + piece for x, piece in zip(qkv, pieces)]


@lowering("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Tensor]:
    _refuse_given(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if key is None:
        qkv = _interleaved(g, query)
    else:
        qkv = [query, *(_interleaved(g, key) if value is None else (key, value))]
    q, k, v = (split_heads(x, num_heads) for x in _with_bias(g, qkv, bias))
    k, v = appended(g, past_key, k), appended(g, past_value, v)
    cached = 0 if past_key is None else past_key.shape_of_rank(4)[2]
    result = _filtered_attention(g, (q, k, v), mask, attention_bias, cached, **attrs)
    return [merge_heads(result.output), k, v, result.biased]


@lowering("PackedMultiHeadAttention", domain=MICROSOFT)
def packed_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    token_offset: Tensor,
    cumulative_lengths: Tensor,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> Tensor:
    """The sequences are padded to one length, and their tokens picked out again afterwards."""
    qkv = _interleaved(g, query) if key is None or value is None else [query, key, value]
    (batch, length), tokens = token_offset.shape_of_rank(2), query.shape_of_rank(2, 4)[0]
    bounds = g.unsqueeze(cumulative_lengths.astype(dtypes.INT64), 1)
    places = g.narrow(bounds, 0, 0, batch) + g.arange(length)
    is_token = places < g.narrow(bounds, 0, 1, batch)
    places = g.where(is_token, places, tokens)  # padding reads a row of zeros
    padded = (g.gather(g.pad(x, [0, 0], [1, 0]), places) for x in _with_bias(g, qkv, bias))
    q, k, v = (split_heads(x, num_heads) for x in padded)
    barrier = restricted(g, attention_bias, [g.unsqueeze(is_token, (1, 2))], q)
    y = merge_heads(attend(g, q, k, v, barrier, scale=scale or None).output)
    picked = g.narrow(token_offset.reshape(batch * length), 0, 0, tokens)
    return g.gather(y.reshape(batch * length, y.shape[2]), picked)
