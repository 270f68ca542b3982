"""`--free` of a batch: what is mended, and what is refused."""

import re
import warnings

import numpy as np
import pytest

import legato
from legato.convert.free import freeing
from legato.convert.free.mending import Mender
from legato.ir import dims
from tests import oracles
from tests.textual import noise, parsed, shape_of


def converted(model, **how):
    return legato.load(model).convert(**how).to_onnx()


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


@pytest.mark.parametrize(
    "body",
    ["y = Add(x, each)", "y = Gather(x, first)", "y = Reshape(x, torn)", "y = Add(x, other)"],
)
def test_a_batch_that_is_not_one_is_refused(body):
    text = f"(float[2,3] x, float[2,3] other) => (y) {{ {body} }}"
    model = parsed(text, each=noise(2, 3), first=0, torn=[3, 2])
    with pytest.raises(legato.LegatoError, match="cannot be sure how to free x:0: node 'n0'"):
        converted(model, free="x:0")


def built(body, n):
    """A model for a batch of `n`. Of its inputs, only `x` has that axis."""
    samples, positions = np.broadcast_arrays(np.arange(n)[:, None], [3, 0, 1])
    pairs = np.stack([samples, positions], -1)
    inputs = f"float[{n},4,6] x, float[1,1,6] row, float[2,4,8] other, float[m] open"
    constants = {
        "zero": [0], "one": [1], "two": [2], "six": [6], "start": 0, "inner": [1, 2], "size": [n],
        "whole": [n, 4, 6], "rows": [4 * n, 6], "copies": [n, 3, 4, 6], "three": [3, 4, 6],
        "long": [n, 4, 600], "larger": [n, 8, 6], "swapped": [2, n, 6], "doubled": [2 * n, 4, 6],
        "flat": [n, 24], "all": [-1], "scales": np.float32([1, 1.5, 1]), "channels": abs(noise(4)),
        "same": np.tile(noise(4, 6), (n, 1, 1)), "each": noise(n, 4, 6), "heads": [n, 2, 2, 6],
        "mask": np.tile(noise(2, 2), (n, 1, 1, 1)), "masks": noise(n, 1, 2, 2),
        "even": np.tile(noise(2), (2, 1)), "offsets": 4 * samples + positions, "pairs": pairs,
        "crossed": pairs[::-1], "ragged": 4 * samples + (positions + samples) % 4,
        "few": [[0, 1], [0, 1], [0, 1]], "diagonal": [[[0, 1]], [[1, 1]]], "taller": noise(5, 6, 1),
        "lengths": np.int32([4] * n), "shorter": np.int32([3] * n), "states": noise(1, n, 3),
        "w": noise(1, 3, 6), "r": noise(1, 3, 3), "apart": [[0, 1], [4, 5]],
        "triples": np.stack([samples, positions, positions], -1), "own": samples,
    }  # fmt: skip
    used = {name: x for name, x in constants.items() if re.search(rf"\b{name}[,)]", body)}
    return parsed(f"({inputs}) => (y) {{ {body} }}", 23, **used)


ATTENTION = "q = Reshape(x, heads)  y = Attention(q, q, q, {})"
RNN = 't = Transpose<perm = [1, 0, 2]>(x)  y = RNN<hidden_size = 3>(t, w, r, "", {})'
STATISTICS = "y, m, v = BatchNormalization<training_mode = 1>(x" + ", channels" * 4 + ")"


