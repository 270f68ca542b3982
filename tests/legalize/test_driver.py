"""The checks of a request, the choice of the opset, and the remedies that a refusal names."""

import onnx
import pytest

import legato
from legato.lowerings import registry
from tests.textual import assert_alike, noise, op_types, opset_of, parsed

RELU = "(float[n] x) => (float[n] y) { y = Relu(x) }"
SIN = "(float[3] x, float[n] other) => (float[3] y) { y = Sin(x) }"


def test_an_op_cannot_be_both_named_and_kept():
    with pytest.raises(legato.LegatoError, match="Relu cannot be both rewritten and kept"):
        legato.load(parsed(RELU)).legalize(only=["Relu"], keep=["relu"])


def test_only_warns_if_it_selects_nothing():
    with pytest.warns(legato.LegatoWarning, match="the model has no Tanh"):
        legato.load(parsed(RELU)).legalize(only=["Tanh"])


def test_only_leaves_the_inputs_and_outputs_alone(legalize_for):
    model = parsed("(float[n] x) => (int64[1] y) { r = Relu(x)  y = ArgMax(r) }")
    target = 'static_shapes = true\nio_dtypes = ["float16"]\ncast_outputs = ["int64"]'
    assert legalize_for(target, model, only=["Tanh"]).graph == model.graph


def test_an_old_opset_rises_only_if_a_node_is_rewritten(legalize_for):
    assert opset_of(legalize_for("", parsed(RELU, 9))) == 9
    result = legalize_for('deny = ["Relu"]', parsed(RELU, 9))
    assert opset_of(result) == 11
    assert_alike(result, parsed(RELU), x=noise(3))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Constant<value_float = 2.0>()  y = Mul(x, c)",
        "y = Softmax(x)",
        "s = Shape(x)  y = Reshape<allowzero = 0>(x, s)",
        "y = ReduceMax(x, one)",
    ],
)
def test_a_node_that_stays_is_respelled(legalize_for, nodes):
    model = parsed(f"(float[2,3,4] x) => (float[2,n,4] y) {{ {nodes} }}", one=[1])
    assert_alike(legalize_for("opset = 11", model), model, x=noise(2, 3, 4))


def test_a_constant_that_the_opset_cannot_hold_is_refused(legalize_for):
    model = parsed("(float[3] x) => (bfloat16[1] y) { s = Shape(x)  y = Cast<to = 16>(s) }")
    with pytest.raises(legato.LegatoError, match="nothing else can hold the value"):
        legalize_for("opset = 12\nstatic_shapes = true", model)


def test_control_flow_is_judged_by_its_results_too(legalize_for):
    text = """(float[3] x, bool c) => (float y) { a = If(c) <
        then_branch = p () => (float[3] u) { u = Neg(x) },
        else_branch = q () => (float[6] v) { v = Concat<axis = 0>(x, x) }>
        y = ReduceSum<keepdims = 0>(a) }"""
    with pytest.raises(legato.LegatoError, match="no If with a shape that is not fixed"):
        legalize_for("static_shapes = true", parsed(text))


def test_training_info_is_left_out_with_a_warning(legalize_for):
    model = parsed(RELU)
    model.training_info.add()
    with pytest.warns(legato.LegatoWarning, match="training_info"):
        assert not legalize_for("", model).training_info


def test_an_unknown_op_is_refused_unless_it_is_spared(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { y = Magic(x) }")
    assert op_types(legalize_for("", model, keep=["Magic"])) == {"Magic"}
    with pytest.raises(legato.LegatoError, match="Magic") as refusal:
        legalize_for("", model)
    assert "--split" not in str(refusal.value)


def test_an_op_that_is_too_new_for_its_file_is_lowered_unless_kept(legalize_for):
    model = parsed("(float[3] x) => (float[3] y) { y = Mish(x) }", 13)
    assert op_types(legalize_for("", model, keep=["Mish"])) == {"Mish"}
    assert opset_of(result := legalize_for("", model)) == 13 and "Mish" not in op_types(result)


def test_only_does_not_spare_the_private_ops_of_a_formula(legalize_for, monkeypatch):
    formula = registry.Rule(lambda g, x: -g.stop_gradient(x), 0)
    monkeypatch.setitem(registry._all_rules(), "Mish", [formula])
    model = parsed("(float[3] x) => (float[3] y) { y = Mish(x) }")
    assert op_types(legalize_for("", model, only=[], opset=13)) == {"Neg"}


@pytest.mark.parametrize(
    ("text", "options", "flags"),
    [
        (SIN, {}, {"--split"}),
        (SIN, {"only": ["Sin"]}, set()),
        (SIN.replace("[3]", "[n]"), {}, {"--dim", "--split"}),
    ],
)
def test_a_refusal_names_only_the_flags_that_may_help(legalize_for, text, options, flags):
    with pytest.raises(legato.LegatoError) as refusal:
        legalize_for('deny = ["Sin", "Mul"]', parsed(text), **options)
    assert {flag for flag in ("--dim", "--split", "--opset") if flag in str(refusal.value)} == flags


def test_a_refusal_blames_the_reader_of_too_many_axes_and_not_their_reshape(legalize_for):
    nodes = "a = Reshape(x, five)  y = NonZero(a)"
    with pytest.raises(legato.LegatoError, match="node 'n1'") as refusal:
        legalize_for("max_rank = 4", parsed(f"(float[32] x) => (y) {{ {nodes} }}", five=[2] * 5))
    assert "node 'n0'" not in str(refusal.value)


def test_an_output_of_too_many_axes_is_refused(legalize_for):
    model = parsed("(float[32] x) => (y) { y = Reshape(x, five) }", five=[2] * 5)
    with pytest.raises(legato.LegatoError, match="cannot do with fewer axes\n  output 'y' has"):
        legalize_for("max_rank = 4", model)


def test_a_function_is_inlined_where_its_body_has_to_change():
    text = """(float[3] x) => (float[3] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18]> F(x) => (y) { y = Relu(x) }"""
    result = legato.load(parsed(text, domains=["local"])).convert(dtype="float64").to_onnx()
    assert not result.functions and op_types(result) == {"Cast", "Relu"}


TRANSPOSED_PRODUCT = """(float16[2,3,4] x, float16[4,5] w) => (float16[3,2,5] y)
    { t = Transpose<perm = [1, 0, 2]>(x)  y = MatMul(t, w) }"""


@pytest.mark.parametrize(("keep", "ranks_are_equal"), [([], True), (["MatMul"], False)])
def test_a_product_that_would_crash_onnxruntime_gets_equal_ranks(keep, ranks_are_equal):
    result = legato.load(parsed(TRANSPOSED_PRODUCT)).legalize("onnxruntime-kernels", keep=keep)
    onnx.checker.check_model(result.to_onnx(), full_check=True)
    assert ("Unsqueeze" in op_types(result.to_onnx())) == ranks_are_equal
