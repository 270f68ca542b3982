"""Rows for the normalizations, the losses and the dropouts."""

import numpy as np

from legato.table.row import Row, floats, given, ints


def channels(count, size="m"):
    """Scale, bias, mean and a positive variance."""
    return [*[floats(size)] * 3, floats(size, low=0.5)][:count]


ROWS = [
    Row("BatchNormalization", floats("n", "m", "h", "w"), *channels(4), epsilon=0.1),
    Row("BatchNormalization", floats("n", "m", "h"), *channels(4), tag="training", outputs=3,
        training_mode=1, momentum=0.7),
    Row("LayerNormalization", floats("n", "m", 6), floats(6), floats(6)),
    Row("LayerNormalization", floats("n", "m", "k"), floats("m", "k"), tag="statistics", axis=1,
        outputs=3, epsilon=0.1, float64=False),
    Row("LayerNormalization", floats("n", 6, low=200, high=900, dtype=np.float16),
        floats(6, dtype=np.float16), tag="half"),
    Row("RMSNormalization", floats("n", "m", "k"), floats("m", "k"), axis=-2),
    Row("InstanceNormalization", floats("n", "m", "h", "w"), *channels(2)),
    Row("GroupNormalization", floats("n", 6, "h"), *channels(2, 6), num_groups=2),
    *(Row("LpNormalization", floats("n", "m", "k"), tag=f"p{p}", p=p, axis=1) for p in (1, 2)),
    Row("MeanVarianceNormalization", floats("n", "m", "k"), axes=[0, -1], epsilon=0.1),
    Row("LRN", floats("n", "h", "k", 2), size=3, alpha=0.5, bias=2.0),
    Row("NegativeLogLikelihoodLoss", floats("n", 4, "k"), ints("n", "k", high=4),
        floats(4, low=0.5), ignore_index=1),
    Row("NegativeLogLikelihoodLoss", floats("n", "m"), ints("n", dtype=np.int32), tag="none",
        reduction="none"),
    Row("SoftmaxCrossEntropyLoss", floats("h", "m"), ints("h", low=-1), ignore_index=-1),
    Row("SoftmaxCrossEntropyLoss", floats("n", "m", "k"), ints("n", "k"), floats("m", low=0.5),
        tag="log-prob", reduction="sum", outputs=2),
    Row("Dropout", floats("n", "k"), np.float32(0.3)),
    Row("Dropout", floats("n", "k"), given(0.3), given(False, bool), tag="off-at-run-time",
        outputs=2, opset=18),
]  # fmt: skip
