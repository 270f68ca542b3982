"""What strict devices ask for: shapes, ranks, operands and dtypes, and parts for a host."""

import itertools

import numpy as np
import onnx
import pytest

import legato
from legato.legalize.targets.target_file import find_target, target_names
from legato.probing.samples import Sample
from legato.probing.sweeps import SWEEPS, rows_of
from tests import oracles
from tests.commandline import legato_command
from tests.textual import assert_alike, noise, op_types, parsed

ARITHMETIC = """Add Sub Mul Div Max Min Abs Floor Exp Log Sqrt Sin Sigmoid Cast Concat Slice Reshape
    Transpose Gather MatMul Pad MaxPool AveragePool Conv"""
STRICT = f"""
opset = 17
static_shapes = true
max_rank = 4
allow = {ARITHMETIC.split()}
limits.MaxPool.kernel_shape = {{ max = 3 }}
operands.MaxPool.rank = [4]
operands.AveragePool.rank = [4]
operands.Conv = {{ rank = [4], constant = [1, 2] }}
"""
BEYOND_IT = {
    "NonZero",
    "Pow",
    "TopK",
    "Range",
    "ConstantOfShape",
    "ScatterElements",
    "ScatterND",
    "Unique",
}


@pytest.fixture
def target(tmp_path):
    def write(text):
        (path := tmp_path / "device.toml").write_text(text)
        return path

    return write


def declared(model):
    values = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    return {value.name: value.type.tensor_type for value in values}


@pytest.mark.parametrize("op", sorted(SWEEPS.keys() - BEYOND_IT))
def test_a_device_with_only_arithmetic_gets_the_same_results(op, target):
    samples = (Sample(row, is_static=True, stores=False) for row in rows_of(op))
    valid = (s for s in samples if s.expected is not None)
    fitting = (s for s in valid if all(x.ndim <= 4 for x in (s.feeds | s.expected).values()))
    for sample in itertools.islice(fitting, 3):
        model = legato.Model(sample.module).legalize(target(STRICT)).to_onnx()
        assert op_types(model) <= {*ARITHMETIC.split(), "Identity"}
        types = declared(model)
        for name in (name for node in model.graph.node for name in node.output):
            sizes = types[name].shape.dim
            assert len(sizes) <= 4 and all(size.HasField("dim_value") for size in sizes)
        got = oracles.on_onnxruntime(model, sample.feeds)
        oracles.assert_close(got, list(sample.expected.values()), 1e-4)


@pytest.mark.parametrize("perm", [[5, 4, 3, 2, 1, 0], [0, 2, 4, 1, 3, 5], [1, 0, 2, 3, 5, 4]])
def test_axes_merge_to_fit_the_rank(perm, target):
    nodes = f"""a = Reshape(x, six)  b = Transpose<perm = {perm}>(a)  c = Softmax<axis = 2>(b)
        m = ReduceMax(b, axes)  d = Mul(c, m)  y = Reshape(d, one)"""
    model = parsed(
        f"(float[216] x) => (float[216] y) {{ {nodes} }}", six=[2, 3] * 3, axes=[0, 2, 4], one=[-1]
    )
    result = legato.load(model).legalize(target("max_rank = 3")).to_onnx()
    inferred = declared(onnx.shape_inference.infer_shapes(result))
    assert max(len(kind.shape.dim) for kind in inferred.values()) <= 3
    assert_alike(result, model, x=noise(216))


@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>",
        "MaxPool<kernel_shape = [9, 4], strides = [3, 2], ceil_mode = 1>",
        "AveragePool<kernel_shape = [14, 20]>",
        "AveragePool<kernel_shape = [8, 8], strides = [4, 4], pads = [2, 2, 2, 2]>",
    ],
)
def test_a_large_pool_becomes_several(pool, target):
    model = parsed(f"(float[1, 2, 14, 20] x) => (float[1, 2, h, w] y) {{ y = {pool}(x) }}")
    limits = "limits.MaxPool.kernel_shape.max = 7\nlimits.AveragePool.kernel_shape.max = 7"
    result = legato.load(model).legalize(target(limits)).to_onnx()
    assert op_types(result) <= {"Pad", "MaxPool", "AveragePool", "Mul"}
    assert_alike(result, model, x=noise(1, 2, 14, 20))


LOOP = """(float[3] x, bool c) => (float[3] y, float[k, 3] rows) {
    h, rows = Loop(count, , x) <body = b (int64 i, bool on, float[3] s) => (bool still, float[3] t,
        float[3] row) { still = Identity(on)  t = Tanh(s)  row = Add(t, x) }>
    y = If(c) <then_branch = p () => (float[3] u) { u = Log(h) },
               else_branch = q () => (float[3] v) { v = Neg(h) }> }"""


def test_control_flow_is_unrolled_within_a_limit(target):
    model, device = parsed(LOOP, count=4), target('deny = ["Loop", "If"]')
    result = legato.load(model).legalize(device).to_onnx()
    assert not op_types(result) & {"Loop", "If"}
    assert_alike(result, model, x=noise(3), c=np.array(False))
    with pytest.raises(legato.LegatoError, match="1024 steps"):
        legato.load(parsed(LOOP, count=10**9)).legalize(device)


