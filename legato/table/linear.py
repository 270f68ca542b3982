"""Rows for matrix products and the determinant."""

import functools

import numpy as np

from legato.table.row import Row, floats, ints


def einsum(tag, equation, *shapes):
    inputs, truth = (floats(*shape) for shape in shapes), functools.partial(np.einsum, equation)
    return Row("Einsum", *inputs, equation=equation, tag=tag, reference=truth, opset=18)


ROWS = [
    Row("Gemm", floats("k", "n"), floats("m", "k"), floats("m"), transA=1, transB=1, alpha=0.5,
        beta=2.0),
    Row("Gemm", floats("n", "d", "k"), floats("k", "m"), tag="rank-3"),
    einsum("attention", "bqhd, bkhd -> bhqk", "nmkd", "nhkd"),
    einsum("implicit-chain", "ij,kl,jk", "nm", "kd", "mk"),
    einsum("diagonal-and-outer", "i...ij,k->k...i", "mnmk", "d"),
    einsum("broadcast", "...ij,...j->...i", ("n", 1, "m", "k"), ("d", 1)),
    Row("Det", floats("n", "m", "m")),
    Row("GroupedMatMul", floats("h", "k"), floats(3, "d", "k"), ints("h", 2), floats(3, "d"),
        transB=1),
]  # fmt: skip
