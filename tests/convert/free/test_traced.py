"""`--free` of a model whose old size was traced into a number, an attribute or a table."""

import re

import numpy as np
import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed


def built(body, n):
    numbers = {"n": n, "less": n - 1, "share": 1 / n, "root": n**-0.5, "count": 3 * n, "ten": 10}
    numbers |= {"log": np.log(n), "eight": 8, "two": 2, "ramp": np.linspace(0, 1, n)}
    numbers |= {"hann": np.hanning(n), "down": np.arange(n)[::-1], "up": np.arange(n) * 3}
    numbers |= {"unbiased": n / (n - 1), "zeros": np.zeros((1, 3, n)), "more": n + 1}
    numbers |= {"double": 2 * n, "percent": 100 / n, "layer": np.ones((1, 2)), "one": [[[0]]]}
    rest = np.zeros((1, 3, 24 - n), np.float32)
    constants = {name: np.float32(x) for name, x in numbers.items()} | {
        "last": [2], "channels": [1], "zero": [0], "whole": [1, 3, n], "twice": [1, 3, 2 * n],
        "length": [n], "steps": n, "copies": [1, 1, n], "fixed": [1, 3, 11], "half": [n // 2],
        "back": [-n], "yes": True, "w": noise(3, 3, 2), "values": np.float32([0, 1]), "end": n - 1,
        "axis": 2, "few": [2], "fill": [0, 0, 0, 0, 0, 24 - n], "rest": rest,
        "centred": [0, 0, 8 - n // 2] * 2, "causal": [0, 0, 4, 0, 0, 0], "border": [0, 0, 3] * 2,
        "shift": [0, 0, 1, 0, 0, 0], "long": noise(3, 3, 3), "ahead": [4], "far": [2**62],
        "final": [[[n - 1]]], "place": [[0, 0, n - 1]], "start": [[[1]]], "mirror": [0, 0, n] * 2,
    }  # fmt: skip
    used = {name: x for name, x in constants.items() if re.search(rf"\b{name}[,)]", body)}
    body = body.replace("@", str(n))
    return parsed(f"(float[1,3,{n}] x) => (y) {{ {body} }}", **used)


SUM = "s = ReduceSum(x, last)"
POOL = "p = AveragePool<kernel_shape = [2], strides = [2]>(x)"
REFUSED = {
    f"{SUM}  y = Div(s, n)": "Div",
    f"{SUM}  y = Mul(share, s)": "Mul",
    f"{SUM}  y = Mul(s, root)": "Mul",
    f"{SUM}  t = Transpose(s)  y = Div(t, less)": "Div",
    f"{SUM}  t = ReduceSum(s, channels)  y = Div(t, count)": "Div",
    f"{SUM}  f = Cast<to = 1>(steps)  y = Div(s, f)": "Div",
    "m = ReduceMean(x, last)  y = Mul(m, unbiased)": "Mul",
    "y = Mul(x, root)": "Mul",
    f"{SUM}  y = Div(s, more)": "Div",
    f"{SUM}  y = Div(s, double)": "Div",
    f"{SUM}  y = Mul(s, percent)": "Mul",
    f"{SUM}  m = MatMul(s, layer)  y = Div(m, n)": "Div",
    "s = Softmax(x)  y = Mul(s, n)": "Mul",
    "v, i = TopK(x, few)  y = Sub(steps, i)": "Sub",
    "y = GatherElements<axis = 2>(x, final)": "index 7",
    "y = ScatterElements<axis = 2>(x, final, one)": "index 7",
    "y = GatherND(x, place)": "index 7",
    'p = GlobalAveragePool(x)  y = Resize(p, "", "", whole)': "Resize",
    "y = Pad(x, mirror)": "padding of this Pad",
    "y = Concat<axis = 2>(x, zeros)": "Concat",
    "y = AveragePool<kernel_shape = [4], strides = [4]>(x)": "AveragePool",
    "f = Slice(x, zero, channels, last)  y = Tile(f, copies)": "Tile",
    "d = Div(x, n)  y = ReduceSum(d, last)": "Div",
    "s = CumSum(x, axis)  y = Div(s, n)": "Div",
    "s = ReduceLogSumExp(x, last)  y = Sub(s, log)": "Sub",
    "t = Transpose<perm = [0, 2, 1]>(x)  g = MatMul(x, t)  y = Div(g, count)": "Div",
    'g = Einsum<equation = "bit,bjt->bij">(x, x)  y = Div(g, n)': "Div",
    "i = ArgMax<axis = 2>(x)  f = Cast<to = 1>(i)  y = Div(f, n)": "Div",
    "i = ArgMax<axis = 2>(x)  y = OneHot(i, steps, values)": "OneHot",
    "i = ArgMax<axis = 1>(x)  j = Min(i, end)  y = GatherElements<axis = 2>(x, j)": "Min",
    "y = MaxPool<kernel_shape = [@]>(x)": "MaxPool",
    "y = LpPool<kernel_shape = [@], strides = [@]>(x)": "LpPool",
    'y = Resize(x, "", "", twice)': "Resize",
    "y = ConvTranspose<output_shape = [16], strides = [2]>(x, w)": "ConvTranspose",
    "y, i = TopK(x, length)": "TopK",
    f"{SUM}  y = Expand(s, whole)": "Expand",
    f"{SUM}  t = Tile(s, copies)  y = Relu(t)": "Tile",
    """y = Loop(steps, yes) <body = b (int64 i, bool c) => (bool d, float[] e) {
        d = Identity(c)  e = Gather<axis = 2>(x, i) }>""": "Loop",
    "y = Pad(x, fill)": "padding of this Pad",
    "y = Pad(x, centred)": "padding of this Pad",
    "p = Pad(x, fill)  y = Conv(p, long)": "padding of this Pad",
    "p = Pad(x, causal)  y = Conv<pads = [1, 1]>(p, long)": "padding of this Pad",
    "y = Concat<axis = 2>(x, rest)": "padding of this Concat",
    "y = Mul(x, log)": "Mul",
    "y = Slice(x, zero, half, last)": "position 4",
    "y = Slice(x, back, length, last)": "position -8",
    "y = Add(x, ramp)": "'ramp'",
    "y = Mul(x, hann)": "'hann'",
    "y = Add(x, down)": "'down'",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_traced_length_is_refused_by_name(body):
    with pytest.raises(legato.LegatoError, match=f"cannot be sure how to free.*{REFUSED[body]}"):
        legato.load(built(body, 8)).convert(free="x:2=time")


@pytest.mark.parametrize(("op", "number"), [("Div", 4), ("Mul", 0.25), ("Div", 16)])
def test_a_small_length_or_its_whole_root_is_refused_as_a_divisor(op, number):
    model = parsed(f"(float[1,16,3] x) => (y) {{ y = {op}(x, s) }}", s=np.float32(number))
    with pytest.raises(legato.LegatoError, match=f"constant {number} of this {op}"):
        legato.load(model).convert(free="x:1=time")


@pytest.mark.parametrize(("op", "number", "length"), [("Mul", 4, 16), ("Div", 6, 36)])
def test_a_small_factor_and_a_usual_divisor_are_kept(op, number, length):
    model = parsed(f"(float[1,{length},3] x) => (y) {{ y = {op}(x, s) }}", s=np.float32(number))
    freed, x = legato.load(model).convert(free="x:1=time").to_onnx(), noise(1, 5, 3)
    expected = x * number if op == "Mul" else x / number
    oracles.assert_close(oracles.on_onnxruntime(freed, {"x": x}), [expected])


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("is_adaptive", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_pool_to_a_size_is_told_from_its_plain_one(is_adaptive, dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    pool = torch.adaptive_avg_pool1d if is_adaptive else torch.avg_pool1d

    class Net(torch.nn.Module):
        def forward(self, x):
            return pool(x, 4)

    path, names = tmp_path / "m.onnx", {"input_names": ["x"], "dynamo": dynamo}
    torch.onnx.export(Net().eval(), (torch.zeros(1, 3, 16),), path, verbose=False, **names)
    if is_adaptive:
        with pytest.raises(legato.LegatoError, match="kernel of this AveragePool"):
            legato.load(path).convert(free="x:2=time")
    else:
        freed, x = legato.load(path).convert(free="x:2=time").to_onnx(), noise(1, 3, 24)
        expected = x.reshape(1, 3, 6, 4).mean(-1)
        oracles.assert_close(oracles.on_onnxruntime(freed, {"x": x}), [expected])


def test_a_scale_to_a_fixed_length_is_told_from_a_plain_one():
    def freed(scale):
        text = '(float[1,3,28] x) => (y) { y = Resize(x, "", s) }'
        return legato.load(parsed(text, s=np.float32([1, 1, scale]))).convert(free="x:2=time")

    assert all(map(freed, (0.25, 1.5, 2, 1 / 7)))
    with pytest.raises(legato.LegatoError, match="of this Resize may follow from the old size"):
        freed(20 / 28)


@pytest.mark.parametrize("axis", ["x:0", "x:1=time"])
def test_a_number_that_only_equals_the_old_size_is_named(axis):
    model = legato.load(parsed("(float[8,8] x) => (y) { y = Div(x, s) }", s=np.float32(8)))
    with pytest.warns(legato.LegatoWarning, match="stay as they are: 8 in node 'n0'"):
        model.convert(free=axis)


def test_a_scale_that_a_fixed_axis_explains_is_kept():
    model, x = (
        parsed("(float[1,8,8] x) => (y) { y = Mul(x, s) }", s=np.float32(8**-0.5)),
        noise(1, 5, 8),
    )
    freed = legato.load(model).convert(free="x:1=time").to_onnx()
    oracles.assert_close(oracles.on_onnxruntime(freed, {"x": x}), [x * np.float32(8**-0.5)])


@pytest.mark.parametrize("size", [1, 4])
def test_a_traced_batch_is_refused(size):
    text = f"(float[{size},3] x) => (y) {{ s = ReduceSum(x)  y = Div(s, count) }}"
    with pytest.raises(legato.LegatoError, match="Div may follow from the old size"):
        legato.load(parsed(text, count=np.float32(3 * size))).convert(free="x:0")


@pytest.mark.filterwarnings("ignore:.*is bounded", "ignore:.*stay as they are")
@pytest.mark.parametrize(
    "body",
    [
        f'{POOL}  y = Resize(p, "", "", whole)',
        f'{POOL}  r = Resize<axes = [2]>(p, "", "", length)  y = Add(r, x)',
        'y = Resize(x, "", "", fixed)',
        f"{SUM}  y = Div(s, ten)",
        f"{SUM}  e = Expand(s, whole)  y = Sub(x, e)",
        "s = ReduceSum(x, channels)  y = Div(s, eight)",
        "d = Div(x, eight)  y = Softmax(d)",
        "y, i = TopK(x, few)",
        "y = GatherElements<axis = 2>(x, start)",
        f"{SUM}  y = Div(s, two)",
        "y = Add(x, up)",
        f"{POOL}  y = Conv(p, w)",
        "y = Pad(x, border)",
        "y = Pad(x, shift)",
        "p = Pad(x, causal)  y = Conv<dilations = [2]>(p, long)",
        "p = Pad(x, causal)  c = Conv(p, long)  r = Relu(c)  y = Conv(r, long)",
        "p = Pad(x, causal)  c = Relu(p)  y = Slice(c, ahead, far, last)",
    ],
)
def test_what_does_not_hold_the_old_length_or_is_mended_is_right_at_another(body):
    freed, feeds = legato.load(built(body, 8)).convert(free="x:2=time"), {"x": noise(1, 3, 6)}
    expected = oracles.on_onnxruntime(built(body, 6), feeds)
    oracles.assert_close(oracles.on_onnxruntime(freed.to_onnx(), feeds), expected)
