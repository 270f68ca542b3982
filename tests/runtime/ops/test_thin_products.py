"""A few rows meet a computed B where it lies, in the step that extends it if it is a cache."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.runtime.plans import Watched
from tests.textual import noise, parsed


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (3, 80), (8, 17), (2, 131)])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_either_axis_may_be_adjacent(rows, width, is_flipped):
    depth, order = (width, "0, 2, 1") if is_flipped else ("t", "0, 1, 2")
    text = f"""(float[h, {rows}, {depth}] a, float[h, t, {width}] b) => (y) {{
        right = Transpose<perm = [{order}]>(b)
        y = MatMul(a, right)
    }}"""
    model = Watched(parsed(text))
    for heads, length in [(3, 2), (1, 16), (5, 37), (3, 700), (1, 1100)]:
        a, b = noise(heads, rows, width if is_flipped else length), noise(heads, length, width)
        expected = a.astype(float) @ (b.mT if is_flipped else b)
        oracles.assert_close(model.run(a=a, b=b), [np.float32(expected)])
    assert "thin product" in model.kinds


def attention(ending=""):
    cache = "float[n, 3, 1, t, 32]"
    return parsed(f"""(float[n, 3, 2, 1, 32] q, float[n, 3, 1, 1, 32] x, {cache} k, {cache} v)
            => (y, keys, values {", total" * bool(ending)}) {{
        key = Tanh(x)
        keys = Concat<axis = 3>(k, key)
        values = Concat<axis = 3>(v, x)
        {ending}
        turned = Transpose<perm = [0, 1, 2, 4, 3]>(keys)
        scores = MatMul(q, turned)
        weights = Softmax(scores)
        y = MatMul(weights, values)
    }}""")


def attended(batch, length):
    shapes = {"q": (2, 1), "x": (1, 1), "k": (1, length), "v": (1, length)}
    feeds = {x: noise(batch, 3, *shape, 32, seed=ord(x)) for x, shape in shapes.items()}
    q, x, k, v = feeds.values()
    keys, values = np.concatenate([k, np.tanh(x)], 3), np.concatenate([v, x], 3)
    powers = np.exp(q.astype(float) @ keys.mT)
    return feeds, [np.float32(powers / powers.sum(-1, keepdims=True) @ values), keys, values]


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
@pytest.mark.parametrize("ending", ["", "total = Neg(values)"])
def test_a_cache_that_grows(threads, ending):
    """Another reader may come between the cache and its product."""
    session = legato.Session(attention(ending), threads)
    for sizes in [(1, 0), (1, 1), (1, 5), (1, 300), (4, 77), (2, 1500)]:
        feeds, expected = attended(*sizes)
        oracles.assert_close(session.run(None, feeds), expected + [-expected[2]] * bool(ending))


def test_each_head_is_extended_and_read_by_one_thread():
    session, drafts = legato.Session(attention(), 2), []
    session.program.resources.on_plan = lambda _, draft: drafts.append(draft)
    session.run(None, attended(1, 300)[0])
    assert [grid.units for grid in drafts[0].grids] == [3]
