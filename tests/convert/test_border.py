"""`--start`, `--outputs`, `--rename` and `--retype`."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, op_types, parsed, shape_of

W = noise(4, 6)
TEXT = """(float[n,4] x, float[n,3] z) => (float[n,3] y) {
    m = MatMul(x, w)  a, b = Split<axis = 1, num_outputs = 2>(m)  s = Add(a, z)  y = Mul(s, b) }"""


def converted(**how):
    result = legato.load(parsed(TEXT, w=W)).convert(**how).to_onnx()
    onnx.checker.check_model(result, full_check=True)
    return result


def test_start_drops_what_only_the_new_inputs_needed():
    result, m, z = converted(start="m"), noise(2, 6), noise(2, 3)
    assert [(x.name, shape_of(x)) for x in result.graph.input] == [("z", ["n", 3]), ("m", ["n", 6])]
    assert not result.graph.initializer and "MatMul" not in op_types(result)
    got = oracles.on_onnxruntime(result, {"m": m, "z": z})
    oracles.assert_close(got, [(m[:, :3] + z) * m[:, 3:]])


def test_start_at_one_of_two_outputs_keeps_the_other():
    feeds = {"x": noise(2, 4), "z": noise(2, 3), "a": noise(2, 3, seed=1)}
    got = oracles.on_onnxruntime(converted(start="a"), feeds)
    oracles.assert_close(got, [(feeds["a"] + feeds["z"]) * (feeds["x"] @ W)[:, 3:]])


def test_names_can_be_swapped_and_taken_from_inner_tensors():
    x, z = noise(2, 4), noise(2, 3)
    result = converted(rename={"x": "z", "z": "x", "y": "w"})
    assert [y.name for y in result.graph.output] == ["w"]
    expected = oracles.on_onnxruntime(parsed(TEXT, w=W), {"x": x, "z": z})
    oracles.assert_close(oracles.on_onnxruntime(result, {"z": x, "x": z}), expected)


def test_retyping_casts_at_the_border():
    x, z = np.uint8([[1, 2, 3, 4]]), noise(1, 3)
    result = converted(retype={"x": "uint8", "y": np.float64})
    (expected,) = oracles.on_onnxruntime(parsed(TEXT, w=W), {"x": np.float32(x), "z": z})
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x, "z": z}), [np.float64(expected)])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"start": "mm"}, "no tensor 'mm'; did you mean 'm'"),
        ({"rename": {"m": "n"}}, "no input or output 'm'"),
        ({"rename": {"x": "z"}}, "two inputs or outputs would be named 'z'"),
        ({"rename": {"x": ""}}, "a name cannot be empty"),
        ({"retype": {"m": "int32"}}, "no input or output 'm'"),
    ],
)
def test_a_bad_name_is_refused(how, message):
    with pytest.raises(legato.LegatoError, match=message):
        converted(**how)


def test_check_follows_the_new_border(tmp_path):
    onnx.save(parsed(TEXT, w=W), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", m=noise(2, 6), z=noise(2, 3))
    done = legato_command(
        "convert", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", "--start", "m", "--check",
        "--rename", "m=hidden", "--rename", "y=out", "--retype", "z=float64",
        "--input", tmp_path / "in.npz",
    )  # fmt: skip
    assert done.status == 0 and "hidden float32(2, 6)" in done.out


def test_a_cut_graph_has_typed_outputs_and_only_the_inputs_that_it_needs():
    text = "(float[n,4] x, float[n,4] z) => (float[n,4] y) { r = Relu(x)  y = Magic(r, z) }"
    result = legato.load(parsed(text)).convert(outputs="r").to_onnx()
    onnx.checker.check_model(result, full_check=True)
    assert [x.name for x in result.graph.input] == ["x"]
    assert [(y.name, shape_of(y)) for y in result.graph.output] == [("r", ["n", 4])]
    with pytest.raises(legato.LegatoError, match="no tensor 'rr'; did you mean 'r'"):
        legato.load(parsed(text)).convert(outputs="rr")


def test_start_takes_the_declared_type_of_what_cannot_be_inferred():
    text = """(float[n,4] x) => (float[n,4] y) <float[n,4] b> {
        a = acme.Magic(x)  b = acme.Magic(a)  y = Relu(b) }"""
    model = legato.load(parsed(text, domains=["acme"]))
    assert len(shape_of(model.convert(start="b").to_onnx().graph.input[0])) == 2
    with pytest.raises(legato.LegatoError, match="the type of 'a' is not known"):
        model.convert(start="a")


def test_start_cuts_off_a_fault():
    text = """(float[n,4] x) => (float[n,4] y) <float[n,4] b> { b = MatMul(x, w)  y = Relu(b) }"""
    result = legato.load(parsed(text, w=noise(3, 4))).convert(start="b").to_onnx()
    assert [(x.name, shape_of(x)) for x in result.graph.input] == [("b", ["n", 4])]


def test_an_output_that_stays_keeps_the_names_of_its_dimensions():
    model = parsed("(float[n] x) => (int64[1,found] y, z) { y = NonZero(x)  z = Neg(x) }")
    result = legato.load(model).convert(outputs="y").to_onnx()
    assert [shape_of(y) for y in result.graph.output] == [[1, "found"]]


def test_a_change_of_precision_leaves_a_stored_integer_an_input():
    model = parsed("(float[6] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }", s=[2, 3])
    result = legato.load(model).convert(dtype="float16").to_onnx()
    assert [x.name for x in result.graph.input] == ["x", "s"]


def test_start_trusts_an_inferred_shape_over_a_declared_one():
    text = "(float[n,4] x) => (y) <float[1,4] r> { r = Relu(x)  y = Neg(r) }"
    result = legato.load(parsed(text)).convert(start="r").to_onnx()
    assert shape_of(result.graph.input[0]) == ["n", 4]


@pytest.mark.filterwarnings("error")
def test_there_is_no_warning_if_no_input_is_stored():
    converted(fuse=True)


@pytest.mark.parametrize(
    ("dtype", "c", "retype", "is_refused"),
    [
        ("int64", 2**33, {"y": "int32"}, True),
        ("double", 1_700_000_003.0, {"x": "float32"}, True),
        ("int64", 2**33, {"x": "int32"}, False),
        ("int64", 50256, {"y": "int32"}, False),
        ("double", 1_700_000_003.0, {"y": "float32"}, False),
    ],
)
def test_retype_is_refused_where_a_constant_shows_a_loss(dtype, c, retype, is_refused):
    model = legato.load(parsed(f"({dtype}[3] x) => ({dtype}[3] y) {{ y = Sub(x, c) }}", c=c))
    if is_refused:
        with pytest.raises(legato.LegatoError, match=r"cannot be \w+32: .*'c'.*--retype"):
            model.convert(retype=retype)
    else:
        assert model.convert(retype=retype)
