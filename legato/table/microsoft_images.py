"""Rows for onnxruntime's ops on images. It has no CPU kernel for most, so NumPy is the truth."""

import math

import numpy as np

from legato.table.microsoft import VECTOR, X, fused
from legato.table.row import floats

IMAGE = floats("n", "h", "w", 8)


def group_norm(x, gamma, beta):
    groups = x.reshape(len(x), -1, 2, 4)
    centered = groups - groups.mean((1, 3), keepdims=True)
    unit = centered / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return unit.reshape(x.shape) * gamma + beta


def channels_first_group_norm(x, gamma, beta):
    return np.moveaxis(group_norm(np.moveaxis(x, 1, -1), gamma, beta), -1, 1)


def skip_group_norm(x, gamma, beta, skip, bias):
    total = x + skip[:, None, None] + bias
    y = group_norm(total, gamma, beta)
    return y / (1 + np.exp(-y)), total


def split_gelu(x, bias):
    value, gate = np.split(x + bias, 2, -1)
    return value * gate * (1 + np.float32(np.vectorize(math.erf)(gate / math.sqrt(2)))) / 2


def fast_gelu_of_product(x, w, bias):
    y = x @ w + bias
    return y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2


def convolved(x, w, bias):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2))
    return np.einsum("nhwcij,mijc->nhwm", windows, w) + bias


def rectified(x, w, bias, residual):
    return np.maximum(convolved(x, np.moveaxis(w, 1, -1), bias) + residual, 0)


ROWS = [
    fused("GroupNorm", floats("n", 8, "h", "w"), VECTOR, VECTOR, groups=2, activation=0,
          channels_last=0, reference=channels_first_group_norm),
    fused("SkipGroupNorm", IMAGE, VECTOR, VECTOR, floats("n", 8), VECTOR, groups=2, activation=1,
          outputs=2, reference=skip_group_norm),
    fused("BiasAdd", X, VECTOR, X, reference=lambda x, bias, skip: x + bias + skip),
    fused("BiasSplitGelu", X, VECTOR, reference=split_gelu),
    fused("GemmFastGelu", X, floats(8, 8), VECTOR, reference=fast_gelu_of_product),
    fused("NhwcConv", IMAGE, floats(3, 2, 3, 8), floats(3), reference=convolved),
    fused("NhwcFusedConv", IMAGE, floats(3, 8, 1, 1), floats(3), floats("n", "h", "w", 3),
          activation="Relu", reference=rectified),
    fused("TransposeMatMul", floats("k", "n"), floats("k", "m"), transA=1, alpha=0.5),
]  # fmt: skip
