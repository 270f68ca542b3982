"""Rows for the primitives."""

from legato.table.row import Row, bools, floats, ints

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")

ROWS = [
    *(Row(op, floats("n", 1, "k"), floats("m", "k", low=0.5)) for op in _ARITHMETIC),
    *(Row(op, floats("n", "k")) for op in ("Neg", "Exp", "Erf", "Tanh", "Sigmoid", "Sin", "Cos")),
    *(Row(op, floats("n", "k", low=0.3)) for op in ("Sqrt", "Log")),
    Row("Add", floats("n", 3), floats("m", 3), tag="broadcast-at-run-time",
        sizes=[{"n": 1, "m": 4}, {"n": 4, "m": 1}, {"n": 2, "m": 2}, {"n": 0, "m": 1}]),
    Row("Where", bools("n", "k"), floats("k"), floats("n", 1)),
    Row("ReduceSum", floats("n", "m", "k"), [0, -1], keepdims=0),
    Row("ReduceMax", floats("n", "m", "k"), [1]),
    Row("Reshape", floats("n", "m", 6), [0, -1, 3]),
    Row("Transpose", floats("n", "m", "k"), perm=[2, 0, 1]),
    Row("Concat", floats("n", "m"), floats("n", "k"), axis=1),
    Row("Slice", floats("h", "w"), [1, -2], [100, 0], [0, 1], [2, -1]),
    Row("Gather", floats("n", 4, "k"), ints("m", 2, low=-4, high=4), axis=1),
    Row("MatMul", floats("n", "m", "k"), floats("k", "d")),
    Row("MatMul", floats("k"), floats("n", "k", "d"), tag="vector"),
]  # fmt: skip
