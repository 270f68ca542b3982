"""Rows for elementwise math, logic and activations."""

import numpy as np

from legato.table.row import Row, bools, floats, given, ints

X = floats("n", "k", low=-4, high=4)
UNIT = floats("n", "k", low=-0.9, high=0.9)
SPECIAL = given([-np.inf, -1, 0, 2, np.inf, np.nan])
BITS = ints("n", "k", low=-99, high=99, dtype=np.int32)

ROWS = [
    *(Row(op, X) for op in ("Abs", "Sign", "Ceil", "Sinh", "Cosh", "Asinh", "Expm1")),
    *(Row(op, UNIT) for op in ("Tan", "Asin", "Acos", "Atan", "Atanh", "Log1p")),
    *(Row(op, floats("n", "k", low=1.2, high=5)) for op in ("Acosh", "Reciprocal")),
    *(Row(op, X, floats("k"), floats("n", 1)) for op in ("Sum", "Mean", "Min", "Max")),
    Row("Abs", BITS, tag="int32"),
    Row("Max", BITS, ints("k", dtype=np.int32), tag="int32"),
    Row("Mod", X, floats("k", low=0.5), fmod=1),
    Row("Pow", floats("n", "k", low=0.5), floats("k")),
    Row("Pow", X, ints("k", high=4), tag="integer-exponent"),
    Row("Pow", ints("n", "k", high=5), given([2.5]), tag="integer-base"),
    Row("CastLike", X, ints(1, dtype=np.int32)),
    Row("IsInf", SPECIAL, detect_negative=0),
    Row("IsNaN", SPECIAL),
    *(Row(op, SPECIAL, given([[0], [np.nan]]))
      for op in ("Greater", "GreaterOrEqual", "LessOrEqual")),
    Row("LessOrEqual", ints("n", "k"), ints("k"), tag="int64"),
    *(Row(op, bools("n", "k"), bools("k")) for op in ("Or", "Xor")),
    Row("BitwiseOr", BITS, BITS, lowest_opset=18),
    Row("BitwiseNot", BITS),
    *(Row(op, X) for op in ("Relu", "Selu", "Gelu", "HardSwish", "Mish", "Softplus", "Softsign")),
    *(Row(op, X, alpha=0.7) for op in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Swish")),
    Row("Elu", X, alpha=-0.5, tag="negative-alpha"),
    Row("Clip", X, floats(low=-2, high=-1), floats(low=1, high=2)),
    Row("PRelu", floats("n", "m", "k"), floats("m", 1)),
    Row("HardSigmoid", X, alpha=0.3, beta=0.4),
    Row("Shrink", X, bias=0.5, lambd=1.5),
    Row("GeGLU", X, X, approximate="tanh"),
    Row("SwiGLU", X, X, alpha=1.5),
    *(Row(op, floats("n", "m", "k"), axis=1) for op in ("Softmax", "LogSoftmax", "Hardmax")),
]  # fmt: skip
