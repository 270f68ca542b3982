"""Any layout is copied into rows exactly, and nothing else is written."""

import numpy as np
import pytest

from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import transpose
from tests.runtime.tables import table

VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::-1, ::2],
    "runs": lambda x: np.delete(x, np.s_[::21], axis=1),
    "transposed runs": lambda x: np.delete(x, np.s_[::21], axis=1).T,
}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(1, 2), (3, 50), (32, 64), (131, 77)])
def test_copies(shape, view, dtype):
    source = np.random.default_rng(0).integers(1, 1 << 20, shape).astype(dtype)
    picks = VIEWS[view](np.arange(source.size).reshape(shape))
    rows, columns = picks.shape
    expected = np.pad(source.ravel()[picks], ((0, 1), (0, 1)))
    target = np.zeros_like(expected, order="C")
    tables = table(picks[:, 0]), table(picks[0] - picks[0, 0])
    call = transpose.call(source.itemsize, target, np.arange(rows) * (columns + 1), source, *tables)
    StepTable([Step([call], Grid(rows, columns, 100, 40))]).run(threads=2)
    np.testing.assert_array_equal(target, expected)
