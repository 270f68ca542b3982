"""What a plan promises beyond its values: repeatable bits, contained NaN and bounded memory."""

import numpy as np
import pytest

import legato
from legato.runtime.planning.views import Place
from tests import oracles
from tests.textual import noise, parsed

CONVOLUTION = """(float[1, 64, 24, 24] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"""
ATTENTION = """(float[2, 2, n, 16] q, float[2, 2, n, 16] k, float[2, 2, n, 16] v) => (y) {
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, turned)
    scaled = Mul(scores, scale)
    weights = Softmax(scaled)
    y = MatMul(weights, v)
}"""
SUMS = """(float[9001, 37] x) => (columns, total, gram) {
    t = Tanh(x)
    columns = ReduceSum(t, first)
    total = ReduceSum(t)
    turned = Transpose(t)
    gram = MatMul(turned, x)
}"""


def watched(model, threads=2):
    """A session, and the list that receives its plans."""
    session, plans = legato.Session(model, threads), []
    session.program.resources.on_plan = lambda nodes, plan: plans.append(plan)
    return session, plans


def uses_winograd(plan):
    return any(task.kind == "Winograd" for step in plan.steps for task in step.tasks)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_run_repeats_bit_for_bit(threads):
    model, feeds = parsed(SUMS, first=[0]), {"x": noise(9001, 37)}
    sessions = [legato.Session(model, threads) for _ in range(2)]
    runs = {b"".join(y.tobytes() for y in each.run(None, feeds)) for each in sessions * 10}
    assert len(runs) == 1


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_convolution_keeps_what_is_not_finite_within_its_window(value):
    model, x = parsed(CONVOLUTION, w=noise(64, 64, 3, 3) / 24), noise(1, 64, 24, 24)
    session, plans = watched(model)
    (clean,) = session.run(None, {"x": x})
    assert uses_winograd(plans[0])

    spoiled = x.copy()
    spoiled[0, 5, 9, 14] = value
    (y,) = session.run(None, {"x": spoiled})
    assert np.count_nonzero(~np.isfinite(y)) == 64 * 3 * 3
    oracles.assert_close([y], oracles.on_onnxruntime(model, {"x": spoiled}))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], clean)


@pytest.mark.parametrize("value", [np.nan, 1e20])
def test_a_step_that_updates_its_weights_keeps_a_fill_value_within_its_windows(value):
    model = parsed("""(float[4, 64, 24, 24] x, float[64, 64, 3, 3] w) => (y, next) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)  next = Neg(w) }""")
    x, w, (session, plans) = noise(4, 64, 24, 24), noise(64, 64, 3, 3) / 24, watched(model)
    expected = oracles.on_onnxruntime(model, {"x": x, "w": w})
    x[2, 5, 9, 14], apart = value, np.ones(x.shape, bool)
    apart[2, :, 8:11, 13:16] = False
    y, _ = session.program.run({"x": x, "w": w}, into={"next": w})
    assert uses_winograd(plans[0])
    np.testing.assert_allclose(y[apart], expected[0][apart], atol=1e-4)
    np.testing.assert_array_equal(w, expected[1])


@pytest.mark.parametrize(
    ("backward", "wanted"), [(False, None), (True, None), (True, ["q_grad", "k_grad", "v_grad"])]
)
def test_attention_needs_memory_in_proportion_to_its_length(backward, wanted):
    model = legato.load(parsed(ATTENTION, scale=np.float32(0.25)))
    session = legato.Session(model.grad(wrt=["q", "k", "v"], of=["y"]) if backward else model, 2)
    arenas = []
    for length in (1024, 2048):
        session.run(wanted, {x.name: noise(2, 2, length, 16) for x in session.get_inputs()})
        arenas.append(session.program.resources.memory.arena_bytes)
    short, long = arenas
    assert long <= 2.1 * short
    assert long < 2048 * 2048 * 4  # the scores of a single head


def test_nothing_that_a_product_uses_lies_right_above_its_result():
    model = parsed(
        """(float[200, 512] x) => (y) {
            a = Tanh(x)  b = MatMul(a, w)  c = MatMul(b, w)  y = MatMul(c, w) }""",
        w=noise(512, 512) / 20,
    )
    session, plans = watched(model)
    session.run(None, {"x": noise(200, 512)})
    products = [task for step in plans[0].steps for task in step.tasks if task.flops]
    for task in products[:-1]:
        a, c = (plans[0].layout.address(Place(x.buffer)) for x in (task.reads[0], task.write))
        assert not 0 <= a.offset - (c.offset + task.write.buffer.nbytes) < 2**18
