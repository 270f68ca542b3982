import numpy as np
import pytest

import legato
from legato.errors import RuleError
from legato.ir import Builder
from tests import oracles
from tests.textual import noise, parsed

KEYS = [
    np.s_[:, 3], np.s_[-1], np.s_[1:], np.s_[:-1, ::2], np.s_[..., -2], np.s_[None, 0, ..., None],
    np.s_[::-1], np.s_[:, 3:0:-2], np.s_[:, -9::-1], np.s_[:, 9:-9:-1], np.s_[:, 2:99, 1],
    np.s_[:, 4:2], np.s_[np.int64(1), :, None, -3:], np.s_[...], np.s_[0, 1, 2],
]  # fmt: skip
FORMULAS = [
    *(lambda x, key=key: x[key] for key in KEYS),
    lambda x: x[:, x.shape[1] - 1],
    lambda x: x[:, : x.shape[0]],
    lambda x: x.sum(),
    lambda x: x.mean(axis=1),
    lambda x: x.max(axis=(0, -1), keepdims=True),
    lambda x: x.min(-1) * x.prod(axis=2),
]


def loss_of(formula, shape="3, 5, 4"):
    """The sum of a formula's elements, each with a weight of its own."""

    def loss(g, y, labels):
        picked = formula(y).reshape(-1)
        return g.sum(picked * (g.arange(picked.size, np.float32) + 1), axis=0) + 0 * labels.sum()

    model = parsed(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")
    return legato.load(model).grad(wrt="x", loss=loss).to_onnx()


@pytest.mark.parametrize("shape", ["3, 5, 4", "a, b, c"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_tensor_is_indexed_and_reduced_as_an_array_is(formula, shape):
    x = noise(3, 5, 4)
    session = oracles.onnxruntime_session(loss_of(formula, shape))
    picked = np.ravel(formula(x))
    expected = picked @ np.arange(1, picked.size + 1)
    assert session.run(["loss"], {"x": x, "labels": x})[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("key", KEYS)
def test_the_shape_is_numpys(key):
    x = Builder().input("x", np.float32, (3, 5, 4))
    assert x[key].shape == noise(3, 5, 4)[key].shape


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x[3], "out of range"),
        (lambda x: x[0, 0, 0, 0], "rank 3"),
        (lambda x: x[x > 0], "g.gather"),
        (lambda x: x[[0, 1]], "g.gather"),
        (lambda x: sum(x), "not iterable"),
    ],
)
def test_a_bad_index_is_blamed_on_the_users_line(formula, message):
    with pytest.raises(RuleError, match=rf"test_subscripts.py: line \d+: .*{message}"):
        loss_of(formula)
