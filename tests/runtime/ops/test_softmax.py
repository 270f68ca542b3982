"""The softmax as one task: when it is used, and that it gives what the formula does."""

import numpy as np
import pytest

from tests.runtime.plans import Watched
from tests.textual import noise, parsed

SPELLINGS = {
    "node": "y = Softmax(x)",
    "kept axes": """top = ReduceMax(x, last)  d = Sub(x, top)  e = Exp(d)
        total = ReduceSum(e, last)  y = Div(e, total)""",
    "dropped axes": """m = ReduceMax<keepdims = 0>(x, last)  top = Unsqueeze(m, last)
        d = Sub(x, top)  e = Exp(d)  s = ReduceSum<keepdims = 0>(e, last)
        total = Unsqueeze(s, last)  y = Div(e, total)""",
}
BIASED = """(float[b, 3, n, n] x, int64[n, n] places) => (y) {
    picked = Gather(table, places)
    bias = Transpose<perm = [2, 0, 1]>(picked)
    scores = MatMul(x, x)
    first = Add(scores, bias)
    p = Softmax(first)
    second = Add(p, bias)
    y = Softmax(second)
}"""


def softmax(x, axis=-1):
    with np.errstate(invalid="ignore"):
        powers = np.exp(np.float64(x) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("name", "dtype", "rtol"), [("float", "f4", 2e-6), ("double", "f8", 1e-13)]
)
def test_rows_of_any_length_take_one_task(spelling, name, dtype, rtol):
    watched = Watched(parsed(f"({name}[m, n] x) => (y) {{ {SPELLINGS[spelling]} }}", last=[-1]))
    for shape in [(2, 2), (3, 15), (5, 16), (700, 33), (9, 1025), (2, 70_001)]:
        x = noise(*shape).astype(dtype)
        np.testing.assert_allclose(watched.run(x=x)[0], softmax(x), rtol)
    assert set(watched.kinds) == {"softmax"}


@pytest.mark.parametrize("column", [0, 17, 36])
def test_what_is_not_finite_stays_within_its_row(column):
    x = noise(9, 37)
    x[1], x[3, column], x[4, column], x[6, column] = -np.inf, np.nan, np.inf, -np.inf
    x[7] = np.finfo(np.float32).min
    (y,) = Watched(parsed("(float[m, n] x) => (y) { y = Softmax(x) }")).run(x=x)
    np.testing.assert_allclose(y, softmax(x), 2e-6)


@pytest.mark.parametrize("shape", [(1, 1, 50), (4, 1, 5), (4, 6, 1), (3, 20, 17), (2, 0, 3)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_of_a_transposed_operand(shape, axis):
    model = parsed(f"""(float[a, b, c] x) => (y) {{
        t = Transpose<perm = [0, 2, 1]>(x)  y = Softmax<axis = {axis}>(t) }}""")
    x = noise(*shape)
    expected = softmax(x.mT, axis) if x.size else x.mT
    np.testing.assert_allclose(Watched(model).run(x=x)[0], expected, 2e-6)


@pytest.mark.parametrize(
    ("shift", "total"), [("(x, first)", "(e, last)"), ("<keepdims = 0>(x, last)", "(e, last)"),
                         ("(x, last)", "<keepdims = 0>(e, last)"), ("(x, last)", "(e, first)")],
)  # fmt: skip
def test_a_formula_that_only_looks_alike_keeps_its_meaning(shift, total):
    model = parsed(
        f"""(float[5, 5] x) => (y) {{ top = ReduceMax{shift}  d = Sub(x, top)  e = Exp(d)
            total = ReduceSum{total}  y = Div(e, total) }}""",
        first=[0], last=[1],
    )  # fmt: skip

    def options(spelled):
        return {"axis": int("last" in spelled), "keepdims": "keepdims" not in spelled}

    x = noise(5, 5)
    powers = np.exp(x - x.max(**options(shift)))
    np.testing.assert_allclose(
        Watched(model).run(x=x)[0], powers / powers.sum(**options(total)), 2e-6
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_a_gathered_bias_is_turned_once(batch):
    table, x = noise(7, 3), noise(batch, 3, 40, 40) / 4
    places = np.random.default_rng(0).integers(7, size=(40, 40))
    watched, bias = Watched(parsed(BIASED, table=table)), table[places].transpose(2, 0, 1)
    (y,) = watched.run(x=x, places=places)
    np.testing.assert_allclose(y, softmax(softmax(x @ x + bias) + bias), 1e-5)
    assert (watched.kinds.count("softmax"), watched.kinds.count("transposition")) == (2, 1)
