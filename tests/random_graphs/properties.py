"""What must hold for every graph. Each check returns whether it applied."""

import numpy as np

import legato
from legato.ir import dtypes, traits
from tests import oracles
from tests.interpreter import Interpreter
from tests.random_graphs.draft import widened
from tests.random_graphs.series import a_series_of_sizes_equals_the_oracle
from tests.test_table import run_written

TOLERANCE = 2e-4
_NEWEST_RANDOM_OPSET = 21  # onnxruntime has no kernels that draw at a later one
_KINKED = {"Relu", "Abs", "Max", "ReduceMax", "ReduceMin", "MaxPool"}


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        oracles.assert_close([a], [b], None if b.dtype in dtypes.HALVES else TOLERANCE)


def _expected(values):
    return [y.array for y in values]


def runtime_equals_the_oracle(g, threads):
    session = legato.Session(g.model(), threads)
    feeds = {name: array.copy() for name, array in g.feeds.items()}
    first, second = session.run(None, feeds), session.run(None, feeds)
    assert_close(first, _expected(g.outputs))
    assert [y.tobytes() for y in first] == [y.tobytes() for y in second]
    assert all(feeds[name].tobytes() == array.tobytes() for name, array in g.feeds.items())
    return True


def unfused_equals_the_oracle(g, threads):
    every = g.results or g.outputs
    assert_close(legato.Session(g.model(every), threads).run(None, g.feeds), _expected(every))
    assert_close(Interpreter(g.model())(g.feeds), _expected(g.outputs))
    return True


def targets_keep_the_result(g, threads):
    model = legato.load(g.model())
    lowest = max([g.pick([11, 13, 18]), *(row.lowest_opset for row in g.rows)])
    newest = min(g.opset, oracles.NEWEST_STOCK_OPSET)
    if any(row.op in traits.RANDOM for row in g.rows):
        newest = min(newest, _NEWEST_RANDOM_OPSET)
        if lowest > _NEWEST_RANDOM_OPSET:
            return False
    for target in ("minimal", "onnxruntime", "onnx"):  # the interpreter runs "primitives"
        written = model.legalize(target, opset=lowest if target == "onnx" else newest)
        if target == "onnx" and g.rows:  # it may keep a node that onnxruntime lacks
            written = written.legalize("onnxruntime")
        assert_close(run_written(written.to_onnx(), g.feeds), _expected(g.outputs))
    return True


def _loadable(g):
    """Whether onnxruntime takes the graph as it is. Rows may have forms that it lacks."""
    try:
        return bool(oracles.onnxruntime_session(g.model()))
    except Exception:
        return False


def conversions_load_and_keep_the_result(g, threads):
    if g.rows or not _loadable(g):
        return False
    model = legato.load(g.model())
    for how in ({"simplify": True}, {"fuse": True, "opset": 23}, {"opset": g.pick([13, 16, 21])}):
        assert_close(run_written(model.convert(**how).to_onnx(), g.feeds), _expected(g.outputs))
    oracles.onnxruntime_session(model.convert(dtype="float16").to_onnx())
    if g.chance(0.25):
        measured = model.convert(dtype="float16", inputs=g.feeds).to_onnx()
        oracles.assert_close(oracles.on_onnxruntime(measured, g.feeds), _expected(g.outputs), 1e-2)
    return True


def a_freed_axis_is_refused_or_keeps_the_result(g, threads):
    fixed = [
        f"{name}:{axis}=free"
        for name in g.feeds
        for axis, n in enumerate(g.dims[name])
        if isinstance(n, int) and n
    ]
    if not fixed or g.rows or not _loadable(g):
        return False
    try:
        freed = legato.load(g.model()).convert(free=g.pick(fixed[:4]))
    except legato.LegatoError as error:
        assert "cannot be sure how to free" in str(error)
        return False
    assert_close(run_written(freed.to_onnx(), g.feeds), _expected(g.outputs))
    return True


