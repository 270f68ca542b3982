"""Gradient clipping, SGD, Adam and AdamW, as builder formulas that compute what PyTorch's do.

What is the same for every element is a scalar, which the builder shares between the weights.
"""

import math
from collections.abc import Mapping

import numpy as np

from legato.autodiff.options import StepOptions
from legato.autodiff.signature import Names, step_counter, variable
from legato.errors import LegatoError
from legato.ir import Builder, Tensor, dims, dtypes

LEARNING_RATE = 0.001
BETAS, EPSILON = (0.9, 0.999), 1e-8
ADAMW_DECAY = 0.01


def clipped(g: Builder, gradients: list[Tensor], limit: float | None) -> list[Tensor]:
    """Scaled alike, so that their joint Euclidean norm is at most `limit`."""
    if limit is None or not gradients:
        return gradients
    wide = [dx.astype(dtypes.accumulator(dx.dtype)) for dx in gradients]
    with g.on_behalf_of("clip_norm"):
        first, *others = (g.sum(dx * dx) for dx in wide)
        norm = g.sqrt(sum((square.astype(first.dtype) for square in others), first))
        scale = g.minimum(limit / (norm + 1e-6), 1)
        return [(x * scale.astype(x.dtype)).astype(dx.dtype) for x, dx in zip(wide, gradients)]


def updates(
    g: Builder,
    gradients: dict[Tensor, Tensor],
    options: StepOptions,
    names: Names,
    rates: Mapping[str, str] | None = None,
) -> dict[Tensor, Tensor]:
    """The next value of each weight, and of each state tensor that this adds to the inputs.

    `rates` names, for some weights, another input than `lr` to take the learning rate from.
    """
    optimizer = _Optimizer(g, options, names)
    for weight, gradient in zip(gradients, clipped(g, [*gradients.values()], options.clip_norm)):
        with g.on_behalf_of(f"{weight.name}/{options.optimizer}"):
            optimizer.update(weight, gradient, (rates or {}).get(str(weight.name), "lr"))
    return optimizer.next


class _Optimizer:
    def __init__(self, g: Builder, options: StepOptions, names: Names) -> None:
        self.g, self.options, self.names = g, options, names
        self.next: dict[Tensor, Tensor] = {}
        self._rates: dict[str, Tensor] = {}
        self.rate("lr")

    def rate(self, name: str) -> Tensor:
        if name not in self._rates:
            default = np.array(LEARNING_RATE, np.float32)
            self._rates[name] = variable(self.g, self.names.claim(name), default)
        return self._rates[name]

    def update(self, weight: Tensor, gradient: Tensor, rate: str) -> None:
        """Halves are updated in float32, which is also the type of their state."""
        kind, decay = self.options.optimizer, self.options.weight_decay
        w, dw, lr = (
            x.astype(dtypes.accumulator(weight.dtype)) for x in (weight, gradient, self.rate(rate))
        )
        if kind == "adamw":
            w = w * (1 - lr * (ADAMW_DECAY if decay is None else decay)) if decay != 0 else w
        elif decay:
            dw = dw + w * decay
        change = self.sgd(weight, dw, lr) if kind == "sgd" else self.adam(weight, dw, lr)
        self.next[weight] = (w - change).astype(weight.dtype)

    def state(self, weight: Tensor, role: str) -> Tensor:
        if not weight.is_static:
            shape = dims.show(weight.shape)
            remedy = "fix it with `legato convert --dim`, or use sgd without momentum"
            raise LegatoError(f"optimizer state needs a fixed shape, not {shape}; {remedy}")
        zeros = np.zeros(tuple(map(int, weight.shape)), dtypes.accumulator(weight.dtype))
        return variable(self.g, self.names.claim(f"{weight.name}_{role}"), zeros)

    def sgd(self, weight: Tensor, dw: Tensor, lr: Tensor) -> Tensor:
        if self.options.momentum:
            velocity = self.state(weight, "momentum")
            dw = self.next[velocity] = velocity * self.options.momentum + dw
        return dw * lr

    def adam(self, weight: Tensor, dw: Tensor, lr: Tensor) -> Tensor:
        g, step = self.g, step_counter(self.g, self.names)
        mean, square = self.state(weight, "exp_avg"), self.state(weight, "exp_avg_sq")
        with g.on_behalf_of(str(self.options.optimizer)):
            self.next[step] = step + 1
            first, second = (
                self.unbiased(beta, self.next[step].astype(dw.dtype)) for beta in BETAS
            )
            rate, epsilon = lr * g.sqrt(second) / first, g.sqrt(second) * EPSILON
        self.next[mean] = mean * BETAS[0] + dw * (1 - BETAS[0])
        self.next[square] = square * BETAS[1] + dw * (1 - BETAS[1]) * dw
        return self.next[mean] * rate / (g.sqrt(self.next[square]) + epsilon)

    def unbiased(self, beta: float, count: Tensor) -> Tensor:
        """`1 - beta ** count`, which spelled so would lose four digits to cancellation."""
        half = self.g.tanh(count * (-math.log(beta) / 2))
        return 2 * half / (1 + half)
