"""What a user's function may ask for, and what it may write. CTC's lengths, and Grad-CAM."""

import numpy as np
import pytest

import legato
from tests.classifier import model_of, normal, run_by_name, samples

TWO = "g (float[n, 4] x) => (float[n, 3] y, float[n, 3] z) { y = MatMul (x, u)  z = MatMul (x, v) }"
U, V, DATA = normal(4, 3), normal(4, 3, seed=1), samples(5)
X, LABELS = DATA["x"], DATA["labels"]


def step_of(loss):
    return legato.load(model_of(TWO, u=U, v=V)).grad(loss=loss).to_onnx()


def by_gathering(g, y, labels):
    return g.take_along_axis(y, labels[:, None], axis=1).mean()


def by_comparing(g, y, labels):
    return (y * g.equal(labels[:, None], g.arange(3))).sum(axis=1).mean()


def declared(g, y, labels: int):
    return g.gather(y.ravel(), 3 * g.arange(y.shape[0]) + labels).mean()


@pytest.mark.parametrize("loss", [by_gathering, by_comparing, declared])
def test_labels_are_integers_where_the_function_needs_that(loss):
    got = run_by_name(step_of(loss), DATA)
    np.testing.assert_allclose(got["u_grad"], X.T @ np.eye(3)[LABELS] / 5, atol=1e-6)


def weighted(g, y, labels, x, z, importance):
    return (importance * (y - labels).sum(axis=1)).sum() + (z * x[:, :3]).sum()


def test_parameters_name_the_models_tensors_and_further_inputs():
    data = {"x": X, "labels": normal(5, 3), "importance": normal(5)}
    got = run_by_name(step_of(weighted), data)
    np.testing.assert_allclose(got["v_grad"], X.T @ X[:, :3], atol=1e-5)
    expected = (data["importance"] @ (X @ U - data["labels"])).sum() + (X @ V * X[:, :3]).sum()
    history = legato.train(model_of(TWO, u=U, v=V), data, loss=weighted)[1]
    assert [got["loss"], *history.losses] == pytest.approx([expected] * 2, rel=1e-5)
    assert set(history.plan.trained) == {"u", "v"}


@pytest.mark.parametrize("loss", [lambda g, y: y.sum(), lambda g, y, labels: y.sum()])
def test_labels_that_are_not_read_are_no_input(loss):
    assert [x.name for x in step_of(loss).graph.input] == ["x"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda y: ((y > 0) * y).sum() / (y > 0).sum(),
        lambda y: (y.T @ y).reshape((9,))[1] + y.std(axis=0, ddof=1).sum() + y.var(),
        lambda y: (y.argmax(axis=1) * 0.5 * y[:, 0]).mean() + (2**y).clip(0.5, 2).sum(),
        lambda y: y.cumsum(axis=1).flatten()[2] * y.ndim + y[:1, None].squeeze(1).max(),
    ],
)
def test_a_formula_means_what_it_means_in_numpy(formula):
    got = run_by_name(step_of(lambda g, y: formula(y)), {"x": X})
    assert got["loss"] == pytest.approx(formula(X @ U), rel=1e-5)


def test_equality_of_tensors_is_not_taken_for_a_mask():
    with pytest.raises(legato.LegatoError, match=r"g\.equal"):
        step_of(lambda g, y, labels: (y * (labels != 0)).sum())


def test_ctc_counts_each_samples_own_frames():
    torch = pytest.importorskip("torch")
    model = model_of("g (float[n, t, 4] x) => (float[n, t, 3] y) { y = MatMul (x, w) }", w=U)
    labels, lengths = np.array([[1, 2], [2, -100], [1, 1]]), np.array([6, 2, 4])
    data = {"x": normal(3, 6, 4), "labels": labels, "input_lengths": lengths}
    w = torch.tensor(U, requires_grad=True)
    log_p = (torch.tensor(data["x"]) @ w).log_softmax(-1).transpose(0, 1)
    loss = torch.nn.functional.ctc_loss(log_p, torch.tensor(labels), [6, 2, 4], [2, 1, 2])
    loss.backward()
    whole, each = (
        run_by_name(legato.load(model).grad(loss="ctc", per_sample=apart).to_onnx(), data)["w_grad"]
        for apart in (False, True)
    )
    np.testing.assert_allclose([whole, each.mean(0)], [w.grad] * 2, atol=1e-5)
    assert legato.evaluate(model, data, loss="ctc").loss == pytest.approx(loss.item(), rel=1e-5)
    with pytest.raises(legato.LegatoError, match="sample 2 need 3 frames, and there are 2"):
        legato.train(model, data | {"input_lengths": [6, 2, 2]}, loss="ctc")


@pytest.mark.parametrize("exporter", ["default", "older"])
def test_a_modules_path_gives_its_result_beside_the_gradient(exporter):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        h = MatMul (x, u)  a = Tanh (h)  y = MatMul (a, v) }"""
    model = model_of(text, u=U, v=normal(3, 3))
    for node, scopes in zip(model.graph.node, (["body", "body.0"], ["body", "body.1"], ["fc"])):
        if exporter == "older":
            node.name = "/".join(["", *scopes, node.op_type])
        else:
            key = "pkg.torch.onnx.name_scopes"
            node.metadata_props.add(key=key, value=repr(["", *scopes, node.op_type]))
    step = legato.load(model).grad(wrt=["body", "body.0"]).to_onnx()
    got = run_by_name(step, {"x": X, "y_grad": normal(5, 3)})
    np.testing.assert_allclose([got["body.0"], got["body"]], [X @ U, np.tanh(X @ U)], atol=1e-5)
    np.testing.assert_allclose(got["body_grad"], normal(5, 3) @ normal(3, 3).T, atol=1e-5)
