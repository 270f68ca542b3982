"""Random ops. Each makes one uniform draw, so no two streams come from one seed."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import in_float32, lowering

_FLOAT32, _INT32 = dtypes.to_onnx(dtypes.FLOAT32), dtypes.to_onnx(dtypes.INT32)


def _uniform(
    g: Builder, shape: Sequence[Dim], dtype: dtypes.DType, **attrs: float | None
) -> Tensor:
    """In float32 at least: half precision has too few values to transform."""
    return g.op("RandomUniformLike", g.full(shape, 0, dtypes.accumulator(dtype)), **attrs)


def _normal(
    g: Builder,
    shape: Sequence[Dim],
    dtype: dtypes.DType,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """Box and Muller's transform. The floor keeps the logarithm finite if a draw rounds to 1."""
    if seed is not None:  # onnxruntime's uniform streams are correlated for seeds such as 1 and 2
        seed = float(zlib.crc32(repr(seed).encode()) >> 8)
    draws = _uniform(g, (2, *shape), dtype, seed=seed)
    u, v = (g.squeeze(g.narrow(draws, 0, i, 1), 0) for i in range(2))
    radius = g.sqrt(-2 * g.log(g.maximum(1 - u, float(np.finfo(u.dtype).epsneg))))
    return (radius * g.cos(2 * math.pi * v) * scale + mean).astype(dtype)


def _result_type(like: Tensor, dtype: int | None) -> dtypes.DType:
    return like.dtype if dtype is None else dtypes.from_onnx(dtype)


@lowering("RandomUniform")
def random_uniform(
    g: Builder, *, shape: Sequence[int], dtype: int = _FLOAT32, **attrs: float
) -> Tensor:
    kind = dtypes.from_onnx(dtype)
    return _uniform(g, shape, kind, **attrs).astype(kind)


@lowering("RandomNormal")
def random_normal(
    g: Builder, *, shape: Sequence[int], dtype: int = _FLOAT32, **attrs: float
) -> Tensor:
    return _normal(g, shape, dtypes.from_onnx(dtype), **attrs)


@lowering("RandomNormalLike")
def random_normal_like(
    g: Builder, x: Tensor, *, dtype: int | None = None, **attrs: float
) -> Tensor:
    return _normal(g, x.shape, _result_type(x, dtype), **attrs)


@lowering("Bernoulli")
def bernoulli(
    g: Builder, p: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    draws = _uniform(g, p.shape, p.dtype, seed=seed)
    return (draws < p.astype(draws.dtype)).astype(_result_type(p, dtype))


@lowering("Multinomial")
@in_float32
def multinomial(
    g: Builder,
    logits: Tensor,
    *,
    dtype: int = _INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    """The first class whose cumulative share exceeds the draw."""
    if logits.rank != 2:
        raise ModelError(f"the input must be (batch, classes), not {dims.show(logits.shape)}")
    running = g.cumsum(g.op("Softmax", logits, axis=1), 1)
    shares = running / g.max(running, 1, keepdims=True)  # ends at exactly 1
    draws = _uniform(g, (logits.shape[0], sample_size, 1), logits.dtype, seed=seed)
    exceeds = (draws < g.unsqueeze(shares, 1)).astype(dtypes.FLOAT32)
    return g.op("ArgMax", exceeds, axis=2, keepdims=0).astype(dtypes.from_onnx(dtype))
