"""Every row of the sample table as a `.tflite` file with symbolic sizes, on LiteRT."""

import pytest

from legato.table import ROWS
from tests import oracles
from tests.litert.running import written


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_a_row_equals_the_oracle(row, tmp_path):
    model = row.model()
    file = written(model, tmp_path)
    for feeds in map(row.feeds, row.sizes):
        results, expected = file(feeds), oracles.truth(row, feeds)
        for y, truth in zip(model.graph.output, expected, strict=True):
            in_float32 = oracles.TOLERANCES["float32"] if truth.dtype == "float64" else None
            oracles.assert_close([results[y.name]], [truth], in_float32)
