"""How aten nodes find their rules, and what is refused of other frameworks' ops."""

import numpy as np
import pytest

import legato
from legato.table.row import Row, floats, ints
from tests.interpreter import Interpreter

X = floats(2, 3, 4)


def generic(operator, *inputs, overload=""):
    return Row(
        "ATen", *inputs, domain="org.pytorch.aten", operator=operator, overload_name=overload
    )


def test_a_user_s_rules_apply_to_the_generic_node():
    legato.lowering("tripled", domain="org.pytorch.aten")(lambda g, x: 3 * x)
    legato.gradient("tripled", domain="org.pytorch.aten")(lambda g, node, dy: 5 * dy)
    step = legato.load(generic("tripled", floats(), overload="Tensor").model()).grad(wrt=["x0"])
    assert Interpreter(step)({"x0": np.float32(2)}) == [6, 5]


def test_an_in_place_name_means_the_plain_op():
    (y,) = Interpreter(generic("trunc_", floats(2)).model())({"x0": np.float32([-1.5, 2.5])})
    assert y.tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (generic("mystery", X), "mystery is an unknown op"),
        (generic("rsqrt", X, X, overload="out"), "overload 'out'"),
        (Row("Attention", X, floats(4, 12), domain="com.microsoft", num_heads=2, do_rotary=1),
         "'do_rotary' is not supported"),
        (Row("MultiHeadAttention", X, X, X, domain="com.microsoft", num_heads=3),
         "3 heads do not divide 4"),
        (Row("FusedGemm", floats(2, 2), floats(2, 2), domain="com.microsoft", activation="Odd"),
         "activation 'Odd'"),
        (Row("SkipGroupNorm", X, floats(4), floats(4), X, domain="com.microsoft", activation=0),
         "groups"),
        (Row("SVMRegressor", floats(2, 1), domain="ai.onnx.ml", coefficients=[1.0], rho=[0.0],
             odd=1), "attribute 'odd' is not supported"),
        (Row("QLinearAveragePool", ints(1, 2, 4, dtype=np.uint8), *[np.float32(1), np.uint8(0)] * 2,
             domain="com.microsoft"), "'kernel_shape' of AveragePool is missing"),
    ],
)  # fmt: skip
def test_refusals_name_the_cause(row, cause):
    with pytest.raises(legato.LegatoError, match=cause):
        legato.load(row.model()).legalize(target="onnx")
