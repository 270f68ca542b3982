"""Target files, `only` and `keep`, refusals and the report."""

import numpy as np
import onnx
import pytest

import legato
from legato.lowerings import registry
from tests import oracles
from tests.textual import assert_alike, noise, op_types, opset_of, parsed

TWO_OPS = "(float[n,4] x) => (float[n,4] y) { r = Relu(x)  y = Softmax(r) }"


@pytest.fixture
def target(tmp_path):
    def write(text, name="target.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def legalized(model, *arguments, **options):
    return legato.load(model).legalize(*arguments, **options).to_onnx()


def test_a_file_from_windows_with_ops_in_another_case(target):
    model = parsed(TWO_OPS)
    result = legalized(model, target('\ufeffversion = 1\r\nopset = 13\r\ndeny = ["softMAX"]\r\n'))
    assert opset_of(result) == 13
    assert "Softmax" not in op_types(result) and "Relu" in op_types(result)
    assert_alike(result, model, x=noise(3, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("denny = []", "no key 'denny'; did you mean 'deny'"),
        ('deny = ["Sofmax"]', "deny: there is no op 'Sofmax'; did you mean 'Softmax'"),
        ('deny = "Relu"', "'deny' must be a list of strings"),
        ('deny_dtypes = ["flaot64"]', "deny_dtypes: .*did you mean 'float64'"),
        ('extends = "onxx"', "extends: .*did you mean 'onnx'"),
        ('extends = "target.toml"', "extends itself"),
        ("opset = 7", "'opset' must be 11 to"),
        ("opset = true", "'opset' must be a whole number"),
        ("version = 2\nnew = 1", "version 2.*upgrade Legato"),
        ("[limits.Conv]\ndilation = [1]", "limits.Conv: .*did you mean 'dilations'"),
        ('[limits.Conv]\ngroup = ["1"]', "'group' must be a flat list of int"),
        ('allow = ["Add"]\ndeny = ["add"]', "Add is in both"),
        ('cast_outputs = ["reshape"]', "no kind 'reshape'; did you mean 'reshaped'"),
        ("io_dtypes = []", "io_dtypes: it names no dtype"),
        ("limits.Conv = 1", "limits.Conv: it must be a table"),
        ("limits.Conv.group = { min = 2, max = 1 }", "'group' has a min above its max"),
        ("operands.Conv = 1", "operands.Conv: it must be a table"),
        ("operands.Conv.rank = [-1]", "'rank' must be a list of whole numbers"),
        ('faults.Conv = "depthwise"', "faults.Conv: it must be a list of strings"),
        ("deny = [", "not valid TOML"),
    ],
)
def test_an_invalid_file_names_the_key(target, text, message):
    with pytest.raises(legato.LegatoError, match=f"target.toml: .*{message}"):
        legalized(parsed(TWO_OPS), target(text))


def test_allow_is_all_that_stays_and_constants_become_weights(target):
    allowed = ["Max", "ReduceMax", "Sub", "Exp", "ReduceSum", "Div", "Mul", "Relu"]
    model = parsed(TWO_OPS)
    result = legalized(model, target(f"allow = {allowed}"))
    assert {node.op_type for node in result.graph.node} <= set(allowed)
    assert_alike(result, model, x=noise(3, 4))


def test_allow_adds_to_the_primitives_through_another_file(target):
    target('extends = "primitives"\nallow = ["Softmax"]', "base.toml")
    result = legalized(parsed(TWO_OPS), target('extends = "base.toml"'))
    assert "Softmax" in op_types(result) and "Relu" not in op_types(result)


@pytest.mark.parametrize(("legal", "stays"), [("0.01", True), ("0.2", False)])
def test_limits_see_the_default(target, legal, stays):
    model = parsed("(float[4] x) => (float[4] y) { y = LeakyRelu(x) }")
    result = legalized(model, target(f"[limits.LeakyRelu]\nalpha = [{legal}]"))
    assert ("LeakyRelu" in op_types(result)) == stays


@pytest.mark.parametrize(
    ("pads", "stays"), [("", True), (", pads = [1, 1]", True), (", pads = [0, 1]", False)]
)
def test_pads_that_are_left_out_are_symmetric(target, pads, stays):
    text = f"(float[1,1,5] x) => (float[1,1,n] y) {{ y = MaxPool<kernel_shape = [2]{pads}>(x) }}"
    source = parsed(text)
    result = legalized(source, target('[faults]\nMaxPool = ["pads:asymmetric"]'))
    assert (list(result.graph.node) == list(source.graph.node)) == stays
    assert_alike(result, source, x=noise(1, 1, 5))


def test_a_dilated_conv_transpose_becomes_a_conv(target):
    text = "(float[n,2,5] x) => (float[n,3,9] y) { y = ConvTranspose<dilations=[2]>(x, w) }"
    model = parsed(text, w=noise(2, 3, 3))
    result = legalized(model, target("[limits.ConvTranspose]\ndilations = [1]"))
    assert "Conv" in op_types(result)
    assert_alike(result, model, x=noise(2, 2, 5))


def test_a_denied_dtype_is_left_at_the_border_only(target):
    text = """(double[n,4] x) => (double[n,4] y) {
        m = MatMul(x, w)  three = Constant<value_int=3>()
        y = Loop(three, , m) <body = step(int64 i, bool go, double[n,4] s) => (bool on, double[n,4] t) {
            on = Identity(go)  t = Tanh(s) }> }"""  # noqa: E501
    model = parsed(text, w=np.float64(noise(4, 4)))
    with pytest.warns(legato.LegatoWarning, match="no float64, so precision drops"):
        result = legato.load(model).legalize(target('deny_dtypes = ["float64"]'))
    nodes = list(result.module.graph.walk())
    doubles = [n.op for n in nodes if any(x.dtype == "float64" for x in n.reads() + n.results())]
    assert doubles == ["Cast", "Cast"]
    assert [x.name for x in result.module.graph.initializers] == ["w"]
    assert_alike(result.to_onnx(), model, 1e-6, x=np.float64(noise(3, 4)))


@pytest.mark.parametrize("choice", [{"only": ["softmax"]}, {"keep": "Relu"}])
def test_only_and_keep(choice):
    model = parsed(TWO_OPS)
    result = legalized(model, **choice)
    assert model.graph.node[0] in result.graph.node
    assert "Softmax" not in op_types(result)
    assert_alike(result, model, x=noise(3, 4))


def test_only_passes_unknown_ops_on():
    text = "(float[4] x) => (float[4] y) { r = Relu(x)  y = acme.Magic(r) }"
    result = legalized(parsed(text, domains=["acme"]), only=["Relu"])
    assert "Magic" in op_types(result) and "Relu" not in op_types(result)
    onnx.checker.check_model(result)


def test_what_is_kept_is_refused_by_an_opset_that_lacks_it():
    model = parsed("(float[4] x) => (float[4] y) { y = Mish(x) }")
    with pytest.raises(legato.LegatoError, match="opset 13 has no Mish, and it is to be kept"):
        legalized(model, keep=["Mish"], opset=13)


FUNCTIONS = """(float[n,4] x) => (float[n,4] y) { a = local.First(x)  y = local.Second(a) }
    <domain: "local", opset_import: ["": 18]> First(x) => (y) { y = Mish(x) }
    <domain: "local", opset_import: ["": 18]> Second(x) => (y) { y = Relu(x) }"""


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"only": ["Mish"]}, ["Second"]),
        ({"keep": ["First"]}, ["First"]),
        ({"only": [], "opset": 13}, []),
    ],
)
def test_functions_stay_only_while_they_can(options, left):
    model = parsed(FUNCTIONS, domains=["local"])
    result = legalized(model, **options)
    assert [function.name for function in result.functions] == left
    assert_alike(result, model, x=noise(3, 4))


