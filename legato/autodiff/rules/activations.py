"""Gradients of activations. Each holds one tensor: the output, wherever that tells the slope."""

import math

from legato.autodiff.driver import Differentiator
from legato.autodiff.registry import gradient
from legato.autodiff.rules.elementwise import erf_slope
from legato.ir import Builder, Node, Tensor
from legato.lowerings.rules import activations
from legato.lowerings.rules.arithmetic import blend, clamp, widened


@gradient("Relu")
def relu(g: Differentiator, node: Node, dy: Tensor) -> Tensor:
    return g.gated(dy, node.output > 0)


@gradient("LeakyRelu")
def leaky_relu(g: Builder, node: Node, dy: Tensor) -> Tensor:
    alpha = node.attrs.get("alpha", 0.01)
    return dy * activations.leaky_slope(node.output if alpha >= 0 else node.inputs[0], alpha)


@gradient("Clip")
def clip(g: Differentiator, node: Node, dy: Tensor) -> list[Tensor]:
    x, low, high = node.inputs[0], node.input(1), node.input(2)
    raised = g.const(False) if low is None else x < low
    capped = g.const(False) if high is None else high < (x if low is None else g.maximum(x, low))
    return [g.gated(dy, taken) for taken in (~raised & ~capped, raised & ~capped, capped)]


def _exponential_unit(
    g: Builder, node: Node, dy: Tensor, slope: float, depth: float, width: float
) -> Tensor:
    y = node.output
    if slope > 0 and depth / width >= 0:  # the output has the input's sign
        below = g.op("Clip", y, None, g.const(0, y.dtype))
        return dy * blend(y > 0, slope, (below + depth) / width, y.dtype)
    return dy * g.where(node.inputs[0] > 0, slope, (y + depth) / width)


@gradient("Elu")
def elu(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return _exponential_unit(g, node, dy, 1, node.attrs.get("alpha", 1.0), 1)


@gradient("Selu")
def selu(g: Builder, node: Node, dy: Tensor) -> Tensor:
    gamma = node.attrs.get("gamma", activations.SELU_GAMMA)
    alpha = node.attrs.get("alpha", activations.SELU_ALPHA)
    return _exponential_unit(g, node, dy, gamma, gamma * alpha, 1)


@gradient("Celu")
def celu(g: Builder, node: Node, dy: Tensor) -> Tensor:
    alpha = node.attrs.get("alpha", 1.0)
    return _exponential_unit(g, node, dy, 1, alpha, alpha)


@gradient("Gelu")
def gelu(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x, approximate = widened(node.inputs[0]), node.attrs.get("approximate", "none")
    if approximate == "none":
        u = x * math.sqrt(0.5)
        return widened(dy) * 0.5 * gated_slope(g, u, g.erf(u) + 1)
    gate = activations.gelu_gate(g, x, approximate)
    # Beyond this the gate is shut or open, and x^3 would magnify an engine's error in it.
    x = clamp(g, x, -10, 10)
    inner = activations.GELU_LINEAR + 3 * activations.GELU_CUBIC * (x * x)
    return widened(dy) * (gate + x * (gate * (1 - gate) * inner))


def gated_slope(g: Builder, u: Tensor, gate: Tensor) -> Tensor:
    """The slope of `x * gate`, where `gate` is `1 + erf(u)` and `u` is a multiple of `x`."""
    return gate + u * erf_slope(g, u)


@gradient("Swish")
def swish(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x = widened(node.inputs[0]) * node.attrs.get("alpha", 1.0)
    gate = g.sigmoid(x)
    return widened(dy) * (gate * (1 + x * (1 - gate)))


@gradient("HardSigmoid")
def hard_sigmoid(g: Differentiator, node: Node, dy: Tensor) -> Tensor:
    y = node.output
    return g.gated(dy, (y > 0) & (y < 1)) * node.attrs.get("alpha", 0.2)


@gradient("HardSwish")
def hard_swish(g: Differentiator, node: Node, dy: Tensor) -> Tensor:
    x = node.inputs[0]
    return g.gated(dy, x > -3) * blend(x < 3, clamp(g, x, -3, 3) / 3 + 0.5, 1, x.dtype)


@gradient("Softplus")
def softplus(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return dy * -g.op("Expm1", -node.output)  # sigmoid(x), accurate far to the left too


@gradient("Mish")
def mish(g: Builder, node: Node, dy: Tensor) -> Tensor:
    x = widened(node.inputs[0])
    gate = activations.mish_gate(g, x)
    return widened(dy) * (gate + x * (1 - gate * gate) * g.sigmoid(x))


@gradient("Softmax")
def softmax(g: Builder, node: Node, dy: Tensor) -> Tensor:
    y, dy = widened(node.output), widened(dy)
    return y * (dy - g.sum(dy * y, node.attrs.get("axis", -1), keepdims=True))


@gradient("LogSoftmax")
def log_softmax(g: Builder, node: Node, dy: Tensor) -> Tensor:
    y, dy = widened(node.output), widened(dy)
    return dy - g.exp(y) * g.sum(dy, node.attrs.get("axis", -1), keepdims=True)
