"""What stays in float32. The files run on onnx.reference, which rounds after every node."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import assert_alike, noise, parsed

ROTARY = """(int64[b,n] p, float[b,n,16] x) => (float[b,n,16] y) {
    f = Cast<to = 1>(p)  column = Unsqueeze(f, last)  angle = MatMul(column, frequencies)
    c = Cos(angle)  h = MatMul(x, w)  y = Mul(h, c) }"""


def rotary():
    frequencies = np.float32([1e4 ** -(np.arange(16) / 16)])
    return parsed(ROTARY, frequencies=frequencies, w=noise(16, 16), last=[-1])


def stored(model):
    return {w.name: onnx.numpy_helper.to_array(w).dtype.name for w in model.graph.initializer}


def assert_right_in_halves(result, model, **feeds):
    assert_alike(result, model, 1e-2, **feeds)
    expected = oracles.on_onnxruntime(model, feeds)
    oracles.assert_close(oracles.on_reference(result, feeds), expected, 1e-2)


def test_angles_stay_wide_and_layers_do_not():
    result = legato.load(model := rotary()).convert(dtype="float16")
    assert [stored(result.to_onnx())[name] for name in ("frequencies", "w")] == [
        "float32",
        "float16",
    ]
    assert "n2" in result.kept["it computes an angle for Sin, Cos or Tan"]
    feeds = {"p": np.arange(4000, 4008)[None], "x": noise(1, 8, 16)}
    assert_right_in_halves(result.to_onnx(), model, **feeds)


@pytest.mark.parametrize(
    ("body", "scale"),
    [
        ("a = Mul(x, step)  b = Add(a, step)  y = Sin(b)", 900),
        ("a = Mul(x, step)  i = Cast<to = 7>(a)  y = Mod(i, seven)", 4000),
        ("a = Mul(x, step)  f = Floor(a)  y = Sub(a, f)", 4000),
        ("a = Mul(x, x)  b = Add(a, a)  m = MatMul(b, filters)  y = Log(m)", 2000),
        ("a = Mul(x, step)  y = If(yes) <then_branch = t () => (float[] p) { p = Cos(a) },"
         " else_branch = e () => (float[] q) { q = Neg(x) }>", 900),
    ],
    ids=["timesteps", "indices", "fractions", "spectrum", "angle in a branch"],
)  # fmt: skip
def test_structure_tells_what_needs_float32(body, scale):
    constants = {"step": np.float32(1.37), "seven": 7, "yes": True, "filters": abs(noise(8, 8))}
    kind = "int64" if "Mod" in body else "float"
    model = parsed(f"(float[n,8] x) => ({kind}[n,8] y) {{ {body} }}", **constants)
    result = legato.load(model).convert(dtype="float16").to_onnx()
    assert_right_in_halves(result, model, x=scale * abs(noise(4, 8)))


def test_boxes_that_are_moved_apart_by_class_keep_their_overlaps():
    text = """(float[1,n,4] boxes, float[1,1,n] scores) => (int64[k,3] y) {
        moved = Add(boxes, offset)  y = NonMaxSuppression(moved, scores, most, overlap) }"""
    model = parsed(text, offset=np.float32(60000), most=[9], overlap=np.float32([0.5]))
    boxes = np.float32([[[0, 0, 9, 9], [1, 1, 10, 10], [20, 20, 29, 29]]])
    result = legato.load(model).convert(dtype="float16").to_onnx()
    assert_alike(result, model, boxes=boxes, scores=np.float32([[[0.9, 0.8, 0.7]]]))
    assert stored(result)["offset"] == "float32"


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, big)  b = Mul(a, big)  c = Div(b, big)  h = Div(c, big)",
        "a = Div(x, big)  b = Div(a, big)  d = Div(b, big)  e = Mul(d, big)  c = Mul(e, big)"
        "  h = Mul(c, big)",
        "a = Add(x, big)  b = Relu(a)  c = Neg(b)  d = Neg(c)  h = Sub(d, big)",
    ],
    ids=["overflow", "underflow", "cancellation"],
)
def test_sample_inputs_tell_the_rest(body):
    text = f"(float[n,8] x) => (float[n,8] y) {{ {body} r = Tanh(h)  y = MatMul(r, w) }}"
    model, x = parsed(text, big=np.float32(1000), w=noise(8, 8)), noise(4, 8)
    blind = legato.load(model).convert(dtype="float16").to_onnx()
    with pytest.raises(AssertionError):
        assert_right_in_halves(blind, model, x=x)
    result = legato.load(model).convert(dtype="float16", inputs={"x": x}).to_onnx()
    assert_right_in_halves(result, model, x=x)
    assert stored(result)["w"] == "float16"


def test_keep_names_ops_or_nodes():
    text = "(float[n,8] x) => (float[n,8] y) { a = MatMul(x, u)  b = Gemm(a, v)  y = MatMul(b, w) }"
    model = legato.load(parsed(text, u=noise(8, 8), v=noise(8, 8), w=noise(8, 8)))
    result = model.convert(dtype="float16", keep=["Ge*", "n2"])
    assert stored(result.to_onnx()) == {"u": "float16", "v": "float32", "w": "float32"}
    assert result.kept == {"--keep names it": ["n1", "n2"]}
    with pytest.raises(legato.LegatoError, match="--keep 'Conv' matches no op or node"):
        model.convert(dtype="float16", keep="Conv")


def test_a_weight_that_is_listed_as_an_input_is_converted():
    model = parsed(
        "(float[n,8] x, float[8,8] w) => (float[n,8] y) { y = MatMul(x, w) }", w=noise(8, 8)
    )
    with pytest.warns(legato.errors.LegatoWarning, match="now only stored: 'w'"):
        result = legato.load(model).convert(dtype="float16").to_onnx()
    assert ([x.name for x in result.graph.input], stored(result)) == (["x"], {"w": "float16"})


def test_check_sees_an_overflow_that_onnxruntime_hides(tmp_path):
    text = "(float[n,8] x) => (y) { a = Mul(x, big)  b = Mul(a, big)  y = Div(b, big) }"
    onnx.save(parsed(text, big=np.float32(1000)), tmp_path / "m.onnx")
    command = ("convert", tmp_path / "m.onnx", "-o", tmp_path / "h.onnx", "--dtype", "float16")
    blind = legato_command(*command, "--check")
    assert blind.status == 1 and "in real half arithmetic" in blind.out
    np.savez(tmp_path / "x.npz", x=noise(3, 8))
    measured = legato_command(*command, "--check", "--input", tmp_path / "x.npz")
    assert measured.status == 0 and "kept in float32:" in measured.out


def test_check_tries_a_long_sequence(tmp_path):
    """A product counts the positions, which no rule of structure sees."""
    text = """(float[b,n] x) => (y) { z = Sub(x, x)  ones = Add(z, one)  row = Unsqueeze(ones, mid)
        column = Transpose<perm = [0, 2, 1]>(row)  count = MatMul(row, column)
        big = Mul(count, hundred)  y = Div(big, hundred) }"""
    constants = {"one": np.float32(1), "hundred": np.float32(100), "mid": [1]}
    onnx.save(parsed(text, **constants), tmp_path / "m.onnx")
    done = legato_command(
        "convert", tmp_path / "m.onnx", "-o", tmp_path / "h.onnx", "--dtype", "float16", "--check"
    )
    assert done.status == 1 and "DIFFERS: long x float32(1, 4096)" in done.out


@pytest.mark.parametrize(
    "body",
    [
        "mean = ReduceMean(x)  d = Sub(x, mean)  p = Pow(d, two)  v = ReduceMean(p)"
        "  e = Add(v, tiny)  s = Sqrt(e)  y = Div(d, s)",
        "p = Mul(x, x)  v = ReduceSum(p)  s = Sqrt(v)  r = Reciprocal(s)  y = Mul(x, r)",
        "z = Sub(x, x)  e = Add(z, tiny)  y = Div(z, e)",
        "ones = Div(x, x)  mask = Mul(ones, huge)  far = Add(mask, mask2)  y = Softmax(far)",
        "s = Shape(big)  f = Cast<to=1>(s)  h = Div(f, two)  y = Mod<fmod=1>(h, two)",
    ],
)
def test_what_would_overflow_a_half_stays_in_float32(body):
    constants = {"two": 2, "tiny": 1e-12, "huge": -3.4e38, "mask2": -100}
    constants = {name: np.float32(value) for name, value in constants.items()}
    model = parsed(f"(float[n,8] x, bool[k] big) => (y) {{ {body} }}", **constants)
    result, feeds = (
        legato.load(model).convert(dtype="float16").to_onnx(),
        {"x": 400 * noise(2, 8), "big": np.ones(70001, bool)},
    )
    # The reference rounds after every node, which onnxruntime spares itself.
    oracles.assert_close(
        oracles.on_reference(result, feeds), oracles.on_reference(model, feeds), 3e-3
    )
    assert_alike(result, model, 3e-3, **feeds)
