"""ONNX's preview ops. Gradient is no rule, as it speaks of the graph around it."""

from collections.abc import Callable

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dtypes
from legato.ir.control import Body
from legato.lowerings.registry import lowering
from legato.lowerings.rules.attention import share

TRAINING = "ai.onnx.preview.training"


@lowering("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    """The two bodies see all heads along one axis, in the precision of the softmax."""
    batch, heads, queries, width = q.shape_of_rank(4)
    _, kv_heads, keys, _ = k.shape_of_rank(4)
    rows, wide = share(heads, kv_heads) * queries, dtypes.accumulator(q.dtype)

    def product(a: Tensor, b: Tensor, depth: Dim) -> Tensor:
        """The query heads that share a key head lie one below the other."""
        y = a.astype(wide).reshape(batch, kv_heads, rows, depth) @ b.astype(wide)
        return y.reshape(batch, heads, queries, y.shape[3])

    def modified(x: Tensor, body: Body | None) -> Tensor:
        results = [x] if body is None else body(x)
        if len(results) != 1:
            raise ModelError(f"a modifier must give one result, not {len(results)}")
        return g.assume(results[0], x.shape)

    factor = 1 / g.sqrt(g.tensor(width, wide)) if scale is None else scale
    scores = product(q, k.mT, width) * factor
    scores = scores.astype(dtypes.from_onnx(softmax_precision) if softmax_precision else wide)
    weights = modified(g.op("Softmax", modified(scores, score_mod), axis=-1), prob_mod)
    return product(weights, v, keys).astype(q.dtype)


def _each_weight(
    tensors: tuple[Tensor, ...], kinds: int, update: Callable[..., list[Tensor]]
) -> list[Tensor]:
    """The inputs are all weights, then all gradients, and so on. So are the outputs."""
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise ModelError(f"it needs {kinds} tensors for each weight, but has {len(tensors)} in all")
    updated = [update(*tensors[i::count]) for i in range(count)]
    return [y for kind in zip(*updated) for y in kind]


@lowering("Adagrad", domain=TRAINING)
def adagrad(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    def update(x: Tensor, dx: Tensor, squares: Tensor) -> list[Tensor]:
        decayed = rate.astype(x.dtype) / (1 + step.astype(x.dtype) * decay_factor)
        dx += x * norm_coefficient
        squares += dx * dx
        return [x - decayed * dx / (g.sqrt(squares) + epsilon), squares]

    return _each_weight(tensors, 3, update)


@lowering("Momentum", domain=TRAINING)
def momentum(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f"mode must be standard or nesterov, not '{mode}'")

    def update(x: Tensor, dx: Tensor, velocity: Tensor) -> list[Tensor]:
        dx += x * norm_coefficient
        velocity = velocity * alpha + dx * g.where(step > 0, g.const(beta, x.dtype), 1)
        change = velocity if mode == "standard" else dx + velocity * alpha
        return [x - rate.astype(x.dtype) * change, velocity]

    return _each_weight(tensors, 3, update)


@lowering("Adam", domain=TRAINING)
def adam(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float = float(np.float32(0.9)),  # the schema's defaults are float32
    beta: float = float(np.float32(0.999)),
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    def update(x: Tensor, dx: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        def unbiased(decay: float) -> Tensor:
            return g.where(step > 0, 1 - g.const(decay, x.dtype) ** step.astype(x.dtype), 1)

        dx += x * norm_coefficient
        mean = mean * alpha + dx * (1 - alpha)
        squares = squares * beta + dx * dx * (1 - beta)
        adjusted = rate.astype(x.dtype) * g.sqrt(unbiased(beta)) / unbiased(alpha)
        x -= adjusted * mean / (g.sqrt(squares) + epsilon)
        return [x * (1 - norm_coefficient_post), mean, squares]

    return _each_weight(tensors, 4, update)
