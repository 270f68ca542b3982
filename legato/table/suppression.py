"""Rows for NonMaxSuppression."""

import numpy as np

from legato.table.row import Row, floats, given

BOXES = floats("n", "w", 4, low=0.1, high=1, differentiable=False)
SCORES = floats("n", "m", "w", differentiable=False)

ROWS = [
    Row("NonMaxSuppression", BOXES, SCORES, [100], given([0.1]), given([-1]), opset=11),
    Row("NonMaxSuppression", BOXES, SCORES, given([3], np.int64), given([0.3]), center_point_box=1,
        opset=11, tag="centers"),
    Row("NonMaxSuppression", BOXES, SCORES, [0], opset=11, tag="none"),
]  # fmt: skip
