"""Rotary position embeddings."""

import operator

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.attention import share


@lowering("RotaryEmbedding")
@in_float32
def rotary_embedding(
    g: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if x.rank != 4 and (x.rank != 3 or not num_heads):
        raise ModelError("it needs an input of rank 4, or of rank 3 and num_heads")
    heads = x if x.rank == 4 else x.reshape(*x.shape[:2], num_heads, share(x.shape[2], num_heads))
    *leading, width = heads.shape
    half = dims.same((rotary_embedding_dim or width) // 2, cos.shape[-1], "the numbers of angles")
    if positions is not None:
        cos, sin = g.gather(cos, positions), g.gather(sin, positions)
    # The two coordinates of each rotated pair lie along an axis of their own.
    axis = 4 if interleaved else 3
    cos, sin = (g.unsqueeze(t, (1 if x.rank == 4 else 2, axis)) for t in (cos, sin))
    turned = rotary_embedding_dim or width
    pair_shape = (half, 2) if interleaved else (2, half)
    pairs = g.narrow(heads, 3, 0, turned).reshape(*leading, *pair_shape)
    a, b = (g.narrow(pairs, axis, i, 1) for i in (0, 1))
    y = g.concat([a * cos - b * sin, a * sin + b * cos], axis).reshape(*leading, turned)
    if turned != width:
        y = g.concat([y, g.narrow(heads, 3, turned, width - turned)], 3)
    return g.reshape(y, x.shape)


@lowering("RotaryEmbedding", domain="com.microsoft")
def onnxruntime_rotary_embedding(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """As in onnxruntime, `scale` and `is_packed_batching` change nothing."""
    positions = positions.astype(dtypes.INT64)
    if positions.rank < 2:  # only the first is given
        steps = positions.reshape(1, 1) + g.arange(x.shape[-2])
        positions = g.expand(steps, (x.shape[0], x.shape[-2]))
    if x.rank == 3 and not num_heads:
        if not (angles := operator.index(cos.shape_of_rank(2)[1])):
            raise ModelError("the cache of cosines has no angles")
        num_heads = operator.index(x.shape[2] // (2 * angles))
    rows, half = cos.shape_of_rank(2)[0], rotary_embedding_dim // 2
    if half and dims.at_least(cos.shape[1], half + 1):  # it is read as if it were not too wide
        flat = (g.narrow(cache.reshape(-1), 0, 0, rows * half) for cache in (cos, sin))
        cos, sin = (cache.reshape(rows, half) for cache in flat)
    return g.op(
        "RotaryEmbedding", x, cos, sin, positions, interleaved=interleaved,
        num_heads=num_heads or None, rotary_embedding_dim=rotary_embedding_dim,
    )  # fmt: skip
