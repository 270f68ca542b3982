"""onnxruntime's mixtures of experts. A token goes through its own experts only."""

from typing import Any, NamedTuple

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.microsoft.fused import MICROSOFT
from legato.quantized.blocks import decode_experts

_INTERLEAVED = 1  # the `swiglu_fusion` under which gates and values alternate


class _Layer(NamedTuple):
    weights: Tensor  # (experts, outputs, inputs)
    bias: Tensor | None


class _Routes(NamedTuple):
    """Both are (tokens, k)."""

    experts: Tensor
    shares: Tensor


def _largest(g: Builder, scores: Tensor, k: int) -> list[Tensor]:
    experts = scores.shape_of_rank(2)[1]
    if k < 1 or dims.at_least(k, experts + 1):
        raise ModelError(f"cannot choose {k} of {experts} experts")
    return g.ops("TopK", 2, scores, g.const([k]), axis=1)


def _normalized(g: Builder, shares: Tensor) -> Tensor:
    total = g.sum(shares, 1, keepdims=True)
    return shares / g.where(g.equal(total, 0), 1, total)


def _activated(
    g: Builder,
    x: Tensor,
    value: Tensor | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    **unknown: object,
) -> Tensor:
    """`value` is what a gate multiplies, unless the two are fused in `x`."""
    if unknown:
        raise UnsupportedError(f"attribute '{min(unknown)}' is not supported")
    if activation_type in ("swiglu", "geglu") and value is None:
        half = x.shape[-1] // 2
        if swiglu_fusion in (0, _INTERLEAVED):  # older files have no such attribute
            x, value = (g.narrow(x, -1, start, half, step=2) for start in (0, 1))
        else:
            x, value = (g.narrow(x, -1, start, half) for start in (0, half))

    def capped(y: Tensor) -> Tensor:
        return y if swiglu_limit is None else g.minimum(y, swiglu_limit)

    match activation_type:
        case "swiglu":
            assert value is not None
            x = x if swiglu_limit_after_activation else capped(x)
            y = x * g.sigmoid(x * activation_alpha)
            y = capped(y) if swiglu_limit_after_activation else y
            value = -capped(-capped(value)) + activation_beta
        case "gelu" | "geglu":
            y = g.op("Gelu", x, approximate="tanh")
        case "relu" | "relu2":
            y = g.op("Relu", x)
            y = y * x if activation_type == "relu2" else y
        case "silu":
            y = x * g.sigmoid(x)
        case "identity":
            y = x
        case _:
            raise UnsupportedError(f"the activation '{activation_type}' is not supported")
    return y if value is None else y * value


def _mixture(
    g: Builder,
    x: Tensor,
    routes: _Routes,
    up: _Layer,
    down: _Layer,
    gated: _Layer | None,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Tensor:
    if use_sparse_mixer:
        raise UnsupportedError("the sparse mixer is not supported")

    def through(layer: _Layer, rows: Tensor, experts: Tensor) -> Tensor:
        return g.op("GroupedMatMul", rows, layer.weights, experts, layer.bias, transB=1)

    (tokens, k), width = routes.experts.shape, x.shape_of_rank(2, 3)[-1]
    rows = x.reshape(tokens, width)
    value = None if gated is None else through(gated, rows, routes.experts)
    inner = _activated(g, through(up, rows, routes.experts), value, **activation)
    inner = inner.reshape(tokens * k, inner.shape[-1])
    y = through(down, inner, routes.experts.reshape(tokens * k, 1)).reshape(tokens, k, width)
    return g.reshape(g.sum(y * g.unsqueeze(routes.shares, 2), 1), x.shape)


@lowering("MoE", domain=MICROSOFT)
@in_float32
def mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attrs: Any,
) -> Tensor:
    shares, experts = _largest(g, g.op("Softmax", logits, axis=-1), k)
    routes = _Routes(experts, _normalized(g, shares) if normalize_routing_weights else shares)
    gated = None if w3 is None else _Layer(w3, b3)
    return _mixture(g, x, routes, _Layer(w1, b1), _Layer(w2, b2), gated, **attrs)


@lowering("QMoE", domain=MICROSOFT)
@in_float32
def quantized_mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    s1: Tensor | None,
    b1: Tensor | None,
    w2: Tensor,
    s2: Tensor | None = None,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    s3: Tensor | None = None,
    b3: Tensor | None = None,
    z1: Tensor | None = None,
    z2: Tensor | None = None,
    z3: Tensor | None = None,
    router_weights: Tensor | None = None,
    *float_scales: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attrs: Any,
) -> Tensor:
    """As on onnxruntime's CPU, shares that come from the logits always add up to 1.

    The scales' shape tells `block_size`. `accuracy_level` allows a rounding that is never done.
    """
    if quant_type != "int" or float_scales:
        raise UnsupportedError(f"only integer experts are supported, not '{quant_type}'")
    if weights_prepacked == 1:
        raise UnsupportedError("weights that are prepacked for a GPU are not supported")
    best, experts = _largest(g, logits, k)
    if router_weights is None:
        shares = g.op("Softmax", best, axis=-1)
    else:
        shares = g.op("GatherElements", router_weights, experts, axis=1)
        shares = _normalized(g, shares) if normalize_routing_weights else shares
    bits1 = fc1_expert_weight_bits or expert_weight_bits
    bits2 = fc2_expert_weight_bits or expert_weight_bits
    bits3 = fc3_expert_weight_bits or expert_weight_bits
    up = _Layer(decode_experts(g, w1, s1, z1, bits=bits1), b1)
    down = _Layer(decode_experts(g, w2, s2, z2, bits=bits2), b2)
    gated = None if w3 is None else _Layer(decode_experts(g, w3, s3, z3, bits=bits3), b3)
    return _mixture(g, x, _Routes(experts, shares), up, down, gated, **attrs)
