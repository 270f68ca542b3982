"""Every row of the sample table, under vmap and in forward mode."""

import numpy as np
import pytest

import legato
from legato.ir import dtypes, traits
from legato.table import ROWS
from tests import oracles
from tests.interpreter import Interpreter
from tests.textual import op_types

SAMPLES = 3


def mappable(row):
    return [name for name, x in row.fed.items() if x.dtype in dtypes.FLOATS and x.differentiable]


@pytest.mark.parametrize(
    "row", [r for r in ROWS if mappable(r) and r.op not in traits.RANDOM], ids=lambda row: row.id
)
def test_each_slice_of_a_mapped_row_is_what_its_sample_gives(row):
    """All its floats are mapped, and then only the last of them."""
    model, every = legato.load(row.model()), mappable(row)
    drawn = [row.feeds(row.sizes[0], seed=seed) for seed in range(SAMPLES)]
    plain = model.legalize("primitives")
    alone, plain_ops = Interpreter(plain), op_types(plain.to_onnx())
    for names in {tuple(every), tuple(every[-1:])}:
        samples = [drawn[0] | {name: each[name] for name in names} for each in drawn]
        results = list(zip(*map(alone, samples)))
        if any(y.shape != ys[0].shape for ys in results for y in ys):
            continue
        mapped = model.convert(vmap=names)
        feeds = drawn[0] | {name: np.stack([each[name] for each in drawn]) for name in names}
        oracles.assert_close(Interpreter(mapped)(feeds), list(map(np.stack, results)))
        if plain_ops.isdisjoint({"Loop", "NonZero"}) and row.op != "Range":  # values decide shapes
            assert "Loop" not in op_types(mapped.to_onnx())


@pytest.mark.parametrize("row", [r for r in ROWS if r.wrt], ids=lambda row: row.id)
def test_a_tangent_equals_finite_differences(row):
    if any(row.fed[name].dtype in dtypes.HALVES for name in row.wrt):
        pytest.skip("too coarse for differences")
    model, feeds = row.model(double=row.float64), row.feeds(row.sizes[0], double=row.float64)
    plain, random = Interpreter(model), np.random.default_rng(0)
    of = [name for name, y in zip(plain.output_names, plain(feeds)) if y.dtype in dtypes.FLOATS]
    if not of:
        pytest.skip("no floating-point output")
    ways = {x: np.asarray(random.normal(size=feeds[x].shape), feeds[x].dtype) for x in row.wrt}
    forward = Interpreter(legato.load(model).grad(row.wrt, of, mode="forward"))
    given = feeds | {f"{name}_tangent": way for name, way in ways.items()}
    tangents = dict(zip(forward.output_names, forward(given)))
    h, tolerance = (1e-6, 1e-6) if row.float64 else (1e-3, 2e-2)
    ahead, behind = (
        plain(feeds | {x: np.asarray(feeds[x] + step * way) for x, way in ways.items()})
        for step in (h, -h)
    )
    for name, a, b in zip(plain.output_names, ahead, behind):
        if name in of:
            with np.errstate(invalid="ignore"):
                slope = np.where(a == b, 0, (np.float64(a) - b) / (2 * h))
            oracles.assert_close([np.float64(tangents[f"{name}_tangent"])], [slope], tolerance)
