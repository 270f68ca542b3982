"""`--dim` and `--simplify`."""

import numpy as np
import onnx
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, parsed, shape_of

FLATTENING = """(float[n,m,4] x) => (float[n,rest] y) {
    s = Shape(x)  b = Gather(s, first)  t = Concat<axis=0>(b, any)  r = Reshape(x, t)
    y = Relu(r) }"""


def converted(model, **how):
    return legato.load(model).convert(**how).to_onnx()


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


def test_a_declared_rank_that_is_provably_wrong_is_mended():
    result = converted(parsed("(float[n,3] x) => (float[m] y) { y = Relu(x) }"), simplify=True)
    assert shape_of(result.graph.output[0]) == ["n", 3]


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


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"n": -1}, "the size of 'n' cannot be -1"),
        ({"n": 1.5}, "the size of 'n' cannot be 1.5"),
        ({":0": 1}, "':0' is not INPUT:AXIS, as in x:0"),
        ({"x:first": 1}, "'x:first' is not INPUT:AXIS"),
        ({"xx:0": 1}, "no input 'xx'; did you mean 'x'"),
        ({"x:2": 5}, "x:2 is fixed at 4"),
        ({"batch": 1}, "no dimension 'batch'; choose from n$"),
    ],
)
def test_a_bad_size_is_refused(sizes, message):
    with pytest.raises(legato.LegatoError, match=message):
        converted(parsed("(float[n,?,4] x) => (y) { y = Relu(x) }"), dims=sizes)


def test_a_dimension_is_fixed_in_an_output_that_cannot_be_inferred():
    model = parsed("(float[n,4] x) => (float[n,k] y) { y = acme.Magic(x) }", domains=["acme"])
    assert shape_of(converted(model, dims={"n": 2}).graph.output[0])[0] == 2


def test_a_list_keeps_its_declared_type():
    model = parsed("(float[n,4] x) => (seq(float[1,4]) y) { y = SplitToSequence(x) }")
    assert converted(model, dims={"n": 2}).graph.output == model.graph.output


def test_an_output_gets_the_rank_and_the_type_that_are_inferred():
    model = parsed("(float[n,3] x) => (y) { y = Relu(x) }")
    (y,) = converted(model, dims={"n": 2}).graph.output
    assert (y.type.tensor_type.elem_type, shape_of(y)) == (onnx.TensorProto.FLOAT, [2, 3])


def test_simplify_folds_every_use_of_a_small_constant():
    text = "(float[2] x) => (y) { n = Neg(c)  a = Add(x, n)  y = Mul(a, c) }"
    assert op_types(converted(parsed(text, c=noise(2)), simplify=True)) == {"Add", "Mul"}


@pytest.mark.parametrize(("node", "name"), [("Mul(u, c)", "u"), ("Add(u, v)", "w")])
def test_a_folded_weight_is_named_for_its_only_source_or_else_its_result(node, name):
    text = f"(float[n,40] x) => (y) {{ w = {node}  y = MatMul(x, w) }}"
    model = parsed(text, u=noise(40, 50), v=noise(40, 50, seed=1), c=noise(1))
    assert [w.name for w in converted(model, simplify=True).graph.initializer] == [name]


def test_simplify_does_not_fold_a_dequantized_weight():
    text = "(float[n,40] x) => (y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }"
    model = parsed(text, q=np.ones((40, 50), np.int8), scale=np.float32(2))
    assert op_types(converted(model, simplify=True)) == {"DequantizeLinear", "MatMul"}


def test_a_map_over_a_list_is_unrolled():
    text = """(float[n,4] x) => (float[n,4] y) { s = SplitToSequence(x)
        t = SequenceMap<body = b (float[1,4] a) => (float[1,4] c) { c = Neg(a) }>(s)
        y = ConcatFromSequence<axis = 0>(t) }"""
    result = converted(model := parsed(text), dims={"n": 2})
    assert "SequenceMap" not in op_types(result)
    assert_alike(result, model, x=noise(2, 4))


def test_axes_with_one_name_can_be_given_two_sizes():
    model = parsed("(float[n,n] x, float[n] z) => (y) { s = ReduceSum(z)  y = Add(x, s) }")
    result = converted(model, dims={"n": 2, "x:1": 3})
    assert [shape_of(x) for x in result.graph.input] == [[2, 3], [2]]
    result = converted(model, dims={"x:0": 4})
    assert [shape_of(x) for x in result.graph.input] == [[4, "n"], [4]]


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize(
    "decoding",
    [
        "w = com.microsoft.DequantizeLinear(q, scale)",
        "f = Cast<to = 1>(q)  w = Mul(f, scale)",
        "t = Transpose(q)  i = Cast<to = 6>(t)  f = CastLike(i, scale)  w = Mul(f, scale)",
        "w = local.Decode(q, scale)",
    ],
)
def test_simplify_keeps_codes_however_they_are_decoded(decoding, width):
    text = f"""(float[n,{width}] x) => (float[n,{width}] y) {{ {decoding}  y = MatMul(x, w) }}
        <domain: "local", opset_import: ["": 18]>
        Decode (a, s) => (b) {{ b = DequantizeLinear(a, s) }}"""
    q = (noise(width, width) * 30).astype(np.int8)
    model = parsed(text, domains=["com.microsoft", "local"], q=q, scale=np.float32(0.1))
    result = converted(model, simplify=True)
    stored = [*result.graph.initializer, *(a.t for n in result.graph.node for a in n.attribute)]
    assert [w.data_type for w in stored if len(w.dims) == 2] == [onnx.TensorProto.INT8]
    assert_alike(result, model, x=noise(2, width))


def test_simplify_keeps_weights_that_are_stored_in_halves():
    text = "(float[n,64] x) => (y) { w = Cast<to = 1>(h)  y = MatMul(x, w) }"
    model = parsed(text, h=noise(64, 64).astype(np.float16))
    assert converted(model, simplify=True).ByteSize() < 1.1 * model.ByteSize()
