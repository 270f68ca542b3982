"""Every row of the sample table as a `.tflite` file with symbolic sizes, on LiteRT."""

import pytest

from legato.table import ROWS
from tests import oracles
from tests.interpreter import Interpreter
from tests.litert.running import written
from tests.test_table import seeded_gradient


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_a_row_equals_the_oracle(row, tmp_path):
    model = row.model()
    file = written(model, tmp_path)
    for feeds in map(row.feeds, row.sizes):
        results, expected = file(feeds), oracles.truth(row, feeds)
        for y, truth in zip(model.graph.output, expected, strict=True):
            in_float32 = oracles.TOLERANCES["float32"] if truth.dtype == "float64" else None
            oracles.assert_close([results[y.name]], [truth], in_float32)


@pytest.mark.parametrize("row", [r for r in ROWS if r.op == "LpPool"], ids=lambda row: row.id)
def test_a_gradient_whose_inner_sizes_clash_as_they_are_stored(row, tmp_path):
    step, feeds, _ = seeded_gradient(row.model(), row.feeds(row.sizes[0]), row.wrt)
    results = written(step, tmp_path)(feeds)
    oracles.assert_close([results[y.name] for y in step.graph.output], Interpreter(step)(feeds))
