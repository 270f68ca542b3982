"""Which of a node's rewrites is chosen, and what the user is warned of."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

import legato
from legato.legalize.substitutes import registry
from legato.lowerings import registry as lowerings
from tests import oracles
from tests.textual import assert_alike, noise, op_types, opset_of, parsed

SIN = parsed("(float[3] x) => (float[3] y) { y = Sin(x) }")


@pytest.fixture
def substitute(monkeypatch):
    """Registers a made-up substitute for one test, in place of the op's own."""
    registry.substitutes_for("Sin")  # which loads the real ones
    monkeypatch.setattr(registry, "_substitutes", made_up := defaultdict(list))
    monkeypatch.setattr(registry, "_all_substitutes", lambda: made_up)
    return lambda op, rule, inexact="": registry.substitute(op, inexact=inexact)(rule)


def test_the_cheapest_wins(legalize_for, substitute):
    substitute("Sin", lambda g, x: g.exp(g.exp(g.exp(x))))
    substitute("Sin", lambda g, x: g.log(g.log(x)))
    assert op_types(legalize_for('deny = ["Sin"]', SIN)) == {"Log"}


def test_an_exact_rewrite_beats_one_that_leads_to_an_inexact_one(legalize_for, substitute):
    substitute("Sin", lambda g, x: g.cos(x))
    substitute("Cos", lambda g, x: g.log(x), inexact="everywhere")
    substitute("Sin", lambda g, x: g.exp(g.exp(x)))
    substitute("Sin", lambda g, x: pytest.fail("it cannot win"), inexact="everywhere")
    assert op_types(legalize_for('deny = ["Sin", "Cos"]', SIN)) == {"Exp"}


def test_a_substitute_ends_at_its_first_illegal_node(legalize_for, substitute):
    substitute("Sin", lambda g, x: (g.cos(x), pytest.fail("it went on")))
    with pytest.raises(legato.LegatoError, match="no Sin"):
        legalize_for('deny = ["Sin", "Cos"]', SIN)


def test_a_search_that_failed_is_not_repeated(legalize_for, substitute):
    tried = []
    substitute("Sin", lambda g, x: tried.append(x))
    with pytest.raises(legato.LegatoError, match="no Sin"):
        text = "(float[3] a, float[3] b) => (y, z) { y = Sin(a)  z = Sin(b) }"
        legalize_for('deny = ["Sin"]\nopset = 18', parsed(text))
    assert len(tried) == 1


def test_substitutes_nest_only_so_deep(legalize_for, substitute):
    chain = "Sin Cos Exp Log Sqrt Erf Tanh Atan Floor Round Neg".split()  # noqa: SIM905
    for op, following in itertools.pairwise(chain):
        substitute(op, lambda g, x, following=following: g.op(following, x))
    assert op_types(legalize_for(f"deny = {chain[:8]}", SIN)) == {chain[8]}
    with pytest.raises(legato.LegatoError, match="no Sin"):
        legalize_for(f"deny = {chain[:9]}", SIN)


def test_a_formula_with_an_illegal_node_loses(legalize_for, substitute, monkeypatch):
    monkeypatch.setitem(lowerings._all_rules(), "Sinh", [lowerings.Rule(lambda g, x: g.cos(x), 0)])
    substitute("Sinh", lambda g, x: g.exp(g.exp(x)))
    model = parsed("(float[3] x) => (float[3] y) { y = Sinh(x) }")
    assert op_types(legalize_for('deny = ["Sinh", "Cos"]', model)) == {"Exp"}


def test_a_users_lowering_beats_a_cheaper_substitute(legalize_for, monkeypatch):
    monkeypatch.setitem(lowerings._all_rules(), "Relu", list(lowerings.rules_for("Relu")))
    legato.lowering("Relu")(lambda g, x: (x + abs(x)) / 2)
    model = parsed("(float[3] x) => (float[3] y) { y = Relu(x) }")
    assert op_types(legalize_for('deny = ["Relu"]', model)) == {"Abs", "Add", "Div"}


