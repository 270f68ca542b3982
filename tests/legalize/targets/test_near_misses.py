"""What an engine takes for something that it only resembles, and what its target does."""

import numpy as np
import pytest

import legato
from legato.engines.process import EngineError
from legato.legalize.targets.target_file import find_target
from legato.probing import blame, near_misses, objections
from legato.probing.samples import every_way
from tests import oracles
from tests.legalize.targets.test_engine_shortcuts import PACKAGES, engines, is_as_probed
from tests.textual import assert_alike, noise, parsed

__all__ = ["engines"]

ROWS = {
    row.id.removeprefix("Identity-"): row
    for row in (*near_misses.SINGLES, *near_misses.AMID_OTHERS, *near_misses.CHAINS)
}
# By engine, the samples that it fails on as they stand.
FAILING = {
    "mnn": """PRelu-along-the-last Gemm-column-bias Slice-part-reversed-0 Slice-part-reversed-1
        Slice-part-reversed-2 Concat-with-stored-int8 Concat-with-stored-uint8 Mod-near-multiples
        Conv-fed-bias ConvTranspose-fed-bias ConvTranspose-symbolic-filters Cast-wraps-uint8
        Cast-wraps-int16 Cast-wraps-uint16 Add-overflows-int8 Add-overflows-uint8
        Add-overflows-uint16 Add-overflows-int16 Mul-overflows-int8 Mul-overflows-uint8
        Mul-overflows-uint16 Mul-overflows-int16 Sub-overflows-int8 Sub-overflows-uint8
        Sub-overflows-uint16 Sub-overflows-int16 number-with-axes-Add number-with-axes-Div
        number-with-axes-Max number-with-axes-Min number-with-axes-Mul number-with-axes-Sub
        number-with-axes-Greater false-bias-MatMul false-bias-Conv false-bias-Add false-bias-Sum
        weight-first-BatchNormalization weight-first-GlobalAveragePool weight-first-GlobalMaxPool
        norm-with-several-epsilons norm-with-a-column-scale norm-with-a-column-bias
        width-first transposed-into-Conv""",
    "opencv": """Asinh-huge ReduceMean-of-integers-int32 ReduceMean-of-integers-int64
        Cast-wraps-int8 Cast-wraps-uint8 Cast-wraps-int16 Cast-wraps-uint16 number-adding-axes-Pow
        product-and-more-axes-Add product-and-more-axes-Mul product-and-more-axes-Sub
        false-bias-MatMul of-weights-Conv of-weights-ConvTranspose almost-a-softplus mish-of-another
        gelu-of-another
        convolution-and-more-axes-Mul""",
    "openvino": """Tile-fed-repeats Mod-near-multiples ConvTranspose-symbolic-filters
        Cast-wraps-int16 Cast-wraps-uint16 Add-overflows-int8 Add-overflows-uint8
        Add-overflows-uint16 Add-overflows-int16 Mul-overflows-int8 Mul-overflows-uint8
        Mul-overflows-uint16 Mul-overflows-int16 Sub-overflows-int8 Sub-overflows-uint8
        Sub-overflows-uint16 Sub-overflows-int16 number-adding-axes-Add number-adding-axes-Div
        number-adding-axes-Max number-adding-axes-Min number-adding-axes-Mul number-adding-axes-Sub
        number-adding-axes-Pow scaled-product-with-a-vector softmax-dropping-its-axis
        prelu-along-the-last-Sub prelu-along-the-last-Add
        RoiAlign-max-7-2-1.0 nested-ifs""",
    "tract": """Pad-idle-value-edge Pad-idle-value-reflect Tile-fed-repeats Pow-square-of-int64
        convolution-second-Div convolution-second-Sub stride-after-Softmax-Slice
        stride-after-Softmax-Conv stride-after-a-sum
        residual-of-one-pixel""",
}  # fmt: skip
CASES = [(name, case) for name, cases in FAILING.items() for case in cases.split()]


def source_of(case):
    sample = next(every_way(ROWS[case]))
    return legato.Model(sample.module).legalize("onnx"), sample.feeds


def ops(model):
    return [node.op_type for node in model.to_onnx().graph.node if node.op_type != "Constant"]


def assert_right(engine, model, feeds, expected):
    got = engine.run(model.module, feeds).values()
    oracles.assert_close([y.astype(float) for y in got], [y.astype(float) for y in expected], 1e-4)


@pytest.mark.parametrize(("name", "case"), CASES)
def test_what_is_written_means_the_same(name, case):
    source, feeds = source_of(case)
    assert_alike(source.legalize(name).to_onnx(), source.to_onnx(), 1e-4, **feeds)


