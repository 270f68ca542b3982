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
