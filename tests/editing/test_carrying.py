"""A file that Legato has rewritten trains what its source did, or is refused with the cause."""

import json

import numpy as np
import onnx
import pytest

import legato
from legato.autodiff import registry as gradients
from legato.autodiff.options import StepOptions
from tests.classifier import model_of, normal, run_by_name

STATISTICS = {"c": normal(3), "d": np.full(3, 0.5, np.float32)}
NORMED = model_of(
    """g (float[2, 3, 4] x) => (float[2, 3, 4] y) {
        h = Conv (x, k)  y = BatchNormalization (h, a, b, c, d) }""",
    k=normal(3, 3, 1), a=normal(3, seed=1), b=np.zeros(3, np.float32), **STATISTICS,
)  # fmt: skip
FOLDING = 'extends = "primitives"\nstatic_shapes = true\n'


def reread(model):
    return legato.load(model.to_onnx())


def choice(model, **flags):
    step = reread(model).grad_with_step(StepOptions(**flags), "onnx", None)[1]
    return sorted(int(x.size) for x in step.variables.values()), step.frozen


@pytest.fixture
def device(tmp_path):
    """A target for which all constants are folded."""
    (tmp_path / "device.toml").write_text(FOLDING)
    return tmp_path / "device.toml"


def test_statistics_stay_frozen_when_their_norm_is_lowered_and_then_folded(device):
    lowered = legato.load(NORMED).legalize("primitives")
    assert choice(lowered) == ([3, 3, 9], dict.fromkeys("cd", "mean or deviation"))
    for folded in (reread(lowered).convert(simplify=True), legato.load(NORMED).legalize(device)):
        step = reread(folded).grad(loss="sum").to_onnx()
        results = run_by_name(step, {"x": normal(2, 3, 4)})
        assert choice(folded)[0] == [3, 3, 9]
        assert any((dx == 8).all() for dx in results.values())  # the bias, over 2 x 4 places


def test_fusing_keeps_a_bias_of_zeros_and_lists_what_it_folds_away():
    fused = legato.load(NORMED).convert(fuse=True)
    assert choice(fused) == ([3, 9], {"a": "folded away by a rewrite"})


def test_a_file_whose_evidence_still_holds_gets_no_record():
    model = model_of(
        "g (float[2, 3] x) => (y) { h = MatMul (x, w) y = Softmax (h) }", w=normal(3, 3)
    )
    assert legato.load(model).legalize("primitives").metadata == {}


def test_equal_weights_in_constant_nodes_stay_two():
    zeros = "Constant <value = float[3] {0, 0, 0}> ()"
    text = f"""g (float[2, 3] x) => (y) {{ a = {zeros}  b = {zeros}
        h = MatMul (x, w)  i = Add (h, a)  t = Tanh (i)  j = MatMul (t, w)  y = Add (j, b) }}"""
    assert choice(legato.load(model_of(text, w=normal(3, 3))).convert(simplify=True))[0] == [
        3,
        3,
        9,
    ]


def test_a_tie_is_kept_by_simplifying_and_refused_once_a_device_has_cut_it(device):
    text = "g (float[2, 3] x) => (y) { h = MatMul (x, w)  e = Exp (w)  y = MatMul (h, e) }"
    model = legato.load(model_of(text, w=normal(3, 3)))
    assert choice(model.convert(simplify=True))[0] == [9]
    folded = reread(model.legalize(device))
    for later in (folded, folded.convert(dtype="float64")):
        with pytest.raises(legato.LegatoError, match="repeats the tied weight 'w'"):
            choice(later)
    assert choice(folded, wrt="w")[0] == [9]


def test_a_lowered_quantizer_is_refused_only_on_the_gradients_path():
    text = """g (float[4] x) => (float[4] y) {
        q = QuantizeLinear (x, s)  d = DequantizeLinear (q, s)  r = Add (d, x)  y = Mul (r, w) }"""
    model = legato.load(model_of(text, s=0.1, w=normal(4)))
    lowered = model.legalize("primitives")
    for each in (lowered, reread(lowered), reread(reread(lowered).convert(simplify=True))):
        assert choice(each)[0] == [4]
        with pytest.raises(legato.LegatoError, match=r"quantized op 'QuantizeLinear#0'.*rounding"):
            each.grad(wrt="x")
    assert choice(model.convert(dequantize=True), wrt="x")[0] == [4]


def test_training_does_not_skip_quantized_weights_whose_decoding_was_lowered():
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        w = DequantizeLinear (codes, s)  h = MatMul (x, w)  y = Add (h, b) }"""
    model = model_of(text, codes=np.int8([[1, 2], [3, 4]]), s=[0.1, 0.2], b=normal(2))
    lowered = reread(legato.load(model).legalize("primitives"))
    data = {"x": normal(4, 2), "labels": normal(4, 2)}
    with pytest.raises(legato.LegatoError, match="'codes' is quantized, and a rewrite"):
        legato.train(lowered, data, dry_run=True)
    assert list(legato.train(lowered, data, freeze="codes", dry_run=True)[1].plan.trained) == ["b"]


def test_an_op_that_had_a_users_gradient_is_refused_once_it_is_lowered(monkeypatch):
    monkeypatch.setattr(gradients, "_users", {})
    legato.gradient("Softsign")(lambda g, node, dy: dy)
    model = legato.load(model_of("g (float[2] x) => (float[2] y) { [soft] y = Softsign (x) }"))
    with pytest.raises(legato.LegatoError, match="lowered 'soft', for which a rule"):
        reread(model.legalize("primitives")).grad(wrt="x")


def with_record(text):
    model = model_of("g (float[2] x) => (y) { h = Mul (x, w) y = Add (h, v) }", w=[1, 2], v=[3, 5])
    onnx.helper.set_model_props(model, {"legato.weights": text})
    return legato.load(model)


def test_a_record_of_version_1_is_read():
    text = '{"version": 1, "trained": ["w"], "frozen": {"v": "buffer"}, "lost": ["u"]}'
    assert choice(with_record(text)) == ([2], {"v": "buffer", "u": "folded away by a rewrite"})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"version": 1, "trained": [3]}, "damaged"),
        ([], "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(record, message):
    with pytest.raises(legato.LegatoError, match=message):
        with_record(json.dumps(record)).grad()


def test_a_norm_that_was_lowered_in_training_mode_is_not_scored():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        y, m, v = BatchNormalization <training_mode = 1, epsilon = 0.0> (x, a, b, c, d) }"""
    a, b, x = normal(3, seed=1), normal(3, seed=2), normal(8, 3)
    model = legato.load(model_of(text, a=a, b=b, **STATISTICS))
    data = {"x": x, "labels": (x - STATISTICS["c"]) / np.sqrt(STATISTICS["d"]) * a + b}
    lowered = reread(reread(model.legalize("primitives")).convert(simplify=True))
    with pytest.raises(legato.errors.LegatoError, match="lowered the batch normalization"):
        legato.evaluate(lowered, data)
    switched = model.convert(inference=True).legalize("primitives")
    assert legato.evaluate(reread(switched), data).loss < 1e-10
