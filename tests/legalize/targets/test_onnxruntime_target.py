"""The `onnxruntime` target, probed against the onnxruntime that is installed."""

import tomllib

import numpy as np
import onnx
import onnxruntime
import pytest

import legato
from legato.engines.process import Engine
from legato.ir import dtypes
from legato.legalize.targets import onnxruntime_kernels
from legato.probing.variants import in_dtype
from legato.table import ROWS
from scripts import onnxruntime_table
from tests import oracles
from tests.textual import noise, op_types, parsed

FIRST_ROWS = {row.op: row for row in reversed(ROWS) if not row.domain}
PROBED = sorted(dtypes.ORDINARY - {dtypes.FLOAT32, dtypes.BFLOAT16}, key=str)


def test_the_table_promises_no_kernel_that_the_registry_lacks():
    installed = tomllib.loads(onnxruntime_table.table())["gaps"]
    for op, versions in installed.items():
        for opset, gaps in versions.items():
            if (known := onnxruntime_kernels._gaps(op, int(opset))) is not None:
                assert gaps is not False, (op, opset, onnxruntime.__version__)
                assert all(set(gaps[t].split()) <= set(known.get(t, ())) for t in gaps), op


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_every_row_runs_there(row):
    model = legato.load(row.model()).legalize("onnxruntime").to_onnx()
    feeds = row.feeds(row.sizes[0])
    if dtypes.BFLOAT16 in (x.dtype for x in feeds.values()):  # which NumPy cannot hand to it
        assert onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()
    else:  # coarsely, as a node that stays has the accuracy of onnxruntime's kernel
        oracles.assert_close(oracles.on_onnxruntime(model, feeds), oracles.truth(row, feeds), 1e-2)


@pytest.mark.parametrize("op", FIRST_ROWS)
def test_whatever_it_accepts_loads_in_every_dtype(op):
    for row in filter(None, (in_dtype(FIRST_ROWS[op], dtype) for dtype in PROBED)):
        try:
            model = legato.load(row.model()).legalize("onnxruntime").to_onnx()
        except legato.LegatoError:
            continue
        onnx.checker.check_model(model)
        assert onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_a_kernel_that_loads_but_fails_is_lowered(op):
    row = next(row for row in ROWS if row.op == op and not row.attributes["layout"])
    model = legato.load(row.model(double=True)).legalize("onnxruntime").to_onnx()
    assert op not in op_types(model)
    assert oracles.on_onnxruntime(model, row.feeds(row.sizes[0], double=True))


@pytest.fixture(scope="module")
def optimizing():
    """onnxruntime with its optimizer, in a process that may crash."""
    with Engine("onnxruntime", None, 60) as engine:
        yield engine


@pytest.mark.parametrize("order", [[1, 0, 2], [1, 2, 0]])
@pytest.mark.parametrize("operands", ["t, w", "w, t"])
def test_a_half_product_behind_a_transpose_survives_its_optimizer(order, operands, optimizing):
    nodes = f"t = Transpose<perm = {order}>(x)  y = MatMul({operands})"
    model = parsed(f"(float[a, b, c] x) => (float[p, q, r] y) {{ {nodes} }}", w=noise(3, 3))
    half, feeds = legato.load(model).convert(dtype="float16"), {"x": noise(3, 3, 3)}
    assert "Transpose" in op_types(half.to_onnx())
    got = optimizing.run(half.module, feeds)["y"]
    oracles.assert_close([got], oracles.on_onnxruntime(model, feeds), 1e-2)


def test_a_scatter_that_adds_halves_runs_there():
    node = 'y = ScatterElements<reduction = "add">(x, i, x)'
    model = parsed(f"(float16[3] x) => (float16[3] y) {{ {node} }}", i=[0, 0, 1])
    written = legato.load(model).legalize("onnxruntime-kernels").to_onnx()
    (y,) = oracles.on_onnxruntime(written, {"x": np.float16([1, 2, 4])})
    assert y.tolist() == [4, 6, 4]


def test_the_maximum_of_no_bools_runs_there():
    model = parsed("(bool[n, 2] x) => (bool[1, 2] y) { y = ReduceMax(x, axes) }", 20, axes=[0])
    written = legato.load(model).legalize("onnxruntime-kernels").to_onnx()
    (y,) = oracles.on_onnxruntime(written, {"x": np.zeros((0, 2), bool)})
    assert y.tolist() == [[False, False]]


def test_the_layouts_that_its_optimizer_wrote_stay():
    domain, kind = "com.microsoft.nchwc", "float[1, 8, 2, 2]"
    model = parsed(f"({kind} x) => ({kind} y) {{ y = {domain}.ReorderInput(x) }}", domains=[domain])
    assert op_types(legato.load(model).legalize("onnxruntime").to_onnx()) == {"ReorderInput"}


@pytest.mark.parametrize(("op", "has_it"), [("Transpose", True), ("Exp", False), ("Not", False)])
def test_few_kernels_take_bfloat16(op, has_it):
    assert onnxruntime_kernels.has_bfloat16(op, 21) == has_it


@pytest.mark.parametrize(("op", "opset"), [("Swish", 25), ("Bernoulli", 15)])
def test_an_op_whose_function_fails_there_is_lowered(op, opset):
    model = parsed(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}", min(opset, 24))
    written = legato.load(model).legalize("onnxruntime", opset=opset).to_onnx()
    expected = np.float32([0, 1 / (1 + np.exp(-1)) if op == "Swish" else 1])
    oracles.assert_close(oracles.on_onnxruntime(written, {"x": np.float32([0, 1])}), [expected])


@pytest.mark.parametrize("size", ["12", "n"])
def test_same_padding_with_a_long_stride_starts_at_the_first_element(size):
    """onnxruntime takes the negative padding of the formula for a crop."""
    node = 'y = Conv<auto_pad = "SAME_UPPER", strides = [4]>(x, w)'
    text = f"(float[1, 1, {size}] x) => (float[1, 1, m] y) {{ {node} }}"
    source = parsed(text, w=np.ones((1, 1, 1), np.float32))
    result = legato.load(source).legalize("onnxruntime").to_onnx()
    x = noise(1, 1, 12)
    np.testing.assert_array_equal(oracles.on_onnxruntime(result, {"x": x})[0], x[..., ::4])


@pytest.mark.parametrize("way", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("length", [21, "n"])
def test_same_padding_with_a_long_stride_pads_nothing(way, length):
    model = parsed(f"""(float[1, 1, {length}] x) => (float[1, 1, ?] y) {{
        w = Constant <value = float[1, 1, 2] {{1, 10}}> ()
        y = Conv <auto_pad = "{way}", strides = [7]> (x, w)
    }}""")
    legal = legato.load(model).legalize("onnxruntime").to_onnx()
    x = np.arange(21, dtype=np.float32).reshape(1, 1, 21)
    assert oracles.on_onnxruntime(legal, {"x": x})[0].ravel().tolist() == [10, 87, 164]


def test_a_recurrent_layer_without_its_size_loads():
    text = "(float[1, 1, 2] x) => (float[1, 1, 1, 3] y) { y = RNN(x, w, r) }"
    w, x = noise(1, 3, 2), noise(1, 1, 2, seed=1)
    legal = legato.load(parsed(text, w=w, r=noise(1, 3, 3))).legalize("onnxruntime").to_onnx()
    oracles.assert_close(oracles.on_onnxruntime(legal, {"x": x}), [np.tanh(x @ w.mT)[None]], 1e-5)
