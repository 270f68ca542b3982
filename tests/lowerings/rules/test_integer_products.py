"""The extremes of mixed integer products, which the table leaves out for its oracle's sake."""

import numpy as np

import legato
from legato.table.row import Row, given
from tests import oracles


def test_products_of_uint8_and_int8_do_not_saturate():
    row = Row("MatMulInteger", given([[255] * 4], np.uint8), given([[-128, 127]] * 4, np.int8))
    model, feeds, expected = row.model(), row.feeds({}), [[4 * 255 * -128, 4 * 255 * 127]]
    lowered = legato.load(model).legalize().to_onnx()
    assert legato.Session(model).run(None, feeds)[0].tolist() == expected
    assert oracles.on_onnxruntime(lowered, feeds)[0].tolist() == expected
