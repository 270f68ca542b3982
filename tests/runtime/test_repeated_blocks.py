"""What planning spares itself in a deep model, without dropping a guard."""

from unittest import mock

import pytest

import legato
from legato.runtime.planning import views
from legato.runtime.specialize import Specializer
from tests import oracles
from tests.textual import noise, parsed


def blocks(count):
    lines = [
        f"""a{i} = MatMul (h{i}, w{i})  b{i} = Softmax (a{i})  c{i} = Mul (b{i}, gate)
        h{i + 1} = Add (h{i}, c{i})"""
        for i in range(count)
    ]
    text = f"(float[n, 16] h0, float[m, 16] gate) => (h{count}) {{ {' '.join(lines)} }}"
    return parsed(text, **{f"w{i}": noise(16, 16, seed=i) for i in range(count)})


def calls(owner, name, model):
    """How often planning calls a function. It learns in the first block that `n` equals `m`."""
    feeds = {"h0": noise(5, 16), "gate": noise(5, 16, seed=1)}
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        results = legato.Session(model).run(None, feeds)
    oracles.assert_close(results, oracles.on_onnxruntime(model, feeds))
    return spy.call_count


def test_the_layouts_of_a_repeated_block_are_worked_out_once():
    assert 0 < calls(views, "_axes", blocks(9)) <= calls(views, "_axes", blocks(3))


def test_sizes_that_prove_equal_early_cost_no_second_pass():
    model = blocks(12)
    nodes = len(model.graph.node)
    assert nodes < calls(Specializer, "replay_node", model) < 1.5 * nodes


def test_each_plan_of_a_repeated_block_has_its_own_guards():
    model = blocks(6)
    session = legato.Session(model)
    for n, m in [(5, 5), (7, 7), (7, 1), (1, 6), (6, 6)]:
        feeds = {"h0": noise(n, 16), "gate": noise(m, 16, seed=1)}
        oracles.assert_close(session.run(None, feeds), oracles.on_onnxruntime(model, feeds))
    with pytest.raises(legato.LegatoError, match="broadcast"):
        session.run(None, {"h0": noise(5, 16), "gate": noise(6, 16)})
