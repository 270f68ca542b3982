"""Quotients that are made whole numbers, on an engine that multiplies by reciprocals."""

import numpy as np
import onnx
import pytest

from tests import oracles
from tests.textual import noise, op_types, parsed

ROUGH = "exact_division = false"
DIVISORS = np.repeat(np.arange(1, 200, dtype=np.float32), 60)
MULTIPLES = DIVISORS * np.tile(np.arange(-30, 30, dtype=np.float32), 199)


def by_reciprocals(model, **feeds):
    """Its results, if every Div is a product with a reciprocal."""
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    del twin.graph.node[:]
    for node in model.graph.node:
        if node.op_type == "Div":
            (a, b), inverse = node.input, f"{node.output[0]}/inverse"
            twin.graph.node.append(onnx.helper.make_node("Reciprocal", [b], [inverse]))
            node = onnx.helper.make_node("Mul", [a, inverse], node.output)
        twin.graph.node.append(node)
    return oracles.on_reference(twin, feeds)


@pytest.mark.parametrize(
    ("body", "offset", "truth"),
    [
        ("y = Floor(q)", 0, np.floor),
        ("y = Ceil(q)", 0, np.ceil),
        ("y = Round(q)", 0.5, np.round),
        ("i = Cast<to = 6>(q)  y = CastLike(i, a)", 0, np.trunc),
        ("r = Add(q, q)  s = Neg(r)  y = Floor(s)", 0, lambda q: np.floor(-2 * q)),
    ],
)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_a_whole_quotient_is_exact(legalize_for, body, offset, truth, kind, dtype):
    source = parsed(f"({kind}[n] a, {kind}[n] b) => ({kind}[n] y) {{ q = Div(a, b)  {body} }}")
    a, b = dtype(MULTIPLES + offset * DIVISORS), dtype(DIVISORS)
    assert (by_reciprocals(source, a=a, b=b)[0] != truth(a / b)).any()
    assert (by_reciprocals(legalize_for(ROUGH, source), a=a, b=b)[0] == truth(a / b)).all()


def test_the_correction_makes_no_nan(legalize_for):
    source = parsed("(float[n] a, float[n] b) => (float[n] y) { q = Div(a, b)  y = Floor(q) }")
    a, b = np.float32([[np.inf, 3e38, 1, 1, 0, np.nan], [3, 1, 0, np.inf, 3e38, 3]])
    (y,) = oracles.on_onnxruntime(legalize_for(ROUGH, source), {"a": a, "b": b})
    np.testing.assert_array_equal(y, np.float32([np.inf, 3e38, np.inf, 0, 0, np.nan]))


def test_codes_that_are_handed_out_are_exact(legalize_for):
    body = "y, s, z = DynamicQuantizeLinear(x)"
    source = parsed(f"(float[n] x) => (uint8[n] y, float s, uint8 z) {{ {body} }}")
    legal = legalize_for(f'{ROUGH}\ndeny = ["DynamicQuantizeLinear"]', source)
    for seed in range(20):
        x = np.round(10 * noise(300, seed=seed)) / 2
        for got, expected in zip(
            by_reciprocals(legal, x=x), oracles.on_onnxruntime(source, {"x": x})
        ):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "body",
    [
        "y = Div(x, seven)",
        "q = Div(x, four)  y = Floor(q)",
        "p = MatMul(x, x)  q = Div(p, seven)  y = Round(q)",
        "c = QuantizeLinear(x, seven)  y = DequantizeLinear(c, seven)",
        "c, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(c, s, z)",
    ],
)
def test_other_quotients_are_left_alone(legalize_for, body):
    numbers = {"seven": np.float32(7), "four": np.float32(4)}
    source = parsed(f"(float[3, 3] x) => (float[3, 3] y) {{ {body} }}", **numbers)
    lacking = 'deny = ["DynamicQuantizeLinear"]'
    assert legalize_for(f"{ROUGH}\n{lacking}", source) == legalize_for(lacking, source)


def test_an_index_is_exact_though_a_product_decides_it(legalize_for):
    body = "p = MatMul(x, x)  i = ArgMax(p)  f = Cast<to = 1>(i)  q = Div(f, seven)  y = Floor(q)"
    source = parsed(f"(float[9, 9] x) => (float[1, 9] y) {{ {body} }}", seven=np.float32(7))
    assert "Where" in op_types(legalize_for(ROUGH, source))


@pytest.mark.parametrize(("fmod", "truth"), [(0, np.mod), (1, np.fmod)])
def test_a_remainder_of_floats_needs_no_mod(legalize_for, fmod, truth):
    text = f"(float[n] a, float[n] b) => (float[n] y) {{ y = Mod<fmod = {fmod}>(a, b) }}"
    with pytest.warns(UserWarning, match="quotient has more digits"):
        legal = legalize_for('deny = ["Mod"]', parsed(text, 28))
    a = np.float32([*(100 * noise(999)), *np.arange(-500, 500) / 10, 1, 3])
    b = np.float32([*noise(999, seed=1), *[0.1] * 1000, np.inf, 3])
    assert "Mod" not in op_types(legal)
    np.testing.assert_array_equal(by_reciprocals(legal, a=a, b=b)[0], truth(a, b))