def test_a_body_may_end_an_unrolled_loop_that_has_no_condition(target):
    text = """(float[3] x) => (float[3] y) {
        y = Loop<body = step(int64 i, bool c, float[3] v) => (bool d, float[3] u) {
            d = Less(i, two) u = Add(v, x) }>(count, , x) }"""
    model = parsed(text, count=np.int64(5), two=np.int64(2))
    result = legato.load(model).legalize(target('deny = ["Loop"]')).to_onnx()
    assert_alike(result, model, x=noise(3))


@pytest.mark.parametrize(
    ("allow", "indices"),
    [
        ("Slice", [1, 3]),
        ("Slice Concat", [4, 0, -1, 1]),
        ("GatherND", [[4], [-2]]),
        ("MatMul", [4, 0]),
    ],
)
def test_a_gather_by_constants_has_other_spellings(allow, indices, target):
    kind = "float[2, k, l]" if np.ndim(indices) == 2 else "float[2, k]"
    model = parsed(f"(float[2, 5] x) => ({kind} y) {{ y = Gather<axis = 1>(x, i) }}", i=indices)
    ops = [*allow.split(), "Reshape", "Transpose"]
    result = legato.load(model).legalize(target(f"allow = {ops}")).to_onnx()
    assert op_types(result) <= set(ops)
    assert_alike(result, model, x=noise(2, 5))


def test_no_tensor_is_bool_where_that_is_denied(target):
    nodes = "a = Less(x, z)  b = Equal(x, z)  n = Not(b)  c = And(a, n)  y = Where(c, x, z)"
    model = parsed(f"(float[6] x, float[6] z) => (float[6] y) {{ {nodes} }}")
    with pytest.warns(legato.LegatoWarning, match="inexact"):
        result = legato.load(model).legalize(target('deny_dtypes = ["bool"]')).to_onnx()
    types = declared(onnx.shape_inference.infer_shapes(result)).values()
    assert onnx.TensorProto.BOOL not in {kind.elem_type for kind in types}
    x, z = np.float32([[1, 1e-44, 2, -np.inf, np.inf, 0], [1, 2e-44, -3, 0, np.inf, np.inf]])
    np.testing.assert_array_equal(
        oracles.on_onnxruntime(result, {"x": x, "z": z})[0], np.where(x < z, x, z)
    )


def test_inputs_and_outputs_get_the_nearest_dtype(target):
    model = parsed("(int64[3] i) => (bool[3] y) { y = Less(i, two) }", two=2)
    with pytest.warns(legato.LegatoWarning, match="'i' is int32, not int64"):
        result = legato.load(model).legalize(target('io_dtypes = ["float32", "int32"]')).to_onnx()
    (y,) = oracles.on_onnxruntime(result, {"i": np.int32([1, 2, 0])})
    np.testing.assert_array_equal(y, np.int32([1, 0, 1]), strict=True)


def test_an_old_ir_version_drops_metadata_from_the_result_only(target):
    model = parsed("(float[3] x) => (float[3] y) { y = Relu(x) }", 21)
    model.graph.node[0].metadata_props.add(key="line", value="7")
    source = legato.load(model)
    with pytest.warns(legato.LegatoWarning, match="metadata"):
        result = source.legalize(target("ir_version = 8")).to_onnx()
    assert result.ir_version == 8 and not result.graph.node[0].metadata_props
    assert source.to_onnx().graph.node[0].metadata_props


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("static_shapes = true", "--dim n=N"),
        ("max_dim = 2", "input 'x' has an axis longer than 2"),
        ('deny = ["NonZero"]', "--split"),
        ('faults.Conv = ["dilation>1"]', "'dilation>1' is not a condition of Conv"),
        ("limits.Conv.strides = { most = 2 }", "range such as"),
        ("operands.Conv.ranks = [4]", "did you mean 'rank'"),
        ("max_rank = 0", "at least 1"),
    ],
)
def test_a_refusal_names_the_cure(text, said, target):
    model = parsed("(float[n, 3] x) => (int64[2, k] y) { y = NonZero(x) }")
    with pytest.raises(legato.LegatoError, match=said):
        legato.load(model).legalize(target(text))


@pytest.mark.parametrize(
    ("text", "nodes", "said"),
    [
        ("operands.Sin.rank = [3]", "y = Sin(x)", "an input of rank 2"),
        ("operands.Sin.rank = [2]", "a = Reshape(x, s)  y = Sin(a)", "an input of unknown rank"),
        ('operands.Sin.dtypes = ["float16"]', "y = Sin(x)", "an input of float32"),
        ("operands.Pow.constant = [1]", "y = Pow(x, x)", "a computed input 1"),
        ("max_rank = 4", "a = Reshape(x, s)  y = ReduceSum<keepdims = 0>(a)", "unknown rank"),
    ],
)
def test_an_operand_that_the_device_cannot_take_is_refused(text, nodes, said, target):
    model = legato.load(parsed(f"(float[2, 3] x, int64[k] s) => (y) {{ {nodes} }}"))
    with pytest.raises(legato.LegatoError, match=said):
        model.legalize(target(f'allow = ["Sin", "Pow", "Reshape", "ReduceSum"]\n{text}'))


