"""Rows for random ops, where the result is as good as certain. Other tests see their spread."""

import numpy as np

from legato.table.row import Row, Within, floats, given

LIKE = floats("n", "k", differentiable=False)

ROWS = [
    Within("Bernoulli", "a = Bernoulli(x0) b = Bernoulli(x1) y0 = Add(a, b)", given([0, 1, 1]),
           given([1, 0, 0]), opset=18, reference=np.add),
    Row("Multinomial", given([[-99, 99, 0], [0, -99, 99]]), sample_size=3,
        opset=18, reference=lambda _: np.int32([[1, 1, 1], [2, 2, 2]])),
    Row("RandomNormal", shape=[2, 3], mean=1.5, scale=1e-9,
        opset=18, reference=lambda: np.full((2, 3), 1.5, np.float32)),
    Row("RandomNormalLike", LIKE, mean=1.5, scale=1e-9, opset=18,
        reference=lambda x: np.full_like(x, 1.5)),
    Within("RandomUniform", "u = RandomUniform <shape = [9], low = 2.1, high = 2.9> () "
           "y0 = Floor(u)", opset=18, reference=lambda: np.full(9, 2, np.float32)),
    Within("Uniform", "u = legato.Uniform(x0) y0 = Floor(u)", LIKE, domain="legato",
           reference=np.zeros_like),
]  # fmt: skip
