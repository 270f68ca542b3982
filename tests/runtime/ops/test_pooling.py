import numpy as np
import pytest

import legato
from legato.table.row import Row, floats
from tests import oracles


@pytest.mark.parametrize(("op", "truth"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_huge_kernel_with_ceil_mode_is_a_global_pool_and_pads_nothing(op, truth):
    window = [100_000, 100_000]
    row = Row(op, floats(2, 40, 7, 5), kernel_shape=window, strides=window, ceil_mode=1)
    feeds = row.feeds({})
    got = legato.Session(row.model()).run(None, feeds)
    oracles.assert_close(got, [truth(feeds["x0"], (2, 3), keepdims=True)])
