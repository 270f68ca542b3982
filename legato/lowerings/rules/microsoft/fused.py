"""onnxruntime's fused ops, taken apart again. Its attention ops have a file of their own."""

from collections.abc import Sequence
from typing import Any

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.arithmetic import widened

MICROSOFT = "com.microsoft"

# The activations that may be fused, with the names of their parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x.g.assume(x + bias, x.shape)


@lowering("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return g.op("Gelu", plus(x, bias))


@lowering("FastGelu", domain=MICROSOFT)
def fast_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return g.op("Gelu", plus(x, bias), approximate="tanh")


@lowering("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(g: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(g, x @ weights, bias)


@lowering("QuickGelu", domain=MICROSOFT)
@in_float32
def quick_gelu(g: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * g.sigmoid(x * alpha)


@lowering("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(plus(x, skip), bias)
    return [*g.ops("LayerNormalization", 3, total, gamma, beta, epsilon=epsilon), total]


@lowering("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(plus(x, skip), bias)
    y, inverse = g.ops("SimplifiedLayerNormalization", 2, total, gamma, epsilon=epsilon)
    return [y, g.zeros_like(inverse), inverse, total]


@lowering("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    places = g.arange(ids.shape_of_rank(2)[1]) if position_ids is None else position_ids
    total = plus(g.gather(words, ids), g.gather(positions, places))
    if segments is not None and segment_ids is not None:
        total = plus(total, g.gather(segments, segment_ids))
    y = g.op("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return [y, mask_lengths(g, mask, ids), total]


def mask_lengths(g: Builder, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return g.full(ids.shape[:1], 0, dtypes.INT32)
    return g.sum(g.equal(mask, 1).astype(dtypes.INT32), 1)


def _activated(g: Builder, x: Tensor, name: str, given: dict[str, float]) -> Tensor:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the fused activation '{name}' is not supported")
    attrs = {key: given[key] for key in _ACTIVATIONS[name] if key in given}
    if name in ("Clip", "ScaledTanh", "ParametricSoftplus") and len(attrs) < 2:
        raise ModelError(f"the fused activation '{name}' takes two parameters")
    if name == "Clip":
        return g.op(name, x, *(g.const(attrs[bound], x.dtype) for bound in ("min", "max")))
    return g.op(name, x, **attrs)


@lowering("FusedConv", domain=MICROSOFT)
def fused_conv(
    g: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    y = plus(g.op("Conv", x, weight, bias, **attrs), residual)
    given = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params))
    return _activated(g, y, activation, given)


@lowering("FusedGemm", domain=MICROSOFT)
def fused_gemm(g: Builder, *inputs: Tensor | None, activation: str = "", **attrs: Any) -> Tensor:
    fused = [name for name in attrs if name.startswith("activation_")]
    given = {name.removeprefix("activation_"): attrs.pop(name) for name in fused}
    return _activated(g, g.op("Gemm", *inputs, **attrs), activation, given)


@lowering("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, rows_first: int) -> Tensor:
        x = g.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.rank > 1 else x

    # A half product could overflow before alpha brings it back.
    left, right = (a, b) if alpha == 1 else (widened(a), widened(b))
    product = arranged(left, transA, transBatchA) @ arranged(right, transB, transBatchB)
    return (product * alpha).astype(a.dtype)
