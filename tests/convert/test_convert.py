"""`Model.convert`: dimensions, outputs, precision and simplification."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.textual import assert_alike, noise, op_types, opset_of, parsed, shape_of

FLATTENING = """(float[n,m,4] x) => (float[n,rest] y) {
    s = Shape(x)  b = Gather(s, first)  t = Concat<axis=0>(b, any)  r = Reshape(x, t)
    y = Relu(r) }"""


def converted(model, **how):
    return legato.load(model).convert(**how).to_onnx()


def test_no_flag_changes_nothing():
    text = "(string[n] x) => (string[n] y) { dead = StringNormalizer(x)  y = acme.Magic(x) }"
    model = parsed(text, domains=["acme"], unused=noise(3))
    assert converted(model) == model


def test_an_unknown_op_of_the_default_domain_is_an_error():
    with pytest.raises(legato.LegatoError, match="node 'n0': Magic is an unknown op"):
        converted(parsed("(float[4] x) => (float[4] y) { y = Magic(x) }"))


def test_fixed_dimensions_fold_the_shape_arithmetic():
    model = parsed(FLATTENING, first=[0], any=[-1])
    result = converted(model, dims={"n": 2, "x:1": 3})
    assert op_types(result) == {"Reshape", "Relu"}
    assert [shape_of(result.graph.input[0]), shape_of(result.graph.output[0])] == [
        [2, 3, 4],
        [2, 12],
    ]
    assert_alike(result, model, x=noise(2, 3, 4))
    with pytest.raises(legato.LegatoError, match="no dimension 'batch'; choose from m, n"):
        converted(model, dims={"batch": 1})


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_freed_batch_gives_each_sample_its_own_result(size):
    text = f"""(float[{size},4,6] x) => (float[{size},30] y) {{
        tokens = Expand(token, one_each)  all = Concat<axis=1>(tokens, x)
        time_first = Transpose<perm=[1, 0, 2]>(all)  rows = Reshape(time_first, flat)
        mixed = MatMul(rows, w)  heads = Reshape(mixed, split)  soft = Softmax(heads)
        again = Reshape(soft, whole)  back = Transpose<perm=[1, 0, 2]>(again)
        y = Reshape(back, vector) }}"""
    sizes = {"one_each": [size, 1, 6], "flat": [5 * size, 6], "split": [5, 2 * size, 3]}
    sizes |= {"whole": [5, size, 6], "vector": [size, -1]}
    model = parsed(text, token=noise(1, 1, 6), w=noise(6, 6), **sizes)
    result = converted(model, free=["x:0"])
    assert shape_of(result.graph.output[0]) == ["batch", 30]
    x = noise(3 * size, 4, 6)
    parts = [oracles.on_onnxruntime(model, {"x": part})[0] for part in np.split(x, 3)]
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x}), [np.concatenate(parts)])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(x, heads)  t = Transpose<perm = [1, 0, 2, 3]>(r)  f = Reshape(t, rows)"
        "  p = Gemm(f, w)  s = Reshape(p, steps)  y = Transpose<perm = [1, 0, 2]>(s)",
        "f = Reshape(x, rows)  s = Add(f, bias)  y = Reshape(s, heads)",
        "f = Flatten<axis = 2>(x)  y = Gather<axis = 0>(f, offsets)",
        "y = GatherND(x, pairs)",
        "i = ArgMax<axis = 2>(x)  y = GatherElements<axis = 1>(table, i)",
    ],
    ids=["merged heads", "bias for each head", "offsets", "pairs", "table"],
)
def test_a_batch_is_followed_through_what_attention_layers_do(body, size):
    samples, positions = np.broadcast_arrays(np.arange(size)[:, None], [3, 0, 1])
    model = parsed(
        f"(float[{size},4,6] x) => (float[] y) {{ {body} }}", w=noise(6, 6), heads=[size, 4, 2, 3],
        rows=[4 * size, 6], steps=[4, size, 6], bias=np.tile(noise(4, 1), (size, 1)),
        offsets=4 * samples + positions, pairs=np.stack([samples, positions], -1),
        table=np.tile(noise(6, 1), (size, 1, 1)),
    )  # fmt: skip
    x = noise(3 * size, 4, 6)
    parts = [oracles.on_onnxruntime(model, {"x": part})[0] for part in np.split(x, 3)]
    result = converted(model, free="x:0")
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x}), [np.concatenate(parts)])


def test_a_declared_rank_that_is_provably_wrong_is_mended():
    result = converted(parsed("(float[n,3] x) => (float[m] y) { y = Relu(x) }"), simplify=True)
    assert shape_of(result.graph.output[0]) == ["n", 3]


@pytest.mark.parametrize(
    "body",
    ["y = Add(x, each)", "y = Gather(x, first)", "y = Reshape(x, torn)", "y = Add(x, other)"],
)
def test_a_batch_that_is_not_one_is_refused(body):
    text = f"(float[2,3] x, float[2,3] other) => (y) {{ {body} }}"
    model = parsed(text, each=noise(2, 3), first=0, torn=[3, 2])
    with pytest.raises(legato.LegatoError, match="cannot be sure how to free x:0: node 'n0'"):
        converted(model, free="x:0")


def test_a_cut_graph_has_typed_outputs_and_only_the_inputs_that_it_needs():
    text = "(float[n,4] x, float[n,4] z) => (float[n,4] y) { r = Relu(x)  y = Magic(r, z) }"
    result = converted(parsed(text), outputs=["r"])
    onnx.checker.check_model(result, full_check=True)
    assert [x.name for x in result.graph.input] == ["x"]
    assert [(y.name, shape_of(y)) for y in result.graph.output] == [("r", ["n", 4])]
    with pytest.raises(legato.LegatoError, match="no tensor 'rr'; did you mean 'r'"):
        converted(parsed(text), outputs=["rr"])


DENSE = "(float[n,8] x) => (float[n,8] y) { m = MatMul(x, w)  y = Relu(m) }"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_weights_keep_their_names_and_the_border_its_types(dtype):
    model = parsed(DENSE, 11, w=noise(8, 8))
    result = converted(model, dtype=dtype)
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    (weight,) = result.graph.initializer
    assert (weight.name, onnx.numpy_helper.to_array(weight).dtype.name) == ("w", dtype)
    assert [node.op_type for node in result.graph.node] == ["Cast", "MatMul", "Relu", "Cast"]
    assert [node.name for node in result.graph.node[1:3]] == ["n0", "n1"]
    assert opset_of(result) == (13 if dtype == "bfloat16" else 11)


def test_the_border_changes_when_asked():
    result = converted(parsed(DENSE, w=noise(8, 8)), dtype=np.float16, io_dtype=True)
    assert op_types(result) == {"MatMul", "Relu"}
    (y,) = oracles.on_onnxruntime(result, {"x": np.float16(noise(2, 8))})
    assert y.dtype == np.float16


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
        converted(model, dtype="float16"),
        {"x": 400 * noise(2, 8), "big": np.ones(70001, bool)},
    )
    # The reference rounds after every node, which onnxruntime spares itself.
    oracles.assert_close(
        oracles.on_reference(result, feeds), oracles.on_reference(model, feeds), 3e-3
    )
    assert_alike(result, model, 3e-3, **feeds)


def test_simplify_folds_shares_and_keeps_names():
    text = """(float[n,40] x) => (float[n,50] y) {
        t = Transpose(w)  a = MatMul(x, t)  b = MatMul(x, t)  dead = Exp(a)  i = Identity(b)
        y = Add(a, i) }"""
    model = parsed(text, w=noise(50, 40))
    result = converted(model, simplify=True)
    assert [node.op_type for node in result.graph.node] == ["MatMul", "Add"]
    assert [weight.name for weight in result.graph.initializer] == ["w"]
    assert_alike(result, model, x=noise(2, 40))


def test_simplify_does_not_store_a_tied_weight_twice():
    text = "(float[n,40] x) => (y) { a = MatMul(x, w)  t = Transpose(w)  y = MatMul(a, t) }"
    assert len(converted(parsed(text, w=noise(40, 50)), simplify=True).graph.initializer) == 1


def test_simplify_keeps_quantized_weights_and_separate_draws():
    text = """(float[4] x) => (float[4] y) {
        w = DequantizeLinear(q, scale)  a = RandomUniformLike(x)  b = RandomUniformLike(x)
        y = Sum(w, a, b) }"""
    result = converted(parsed(text, q=np.int8([1, 2, 3, 4]), scale=np.float32(2)), simplify=True)
    assert len(result.graph.node) == 4


def test_the_bodies_of_functions_are_converted_too():
    text = """(float[1,2,4] x) => (float[1,8] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 18]> Dense (a, b) => (c) {
            s = Constant<value_ints = [1, 8]>()  f = Reshape(a, s)  c = MatMul(f, b) }"""
    model = parsed(text, domains=["local"], w=noise(8, 8))
    half = converted(model, dtype="float16")
    assert half.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert_alike(half, model, 1e-2, x=noise(1, 2, 4))
    assert shape_of(converted(model, free="x:0").graph.output[0]) == ["batch", 8]