def test_refusals_are_listed_node_by_node():
    text = "(float[4] x) => (float[4] y, float[4] z) { y = acme.Magic(x)  z = Sin(x) }"
    with pytest.raises(legato.LegatoError, match=r"node 'n0'.*Magic.*--rules") as refusal:
        legalized(parsed(text, domains=["acme"]))
    assert "n1" not in str(refusal.value)


def test_rules_in_a_circle_are_reported(monkeypatch):
    for op in ("circle::A", "circle::B"):
        monkeypatch.setitem(registry._rules, op, [])
    legato.lowering("A", domain="circle")(lambda g, x: g.op("circle::B", x))
    legato.lowering("B", domain="circle")(lambda g, x: g.op("circle::A", x))
    model = parsed("(float[4] x) => (float[4] y) { y = circle.A(x) }", domains=["circle"])
    with pytest.raises(legato.LegatoError, match=r"in a circle: circle::. -> circle::. -> circle"):
        legalized(model)


def test_the_report_counts_by_op():
    result, report = legato.load(parsed(TWO_OPS)).legalize_with_report()
    assert [(r.op, r.nodes_before) for r in report.rewritten] == [("Relu", 1), ("Softmax", 1)]
    written = sum(node.op_type != "Constant" for node in result.to_onnx().graph.node)
    assert sum(r.nodes_after for r in report.rewritten) == report.nodes_after == written


def test_onnxruntime_gets_an_opset_that_has_the_kernel():
    model = parsed("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }", opset=29)
    (y,) = oracles.on_onnxruntime(legalized(model, "onnxruntime"), {"x": noise(4)})
    assert y.shape == (4,)
    with pytest.raises(legato.LegatoError, match="choose from 11 to 28"):
        legalized(model, "onnxruntime", opset=29)
