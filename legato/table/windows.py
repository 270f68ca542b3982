"""Convolution and pooling."""

import itertools

import numpy as np

from legato.table.row import SIZES, Row, floats, given, ints

ATEN = "org.pytorch.aten"
IMAGE = floats("n", 2, "h", "w")
WITH_EMPTY_BATCH = [*SIZES, SIZES[0] | {"n": 0}]


def adaptive(x, counts):
    """The averages, the maxima and their positions, window by window."""
    lead, sizes = x.shape[: -len(counts)], x.shape[-len(counts) :]
    places = np.arange(np.prod(sizes)).reshape(sizes)
    means, maxima, indices = (np.zeros((*lead, *counts), t) for t in (x.dtype, x.dtype, np.int64))
    for out in itertools.product(*map(range, counts)):
        box = tuple(slice(i * n // m, -(-(i + 1) * n // m)) for i, n, m in zip(out, sizes, counts))
        window = x[(..., *box)].reshape(*lead, -1)
        means[(..., *out)], maxima[(..., *out)] = window.mean(-1), window.max(-1)
        indices[(..., *out)] = places[box].ravel()[window.argmax(-1)]
    return means, maxima, indices


def adaptive_rows(x, counts, tag=""):
    rank = len(counts)
    return [
        Row(f"adaptive_avg_pool{rank}d", x, counts, domain=ATEN, tag=tag,
            reference=lambda *inputs: adaptive(*inputs)[0]),
        Row(f"adaptive_max_pool{rank}d", x, counts, domain=ATEN, tag=tag, outputs=2,
            reference=lambda *inputs: adaptive(*inputs)[1:]),
    ]  # fmt: skip


ROWS = [
    Row("Conv", floats("n", 4, "h", "w"), floats(6, 2, 3, 2), floats(6), tag="everything", group=2,
        strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1], sizes=WITH_EMPTY_BATCH),
    Row("Conv", IMAGE, floats(3, 2, 3, 2), tag="same", auto_pad="SAME_LOWER", strides=[2, 3]),
    Row("Conv", floats("n", 2, 8, 7), floats(3, 2, 3, 3), tag="remainder", strides=[2, 3],
        pads=[1, 0, 1, 0]),
    Row("Conv", IMAGE, floats(3, 2, 1, 1), floats(3), tag="pointwise", strides=[2, 1],
        pads=[0, 1, 0, 2], sizes=WITH_EMPTY_BATCH),
    Row("Conv", floats("n", "m", "w"), floats("d", "m", "k"), tag="symbolic-filters", pads=[1, 0]),
    Row("Conv", floats("n", 2, "m", "k", "d"), floats(4, 1, 2, 1, 3), tag="3d-depthwise", group=2,
        auto_pad="VALID"),
    Row("ConvTranspose", floats("n", 4, "m", "k"), floats(4, 3, 3, 4), floats(6), tag="everything",
        group=2, strides=[3, 2], dilations=[2, 1], pads=[1, 3, 2, 0], output_padding=[2, 1],
        sizes=WITH_EMPTY_BATCH),
    Row("ConvTranspose", floats("n", 2, "m", "k"), floats(2, 3, 4, 3), tag="common-factor",
        strides=[4, 2], dilations=[6, 4]),
    Row("ConvTranspose", floats("n", 2, "m"), floats(2, 3, 2), floats(3), tag="gaps", strides=[4]),
    Row("ConvTranspose", floats("n", 2, "m", "k"), floats(2, 1, 3, 4), tag="same", strides=[2, 1],
        auto_pad="SAME_UPPER"),
    Row("ConvTranspose", floats("n", 2, "m"), floats(2, 2, 4), floats(2), tag="output-shape",
        strides=[2], output_shape=[7]),
    Row("ConvTranspose", floats("n", 1, 2, "m", "k"), floats(1, 2, 2, 3, "k"), tag="3d",
        strides=[1, 2, 3]),
    Row("CausalConvWithState", floats("n", 3, "k"), floats(3, 1, 3), floats(3), floats("n", 3, 4),
        outputs=2, dilation=2, activation="silu"),
    Row("CausalConvWithState", floats("n", "m", "k"), floats("m", 1, 4), tag="fresh", outputs=2),
    Row("Col2Im", floats("n", 12, 9), [5, 4], [2, 3], strides=[2, 1], dilations=[2, 1],
        pads=[1, 0, 1, 1], lowest_opset=16),
    Row("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1,
        opset=22, sizes=WITH_EMPTY_BATCH),
    Row("MaxPool", IMAGE, tag="indices", outputs=2, kernel_shape=[2, 3], dilations=[2, 1],
        strides=[1, 2], pads=[1, 1, 1, 0]),
    Row("MaxPool", floats("n", 2, "m", "k", "d"), tag="column-major", outputs=2, storage_order=1,
        kernel_shape=[2, 2, 3], strides=[2, 1, 2], auto_pad="SAME_UPPER"),
    Row("MaxPool", ints("n", 2, "w", low=-128, high=-125, dtype=np.int8), tag="int8", outputs=2,
        kernel_shape=[3], pads=[2, 1], lowest_opset=12),
    Row("AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], dilations=[2, 1],
        pads=[1, 0, 2, 1], ceil_mode=1, opset=22),
    Row("AveragePool", IMAGE, tag="counting-pads", kernel_shape=[3, 3], strides=[3, 2],
        pads=[1, 0, 1, 1], ceil_mode=1, count_include_pad=1, opset=22),
    Row("AveragePool", floats("n", 2, "w"), tag="same", kernel_shape=[4], strides=[2],
        auto_pad="SAME_LOWER"),
    Row("AveragePool", IMAGE, tag="tiles", kernel_shape=[2, 3], strides=[2, 3]),
    Row("LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]),
    Row("LpPool", floats("n", 2, "w"), tag="cubes", p=3, kernel_shape=[3], strides=[2],
        ceil_mode=1),
    Row("GlobalAveragePool", IMAGE),
    Row("GlobalMaxPool", IMAGE),
    Row("GlobalLpPool", IMAGE, p=3, opset=21),
    Row("MaxUnpool", floats(1, 2, 2), given([[[1, 2], [4, 7]]], np.int64), kernel_shape=[2],
        strides=[2]),
    Row("MaxUnpool", floats(1, 2, 2), given([[[1, 2], [5, 8]]], np.int64), [1, 2, 5],
        tag="output-shape", kernel_shape=[2], strides=[2]),
    *adaptive_rows(floats("n", "w"), [4]),
    *adaptive_rows(IMAGE, [3, 11]),
    *adaptive_rows(floats("n", 2, 4, "m", 3), [2, 1, 3]),
]  # fmt: skip
