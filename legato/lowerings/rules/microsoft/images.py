"""onnxruntime's ops on images whose channels come last, and those of diffusion models."""

from typing import Any

from legato.ir import Builder, Tensor
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.microsoft.fused import MICROSOFT, plus


def on_channels_first(
    g: Builder, op: str, channels_last: int, x: Tensor, *others: Tensor | None, **attrs: Any
) -> Tensor:
    """An op of ONNX's layout, on an `x` that may have the other."""
    if not channels_last:
        return g.op(op, x, *others, **attrs)
    return g.moveaxis(g.op(op, g.moveaxis(x, -1, 1), *others, **attrs), 1, -1)


@lowering("NhwcMaxPool", domain=MICROSOFT)
def max_pool(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    return on_channels_first(g, "MaxPool", True, x, **attrs)


@lowering("NhwcConv", domain=MICROSOFT)
def conv(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    """The filters' channels come last too."""
    return on_channels_first(g, "Conv", True, x, g.moveaxis(w, -1, 1), bias, **attrs)


@lowering("NhwcFusedConv", domain=MICROSOFT)
def fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    residual = None if residual is None else g.moveaxis(residual, -1, 1)
    return on_channels_first(g, f"{MICROSOFT}::FusedConv", True, x, w, bias, residual, **attrs)


@lowering("GroupNorm", domain=MICROSOFT)
@in_float32
def group_norm(
    g: Builder,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """An `activation` of 1 is SiLU."""
    gamma, beta = gamma.astype(x.dtype), beta.astype(x.dtype)
    y = on_channels_first(
        g, "GroupNormalization", channels_last, x, gamma, beta, num_groups=groups, epsilon=epsilon
    )
    return y * g.sigmoid(y) if activation else y


@lowering("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    g: Builder,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    pixels = range(1, x.rank - 1) if attrs.get("channels_last", 1) else range(2, x.rank)
    total = plus(x, g.unsqueeze(skip, pixels) if skip.rank == 2 else skip)
    if bias is not None:
        total = plus(total, g.unsqueeze(g.unsqueeze(bias, 0), pixels))
    return [g.op(f"{MICROSOFT}::GroupNorm", total, gamma, beta, **attrs), total]


@lowering("BiasAdd", domain=MICROSOFT)
def bias_add(g: Builder, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(plus(x, bias), skip)


@lowering("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = g.ops("Split", 2, plus(x, bias), axis=-1, num_outputs=2)
    return value * g.op("Gelu", gate)
