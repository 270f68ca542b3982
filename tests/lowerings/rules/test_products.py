"""Einsum and GroupedMatMul at their edges."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, floats, given
from tests import oracles


def run(row, sizes):
    feeds = row.feeds(sizes)
    lowered = legato.load(row.model()).legalize(opset=18).to_onnx()
    return oracles.on_onnxruntime(lowered, feeds), list(feeds.values())


@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii", ["nn"]),
        ("iii->i", ["nnn"]),
        ("i,i", ["n", "n"]),
        (",ba", ["", "nm"]),
        ("aB", ["nm"]),
        ("ij,jk->", ["mn", "nm"]),
        ("bi,ioj,bj->bo", ["nm", "mmm", "nm"]),
        ("a...b,b...->...a", ["nmmm", "mm"]),
    ],
)
def test_einsum_equals_numpy(equation, shapes, n):
    row = Row("Einsum", *(floats(*shape) for shape in shapes), equation=equation)
    got, inputs = run(row, {"n": n, "m": 2})
    oracles.assert_close(got, [np.einsum(equation, *inputs)])


@pytest.mark.parametrize("equation", ["i", "ij,j", "ij->k", "ij->ii", "i.j"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(legato.LegatoError, match=r"node 'sample'.*(term|label)"):
        run(Row("Einsum", floats(2, 2), equation=equation), {})


@pytest.mark.parametrize("groups", [[], [3], [2] * 9, [0, 0, 0, 0, 1, 1, 1, 1, 3], [3, 1, 0, 2]])
def test_grouped_matmul_takes_any_load(groups):
    indices = given(np.reshape(groups, (-1, 1)), np.int32)
    row = Row("GroupedMatMul", floats("n", 3), floats(4, 3, 2), indices)
    got, (x, weights, _) = run(row, {"n": len(groups)})
    oracles.assert_close(got, [x[:, None] @ weights[groups]])
