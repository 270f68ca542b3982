"""Convolution, pooling and resizing at their edges: infinities, ties, sizes and bad models."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, floats, given
from tests import oracles


def lowered(row, target="primitives"):
    return legato.load(row.model()).legalize(target=target).to_onnx()


def run(row):
    return oracles.on_onnxruntime(lowered(row), row.feeds({}))


def line(*values):
    return given([[values]])


@pytest.mark.parametrize("odd", [np.inf, np.nan])
@pytest.mark.parametrize(
    ("op", "constants", "attributes", "holding"),
    [
        ("AveragePool", [], {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}, [1, 2]),
        ("LpPool", [], {"kernel_shape": [2], "dilations": [2]}, [1, 3]),
        ("adaptive_avg_pool1d", [[3]], {"domain": "org.pytorch.aten"}, [1]),
        ("Resize", [None, None, [1, 1, 3]], {"mode": "linear"}, [1]),
        ("Resize", [None, None, [1, 1, 4]], {"mode": "linear", "antialias": 1}, [1, 2]),
    ],
)
def test_an_odd_value_stays_in_its_windows(op, constants, attributes, holding, odd):
    (y,) = run(Row(op, line(1, 2, 3, odd, 5, 6, 7), *constants, **attributes))
    assert np.flatnonzero(~np.isfinite(y)).tolist() == holding


def test_a_point_outside_the_image_reads_zero_beside_an_infinite_pixel():
    x, grid = given([[[[np.inf, 1], [2, np.inf]]]]), given([[[[-9, -9], [1e30, 0]]]])
    assert run(Row("GridSample", x, grid))[0].ravel().tolist() == [0, 0]


def test_padding_never_wins_a_maximum():
    x = line(-np.inf, -np.inf, -np.inf)
    _, indices = run(Row("MaxPool", x, outputs=2, kernel_shape=[2], pads=[1, 1]))
    assert indices.ravel().tolist() == [0, 0, 1, 2]


def test_a_window_that_straddles_the_input_has_no_maximum():
    (y,) = run(Row("MaxPool", line(5), kernel_shape=[2], dilations=[2], pads=[1, 1]))
    assert y.ravel().tolist() == [-np.inf]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("round_prefer_ceil", [1, 5, 8, 11, 15, 18]), ("round_prefer_floor", [1, 4, 8, 11, 14, 18])],
)
def test_resize_sees_an_exact_tie(mode, expected):
    (y,) = run(Row("Resize", line(*range(20)), None, None, [1, 1, 6], nearest_mode=mode))
    assert y.ravel().tolist() == expected


def test_a_scale_means_the_decimal_that_was_written():
    (y,) = run(Row("Resize", floats(10), None, np.float32([0.7])))
    assert y.shape == (7,)


def test_interpolated_integers_round_and_saturate():
    x = given([0, 0, 255, 255], np.uint8)
    row = Row("Resize", x, None, None, [9], mode="cubic")
    oracles.assert_close(run(row), oracles.on_reference(row.model(), row.feeds({})))


def test_an_empty_chunk_keeps_the_causal_state():
    row = Row("CausalConvWithState", floats(1, 2, "k"), floats(2, 1, 3), None, floats(1, 2, 2),
              outputs=2)  # fmt: skip
    model = legato.load(row.model()).legalize(opset=oracles.NEWEST_STOCK_OPSET).to_onnx()
    feeds = row.feeds({"k": 0})
    oracles.assert_close(oracles.on_onnxruntime(model, feeds), [feeds["x0"], feeds["x3"]])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_the_node_count_does_not_grow_with_the_kernel(op):
    def count(k):
        weights = [floats(2, 2, k, k)] if op.startswith("Conv") else []
        row = Row(op, floats("n", 2, "h", "w"), *weights, kernel_shape=[k, k], strides=[2, 2])
        return sum(node.op_type != "Constant" for node in lowered(row, "minimal").graph.node)

    assert count(21) <= count(5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row("ConvTranspose", floats(1, 4, 3), floats(4, 1, 2), group=3), "group 3 does not"),
        (Row("ConvTranspose", floats(1, 1, 2), floats(1, 1, 2), pads=[3, 3]), "larger than"),
        (Row("MaxPool", floats(1, 1, 2), kernel_shape=[5]), "larger than the padded input"),
        (Row("AveragePool", floats(1, 1, 4, 4), kernel_shape=[2]), "does not fit 2 spatial"),
        (Row("Resize", floats(4), None, np.float32([0])), "scales must be positive"),
        (Row("Resize", floats(4, 4), None, None, [2]), "one for each of 2 axes"),
        (Row("GridSample", floats(1, 1, 2, 2), floats(1, 1, 1, 2), mode="area"), "mode 'area'"),
    ],
)
def test_a_bad_node_is_named_with_the_cause(row, message):
    with pytest.raises(legato.LegatoError, match=f"sample.*{message}"):
        lowered(row)
