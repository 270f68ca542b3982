"""Rows for the ops that move, pad and index."""

import numpy as np
from onnx import numpy_helper

from legato.table.row import Row, bools, floats, given, ints

END = np.iinfo(np.int64).max
WITH_EMPTY = [{"n": 2, "m": 3, "h": 7}, {"n": 0, "m": 1, "h": 1}, {"n": 1, "m": 0, "h": 0}]


def longs(*values):
    return given(values, np.int64)


ROWS = [
    Row("Pad", floats("n", "h", "w"), [-1, 2, 3, -2], floats(), [-1, 1], tag="value-axes"),
    Row("Pad", floats("h", "w"), [2, -1, 3, 2], mode="reflect", opset=13, tag="reflect"),
    Row("Pad", floats("n", "h"), longs(1, -2, 0, 3), mode="edge", opset=18, tag="edge-at-run-time"),
    Row("Pad", floats("n", "m"), [7, 2], None, [1], mode="wrap", opset=19, tag="wrap"),
    Row("CenterCropPad", floats("h", 2, "w"), [4, 11], axes=[0, -1]),
    Row("Shape", floats("n", 2, "m"), start=1, end=-1, opset=15),
    Row("ConstantOfShape", longs(2, 3), value=numpy_helper.from_array(np.float32([1.5])), opset=13),
    Row("Size", floats("n", 2, "m"), opset=13),
    Row("Flatten", floats("n", "m", "h"), axis=-1, opset=13, sizes=WITH_EMPTY),
    Row("Split", floats("n", "h"), axis=-1, num_outputs=3, outputs=3, tag="uneven"),
    Row("Split", floats(5, "n"), longs(2, 0, 3), outputs=3, opset=13, tag="at-run-time"),
    Row("Slice", floats("n", "h"), [-1, 1], [-END, END], [1, 0], [-3, 2], sizes=WITH_EMPTY,
        tag="steps"),
    Row("Slice", floats("h", "w"), longs(-5, 4), longs(9, 0), [0, 1], [2, -1], tag="fed-bounds"),
    Row("Slice", floats("h", "w"), [1], [6], longs(1), longs(2), tag="fed-steps"),
    Row("Tile", floats("n", 2, "m"), [2, 1, 3], sizes=WITH_EMPTY),
    Row("Tile", floats("n", 2), longs(1, 3), tag="at-run-time"),
    Row("DepthToSpace", floats("n", 8, "m", "k"), blocksize=2, opset=13),
    Row("DepthToSpace", floats("n", 8, "m", "k"), blocksize=2, mode="CRD", opset=13, tag="crd"),
    Row("SpaceToDepth", floats("n", "m", 4, 6), blocksize=2, opset=13),
    Row("SpaceToDepth", floats("n", "m", 4, 6), blocksize=2, mode="CRD", tag="crd"),
    Row("Trilu", floats("n", "m", "k")),
    Row("Trilu", floats("m", "k"), given(-1, np.int64), upper=0, tag="lower"),
    Row("EyeLike", ints("m", "k"), k=1, dtype=1, opset=13),
    Row("OneHot", ints("n", "h", low=-6, high=6), 4, floats(2), axis=1, opset=11),
    Row("Compress", floats("n", "h"), bools("d"), axis=-1, opset=11),
    Row("ReverseSequence", floats("h", "m", 2), ints("m", high=7), opset=11),
    Row("ReverseSequence", floats("m", "h"), ints("m", high=7), batch_axis=0, time_axis=1, opset=11,
        tag="batch-first"),
    Row("Unique", given([[2, 1, 1], [3, np.inf, 3]]), outputs=4, sorted=0, opset=11),
    Row("Unique", ints(3, "w", high=2), outputs=4, axis=1, opset=11, tag="columns"),
    Row("Gather", floats("n", "h"), -2, axis=1, tag="scalar"),
    Row("Gather", floats("h", "n"), ints(low=-3, high=0), tag="scalar-at-run-time"),
    Row("GatherElements", floats("h", "d"), ints("m", "k", low=-5, high=5), axis=1),
    Row("GatherND", floats("h", "d", 2), ints("n", "m", 2, low=-5, high=5), opset=13),
    Row("GatherND", floats("n", "d", 2), ints("n", "m", 1, low=-5, high=5), batch_dims=1, opset=13,
        tag="batch"),
    Row("Scatter", floats("h", 2), [[1, 0], [3, 4]], floats(2, 2), opset=10),
    Row("ScatterND", floats("h", "d", "n"), [[0, -1], [2, 1]], floats(2, "n"), opset=13),
    Row("ScatterND", floats("h", "n"), ints("d", 1, low=-2), floats("d", "n"), reduction="add",
        opset=18, tag="add"),
    *(
        Row("ScatterElements", floats("d", "h"), ints("m", "w", low=-3), floats("m", "w"), axis=1,
            reduction=reduction, opset=29 if reduction == "mean" else 18, tag=reduction)
        for reduction in ("add", "mul", "max", "min", "mean")
    ),
    Row("ScatterND", ints(3, 2, low=-120, high=120, dtype=np.int8), ints("h", 1),
        ints("h", 2, low=-120, high=120, dtype=np.int8), reduction="mean", tag="integer-mean"),
    Row("TensorScatter", floats("m", 2, "h", 2), floats("m", 2, "k", 2), ints("m", high=9),
        mode="circular"),
]  # fmt: skip