def other_sizes_equal_the_oracle(g, threads):
    """One symbol takes another value, if the graph is still valid then."""
    symbols = sorted({n for name in g.feeds for n in g.dims[name] if isinstance(n, str)})
    # onnxruntime accepts a mask that has become longer than its axis.
    if not symbols or g.rows or any(node.op_type == "Compress" for node in g.nodes):
        return False
    symbol, size = g.pick(symbols), g.pick([1, 2, g.size() or 3])
    pools = any(node.op_type.endswith("Pool") for node in g.nodes)
    change = {symbol: size + int(symbol[1:]) * pools}  # a window must not outgrow its input
    feeds = {
        name: np.resize(x, [change.get(dim, n) for dim, n in zip(g.dims[name], x.shape)])
        for name, x in g.feeds.items()
    }
    every = g.results + [y for y in g.outputs if y not in g.results]
    try:
        values = dict(zip(every, oracles.on_onnxruntime(g.model(every), feeds)))
    except Exception:
        return False
    arrays = [*values.values(), *feeds.values(), *g.weights.values()]
    if not all(y.size for y in arrays) or any(np.abs(y).max() > 100 for y in values.values()):
        return False
    expected = [values[y] for y in g.outputs]
    assert_close(legato.Session(g.model(), threads).run(None, feeds), expected)
    assert_close(Interpreter(g.model())(feeds), expected)
    return True


def outputs_overwrite_inputs(g, threads):
    feeds = {name: array.copy() for name, array in g.feeds.items()}
    outputs, into = list(g.outputs), {}
    for name, array in feeds.items():
        alike = [y for y in g.pool if (y.shape, y.array.dtype) == (array.shape, array.dtype)]
        if alike := [y for y in alike if y.name not in into and y.name != name]:
            y = g.pick(alike)
            into[y.name] = array
            outputs += [y] * (y not in outputs)
    if into:
        results = legato.Session(g.model(outputs), threads).program.run(feeds, into=into)
        assert_close(results, _expected(outputs))
        assert all(into.get(y.name, result) is result for y, result in zip(outputs, results))
    return bool(into)


def gradients_equal_differences(g, threads):
    of = [y for y in g.outputs if y.array.dtype == np.float32 and y in g.results]
    wrt = [name for name in g.wrt if g.feeds[name].dtype == np.float32]
    if not of or not wrt or not all(row.float64 and row.wrt for row in g.rows):
        return False
    model, feeds = g.model(double=True), {name: widened(x) for name, x in g.feeds.items()}
    seeds = {y.name: g.rng.uniform(-1, 1, y.shape) if y.rank else 1 for y in of}
    step_feeds = feeds | {f"{y.name}_grad": seeds[y.name] for y in of if y.rank}
    step = legato.load(model).grad(wrt, list(seeds))
    forward, backward = Interpreter(model), Interpreter(step)
    expected = dict(zip(backward.output_names, backward(step_feeds)))
    direction = {name: g.rng.standard_normal(feeds[name].shape) for name in wrt}

    def height(distance):
        moved = {name: np.asarray(feeds[name] + distance * d) for name, d in direction.items()}
        results = dict(zip(forward.output_names, forward(feeds | moved)))
        return sum(np.sum(seed * results[name]) for name, seed in seeds.items())

    h = 1e-7
    left, right = np.diff([height(-h), height(0), height(h)]) / h
    terms = [expected[f"{name}_grad"] * d for name, d in direction.items()]
    allowed = 1e-5 * (1 + np.sqrt(sum(np.sum(term**2) for term in terms)) + abs(left))
    if not abs(left - right) < allowed:  # a kink is in the way
        return False
    assert abs(sum(map(np.sum, terms)) - (left + right) / 2) < allowed

    # Rounding can put a value on the other side of a kink, so those graphs stay in float64.
    if not g.rows and _KINKED.isdisjoint(node.op_type for node in g.nodes):
        step = legato.load(g.model()).grad(wrt, list(seeds))
        step_feeds = {name: x.astype(np.float32) for name, x in step_feeds.items()} | g.feeds
    step_feeds = {name: array.copy() for name, array in step_feeds.items()}
    into = {f"{name}_grad": step_feeds[name] for name in wrt if g.chance(0.3)}
    got = legato.Session(step, threads).program.run(step_feeds, into=into)
    assert_close([widened(y) for y in got], [widened(y) for y in expected.values()])
    return True


# Each property must apply to this share of the graphs, or it could pass by checking nothing.
LEAST_SHARES = {
    runtime_equals_the_oracle: 1,
    unfused_equals_the_oracle: 1,
    targets_keep_the_result: 1,
    conversions_load_and_keep_the_result: 0.6,
    a_freed_axis_is_refused_or_keeps_the_result: 0.1,
    other_sizes_equal_the_oracle: 0.15,
    a_series_of_sizes_equals_the_oracle: 0.5,
    outputs_overwrite_inputs: 0.4,
    gradients_equal_differences: 0.6,
}