@pytest.mark.parametrize(
    "body",
    [
        "u = Unsqueeze(x, one)  y = Expand(u, copies)",
        "u = Unsqueeze(x, one)  y = Expand(u, three)",
        'y = Resize(x, "", "", larger)',
        'y = Resize(x, "", scales)',
        'y = Resize<axes = [1, 0, 2]>(x, "", "", swapped)',
        "s = Shape(x)  f = Flatten(x)  y = Reshape(f, s)",
        "m = Shape(open)  u = Unsqueeze(x, one)  c = Unsqueeze(open, inner)  p = Mul(u, c)"
        "  s = Concat<axis = 0>(size, m, all)  y = Reshape(p, s)",
        "e = Expand(row, whole)  y = Add(x, e)",
        "e = Expand(row, whole)  p = Mul(e, row)  y = Concat<axis = 1>(x, p)",
        "e = Expand(row, whole)  v = Squeeze(row)  p = Mul(e, v)  y = Add(x, p)",
        "e = Expand(row, whole)  s = Slice(e, zero, two, one)  y = Concat<axis = 1>(x, s)",
        "c = ConstantOfShape(long)  y = Concat<axis = 2>(x, c)",
        ATTENTION.format("mask"),
        ATTENTION.format("even"),
        "q = Reshape(x, heads)  y = Attention(q, q, q)",
        "i = ArgMax<axis = 2>(x)  y = GatherElements<axis = 2>(x, i)",
        "y = Gather<axis = 1>(x, few)",
        "f = Flatten(x)  y = Gather<axis = 1>(f, diagonal)",
        "f = Reshape(x, rows)  y = Gather<axis = 1>(f, apart)",
        RNN.format("lengths"),
        RNN.format("shorter"),
        "u = ReduceMean(x, zero)  y = Sub(x, u)",
        "y = Softmax<axis = 0>(x)",
        "y = CumSum(x, start)",
        STATISTICS,
    ],
)
def test_a_freed_batch_equals_the_model_built_at_that_size(body):
    feeds = {"x": noise(5, 4, 6), "row": noise(1, 1, 6), "other": noise(2, 4, 8), "open": noise(3)}
    result = converted(built(body, 2), free="x:0")
    expected = oracles.on_onnxruntime(built(body, 5), feeds)
    oracles.assert_close(oracles.on_onnxruntime(result, feeds), expected)


LOST = "the batch cannot be followed"
REFUSED = {
    "y = Concat<axis = 0>(x, same)": LOST,
    'y = Resize(x, "", "", doubled)': LOST,
    "s = Slice(other, zero, six, two)  y = Add(x, s)": LOST,
    "e = Expand(row, whole)  p = Mul(e, each)  y = Add(x, p)": LOST,
    "e = Expand(row, whole)  c = CumSum(e, start)  y = Add(x, c)": LOST,
    "y = GatherND(x, crossed)": LOST,
    "f = Reshape(x, rows)  y = Gather(f, ragged)": LOST,
    "f = Reshape(x, rows)  y = GatherND(f, pairs)": LOST,
    "f = Reshape(x, rows)  y = Gather(f, few)": LOST,
    "y = Gather(x, own)": LOST,
    "y = GatherND(x, triples)": LOST,
    "y = GatherND<batch_dims = 1>(x, pairs)": "",
    "f = Flatten(x)  t = Transpose(f)  p = MatMul(f, t)  y = GatherND(p, diagonal)": LOST,
    "y = Gather(x, pairs)": LOST,
    "t = Transpose<perm = [1, 0, 2]>(x)  f = Reshape(t, rows)  y = Gather(f, offsets)": LOST,
    "f = Reshape(x, rows)  y = Softmax<axis = 0>(f)": "its axis would hold the batch",
    "f = Flatten(x)  t = Transpose(f)  p = MatMul(f, t)  y = Reshape(p, all)": "on two axes",
    "t = Transpose<perm = [1, 0, 2]>(x)  a = Reshape(t, rows)  b = Reshape(x, rows)"
    "  y = Add(a, b)": "in two ways",
    "i = ArgMax<axis = 2>(x)  t = Transpose<perm = [0, 2, 1]>(each)"
    "  y = GatherElements<axis = 1>(t, i)": "",
    ATTENTION.format("masks"): "",
    RNN.format("lengths, states"): "'states' holds a row for each sample",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_is_particular_to_the_old_batch_is_refused_without_a_run(body, monkeypatch):
    monkeypatch.setattr(freeing, "check_freed", lambda *arguments: None)
    with pytest.raises(legato.LegatoError, match=f"cannot be sure how to free.*{REFUSED[body]}"):
        converted(built(body, 2), free="x:0")


def test_a_computed_operand_is_repeated_for_a_batch_of_one():
    text = "(float[1,4,6] x, float[4,1] z) => (y) { f = Reshape(x, rows)  y = Add(f, z) }"
    result, x, z = converted(parsed(text, rows=[4, 6]), free="x:0"), noise(3, 4, 6), noise(4, 1)
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x, "z": z}), [(x + z).reshape(12, 6)])


