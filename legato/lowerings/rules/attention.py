"""Softmax attention: the one formula, and ONNX's op over it."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Operand, Tensor, dims, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.arithmetic import widened


class Attended(NamedTuple):
    """The output, then the scores at each stage, all as (batch, heads, queries, ...)."""

    output: Tensor
    products: Tensor
    capped: Tensor
    biased: Tensor
    probabilities: Tensor


def split_heads(x: Tensor, heads: Dim | None) -> Tensor:
    """(batch, length, heads * width) as (batch, heads, length, width). Rank 4 is that already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads is None:
        raise ModelError("it needs inputs of rank 4, or of rank 3 and the number of heads")
    batch, length, hidden = x.shape
    return x.reshape(batch, length, heads, share(hidden, heads)).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def share(total: Dim, heads: Dim) -> Dim:
    """What each head gets of a total."""
    if isinstance(heads, int) and (heads < 1 or (isinstance(total, int) and total % heads)):
        raise ModelError(f"{heads} heads do not divide {total}")
    return total // heads


def appended(g: Builder, past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else g.concat([past, new], 2)


def per_sample(g: Builder, vector: Tensor) -> Tensor:
    """A count for each sample, shaped to broadcast against the scores."""
    return vector.astype(dtypes.INT64).reshape(vector.size, 1, 1, 1)


def band(
    g: Builder, queries: Dim, keys: Dim, offset: Operand, left: int = -1, right: int = -1
) -> list[Tensor]:
    """The conditions for a key to lie near a query, which is at `offset` plus its index.

    A reach of -1 is unbounded, so that causal attention is `right=0`.
    """
    if min(left, right) < -1:
        raise ModelError(f"a window size must be -1 or more, not {min(left, right)}")
    query, key = g.iota((queries, keys), 0) + offset, g.iota((queries, keys), 1)
    conditions = [query - (left + 1) < key] if left >= 0 else []
    return conditions + ([key < query + (right + 1)] if right >= 0 else [])


def restricted(
    g: Builder, bias: Tensor | None, conditions: list[Tensor], like: Tensor
) -> Tensor | None:
    """A bias for the scores of the queries `like`: minus infinity where a condition fails."""
    dtype = dtypes.accumulator(like.dtype)
    bias = None if bias is None else bias.astype(dtype)
    if not conditions:
        return bias
    allowed = functools.reduce(operator.and_, conditions)
    barrier = g.where(allowed, g.const(0, dtype), -np.inf)
    return barrier if bias is None else bias + barrier


def attend(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    *,
    scale: float | None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
    in_double: bool = False,
    may_mask_rows: bool = True,
) -> Attended:
    """Attention over (batch, heads, length, width), where several query heads may share a key head.

    `sink` is one more score for each head, of a key that has no value. A row whose bias is all
    minus infinity gives zeros; a caller who knows that there is none passes `may_mask_rows=False`.
    """
    (_, heads, _, width), kv_heads, result = q.shape, k.shape[1], q.dtype
    groups = share(heads, kv_heads)

    def grouped(x: Tensor) -> Tensor:
        """With the query heads of one key head on an axis of their own, so that keys broadcast."""
        x = g.unsqueeze(x, range(4 - x.rank))
        if groups == 1:
            return x
        if x.shape[1] == 1:
            return g.unsqueeze(x, 1)
        x = g.expand(x, dims.replaced(x.shape, 1, heads))
        return g.reshape(x, dims.replaced(x.shape, 1, kv_heads, groups))

    def ungrouped(x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], heads, *x.shape[-2:]).astype(result)

    q = grouped(widened(q))
    k, v = (g.unsqueeze(x.astype(q.dtype), [] if groups == 1 else [2]) for x in (k, v))
    factor = 1 / g.sqrt(g.tensor(width, q.dtype)) if scale is None else scale
    products = (q * factor) @ k.mT
    scores = biased = capped = g.tanh(products / softcap) * softcap if softcap > 0 else products
    empty = None
    if bias is not None:
        bias = grouped(bias)
        scores = biased = g.assume(capped + bias, capped.shape)
        if may_mask_rows:  # such a row attends to everything, which is finite, and is then cleared
            # Some engines take the maximum of minus infinity to be the lowest finite float.
            is_open = g.where(g.equal(bias, -np.inf), g.const(0, bias.dtype), 1)
            empty = g.max(is_open, -1, keepdims=True) < 1
            scores = g.assume(capped + g.where(empty, 0, bias), capped.shape)
    keys = scores.shape[-1]
    if sink is not None:
        column = grouped(sink.astype(q.dtype).reshape(sink.size, 1, 1))
        scores = g.concat([scores, g.expand(column, (*scores.shape[:-1], 1))], -1)
    scores = scores.astype(dtypes.FLOAT64) if in_double else scores
    weights = g.narrow(g.op("Softmax", scores, axis=-1).astype(q.dtype), -1, 0, keys)
    y = weights @ v
    if empty is not None:
        y, weights = (g.assume(g.where(empty, 0, x), x.shape) for x in (y, weights))
    return Attended(*map(ungrouped, (y, products, capped, biased, weights)))


def _mask_bias(g: Builder, mask: Tensor, keys: Dim, q: Tensor) -> Tensor:
    """A mask that is shorter than the keys excludes the rest."""
    is_bool = mask.dtype == dtypes.BOOL
    bias = restricted(g, None if is_bool else mask, [mask] if is_bool else [], q)
    assert bias is not None
    if not mask.rank:
        return bias
    if dims.at_least(mask.shape[-1], keys + 1):
        raise ModelError(f"the mask covers {mask.shape[-1]} keys, but there are {keys}")
    padded = g.pad(bias, [0], [keys - mask.shape[-1]], -np.inf)
    return g.assume(padded, (*mask.shape[:-1], keys))


@lowering("Attention")
def attention(
    g: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if past_key is not None and lengths is not None:
        raise ModelError("nonpad_kv_seqlen cannot be given with past_key")
    if qk_matmul_output_mode not in range(4):
        raise ModelError(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    q = split_heads(query, q_num_heads)
    k = appended(g, past_key, split_heads(key, kv_num_heads))
    v = appended(g, past_value, split_heads(value, kv_num_heads))
    queries, keys = q.shape[2], k.shape[2]
    offset: Operand = 0 if past_key is None else past_key.shape[2]
    conditions = []
    if lengths is not None:
        conditions.append(g.arange(keys) < per_sample(g, lengths))
        offset = per_sample(g, lengths) - queries
    right = 0 if is_causal else right_window_size
    conditions += band(g, queries, keys, offset, left_window_size, right)
    bias = restricted(g, None if mask is None else _mask_bias(g, mask, keys, q), conditions, q)
    in_double = softmax_precision == dtypes.to_onnx(dtypes.FLOAT64)  # it never narrows
    may_mask = mask is not None or lengths is not None or left_window_size >= 0
    y, *stages = attend(
        g, q, k, v, bias, scale=scale, softcap=softcap, in_double=in_double, may_mask_rows=may_mask
    )
    return [y if query.rank == 4 else merge_heads(y), k, v, stages[qk_matmul_output_mode]]