@pytest.mark.parametrize(("name", "case"), CASES)
def test_it_is_right_on_the_engine(engines, name, case):
    engine, (source, feeds) = engines(name), source_of(case)
    expected = oracles.on_onnxruntime(source.to_onnx(), feeds)
    assert_right(engine, source.legalize(name), feeds, expected)
    if is_as_probed(engine) and "reversed" not in case:  # which would corrupt its memory
        with pytest.raises((EngineError, AssertionError)):
            assert_right(engine, source, feeds, expected)


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, case in CASES if ROWS[case] in near_misses.CHAINS]
)
def test_a_probe_suspects_the_fault_of_the_shipped_target(name, case):
    module = source_of(case)[0].module
    suspects = blame.known_causes(module, module.graph.nodes[-1])
    faults = find_target(name).faults
    assert any(each.conditions in faults.get(each.op, ()) for each in suspects)


@pytest.mark.parametrize("name", PACKAGES)
def test_a_probe_finds_the_outputs_that_need_a_cast(engines, name):
    engine, shipped = engines(name), find_target(name).cast_outputs
    for kind in ("captured", "clipped") if is_as_probed(engine) else ():
        assert bool(objections.to_output(engine, kind)) == (kind in shipped), kind


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMul(x, w)  a = Add(m, row)  y = Relu(a)",
        "c = Conv(x, filters)  y = Add(c, channels)",
        "a = Div(x, root)  e = Erf(a)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half)",
        "c = Conv<strides = [2, 2]>(x, filters)  y = GlobalAveragePool(c)",
    ],
)
def test_the_real_formula_is_left_alone(name, nodes):
    stored = {
        "w": noise(4, 4), "row": noise(4), "filters": noise(4, 4, 1, 1), "channels": noise(4, 1, 1),
        "root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5),
    }  # fmt: skip
    source = legato.load(parsed(f"(float[4, 4, 4, 4] x) => (y) {{ {nodes} }}", **stored))
    assert ops(source.legalize(name)) == ops(source)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("onnxruntime-web", case) for case in ("inverted-norm", "norm-with-several-epsilons")),
        *(("onnxruntime-1.16", case)
          for case in ("truncated-to-bool", "Cast-wraps-int8", "Pad-cropping-all")),
    ],
)  # fmt: skip
def test_what_another_onnxruntime_gets_wrong_is_rewritten(name, case):
    source, feeds = source_of(case)
    legal = source.legalize(name)
    assert ops(legal) != ops(source)
    assert_alike(legal.to_onnx(), source.to_onnx(), 1e-4, **feeds)


def test_a_cast_of_integers_that_fit_is_left_alone():
    nodes = "a = Max(x, low)  b = Min(a, high)  y = Cast<to = 2>(b)"
    text = f"(int32[n] x) => (uint8[n] y) {{ {nodes} }}"
    source = legato.load(parsed(text, low=np.int32(0), high=np.int32(255)))
    assert ops(source.legalize("opencv")) == ops(source)


def branching(y, then, otherwise, flag="flag"):
    return f"""{y} = If({flag}) <then_branch = t{y} () => (float[?, ?] p{y}) {{ p{y} = {then} }},
        else_branch = e{y} () => (float[?, ?] q{y}) {{ q{y} = {otherwise} }}>"""


X = noise(2, 3)
STORED = {"w": noise(3, 4), "filters": noise(2, 2, 1), "first": [0], "low": np.float32(0)}
STORED |= {"yes": True, "zero": np.float32(0)}
FLAG = "s = ReduceSum<keepdims = 0>(x)  flag = Greater(s, zero)"
# The engine that fails on each as it stands, its outputs, and its nodes.
GRAPHS = {
    "captured": ("openvino", "a, y", f"{FLAG} a = Sin(x) {branching('y', 'Mul(a, x)', 'Neg(a)')}"),
    "product-read-again": ("mnn", "m, y", "m = MatMul(x, w)  y = Tanh(m)"),
    "rectified-output": ("mnn", "a, y", "a = Add(x, x)  y = Relu(a)"),
    "clipped-after-squeeze": (
        "mnn", "y", "u = Unsqueeze(x, first)  c = Conv(u, filters)  y = Clip(c, low)"
    ),
    "no-node": ("mnn", "float[2, 3] x", ""),
    "input-as-output": ("tract", "float[2, 3] x, y", "y = Neg(x)"),
    "two-ifs": (
        "tract", "y",
        f"{FLAG} {branching('a', 'Sin(x)', 'Neg(x)')} {branching('y', 'Mul(a, x)', 'Abs(a)')}",
    ),
    "nested-ifs": (
        "mnn", "y",
        f"{FLAG} {branching('y', branching('a', 'Identity(x)', 'Neg(x)')[4:], 'Abs(x)')}",
    ),
    "known-condition": ("tract", "y", branching("y", "Transpose(x)", "Neg(x)", "yes")),
}  # fmt: skip


def graph_of(outputs, nodes):
    used = {name: x for name, x in STORED.items() if name in nodes}
    return parsed(f"(float[2, 3] x) => ({outputs}) {{ {nodes} }}", **used)


