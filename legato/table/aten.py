"""Rows for PyTorch's ops, against their formulas in NumPy."""

import functools

import numpy as np

from legato.table.row import Row, floats, ints

aten = functools.partial(Row, domain="org.pytorch.aten")
X, POSITIVE = floats("n", "k"), floats("n", "k", low=0.2)


def cross_entropy(x, target, weight, pos_weight):
    p = 1 / (1 + np.exp(-x))
    return np.mean(-weight * (pos_weight * target * np.log(p) + (1 - target) * np.log(1 - p)))


ROWS = [
    aten("rsqrt", POSITIVE, reference=lambda x: x**-0.5),
    aten("ATen", POSITIVE, operator="log2", overload_name="", reference=np.log2),
    aten("trunc", X, reference=np.trunc),
    aten("trace", floats("m", "k"), reference=np.trace),
    aten("threshold", X, 0.5, 3, reference=lambda x, *_: np.where(x > 0.5, x, 3)),
    aten("softplus", X, 2, 1.5,
         reference=lambda x, *_: np.where(x > 0.75, x, np.log1p(np.exp(2 * x)) / 2)),
    aten("linear", floats("n", "m", "k"), floats("d", "k"), floats("d"),
         reference=lambda x, w, b: x @ w.T + b),
    aten("index_select", floats("n", "m"), -1, ints("k"), reference=lambda x, _, i: x[:, i]),
    aten("binary_cross_entropy_with_logits", X, floats("n", "k", low=0, high=1), floats("n", 1),
         floats("k", low=0.5), reference=cross_entropy),
    aten("log2", POSITIVE, reference=np.log2),
    Row("ATen", POSITIVE, operator="rsqrt", opset=18, tag="default-domain",
        reference=lambda x: x**-0.5),
    *(aten(op, X, 0.5, False, reference=lambda x, *_: x)
      for op in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")),
]  # fmt: skip