def test_a_shape_that_the_values_decide_is_not_fixed(target):
    nodes = "a = NonZero(x)  y = ReduceSum<keepdims = 0>(a)"
    model = legato.load(parsed(f"(float[2, 3] x) => (int64 y) {{ {nodes} }}"))
    with pytest.raises(legato.LegatoError, match="a shape that is not fixed"):
        model.legalize(target("static_shapes = true"))


@pytest.mark.parametrize("text", ['deny = ["Constant"]', 'faults.Constant = [""]'])
def test_a_constant_is_legal_whatever_the_target_says(text, target):
    model = parsed("() => (float[2] y) { y = Constant<value_floats = [1.0, 2.0]>() }")
    (node,), device = legato.load(model).module.graph.nodes, find_target(target(text))
    assert device.lacks(node, 18) is None and device.refuses(node, 18) is None


def test_a_refusal_names_the_opset_that_would_do():
    model = parsed("(int64[3] i, int64[3] j) => (int64[3] y) { y = BitwiseXor(i, j) }")
    with pytest.raises(legato.LegatoError, match="--opset 18"):
        legato.load(model).legalize("onnx", opset=13)


def test_split_leaves_to_the_host_only_what_the_device_cannot_take(tmp_path, target):
    nodes = """a = Mish(x)  v, i = TopK(a, k)  u, j = TopK(x, k)  f = Cast<to = 1>(i)  s = Add(v, f)
        y = Mul(s, u)"""
    ends = "(float[n, 5000] x) => (float[n, 2000] y, float[n, 5000] a)"
    model = parsed(f"{ends} {{ {nodes} }}", k=[2000])  # too many to rank
    onnx.save(model, tmp_path / "in.onnx")
    (folder := tmp_path / "parts").mkdir()
    (folder / "07-host.onnx").write_text("of an earlier split")
    device = target('io_dtypes = ["float32", "int32"]' + STRICT)
    flags = "--target", device, "--dim", "n=3", "--split"
    outcome = legato_command("legalize", tmp_path / "in.onnx", "-o", folder, *flags)
    assert outcome.status == 0, outcome.err
    parts = {file.stem: onnx.load(file) for file in sorted(folder.iterdir())}
    assert list(parts) == ["00-device", "01-host", "02-device"]
    assert op_types(parts["01-host"]) == {"TopK", "Cast"}
    values = {"x": noise(3, 5000)}
    for part in parts.values():
        onnx.checker.check_model(part, full_check=True)
        results = oracles.on_onnxruntime(part, {x.name: values[x.name] for x in part.graph.input})
        values |= zip((y.name for y in part.graph.output), results)
    oracles.assert_close(
        [values["y"], values["a"]], oracles.on_onnxruntime(model, {"x": values["x"]})
    )


@pytest.mark.parametrize("name", target_names())
def test_every_shipped_target_takes_a_small_network(name):
    nodes = "a = Conv<pads = [1, 1]>(x, w)  b = Mish(a)  y = LogSoftmax<axis = 1>(b)"
    model = parsed(f"(float[n, 2, 5] x) => (float[n, 3, 5] y) {{ {nodes} }}", w=noise(3, 2, 3))
    assert_alike(
        legato.load(model).legalize(name, dims={"n": 2}).to_onnx(), model, x=noise(2, 2, 5)
    )


def test_targets_says_which_were_probed():
    listed = {row["name"]: row for row in legato_command("targets", "--json").json["targets"]}
    assert listed["openvino"]["probed"] and "not run" in listed["webnn"]["source"]


@pytest.mark.parametrize("pads", ["Identity(p)", "Sub(four, s)"])
def test_computed_pads_may_be_negative(pads, target):
    text = f"""(float[n] x, int64[2] p) => (float[m] y) <int64[2] four = {{4, 4}}>
        {{ s = Shape(x)  q = {pads}  y = Pad(x, q) }}"""
    source = parsed(text)
    result = legato.load(source).legalize(target('[faults]\nPad = ["pads.negative"]')).to_onnx()
    assert "Pad" not in op_types(result)
    for size, amounts in ((2, [1, 2]), (5, [-1, 3]), (6, [2, -2])):
        feeds = {"x": noise(size), "p": np.array(amounts)}
        oracles.assert_close(*(oracles.on_onnxruntime(model, feeds) for model in (result, source)))


def test_pads_that_cannot_be_negative_stay(target):
    source = parsed(
        "(float[n] x) => (float[m] y) { s = Shape(x)  q = Concat<axis = 0>(s, s)  y = Pad(x, q) }"
    )
    result = legato.load(source).legalize(target('[faults]\nPad = ["pads.negative"]'))
    assert "Pad" in op_types(result.to_onnx())