@pytest.mark.parametrize("case", GRAPHS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_whole_graph_is_right_on_the_engine(engines, case, sign):
    name, outputs, nodes = GRAPHS[case]
    source, feeds = graph_of(outputs, nodes), {"x": sign * X}
    legal = legato.load(source).legalize(name)
    assert_alike(legal.to_onnx(), source, **feeds)
    assert_right(engines(name), legal, feeds, oracles.on_onnxruntime(source, feeds))


def test_branches_of_other_shapes_are_refused_for_tract():
    source = graph_of("y", f"{FLAG} {branching('y', 'Transpose(x)', 'Neg(x)')}")
    with pytest.raises(legato.LegatoError, match="results differ in shape"):
        legato.load(source).legalize("tract")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[0, 1, 0, 2], [1, -1, 0, 1], [-1, 2, 1, -1]])
def test_fed_pads_are_right_on_tract(engines, mode, pads):
    text = f'(float[4, 5] x, int64[4] p) => (float[?, ?] y) {{ y = Pad<mode = "{mode}">(x, p) }}'
    x, (before, after) = noise(4, 5), np.reshape(pads, (2, 2))
    kept = x[tuple(map(slice, np.maximum(-before, 0), x.shape + np.minimum(after, 0)))]
    expected = np.pad(kept, np.maximum([before, after], 0).T, mode)
    legal = legato.load(parsed(text, 19)).legalize("tract")
    assert_right(engines("tract"), legal, {"x": x, "p": np.array(pads)}, [expected])


def test_adaptive_roi_align_is_right_on_openvino(engines):
    node = "y = RoiAlign<output_height = 2, output_width = 3>(x, r, b)"
    source = parsed(f"(float[1, 2, 7, 9] x, float[2, 4] r) => (y) {{ {node} }}", b=[0, 0])
    feeds = {"x": noise(1, 2, 7, 9), "r": np.float32([[0, 0, 8, 2], [1, 1, 3, 6]])}
    legal = legato.load(source).legalize("openvino")
    assert_right(engines("openvino"), legal, feeds, oracles.on_onnxruntime(source, feeds))


WIDTH_FIRST = "Transpose<perm = [0, 3, 1, 2]>"


@pytest.mark.parametrize("shape", ["1, 4, 3, 4", "n, 4, h, w"])
@pytest.mark.parametrize(
    "nodes",
    [
        f"r = Relu(c)  t = {WIDTH_FIRST}(r)  y = Softmax(t)",
        f"a = Add(c, x)  t = {WIDTH_FIRST}(a)  y = Reshape(t, rows)",
        f"p = MaxPool<kernel_shape = [2, 1], strides = [1, 1]>(x)  y = {WIDTH_FIRST}(p)",
        "y = Transpose<perm = [3, 1, 2, 0]>(c)",
        "r = Reshape(c, columns)  y = Transpose<perm = [0, 2, 1]>(r)",
        "t = Transpose<perm = [0, 3, 1, 2]>(x)  u = Neg(t)  v = Transpose<perm = [0, 2, 3, 1]>(u)"
        "  y = GlobalAveragePool(v)",
    ],
)
def test_a_transpose_is_no_change_of_layout_on_mnn(engines, shape, nodes):
    stored = {"filters": noise(4, 4, 1, 1), "rows": [0, 0, -1], "columns": [0, -1, 4]}
    source = parsed(f"(float[{shape}] x) => (y) {{ c = Conv(x, filters) {nodes} }}", **stored)
    feeds, legal = {"x": noise(1, 4, 3, 4)}, legato.load(source).legalize("mnn")
    assert_right(engines("mnn"), legal, feeds, oracles.on_onnxruntime(source, feeds))


@pytest.mark.parametrize(
    ("shape", "perm"),
    [("n, 4, h, w", [0, 2, 3, 1]), ("n, 4, 1, w", [0, 3, 1, 2]), ("1, 4, 3, 5", [0, 3, 1, 2])],
)
def test_a_transpose_that_mnn_cannot_mistake_is_left_alone(shape, perm):
    text = f"(float[{shape}] x) => (y) {{ c = Conv(x, filters) y = Transpose<perm = {perm}>(c) }}"
    source = legato.load(parsed(text, filters=noise(4, 4, 1, 1)))
    assert ops(source.legalize("mnn")) == ops(source)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("larger", ["Slice(m, start, end)", "Softmax(m)"])
def test_the_result_of_an_if_outlasts_larger_tensors_on_openvino(engines, larger, sign):
    nodes = f"""{FLAG} {branching("v", "Neg(x)", "Abs(x)")}  y = Transpose(v)
        m = Neg(u)  w = {larger}  z = Sin(w)"""
    text = f"(float[n, 3] x, float[k, 9] u, int64[1] start) => (y, z) {{ {nodes} }}"
    source = parsed(text, zero=np.float32(0), end=[8])
    feeds = {"x": sign * X, "u": noise(9, 9), "start": np.array([1])}
    legal = legato.load(source).legalize("openvino")
    assert_alike(legal.to_onnx(), source, **feeds)
    assert_right(engines("openvino"), legal, feeds, oracles.on_onnxruntime(source, feeds))
