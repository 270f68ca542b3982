"""Jacobians, per-sample gradients and recomputation, against formulas and plain reverse mode."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, parsed

DIGITS = Path(__file__).parents[2] / "samples" / "digits" / "model.onnx"
LAYER = "(float[n, {}] x) => (float[n, {}] y) {{ sums = MatMul(x, w) y = Tanh(sums) }}"


def by_name(model, **feeds):
    proto = model.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    results = oracles.on_onnxruntime(proto, feeds)
    oracles.assert_close(legato.Session(model).run(None, feeds), results, 1e-4)
    return dict(zip((y.name for y in proto.graph.output), results))


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 7), (7, 2)])
def test_a_jacobian_in_either_direction(inputs, outputs):
    w = noise(inputs, outputs)
    model = legato.load(parsed(LAYER.format(inputs, outputs), w=w))
    for rows in (1, 3):
        x = noise(rows, inputs, seed=1)
        slopes = 1 - np.tanh(x @ w) ** 2
        by_x = np.einsum("ab,ao,io->aobi", np.eye(rows, dtype=np.float32), slopes, w)
        by_w = np.einsum("op,ao,ai->aoip", np.eye(outputs, dtype=np.float32), slopes, x)
        oracles.assert_close([by_name(model.grad("x", mode="jacobian"), x=x)["y_wrt_x"]], [by_x])
        got = by_name(model.grad(["x", "w"], mode="jacobian"), x=x)
        oracles.assert_close([got["y_wrt_x"], got["y_wrt_w"]], [by_x, by_w])


def test_the_narrower_side_is_mapped():
    """From the wide side, the identity alone would take a terabyte."""
    for inputs, outputs in ((2, 2**19), (2**19, 2)):
        w, x = noise(inputs, outputs), np.zeros((1, inputs), np.float32)
        model = legato.load(parsed(LAYER.format(inputs, outputs), w=w)).grad("x", mode="jacobian")
        (jacobian,) = legato.Session(model).run(["y_wrt_x"], {"x": x})
        oracles.assert_close([jacobian[0, :, 0]], [w.T])


def test_a_hessian_by_each_composition():
    w, x, way = noise(3, 4), noise(1, 3, seed=1), noise(1, 3, seed=2)
    model, y = legato.load(parsed(LAYER.format(3, 4), w=w)), np.tanh(x @ w)[0]
    hessian = (w * (-2 * y * (1 - y**2))) @ w.T
    first = model.grad("x", loss="sum")
    second = by_name(first.grad("x", of="x_grad", mode="jacobian"), x=x)["x_grad_wrt_x"]
    twice = model.grad("x", loss="sum", mode="jacobian").grad("x", "loss_wrt_x", mode="jacobian")
    along = by_name(first.grad("x", of="x_grad", mode="forward"), x=x, x_tangent=way)
    got = [second, by_name(twice, x=x)["loss_wrt_x_wrt_x"], along["x_grad_tangent"]]
    oracles.assert_close(got, [hessian.reshape(1, 3, 1, 3)] * 2 + [way @ hessian])


def test_a_jacobian_too_large_to_hold_is_refused_with_its_size():
    model = legato.load(parsed("(float[1000, 1000] x) => (y) { y = Tanh(x) }"))
    with pytest.raises(legato.LegatoError, match=r"1,000,000 by 1,000,000 elements"):
        model.grad("x", mode="jacobian")


def test_each_sample_gets_the_gradient_that_it_has_alone():
    model, flags = legato.load(DIGITS), {"of": "logits", "loss": "cross-entropy"}
    feeds = {"image": 4 * noise(5, 1, 8, 8), "labels": np.array([3, 0, -100, 9, 3])}
    got, plain = by_name(model.grad(per_sample=True, **flags), **feeds), model.grad(**flags)
    whole = by_name(plain, **feeds)
    alone = [by_name(plain, **{k: x[i : i + 1] for k, x in feeds.items()}) for i in range(5)]
    assert list(got) == list(whole)
    for name, array in got.items():
        expected = np.stack([each[name] for each in alone]) if "_grad" in name else whole[name]
        oracles.assert_close([array], [expected], 1e-4)


def test_samples_keep_the_dropout_masks_of_their_batch():
    text = "(float[n, 6] x) => (float[n, 6] y) { kept = Dropout(x) y = Mul(kept, w) }"
    model = legato.load(parsed(text, w=noise(6)))
    flags, x = {"loss": "sum", "training": True}, noise(4, 6)
    got, whole = (by_name(model.grad(per_sample=each, **flags), x=x) for each in (True, False))
    oracles.assert_close([got["y"], got["w_grad"].sum(0)], [whole["y"], whole["w_grad"]])


@pytest.mark.parametrize(
    "mixing",
    ["y = Softmax<axis = 0>(h)", "y = CumSum(h, first)", "t = Transpose(h) y = MatMul(h, t)",
     "y = BatchNormalization(h, v, v, mean, variance)"],
)  # fmt: skip
def test_a_model_that_mixes_samples_is_refused_by_node(mixing):
    vectors = {name: np.ones(3, np.float32) for name in ("v", "mean", "variance")}
    text = f"(float[n, 3] x) => (y) {{ h = MatMul(x, w) {mixing} }}"
    model = legato.load(parsed(text, w=noise(3, 3), first=0, **vectors))
    with pytest.raises(legato.LegatoError, match=r"node 'n[12]' mixes the samples"):
        model.grad(loss="sum", per_sample=True, training=True)


def after_a_layer(text):
    lists = {"zero": [0], "back": [-1], "far": [-(2**63)]}
    lists |= {"zeros": [0, 0], "ends": [2**63 - 1, 2], "both": [0, 1]}
    constants = {name: np.array(values) for name, values in lists.items()}
    text = f"(float[n, 3] x) => (y) {{ h = MatMul(x, w) s = Shape(x) {text} }}"
    return legato.load(parsed(text, w=noise(3, 3), k=noise(3, 3, 3), first=0, **constants))


@pytest.mark.parametrize(
    "mixing",
    ["t = Transpose(h) y = Reshape(t, s)",
     "f = Reshape(h, back) c = CumSum(f, first) y = Reshape(c, s)",
     "f = Reshape(h, back) c = Slice(f, back, far, zero, back) y = Reshape(c, s)",
     "t = Transpose(h) u = Unsqueeze(t, zero) y = Conv<pads = [1, 1]>(u, k)"],
)  # fmt: skip
def test_mixing_is_found_where_the_batch_was_moved_or_flattened(mixing):
    with pytest.raises(legato.LegatoError, match="mixes the samples"):
        after_a_layer(mixing).grad(wrt="w", loss="sum", per_sample=True)


@pytest.mark.parametrize("axes", ["", ", both"])
def test_a_slice_may_name_the_batch_if_it_takes_all_of_it(axes):
    model, x = after_a_layer(f"y = Slice(h, zeros, ends{axes})"), noise(4, 3)
    got = by_name(model.grad(loss="sum", per_sample=True), x=x)
    oracles.assert_close([got["w_grad"]], [x[:, :, None] * np.float32([1, 1, 0])])


@pytest.mark.parametrize("name", ["n", "m", "?"])
@pytest.mark.parametrize("wrt", ["w", "z"])
def test_a_second_input_holds_samples_whatever_its_axis_is_called(name, wrt):
    text = f"(float[n, 3] x, float[{name}, 3] z) => (y) {{ p = Mul(x, z) y = Mul(p, w) }}"
    x, z, w = noise(4, 3), noise(4, 3) + 1, noise(3)
    step = legato.load(parsed(text, w=w)).grad(wrt=wrt, loss="sum", per_sample=True)
    got = by_name(step, x=x, z=z)
    oracles.assert_close([got["y"], got[f"{wrt}_grad"]], [x * z * w, x * (z if wrt == "w" else w)])


def test_an_input_of_an_unrelated_length_is_shared_by_the_samples():
    text = "(float[n, 3] x, float[m, 3] z) => (y) { p = Mul(x, w) y = Gemm<transB = 1>(p, z) }"
    x, z = noise(4, 3), noise(5, 3)
    step = legato.load(parsed(text, w=noise(3))).grad(loss="sum", per_sample=True)
    oracles.assert_close([by_name(step, x=x, z=z)["w_grad"]], [x * z.sum(0)])


@pytest.mark.parametrize(
    "number", ["n = Identity(size)", "r = Range(first, size, one) n = Unsqueeze(r, last)"]
)
def test_a_model_that_computes_with_the_size_of_the_batch_is_refused(number):
    text = f"""(float[n, 3] x) => (y) {{ h = MatMul(x, w) s = Shape(h) size = Gather(s, first)
        {number} f = Cast<to = 1>(n) y = Add(h, f) }}"""
    model = legato.load(parsed(text, w=noise(3, 3), first=0, one=1, last=[1]))
    with pytest.raises(legato.LegatoError, match="computes with the size of the batch"):
        model.grad(loss="sum", per_sample=True)


def test_outputs_stay_those_of_the_batch_where_positions_hide_a_mixing():
    text = """(float[n, 3] x) => (y) { h = MatMul(x, w) flat = Reshape(h, all) size = Size(flat)
        places = Range(first, size, one) back = Sub(last, places) turned = Gather(flat, back)
        s = Shape(h) y = Reshape(turned, s) }"""
    model = parsed(text, w=noise(3, 3), all=[-1], first=0, one=1, last=-1)
    step, x = legato.load(model).grad(loss="sum", per_sample=True), noise(4, 3)
    oracles.assert_close([by_name(step, x=x)["y"]], [(x @ noise(3, 3))[::-1, ::-1]])


def test_samples_keep_their_gradients_through_a_list_that_a_loop_fills():
    text = """(float[n, 3] x) => (float[n, ?] y) {
        empty = SequenceEmpty()
        filled = Loop(two, , empty) <body = g (int64 i, bool go, seq(float[n, 3]) old)
                                            => (bool more, seq(float[n, 3]) new) {
            more = Identity(go)
            scaled = Mul(x, w)
            new = SequenceInsert(old, scaled)
        }>
        y = ConcatFromSequence<axis = 1>(filled)
    }"""
    model, x = legato.load(parsed(text, w=noise(3), two=2)), noise(4, 3)
    got = by_name(model.grad(loss="sum", per_sample=True), x=x)
    oracles.assert_close([got["w_grad"]], [2 * x])


def deep(layers=36, width=64):
    lines = (
        f"a{i} = MatMul(h{i}, w{i}) b{i} = Tanh(a{i}) "
        f"c{i} = Dropout(b{i}) h{i + 1} = Add(h{i}, c{i})"
        for i in range(layers)
    )
    weights = {f"w{i}": noise(width, width, seed=i) / width for i in range(layers)}
    text = f"(float[n, {width}] h0) => (float[n, {width}] h{layers}) {{ {' '.join(lines)} }}"
    return legato.load(parsed(text, **weights))


def test_recomputing_saves_memory_and_changes_no_result():
    model, feeds, arenas, results = deep(), {"h0": noise(8192, 64)}, [], []
    for recompute in (False, True):
        step = model.grad(loss="mean", training=True, recompute=recompute)
        session = legato.Session(step.to_onnx(), 2)
        results.append(session.run(None, feeds))
        arenas.append(session.program.resources.memory.arena_bytes)
    oracles.assert_close(*results, 1e-6)
    assert arenas[1] < 0.5 * arenas[0]


@pytest.mark.parametrize(
    "flags",
    [("--mode", "forward"), ("--mode", "jacobian", "--wrt", "image"), ("--recompute",),
     ("--per-sample", "--loss", "cross-entropy", "--of", "logits")],
)  # fmt: skip
def test_check_covers_each_mode(flags, tmp_path):
    done = legato_command("grad", DIGITS, "-o", tmp_path / "out.onnx", "--check", *flags)
    assert done.status == 0, done.out + done.err
    assert ("against reverse mode" in done.out) == (flags != ("--recompute",))


@pytest.mark.parametrize("factors", [[2, 3, 5], [0, 3, 5], [0, 0, 5], [0, 0, 0]])
def test_the_hessian_of_a_scattered_product_at_zeros(factors):
    text = '(float[3] u) => (y) { y = ScatterElements<reduction = "mul">(x, places, u) }'
    model = legato.load(parsed(text, x=np.float32([7]), places=[0, 0, 0]))
    slope = model.grad(wrt="u", loss="sum")
    hessian = slope.grad(wrt="u", of="u_grad", mode="jacobian", suffix="_2")
    (a, b, c), got = factors, by_name(hessian, u=np.float32(factors))
    np.testing.assert_allclose(got["u_grad"], 7 * np.array([b * c, a * c, a * b]), atol=1e-4)
    expected = 7 * np.array([[0, c, b], [c, 0, a], [b, a, 0]])
    np.testing.assert_allclose(got["u_grad_wrt_u"], expected, atol=1e-4)


def third_derivative(model, second_mode):
    slope = legato.load(model).grad(wrt="u", loss="sum")
    second = slope.grad(wrt="u", of="u_grad", mode=second_mode, suffix="_2")
    name = second.to_onnx().graph.output[-1].name
    return legato.load(second.to_onnx()).grad(wrt="u", of=name, suffix="_3")


@pytest.mark.parametrize("second_mode", ["reverse", "forward"])
@pytest.mark.parametrize(
    "text",
    [
        '(float[3] u) => (y) { y = ScatterElements<reduction = "mul">(x, places, u) }',
        "(float[n] u) => (y) { y = ReduceProd(u) }",
    ],
)
def test_a_third_derivative_that_would_be_wrong_at_zeros_is_refused(text, second_mode):
    with pytest.raises(legato.errors.UnsupportedError, match="no third derivative"):
        third_derivative(parsed(text, x=np.float32([7]), places=[0, 0, 0]), second_mode)


def test_the_third_derivative_of_a_short_product_is_exact_at_zeros():
    third = third_derivative(parsed("(float[3] u) => (y) { y = ReduceProd(u) }"), "reverse")
    zeros, (first, second, _) = np.zeros(3, np.float32), np.eye(3, dtype=np.float32)
    got = by_name(third, u=zeros, u_grad_2=first, u_2_3=second)
    assert got["u_3"].tolist() == [0, 0, 1]
