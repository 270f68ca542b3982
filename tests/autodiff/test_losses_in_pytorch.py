"""Each built-in loss has PyTorch's value and gradient."""

import numpy as np
import pytest

import legato
from legato.autodiff.losses import LOSSES
from tests.classifier import model_of, normal, run_by_name
from tests.commandline import legato_command

torch = pytest.importorskip("torch")
F = torch.nn.functional

WEIGHTS = [0.5, 2, 1, 0.25]
CLASSES = np.array([[0, 3, -100, 1, 2], [2, 2, 1, -100, -100], [3, 0, 0, 1, 1]])
SOFT = torch.tensor(normal(3, 4, seed=1)).softmax(1).numpy()
PIXELS = np.resize(CLASSES.clip(0), (2, 3, 5))
SYMBOLS = np.array([[1, 1, 3], [2, -100, -100], [-100, -100, -100]])


def contrastive(y, _):
    texts, positives = y.chunk(2)
    scores = 20 * F.cosine_similarity(texts[:, None], positives[None], dim=-1)
    return F.cross_entropy(scores, torch.arange(len(texts)))


def dice(predicted, truth):
    overlap, both = (predicted * truth).sum((2, 3)), (predicted + truth).sum((2, 3))
    return 1 - ((2 * overlap + 1) / (both + 1)).mean()


def ctc(y, labels):
    lengths = torch.full([len(y)], y.shape[1]), (labels >= 0).sum(1)
    return F.ctc_loss(y.log_softmax(2).transpose(0, 1), labels.clamp(0), *lengths)


def weighted(function, **flags):
    return lambda y, labels: function(y, labels, weight=torch.tensor(WEIGHTS).double(), **flags)


BOTH = {"class_weights": WEIGHTS, "label_smoothing": 0.1}
CASES = [
    ("sum", (3, 4), None, {}, lambda y, _: y.sum()),
    ("mean", (3, 4), None, {}, lambda y, _: y.mean()),
    ("mse", (3, 4), SOFT, {}, F.mse_loss),
    ("l1", (3, 4), SOFT, {}, F.l1_loss),
    ("bce-logits", (3, 4), SOFT, {}, F.binary_cross_entropy_with_logits),
    ("cross-entropy", (5, 4), CLASSES[0], {}, F.cross_entropy),
    ("cross-entropy", (5, 4), CLASSES[0], BOTH, weighted(F.cross_entropy, label_smoothing=0.1)),
    ("cross-entropy", (2, 4, 3, 5), PIXELS, BOTH, weighted(F.cross_entropy, label_smoothing=0.1)),
    ("nll", (5, 4), CLASSES[0], {"class_weights": WEIGHTS}, weighted(F.nll_loss)),
    ("soft-cross-entropy", (3, 4), SOFT, BOTH, weighted(F.cross_entropy, label_smoothing=0.1)),
    ("kl", (3, 4), SOFT, {}, lambda y, p: F.kl_div(y.log_softmax(1), p, reduction="batchmean")),
    ("next-token", (3, 5, 4), CLASSES, {}, lambda y, t: F.cross_entropy(y[:, :-1].mT, t[:, 1:])),
    ("contrastive", (6, 4), None, {}, contrastive),
    ("dice", (2, 4, 3, 5), PIXELS, {}, lambda y, t: dice(y.softmax(1), F.one_hot(t).movedim(3, 1))),
    ("dice", (2, 1, 3, 5), np.float32(PIXELS[:, None] > 1), {}, lambda y, t: dice(y.sigmoid(), t)),
    ("ctc", (3, 7, 4), SYMBOLS, {}, ctc),
]


@pytest.mark.parametrize(("loss", "shape", "labels", "flags", "truth"), CASES)
def test_value_and_gradient(loss, shape, labels, flags, truth):
    sizes = ", ".join(["n", *map(str, shape[1:])])
    model = model_of(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = Identity (x) }}")
    step = legato.load(model).grad(wrt="x", loss=loss, **flags).to_onnx()
    feeds = {"x": normal(*shape)} | ({} if labels is None else {"labels": labels})
    x = torch.tensor(feeds["x"], dtype=torch.float64, requires_grad=True)
    given = None if labels is None else torch.tensor(labels)
    expected = truth(
        x, given.double() if given is not None and given.is_floating_point() else given
    )
    expected.backward()
    on_ours = legato.Session(step).run(["loss", "x_grad"], feeds)
    for value, gradient in (on_ours, map(run_by_name(step, feeds).get, ("loss", "x_grad"))):
        assert value == pytest.approx(expected.item(), rel=1e-5)
        np.testing.assert_allclose(gradient, x.grad, rtol=1e-4, atol=2e-6)


def test_every_loss_is_compared_and_named_in_the_help():
    assert {case[0] for case in CASES} == set(LOSSES)
    shown = "".join(legato_command("train", "--help").out.split())
    assert all(name in shown for name in LOSSES)
