"""If and Loop as LiteRT's IF and WHILE."""

import numpy as np
import pytest

import legato
from tests.litert.running import assert_right, written
from tests.test_control_flow import BODIES, SETTINGS, feeds, parse
from tests.test_table import seeded_gradient
from tests.textual import noise, parsed

LOOP = """(int64 count, bool go, float[n] x) => (float[a] y, float[b, n] rows) {{
    y, rows = Loop<body = step(int64 i, bool c, float[k] v) => (bool d, float[j] u, float[n] r) {{
        {} }}>({}, x) }}"""
KEEPS_ON = "d = Identity(c) u = Add(v, x) r = Neg(x)"
STOPS = "d = Less(i, two) u = Add(v, x) r = Neg(v)"
GROWS = "d = Identity(c) u = Concat<axis = 0>(v, x) r = Neg(x)"


@pytest.mark.parametrize(
    ("body", "limits"),
    [(KEEPS_ON, "count, "), (GROWS, "count, go")]
    + [(STOPS, limits) for limits in ("count, go", "count, ", '"", go', '"", ')],
)
def test_a_loop_ends_by_its_count_or_its_condition(body, limits, tmp_path):
    source = parsed(LOOP.format(body, limits), two=np.int64(2))
    trials = (
        {"count": np.array(count), "go": np.array(True), "x": noise(n)}
        for count, n in [(5, 2), (1, 1), (2, 4)]
    )
    assert_right(written(source, tmp_path), source, *trials)


@pytest.mark.parametrize(("count", "go"), [(0, True), (-1, True), (3, False)])
def test_a_loop_may_take_no_step(count, go, tmp_path):
    file = written(parsed(LOOP.format(KEEPS_ON, "count, go")), tmp_path)
    results = file({"count": count, "go": go, "x": noise(2)})
    np.testing.assert_array_equal(results["y"], noise(2))
    assert results["rows"].shape == (0, 2)


def test_a_loop_over_an_axis_may_find_it_empty(tmp_path):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        shape = Shape(x) count = Gather(shape, zero)
        y = Loop<body = step(int64 i, bool c) => (bool d, float[2] r) {
            d = Identity(c) row = Gather(x, i) r = Neg(row) }>(count, "") }"""
    file = written(parsed(text, zero=np.int64(0)), tmp_path)
    for n in (3, 0, 1):
        np.testing.assert_array_equal(file({"x": noise(n, 2)})["y"], -noise(n, 2), strict=True)


@pytest.mark.parametrize("name", ["if", "nested", "scan", "loop over the first rows"])
def test_the_gradient_of_control_flow_equals_onnxruntimes(name, tmp_path):
    model = parse(BODIES[name])
    steps = [seeded_gradient(model, feeds(*setting), ["x", "w"]) for setting in SETTINGS]
    assert_right(written(steps[0][0], tmp_path), steps[0][0], *(given for _, given, _ in steps))


def test_a_loop_that_cannot_end_is_refused(tmp_path):
    with pytest.raises(legato.LegatoError, match="never ends"):
        written(parsed(LOOP.format(KEEPS_ON, '"", ')), tmp_path)


def test_a_branch_need_not_fit_the_sizes_at_which_it_is_not_taken(tmp_path):
    """As in a decoder that is merged with its twin for a cache."""
    text = """(bool cached, float[s] x, float[p] past, float[t] mask) => (float[a] y) {
        z = If<
            then_branch = later() => (float[k] u) {
                all = Concat<axis = 0>(past, x) u = Add(all, mask) },
            else_branch = first() => (float[j] v) { v = Mul(x, mask) }
        >(cached)
        y = Relu(z) }"""
    source, sizes = parsed(text), [(False, 3, 1, 3), (True, 2, 3, 5), (False, 4, 0, 4)]
    trials = (
        {"cached": np.array(cached), "x": noise(s), "past": noise(p), "mask": noise(t, seed=1)}
        for cached, s, p, t in sizes
    )
    assert_right(written(source, tmp_path), source, *trials)