def test_the_primitives_keep_an_ops_slope_at_its_corner():
    model = parsed("(float[1] x) => (float[1] y) { y = Clip(x, low) }", low=np.float32(1))
    slopes = [
        oracles.on_onnxruntime(each.grad("x", loss="sum").to_onnx(), {"x": np.float32([1])})[-1]
        for each in (legato.load(model), legato.load(model).legalize("primitives"))
    ]
    assert slopes[0] == slopes[1] == 1


@pytest.mark.parametrize(("opset", "written"), [(None, 18), (17, 17)])
def test_an_inexact_rewrite_gives_way_to_a_newer_opset(
    legalize_for, substitute, monkeypatch, opset, written
):
    formula = lowerings.Rule(lambda g, x: g.op("BitwiseAnd", x, x + x), 0)  # new in opset 18
    monkeypatch.setitem(lowerings._all_rules(), "Sign", [formula])
    substitute("BitwiseAnd", lambda g, a, b: a * b, inexact="everywhere")
    model = parsed("(int32[3] x) => (int32[3] y) { y = Sign(x) }", 17)
    assert opset_of(legalize_for('deny = ["Sign"]', model, opset=opset)) == written


def test_a_costly_rewrite_is_named(legalize_for):
    text = "(float[900] x, int64[900] i) => (y) { y = ScatterElements(x, i, x) }"
    with pytest.warns(legato.LegatoWarning, match=r"takes over 50 times its work \(in n0\)"):
        legalize_for('deny = ["ScatterElements", "ScatterND"]', parsed(text))


def test_a_refused_if_says_nothing_of_another_with_the_same_inputs(legalize_for):
    branches = "then_branch = p () => (u) {{ u = {} }}, else_branch = q () => (v) {{ v = Neg(x) }}"
    first, second = (branches.format(u) for u in ("Concat<axis = 0>(x, x)", "Abs(x)"))
    text = f"(float[3] x, bool c) => (y, z) {{ y = If(c) <{first}>  z = If(c) <{second}> }}"
    with pytest.raises(legato.LegatoError, match="node 'n0'") as refusal:
        legalize_for('deny = ["If"]', parsed(text))
    assert "node 'n1'" not in str(refusal.value)


def test_an_integer_quotient_is_not_computed_in_floats(legalize_for):
    model = parsed("(int32[3] a, int32[3] b) => (int32[3] y) { y = Div(a, b) }")
    with pytest.raises(legato.LegatoError, match="no Div"):
        legalize_for('operands.Div.dtypes = ["float32"]', model)


def test_an_op_takes_a_detour_through_a_dtype_that_it_has(legalize_for):
    model = parsed("(int32[3] a, int32[3] b) => (int32[3] y) { y = Mul(a, b) }")
    with pytest.warns(legato.LegatoWarning, match=r"Mul is inexact for integers beyond 2\^24"):
        result = legalize_for('operands.Mul.dtypes = ["float32"]', model)
    assert_alike(result, model, a=np.int32([1, -2, 3]), b=np.int32([4, 5, 0]))


@pytest.mark.parametrize(
    "node, fault",
    [
        ("InstanceNormalization(x, v, v)", 'LayerNormalization = ["outputs>1"]'),
        ("Conv<pads=[1,1]>(x, w)", 'Conv = ["from=Pad"]\n[limits]\nConv.pads = [0]'),
    ],
)
def test_a_near_twin_that_is_refused_too_leads_into_no_circle(legalize_for, node, fault):
    text = f"(float[1,2,4] x) => (float[1,2,4] y) {{ y = {node} }}"
    model = parsed(text, v=noise(2), w=noise(2, 2, 3))
    written = legalize_for(f'deny = ["InstanceNormalization"]\n[faults]\n{fault}', model)
    assert_alike(written, model, x=noise(1, 2, 4))
