"""`--free` runs its result, and refuses one whose values are not the model's."""

import numpy as np
import pytest

import legato
from legato.comparing.runners import Runtime
from legato.convert.free.second_size import check_freed
from legato.ir import dims
from tests.textual import noise, parsed


def check(fixed, freed, outputs="float[{n}, 8] y", is_by_sample=True):
    """The bodies of a model at a batch of 1, and of what is said to be it at any batch."""
    texts = (
        f"(float[{n}, 8] x) => ({outputs.format(n=n)}) {{ {body} }}"
        for n, body in ((1, fixed), ("batch", freed))
    )
    modules = (legato.load(parsed(text)).legalize("onnx").module for text in texts)
    check_freed(*modules, dims.named("batch"), (1, 2), is_by_sample)


def test_other_values_at_the_old_size_are_refused():
    with pytest.raises(legato.LegatoError, match="at the old size of 1, 'y' is not what"):
        check("y = Relu(x)", "y = Abs(x)", is_by_sample=False)


@pytest.mark.parametrize(
    ("ending", "outputs"),
    [
        ("y = Identity(t)", "float[{n}, 8] y"),
        ("y = ArgMax<axis = 1, keepdims = 0>(t)", "int64[{n}] y"),
        ("s = Add(x, x)  y = Less(t, s)", "bool[{n}, 8] y"),
    ],
)
def test_samples_that_reach_each_other_are_refused(ending, outputs):
    summed = f"zero = Constant<value_int = 0>()  t = CumSum(x, zero)  {ending}"
    check(f"t = Identity(x)  {ending}", f"t = Identity(x)  {ending}", outputs)
    with pytest.raises(legato.LegatoError, match="at size 3, 'y' is not what"):
        check(summed, summed, outputs)


def test_a_batch_that_a_reshape_moved_is_noticed_in_the_labels():
    text = """(float[1, 12, 3] x) => (int64[1, 12] y) { t = Reshape(x, by_time)
        h = LSTM<hidden_size = 8>(t, w, r)  b = Reshape(h, by_sample)
        y = ArgMax<axis = 2, keepdims = 0>(b) }"""
    shapes = {"by_time": [12, 1, 3], "by_sample": [1, 12, 8]}
    model = legato.load(parsed(text, w=noise(1, 32, 3), r=noise(1, 32, 8), **shapes))
    with pytest.raises(legato.LegatoError, match="at size 3, 'y' is not what"):
        model.convert(free="x:0")


def test_integers_that_rounding_tips_over_are_no_reason_to_refuse(monkeypatch):
    honest = Runtime.run

    def rounding_otherwise(self, module, feeds):
        return honest(self, module, {"x": feeds["x"] * np.float32(1 + 2e-7 * len(feeds["x"]))})

    monkeypatch.setattr(Runtime, "run", rounding_otherwise)
    body = "k = Constant<value_float = 1e7>()  t = Mul(x, k)  y = Cast<to = 7>(t)"
    check(body, body, "int64[{n}, 8] y")


def test_random_results_are_not_compared():
    check("y = RandomNormalLike<seed = 1.0>(x)", "y = RandomNormalLike<seed = 2.0>(x)")
