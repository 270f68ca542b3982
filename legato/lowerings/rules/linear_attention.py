"""Linear attention, as a loop over the tokens."""

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.attention import share

# Whether each rule takes a decay, and a beta.
_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@lowering("LinearAttention")
def linear_attention(
    g: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    outputs: int,
) -> list[Tensor]:
    """The state is (batch, key heads, value heads of each, key width, value width)."""
    if _UPDATE_RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ModelError(f"the decay and beta inputs do not fit the update rule '{update_rule}'")
    if v_num_heads and q_num_heads != kv_num_heads:
        raise ModelError("with v_num_heads, q_num_heads must equal kv_num_heads")
    (batch, length, _), dtype = query.shape, dtypes.accumulator(query.dtype)
    heads = v_num_heads or kv_num_heads
    readers, values = share(q_num_heads, kv_num_heads), share(heads, kv_num_heads)
    d_k, d_v = share(key.shape[2], kv_num_heads), share(value.shape[2], heads)

    def by_token(x: Tensor, *shape: Dim) -> Tensor:
        return x.astype(dtype).transpose(1, 0, 2).reshape(length, batch, kv_num_heads, *shape)

    q = by_token(query, 1, readers, d_k) * (scale or 1 / g.sqrt(g.tensor(d_k, dtype)))
    k, v = by_token(key, 1, 1, d_k), by_token(value, values, 1, d_v)
    if decay is not None:
        decay = g.exp(by_token(decay, values, share(decay.shape[2], heads), 1))
    if beta is not None:
        beta = by_token(g.expand(beta, (batch, length, heads)), values, 1, 1)

    def step(t: Tensor, state: Tensor) -> list[Tensor]:
        k_t, update = g.gather(k, t), g.gather(v, t)
        if decay is not None:
            state = g.assume(state * g.gather(decay, t), state.shape)
        if beta is not None:
            update = g.gather(beta, t) * (update - k_t @ state)
        state += k_t.mT * update
        # Flat, because a loop that never runs does not know the shape of what it stacks.
        stacked = [g.gather(q, t) @ state, state][: 1 + (outputs > 2)]
        return [state, *(x.reshape(x.size) for x in stacked)]

    shape = (batch, kv_num_heads, values, d_k, d_v)
    first = g.full(shape, 0, dtype) if past is None else g.reshape(past.astype(dtype), shape)
    last, y, *states = g.loop(length, [first], step, stacked=1 + (outputs > 2))
    y = y.reshape(length, batch, heads * readers * d_v).transpose(1, 0, 2)
    states = [g.moveaxis(x.reshape(length, batch, heads, d_k, d_v), 0, 1) for x in states]
    kept = query.dtype if past is None else past.dtype
    states = [x.astype(kept) for x in (last.reshape(batch, heads, d_k, d_v), *states)]
    return [y.astype(query.dtype), *states]
