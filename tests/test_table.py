"""Every row of the sample table: lowered, respelled, run and differentiated, at several sizes."""

import numpy as np
import onnx
import pytest

import legato
from legato.frontends.reader import qualified
from legato.ir import dtypes, primitives, traits
from legato.lowerings import registry
from legato.table import ROWS
from tests import oracles
from tests.interpreter import Interpreter

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
smooth_rows = pytest.mark.parametrize("row", [r for r in ROWS if r.wrt], ids=lambda row: row.id)


def test_every_lowering_has_a_row():
    ours = {
        op
        for op in registry.lowered_ops()
        if any(registry.is_built_in(rule.function) for rule in registry.rules_for(op))
    }
    # These are about the graph around them, and have tests of their own.
    ours -= {"If", "Loop", "legato::RowSequence", traits.GRADIENT}
    assert ours - {qualified(row.domain, row.op) for row in ROWS} == set()


def run_written(model, feeds):
    """On onnxruntime, or in NumPy where it has no kernel for a type."""
    try:
        return oracles.on_onnxruntime(model, feeds)
    except Exception as error:
        exotic = any(array.dtype not in (np.float32, np.int64, bool) for array in feeds.values())
        if exotic and (
            "NOT_IMPLEMENTED" in str(error) or dtypes.BFLOAT16 in (a.dtype for a in feeds.values())
        ):
            return Interpreter(model)(feeds)
        raise


def check_nodes(model):
    """The checker wants shapes on the outputs, which a row does not declare."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        if not any(attribute.HasField("g") for attribute in node.attribute):
            onnx.checker.check_node(node, context)


@every_row
@pytest.mark.parametrize(
    ("target", "opset"), [("primitives", None), ("minimal", None), ("onnx", 11)]
)
def test_lowering_keeps_the_result(row, target, opset):
    too_new = row.opset > oracles.NEWEST_STOCK_OPSET
    opset = (
        max(opset, row.lowest_opset) if opset else oracles.NEWEST_STOCK_OPSET if too_new else None
    )
    lowered = legato.load(row.model()).legalize(target=target, opset=opset)
    if target != "onnx":
        assert all(map(primitives.is_primitive, lowered.module.graph.walk()))
    model = lowered.to_onnx()
    check_nodes(model)
    for sizes in row.sizes:
        feeds = row.feeds(sizes)
        oracles.assert_close(run_written(model, feeds), oracles.truth(row, feeds))


@every_row
def test_runtime_equals_the_oracle(row):
    session = legato.Session(row.model())
    for sizes in row.sizes:
        feeds = row.feeds(sizes)
        oracles.assert_close(session.run(None, feeds), oracles.truth(row, feeds))


def seeded_gradient(model, feeds, wrt, of=None, **options):
    """The gradient model, its feeds with a seed for each float output, and those seeds by name."""
    forward = Interpreter(model)
    results = dict(zip(forward.output_names, forward(feeds)))
    of = of or [name for name, y in results.items() if y.dtype in dtypes.FLOATS]
    if not of:
        pytest.skip("no floating-point output")
    rng = np.random.default_rng(1)
    seeds = {n: rng.uniform(-1, 1, results[n].shape).astype(results[n].dtype) for n in of}
    seeds = {name: seed if seed.ndim else np.ones_like(seed) for name, seed in seeds.items()}
    suffix = options.get("suffix", "_grad")
    step = legato.load(model).grad(wrt=wrt, of=of, **options).to_onnx()
    return step, feeds | {name + suffix: seed for name, seed in seeds.items() if seed.ndim}, seeds


def assert_matches_differences(model, feeds, wrt, of, suffix, exact):
    step, step_feeds, seeds = seeded_gradient(model, feeds, wrt, of, suffix=suffix)
    forward, backward = Interpreter(model), Interpreter(step)
    gradients = dict(zip(backward.output_names, backward(step_feeds)))
    h, tolerance = (1e-6, 1e-6) if exact else (1e-3, 2e-2)

    def height(name, shift):
        moved = feeds | {name: (feeds[name] + shift).astype(feeds[name].dtype)}
        results = dict(zip(forward.output_names, forward(moved)))
        return sum(np.sum(seed * np.float64(results[y])) for y, seed in seeds.items())

    for name in wrt:
        direction = np.random.default_rng(2).standard_normal(feeds[name].shape)
        slope = (height(name, h * direction) - height(name, -h * direction)) / (2 * h)
        assert gradients[name + suffix].shape == feeds[name].shape
        got = np.sum(gradients[name + suffix] * direction)
        assert got == pytest.approx(slope, rel=tolerance, abs=tolerance), name
    return step, step_feeds


@smooth_rows
def test_gradient_equals_finite_differences_at_first_and_second_order(row):
    if any(row.fed[name].dtype in dtypes.HALVES for name in row.wrt):
        pytest.skip("too coarse for differences")
    model = row.model(double=row.float64)
    for sizes in row.sizes:
        feeds = row.feeds(sizes, double=row.float64)
        step, feeds = assert_matches_differences(model, feeds, row.wrt, None, "_grad", row.float64)
        seeds = [name for name in feeds if name.endswith("_grad")]
        first = [f"{name}_grad" for name in row.wrt]
        assert_matches_differences(step, feeds, row.wrt + seeds, first, "_second", row.float64)


@smooth_rows
@pytest.mark.parametrize("engine", ["onnxruntime", "runtime"])
def test_gradient_graph_runs(row, engine):
    opset = oracles.NEWEST_STOCK_OPSET if row.opset > oracles.NEWEST_STOCK_OPSET else None
    for sizes in row.sizes:
        step, feeds, _ = seeded_gradient(row.model(), row.feeds(sizes), row.wrt, opset=opset)
        check_nodes(step)
        got = (
            legato.Session(step).run(None, feeds)
            if engine == "runtime"
            else run_written(step, feeds)
        )
        oracles.assert_close(got, Interpreter(step)(feeds))
