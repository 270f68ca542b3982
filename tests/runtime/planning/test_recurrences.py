"""A Loop whose body is one step takes each tile through all its rounds."""

import numpy as np
import pytest

import legato
from tests import oracles
from tests.runtime.plans import Watched
from tests.textual import noise, parsed


class Repeated(Watched):
    """Also counts the steps that have rounds of their own."""

    repeating = 0

    def _note(self, nodes, draft):
        super()._note(nodes, draft)
        self.repeating += sum(step.rounds is not None for step in draft.steps)


def looping(body, count="Shape<end = 1>(x)", **weights):
    text = f"""(float[t, n, 96] x, float[n, 96] h0) => (last, all) {{
        listed = {count}
        count = Squeeze(listed)
        yes = Constant<value = bool {{1}}>()
        last, all = Loop(count, yes, h0) <body = g (int64 i, bool c, float[n, 96] h)
            => (d, new, out) {{
            row = Gather(x, i)
            {body}
            out = Identity(new)
        }}>
    }}"""
    return Repeated(parsed(text, **weights))


def stepped(step, x, h):
    states = [h.astype(np.float64)]
    for i, row in enumerate(x):
        states.append(step(i, row, states[-1]))
    return [np.float32(states[-1]), np.float32(states[1:])]


@pytest.mark.parametrize("batch", [1, 2, 7, 33])
def test_rows_go_through_their_rounds_apart(batch):
    r, x, h = noise(96, 96) / 10, noise(50, batch, 96, seed=1), noise(batch, 96, seed=2)
    body = """
        d = Identity(c)  step = Cast<to = 1>(i)  wave = Sin(step)  p = MatMul(h, r)
        total = Sum(p, row, wave)  new = Tanh(total)
    """
    model = looping(body, r=r)
    expected = stepped(lambda i, row, h: np.tanh(h @ r + row + np.sin(i)), x, h)
    oracles.assert_close(model.run(x=x, h0=h), expected)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_wait_for_no_other_thread(op, gates):
    w, r = noise(2, gates * 64, 8), noise(2, gates * 64, 64, seed=1) / 10
    text = f"""(float[t, n, 8] x) => (y) {{
        y = {op}<hidden_size = 64, direction = "bidirectional">(x, w, r)
    }}"""
    source = parsed(text, w=w, r=r)
    model = Repeated(source)
    for shape in (40, 9, 8), (25, 2, 8), (70, 20, 8):
        feeds = {"x": noise(*shape)}
        oracles.assert_close(model.run(**feeds), oracles.on_onnxruntime(source, feeds))
    assert model.repeating == 2 * model.plans


@pytest.mark.parametrize(
    ("mixing", "mix"),
    [
        ("m = ReduceMean(h, first)", lambda h: h.mean(0)),
        ("m = Slice(h, last_one, before_all, first, last_one)", lambda h: h[::-1]),
    ],
)
def test_rows_that_read_each_other_keep_in_step(mixing, mix):
    r, x, h = noise(96, 96) / 10, noise(30, 40, 96, seed=1), noise(40, 96, seed=2)
    body = f"d = Identity(c)  {mixing}  p = MatMul(h, r)  total = Sum(p, row, m)  new = Tanh(total)"
    indices = {"first": [0], "last_one": [-1], "before_all": [-(2**40)]}
    model = looping(body, r=r / 4, **{name: np.int64(each) for name, each in indices.items()})
    expected = stepped(lambda _, row, h: np.tanh(h @ r / 4 + row + mix(h)), x, h)
    oracles.assert_close(model.run(x=x, h0=h), expected)


def test_a_condition_of_the_body_still_ends_the_loop():
    x, h = noise(20, 3, 96), noise(3, 96, seed=1)
    model = looping("d = Less(i, four)  new = Add(h, row)", four=np.int64(4))
    oracles.assert_close(model.run(x=x, h0=h), stepped(lambda _, row, h: h + row, x[:5], h))


def test_an_index_that_leaves_its_axis_in_a_later_round():
    model = looping("d = Identity(c)  new = Add(h, row)", "Constant<value_ints = [30]>()")
    with pytest.raises(legato.LegatoError, match="out of range"):
        model.run(x=noise(20, 3, 96), h0=noise(3, 96))
    assert model.repeating
