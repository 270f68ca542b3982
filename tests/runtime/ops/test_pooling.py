import numpy as np
import pytest

import legato
from legato.table.row import Row, floats
from tests import oracles
from tests.textual import noise, parsed


@pytest.mark.parametrize(("op", "truth"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_huge_kernel_with_ceil_mode_is_a_global_pool_and_pads_nothing(op, truth):
    window = [100_000, 100_000]
    row = Row(op, floats(2, 40, 7, 5), kernel_shape=window, strides=window, ceil_mode=1)
    feeds = row.feeds({})
    got = legato.Session(row.model()).run(None, feeds)
    oracles.assert_close(got, [truth(feeds["x0"], (2, 3), keepdims=True)])


@pytest.mark.parametrize(("op", "truth"), [("AveragePool", np.nanmean), ("MaxPool", np.nanmax)])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 3, 1, 2]], ids=["planes", "channels last"])
def test_overlapping_windows_on_many_padded_planes(op, truth, order):
    text = f"""(float[n, a, b, c] x) => (y) {{
        t = Transpose<perm = {order}>(x)
        y = {op}<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(t)
    }}"""
    session = legato.Session(parsed(text), threads=2)
    for shape in ((5, 40, 61, 38), (3, 33, 20, 47)):
        x = noise(*shape)
        padded = np.pad(x.transpose(order), [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=np.nan)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
        oracles.assert_close(session.run(None, {"x": x}), [truth(windows, (4, 5))])
