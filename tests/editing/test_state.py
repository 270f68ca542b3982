"""`grad --lora` and `convert --weights`: a step that runs elsewhere, and the way back."""

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import classifier, model_of, normal, run_by_name, samples, stored
from tests.commandline import legato_command

DATA = samples(16)
CODES = np.round(normal(4, 3) * 30).astype(np.int8)
QUANTIZED = {
    "weights": "w = DequantizeLinear (codes, s)  y = MatMul (x, w)",
    "products": """h = MatMul (x, v)  q, scale, zero = DynamicQuantizeLinear (h)
        i = MatMulInteger (q, codes, zero)  f = Cast <to = 1> (i)
        both = Mul (scale, s)  y = Mul (f, both)""",
}


def quantized(kind):
    text = f"g (float[n, 4] x) => (float[n, 3] y) {{ {QUANTIZED[kind]} }}"
    return model_of(text, codes=CODES, s=0.02, v=normal(4, 4))


def state_after(step, count):
    state = {"lr": np.array(0.02, np.float32)}
    for _ in range(count):
        results = run_by_name(step, DATA | state)
        state |= {name[:-5]: array for name, array in results.items() if name.endswith("_next")}
    return state


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (classifier(), []),
        (classifier(), ["--lora", 2, "--lora-alpha", 7]),
        (quantized("weights"), ["--lora", 2]),
        (quantized("products"), ["--lora", 2]),
    ],
)
def test_the_tuned_model_computes_what_the_step_does(tmp_path, monkeypatch, model, flags):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    options = "--loss", "cross-entropy", "--optimizer", "adam", *flags
    assert legato_command("grad", "m.onnx", "-o", "step.onnx", *options).status == 0
    step = onnx.load("step.onnx")
    np.savez("state.npz", **(state := state_after(step, 6)))
    assert legato_command("convert", "m.onnx", "--weights", "state.npz", "-o", "t.onnx").status == 0
    before, after = run_by_name(step, DATA), run_by_name(step, DATA | state)
    assert after["loss"] < before["loss"]
    tuned = onnx.load("t.onnx")
    np.testing.assert_allclose(run_by_name(tuned, {"x": DATA["x"]})["y"], after["y"], atol=1e-4)
    assert "codes" in stored(model) or tuned.graph.node == model.graph.node


def test_a_step_with_lora_is_that_of_train():
    flags = {"loss": "cross-entropy", "optimizer": "adam", "lora": 2, "lora_alpha": 7, "seed": 3}
    model = legato.load(classifier())
    ours = model.convert(weights=state_after(model.grad(**flags).to_onnx(), 3))
    theirs, _ = legato.train(model, DATA, epochs=3, lr=0.02, training=False, **flags)
    for name, array in stored(theirs.to_onnx()).items():
        np.testing.assert_allclose(stored(ours.to_onnx())[name], array, atol=1e-4)


def test_a_gradient_passes_straight_through_an_integer_product():
    step = legato.load(quantized("products")).grad(loss="sum").to_onnx()
    results = run_by_name(step, {"x": DATA["x"]})
    assert results.keys() == {"y", "loss", "v_grad"}
    expected = np.outer(DATA["x"].sum(0), CODES.sum(1) * 0.02)
    np.testing.assert_allclose(results["v_grad"], expected, rtol=1e-4, atol=1e-4)


PAIR = {"w2.lora_A": normal(5, 2), "w2.lora_B": normal(2, 3)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"w3": normal(5, 3)}, "stores no 'w3'"),
        ({"w2": normal(3, 5)}, r"'w2' has the shape \(3, 5\)"),
        ({"w2": np.zeros((5, 3), int)}, "holds int64"),
        ({"w2": np.full((5, 3), np.nan)}, "not finite"),
        ({"step": 3, "w2_exp_avg": normal(5, 3)}, "holds no weight"),
        (PAIR, "lacks 'lora_alpha'"),
        (PAIR | {"w2.lora_B": normal(3, 3), "lora_alpha": 2.0}, "'w2.lora_B' has the shape"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.load(classifier()).convert(weights=state)


def test_lora_needs_an_optimizer():
    with pytest.raises(legato.LegatoError, match="--lora needs an --optimizer"):
        legato.load(classifier()).grad(lora=2)