def test_a_branch_on_the_sample_is_refused():
    text = """(bool[1] x) => (y) { y = If(x) <then_branch = t () => (p) { p = Not(x) },
        else_branch = e () => (q) { q = Identity(x) }> }"""
    with pytest.raises(legato.LegatoError, match="a condition of its own"):
        converted(parsed(text), free="x:0")


def test_a_state_that_is_an_input_must_be_freed_too():
    text = """(float[4,1,6] x, float[1,1,3] h) => (y) {
        y = RNN<hidden_size = 3>(x, w, r, "", "", h) }"""
    model = parsed(text, w=noise(1, 3, 6), r=noise(1, 3, 3))
    with pytest.raises(legato.LegatoError, match="'h' holds a row for each sample"):
        converted(model, free="x:1")
    x, h = noise(4, 2, 6), noise(1, 2, 3)
    (y,) = oracles.on_onnxruntime(converted(model, free=["x:1", "h:1"]), {"x": x, "h": h})
    second = oracles.on_onnxruntime(model, {"x": x[:, 1:], "h": h[:, 1:]})
    oracles.assert_close([y[:, :, 1:]], second)


MIXES = {
    "y = Softmax<axis = 0>(x)": True,
    "y = Softmax<axis = 1>(x)": False,
    "y = Flatten<axis = 0>(x)": False,
    "y = Shape(x)": False,
    "i = ArgMax<axis = 1>(x)  y = Gather<axis = 0>(taller, i)": False,
    STATISTICS.replace("y, m, v", "y"): True,
    STATISTICS.replace("y, m, v", "y").replace("= 1", "= 0"): False,
}


@pytest.mark.parametrize("body", MIXES)
def test_it_is_known_whether_a_node_mixes_the_samples(body):
    """If none does, the result is compared sample by sample."""
    module, batch = legato.load(built(body, 2)).module, dims.named("batch")
    mender = Mender(module, batch, 2)
    mender.resized({module.graph.inputs[0]: (batch, 4, 6)})
    assert mender.mixes_samples == MIXES[body]


def test_a_table_that_is_gathered_along_the_batch_is_not_spread():
    text = "(int64[2,3] i) => (y) { y = GatherElements<axis = 0>(table, i) }"
    model = parsed(text, table=np.tile(noise(3), (2, 1)))
    feeds = {"i": np.ones((1, 3), np.int64)}  # which is beyond a table of one row
    (y,) = oracles.on_onnxruntime(converted(model, free="i:0"), feeds)
    np.testing.assert_array_equal(y, noise(3)[None])


def test_a_sum_along_an_axis_that_is_fed_is_left_as_it_is():
    text = "(float[2,3] x, int64 axis) => (y) { y = CumSum(x, axis) }"
    x = noise(5, 3)
    with warnings.catch_warnings(action="ignore"):
        result = converted(parsed(text), free="x:0=steps")
    oracles.assert_close(
        oracles.on_onnxruntime(result, {"x": x, "axis": np.array(1)}), [x.cumsum(1)]
    )


def test_an_operand_of_unknown_rank_is_not_spread():
    text = "(float[2,3] x, float[] u) => (y) <float[2,3] y> { y = Add(x, u) }"
    g = Mender(module := legato.load(parsed(text)).module, dims.named("batch"), 2)
    with pytest.raises(legato.LegatoError, match="the batch cannot be followed through this Add"):
        g.resized({module.graph.inputs[0]: (g.batch, 3)})
