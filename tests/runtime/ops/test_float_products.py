"""Products whose tiles or packing depend on where their operands come from."""

import numpy as np
import pytest

from legato.runtime.kernels.microkernel import IS_NARROW
from legato.runtime.sizes import actual
from tests import oracles
from tests.runtime.plans import Watched
from tests.textual import noise, parsed


@pytest.mark.parametrize(("flips_a", "flips_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_large_right_operand_that_is_fed(flips_a, flips_b):
    a, b = noise(401, 613), noise(613, 208, seed=1)
    x, w = (np.ascontiguousarray(m.T) if flips else m for m, flips in ((a, flips_a), (b, flips_b)))
    text = f"""(float{list(x.shape)} x, float{list(w.shape)} w) => (y) {{
        y = Gemm<transA = {flips_a}, transB = {flips_b}>(x, w)
    }}"""
    model = Watched(parsed(text))
    oracles.assert_close(model.run(x=x, w=w), [np.float32(a.astype(float) @ b)])
    assert ("packing" in model.kinds) == IS_NARROW


@pytest.mark.parametrize("batch", [1, 5, 6, 7, 19])
def test_a_recurrence_whose_rows_are_shared_out(batch):
    w, r, x = noise(1, 200, 8), noise(1, 200, 200, seed=1) / 20, noise(4, batch, 8, seed=2)
    text = "(float[t, n, 8] x) => (y) { y = RNN<hidden_size = 200>(x, w, r) }"
    states = [np.zeros((batch, 200))]
    for step in x:
        states.append(np.tanh(step @ w[0].T + states[-1] @ r[0].T))
    found = Watched(parsed(text, w=w, r=r)).run(x=x)
    oracles.assert_close(found, [np.float32(states[1:])[:, None]])


@pytest.mark.parametrize("width", [9, 45])
def test_a_depthwise_convolution_runs_along_long_rows(width):
    x, w = noise(3, 50, 21, width), noise(50, 1, 3, 3, seed=1)
    text = f"(float{list(x.shape)} x) => (y) {{ y = Conv<group = 50, pads = [1, 2, 1, 0]>(x, w) }}"
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    model = Watched(parsed(text, w=w))
    oracles.assert_close(model.run(x=x), [np.einsum("bcyxij,cij->bcyx", windows, w[:, 0])])
    assert ("transposition" in model.kinds) == (width == 9)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_threads_share_many_rows_and_else_the_columns(threads, dtype):
    w, bias = noise(384, 1000).astype(dtype).astype(np.float32), noise(1000)
    text = "(float[m, 384] x) => (y) { p = MatMul(x, w)  s = Add(p, bias)  y = Tanh(s) }"
    model, heights = Watched(parsed(text, w=w / 16, bias=bias), threads), []

    def note(nodes, draft):
        heights.extend(actual(grid.height) for grid in draft.grids)

    model.session.program.resources.on_plan = note
    for rows in (300, 17, 95, 96, 145, 1023):
        x = noise(rows, 384)
        oracles.assert_close(model.run(x=x), [np.float32(np.tanh(np.float64(x) @ w / 16 + bias))])
    assert heights == [300 // threads]  # and one plan served them all


def test_small_weights_share_a_step_with_the_norm_before_them():
    q, k = noise(384, 384) / 20, noise(384, 200, seed=1) / 20
    text = """(float[b, t, 384] x) => (y, z) {
        n = LayerNormalization(x, ones)  y = MatMul(n, q)  z = MatMul(n, k) }"""
    model, steps = Watched(parsed(text, q=q, k=k, ones=np.ones(384, np.float32))), []
    model.session.program.resources.on_plan = lambda nodes, draft: steps.extend(draft.steps)
    for shape in [(3, 77), (2, 16), (5, 301)]:
        x = np.float64(noise(*shape, 384))
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        oracles.assert_close(model.run(x=np.float32(x)), [np.float32(unit @ w) for w in (q, k)])
    assert len(steps) == 1
