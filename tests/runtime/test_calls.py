"""A call shares work among inputs or outputs that are alike, and with the call before it."""

import itertools
import weakref

import numpy as np
import pytest

import legato
from legato.errors import InputError
from tests.textual import noise, parsed


@pytest.mark.parametrize("width", [3, 2**13])
def test_outputs_of_one_shape_are_each_the_callers_to_keep(width):
    text = f"""(float[n, {width}] x) => (a, b, whole, c) {{
        a = Neg(x)
        b = Abs(x)
        whole = Cast<to = 6>(x)
        c = Add(x, x)
    }}"""
    session, kept = legato.Session(parsed(text)), []
    for turn in range(12):
        x = noise(4 + turn // 6, width, seed=turn) * 9
        pairs = list(zip(session.run(None, {"x": x}), [-x, abs(x), x.astype(np.int32), x + x]))
        for found, expected in pairs + kept:
            np.testing.assert_array_equal(found, expected[: len(found)], strict=True)
        found, expected = pairs[turn % 4]
        kept.append((found[:2], expected))


def test_a_shape_that_fits_one_input_is_still_checked_for_another():
    text = "(float[n, 2] a, float[m, 3] b, float[k, 2] c) => (y) { y = Concat<axis = 1>(a, b, c) }"
    session = legato.Session(parsed(text))
    feeds = {"a": noise(4, 2), "b": noise(4, 3), "c": noise(4, 2)}
    session.run(None, feeds)
    for name, other in ("ba", "cb"):
        with pytest.raises(InputError, match=f"input '{name}' must have the shape"):
            session.run(None, feeds | {name: feeds[other]})


def test_ranks_may_change_from_call_to_call():
    model = parsed("(float[n] a, float[m] b) => (y) { y = Add(a, b) }")
    for x in model.graph.input:
        x.type.tensor_type.ClearField("shape")
    session = legato.Session(model)
    for shapes in [((3, 3), (3,)), ((3,), (3, 3)), ((5,), (2, 5)), ((5, 2), (2,))]:
        a, b = (noise(*shape, seed=i) for i, shape in enumerate(shapes))
        np.testing.assert_array_equal(session.run(None, {"a": a, "b": b})[0], a + b)


def test_a_large_output_reuses_pages_after_small_runs_unless_they_are_held():
    session = legato.Session(parsed("(float[n] x) => (y) { y = Neg(x) }"))

    def run(size, value):
        return session.run(None, {"x": np.full(size, value, np.float32)})[0]

    pages = weakref.ref(run(2**21, 1).base)
    for _ in range(4):
        run(5, 2)
    held = run(2**20, 3)[:9]
    assert held.base is pages()
    others = [run(size, 4) for size in (2**20, 2**21, 2**22, 2**20)]
    assert (held == -3).all() and all((y == -4).all() for y in others)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(others, 2))
