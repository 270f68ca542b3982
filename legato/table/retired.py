"""Rows for the ops that ONNX has dropped, and for those that it previews."""

import functools

from legato.table.row import Row, Within, floats, given, ints

retired = functools.partial(Row, opset=9)
training = functools.partial(Row, domain="ai.onnx.preview.training")
X, IMAGE = floats("n", "m"), floats("n", 3, "h", "w")
RATE, STEP, SQUARES = given(0.1), ints(low=1, high=9), floats("n", "m", low=0.5)


def adam(rate, step, x, dx, mean, squares):
    """ONNX's reference gives float64."""
    dx = dx + 0.01 * x
    mean, squares = 0.8 * mean + 0.2 * dx, 0.9 * squares + 0.1 * dx * dx
    rate = rate * (1 - 0.9 ** int(step)) ** 0.5 / (1 - 0.8 ** int(step))
    return 0.98 * (x - rate * mean / (squares**0.5 + 1e-3)), mean, squares


ROWS = [
    retired("Affine", X, alpha=0.5, beta=-2.0),
    retired("Scale", X, scale=1.5),
    retired("ScaledTanh", X, alpha=2.0, beta=0.5),
    retired("ParametricSoftplus", X, alpha=2.0, beta=0.5),
    retired("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0]),
    retired("Crop", IMAGE, border=[1, 2, 3, 0]),
    retired("Crop", IMAGE, border=[1, 2, 0, 0], scale=[3, 4], tag="to-size"),
    retired("DynamicSlice", IMAGE, [1, -4], [5, 99], [3, 2]),
    training("Adagrad", RATE, STEP, X, X, SQUARES, outputs=2, decay_factor=0.1,
             norm_coefficient=0.01, epsilon=1e-3),
    training("Momentum", RATE, STEP, X, floats("k"), X, floats("k"), X, floats("k"), outputs=4,
             alpha=0.9, beta=0.5, mode="nesterov", norm_coefficient=0.01),
    training("Momentum", RATE, given(0, "int64"), X, X, X, outputs=2, alpha=0.9, beta=0.5,
             mode="standard", norm_coefficient=0.0, tag="first-step"),
    training("Adam", RATE, STEP, X, X, X, SQUARES, outputs=3, alpha=0.8, beta=0.9, epsilon=1e-3,
             norm_coefficient=0.01, norm_coefficient_post=0.02, reference=adam),
    Row("FlexAttention", floats("n", 4, "m", 3), floats("n", 2, "k", 3), floats("n", 2, "k", "d"),
        domain="ai.onnx.preview"),
    Within("FlexAttention", """
        y0 = ai.onnx.preview.FlexAttention <scale = 0.3,
            score_mod = s (TYPE[n, 2, m, k] p) => (TYPE[n, 2, m, k] q) { q = Tanh(p) },
            prob_mod = t (TYPE[n, 2, m, k] u) => (TYPE[n, 2, m, k] v) { v = Mul(u, u) }
        > (x0, x1, x2)
        """, floats("n", 2, "m", 3), *[floats("n", 2, "k", 3)] * 2, domain="ai.onnx.preview",
           tag="modified"),
]  # fmt: skip
