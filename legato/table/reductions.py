"""Rows for reductions and their running forms."""

import numpy as np

from legato.table.row import Row, floats, ints

X = floats("n", "m", "k")

ROWS = [
    Row("ArgMax", ints("n", "h", dtype=np.int32), axis=-1, select_last_index=1, tag="last"),
    *(Row(f"Reduce{kind}", X, [0, -1], keepdims=0) for kind in ("Mean", "Prod", "L2", "LogSumExp")),
    *(Row(f"Reduce{kind}", X, [1]) for kind in ("Min", "L1")),
    Row("ReduceSumSquare", X, noop_with_empty_axes=1, reference=np.square),
    Row("ReduceLogSum", floats("n", "k", low=0.5), keepdims=0),
    Row("ArgMin", ints("n", "h", dtype=np.int32), axis=-1, select_last_index=1, keepdims=0),
    Row("TopK", floats("n", "h", "k"), [3], axis=1, largest=0, outputs=2),
    Row("CumSum", X, 1, exclusive=1, reverse=1),
    Row("CumProd", X, -2, exclusive=1, reverse=1),
    Row("CumProd", X, ints(low=-3, high=3), tag="axis-at-run-time", lowest_opset=14),
    Row("LogCumSumExp", floats("n", "h", low=-20, high=20), axis=1),
    Row("Range", floats(low=0, high=0.2), floats(low=4.5, high=4.7), floats(low=0.98, high=1)),
]  # fmt: skip
