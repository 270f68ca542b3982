"""`--free` of recurrent layers and of sequences, against the same model built at another size."""

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, parsed, shape_of


def recurrent(batch, steps):
    text = f"""(float[{batch},{steps},2] x) => (float[{batch},4] y) {{
        t = Transpose<perm = [1, 0, 2]>(x)
        all, h = LSTM<hidden_size = 4>(t, w, r, "", lengths, state, state)
        y = Reshape(h, rows) }}"""
    state = np.tile(noise(1, 1, 4), (1, batch, 1))
    sizes = {"lengths": np.int32([steps] * batch), "rows": [batch, 4]}
    return parsed(text, w=noise(1, 16, 2), r=noise(1, 16, 4), state=state, **sizes)


def transformer(batch, n):
    text = f"""(float[{batch},{n},6] x) => (float[{batch},6] y) {{
        p = Gather(table, positions)  e = Add(x, p)  r = Reshape(e, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(r)  k = Transpose<perm = [0, 2, 3, 1]>(r)
        s = MatMul(q, k)  m = Add(s, mask)  a = Softmax(m)  f = Reshape(a, scores)
        v = Reshape(q, values)  o = MatMul(f, v)  u = Reshape(o, apart)
        b = Transpose<perm = [0, 2, 1, 3]>(u)  j = Reshape(b, whole)  y = Gather<axis = 1>(j, last)
        }}"""
    sizes = {"heads": [batch, n, 2, 3], "scores": [2 * batch, n, n], "values": [2 * batch, n, 3]}
    sizes |= {"apart": [batch, 2, n, 3], "whole": [batch, n, 6], "last": n - 1}
    mask = np.float32(np.triu(np.full((n, n), -1e4), 1))
    return parsed(text, table=noise(32, 6), positions=np.arange(n)[None], mask=mask, **sizes)


def convolutional(batch, n):
    text = f"""(float[{batch},{n},2] x) => (y) {{ t = Transpose<perm = [0, 2, 1]>(x)
        c = Conv<strides = [2]>(t, w)  r = Reshape(c, shape)  y = Slice(r, one, end, two) }}"""
    size = (n - 3) // 2 + 1
    return parsed(text, w=noise(4, 2, 3), shape=[batch, 4, size], one=[1], end=[size], two=[2])


@pytest.mark.parametrize("build", [recurrent, transformer, convolutional])
@pytest.mark.parametrize(
    ("free", "sizes"), [(["x:0"], (3, 8)), (["x:1=n"], (1, 13)), (["x:0", "x:1=n"], (3, 5))]
)
def test_a_freed_model_equals_one_built_at_that_size(build, free, sizes):
    source, truth = build(1, 8), build(*sizes)
    result = legato.load(source).convert(free=free).to_onnx()
    feeds = {"x": noise(*shape_of(truth.graph.input[0]))}
    oracles.assert_close(
        oracles.on_onnxruntime(result, feeds), oracles.on_onnxruntime(truth, feeds)
    )


@pytest.mark.parametrize(
    ("free", "message"),
    [
        ("x:2", "x:2 is n, which is no fixed size"),
        ("x:3", "x:3 is 0, which is no fixed size"),
        (["x:0", "x:1"], "x:0 and x:1 differ in size"),
        ("x:0=n", "it has a dimension 'n' already"),
    ],
)
def test_an_axis_that_cannot_be_freed_is_named(free, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.load(parsed("(float[2,3,n,0] x) => (y) { y = Relu(x) }")).convert(free=free)


def test_a_refusal_names_the_inputs_that_may_have_the_axis_too():
    model = parsed("(float[2] x, float[2] z, float[2] w) => (y) { y = Sum(x, z, w) }", w=noise(2))
    with pytest.raises(legato.LegatoError, match=r"; if z has the axis too.*--vmap x would"):
        legato.load(model).convert(free="x:0")


def test_a_shape_that_is_listed_as_an_input_is_mended():
    model = parsed("(float[1,2,3] x, int64[2] s) => (float[1,6] y) { y = Reshape(x, s) }", s=[1, 6])
    result = legato.load(model).convert(free="x:0").to_onnx()
    assert oracles.on_onnxruntime(result, {"x": noise(5, 2, 3)})[0].shape == (5, 6)


def test_a_result_that_fails_at_a_second_size_is_refused():
    text = "(float[1,4] x) => (y) { i = ArgMax<axis = 1, keepdims = 0>(x) y = Tile(row, i) }"
    with pytest.raises(legato.LegatoError, match="cannot be sure how to free x:0"):
        legato.load(parsed(text, row=noise(2))).convert(free="x:0")


def test_check_tries_the_freed_axis_at_other_sizes(tmp_path):
    onnx.save(recurrent(2, 8), tmp_path / "m.onnx")
    done = legato_command(
        "convert", tmp_path / "m.onnx", "-o", tmp_path / "f.onnx", "--free", "x:0", "--check"
    )
    assert done.status == 0 and "ok: freed x float32(6, 8, 2)" in done.out


def test_a_state_that_is_listed_as_an_input_is_mended():
    model, feeds = recurrent(1, 8), {"x": noise(3, 8, 2)}
    for w in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims))
    result = legato.load(model).convert(free="x:0").to_onnx()
    assert [x.name for x in result.graph.input] == ["x", "w", "r"]
    expected = oracles.on_onnxruntime(recurrent(3, 8), feeds)
    oracles.assert_close(oracles.on_onnxruntime(result, feeds), expected)


def test_check_notes_a_length_past_the_stored_positions(tmp_path):
    onnx.save(transformer(1, 12), tmp_path / "m.onnx")
    done = legato_command(
        "convert", tmp_path / "m.onnx", "-o", tmp_path / "f.onnx", "--free", "x:1=n", "--check"
    )
    assert done.status == 0 and "n=36 was not tried" in done.out
    assert "ok: freed x float32(1, 6, 6)" in done.out and "'table' has 32" in done.err
