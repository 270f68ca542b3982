"""Rows for the ops of Legato's own domain, against their formulas in NumPy."""

import functools

import numpy as np

from legato.table.row import Row, bools, floats, given, ints

own = functools.partial(Row, domain="legato")
X = floats("n", "m", "k")
BYTES = np.arange(0, 240, 5).reshape(3, 2, 8)


def standardized(x, axes):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + 0.125)
    return (x - mean) * inverse, mean, inverse, variance


def dequantized(packed, scales):
    levels = np.stack([packed % 16, packed // 16], -1).reshape(3, 32).astype(scales.dtype)
    return (levels - 8) * scales.repeat(16, 1)


def surprisal(log_prob, labels, ignored):
    return np.where(ignored, 0, -np.take_along_axis(log_prob, labels[:, None], 1)[:, 0])


ROWS = [
    own("Standardize", X, axes=[0, 2], epsilon=0.125, center=1, outputs=4,
        reference=lambda x: standardized(x, (0, 2))),
    own("Standardize", floats("n", 6), axes=[1], epsilon=0.125, center=1, outputs=3,
        tag="last-axis", reference=lambda x: standardized(x, 1)[:3]),
    own("Surprisal", X, ints("n", "k"), bools("n", "k"), reference=surprisal),
    own("DequantizeBlocks", given(BYTES, np.uint8), floats(3, 2), K=32, N=3, block_size=16, bits=4,
        reference=dequantized),
    own("Require", X, given(0, np.int32), cause="", reference=lambda x, _: x),
    own("Watch", X, reference=lambda x: x),
    own("StopGradient", X, smooth=False, reference=lambda x: x),
    own("StraightThrough", X, X, smooth=False, reference=lambda y, _: y),
]  # fmt: skip
