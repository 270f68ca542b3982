"""Each substitute alone, on the corners of its op: it declines, or gives the op's result."""

import re

import numpy as np
import onnx
import pytest

import legato
from legato.errors import UnsupportedError
from legato.legalize.driver import carry_out, plan
from legato.legalize.legalizer import Legalizer
from legato.legalize.substitutes.registry import substitutes_for
from legato.legalize.targets.target import BUILT_IN
from tests import oracles
from tests.textual import noise, parsed

INF, NAN = np.inf, np.nan
# The inputs that a case may read, each with its declared type. Those named `wild` hold infinities
# and NaN, except for a substitute that is declared inexact.
INPUTS = {
    "wild": ("float[2,3]", np.float32([[INF, -INF, NAN], [1, INF, -2]])),
    "wild2": ("float[2,3]", np.float32([[INF, -INF, 1], [NAN, np.finfo(np.float32).max, -2]])),
    "x": ("float[2,3]", np.float32([[-2, 3, 3], [0.5, -1, 0]])),
    "z": ("float[2,3]", np.float32([[2, 1, 3], [4, -2, 2]])),
    "v": ("float[n,3]", noise(2, 3)),
    "w": ("float[m,3]", noise(1, 3)),
    "row": ("float[k]", noise(5)),
    "none": ("float[e,3]", noise(0, 3)),
    "hollow": ("float[0,3]", noise(0, 3)),
    "icube": ("int32[2,1,2]", np.int32([[[0, 1]], [[1, 2]]])),
    "cube": ("float[2,3,3]", noise(2, 3, 3)),
    "hyper": ("float[a,1,2,3]", noise(1, 1, 2, 3)),
    "i": ("int32[2,3]", np.int32([[-(2**31), 7, 2**24 + 1], [-5, 0, 9]])),
    "j": ("int32[2,3]", np.int32([[2, -3, 2], [2, 1, -1]])),
    "odd": ("int32[2,3]", np.int32([[1, 2, 2], [2, 2, 3]])),
    "u": ("uint8[2,3]", np.uint8([[0, 1, 200], [255, 7, 3]])),
    "u2": ("uint8[2,3]", np.uint8([[1, 0, 7], [2, 9, 3]])),
    "p": ("bool[2,3]", np.bool_([[1, 0, 0], [1, 0, 1]])),
    "q": ("bool[2,3]", np.bool_([[1, 1, 0], [0, 0, 1]])),
    "shape": ("int64[3]", np.int64([2, 2, 3])),
    "at": ("int64[1]", np.int64([1])),
}
CONSTANTS = {
    "one": [1], "ends": [0, -1], "nothing": np.int64([]), "pads": [1, 0, 0, 2], "two": [1, 2],
    "grown": [2, 2, 3], "grown4": [4, 2, 2, 3], "flat": [3, 0], "places": [[1, 0, 1]],
    "zero": np.float32(0), "huge": np.float32(-1e9), "inf": np.float32(INF), "nan": np.float32(NAN),
    "bounds": np.float32([0, 1, 2]), "square": np.float32(2), "squares": np.float32([2, 3, 2]),
    "root": np.float32(0.5), "inverse": np.int32(-1), "izero": np.int32(0), "int_two": np.int32(2),
    "ibig": np.int32(2**24 + 1), "ones": np.float32([[1, 2, 3]]), "yes": [[True, True, False]],
    "wrap": [-1, 0], "first": [0], "matrix": noise(3, 2), "unit": np.float32([1]),
}  # fmt: skip
CASES = """
Abs(u); Abs(j); Abs(wild); PRelu(wild, x); Div(odd, j); Mod<fmod=1>(x, z); Mod(odd, j)
BitShift<direction="RIGHT">(u, u2); Add(v, w); Add(x, bounds)
Max(x, z, bounds); Max(x, zero, zero); Max(x, bounds); Max(x, huge); Max(wild, zero)
Max(wild, wild2); Max(i, izero); Min(i, j); Max(u, u2); Min(wild, zero)
Pow(x, z); Pow(x, squares); Pow(x, square); Pow(x, int_two); Pow(odd, inverse); Pow(odd, root)
Pow(int_two, odd); Pow(square, j)
Less(wild, wild2); Equal(wild, wild2); Equal(wild, inf); Equal(wild, zero); Equal(p, q); Less(i, j)
Cast<to=9>(x); Cast<to=6>(x); Cast<to=7>(i); Cast<to=1>(p); Cast<to=9>(i)
Where(p, wild, wild2); Where(p, i, j); Where(p, nan, zero); Where(p, inf, zero); Where(p, x, inf)
Where(p, wild, zero); Where(p, zero, wild)
ReduceMax(i, one); ReduceMax(v); ReduceSum(v); ReduceSum(odd, one); ReduceMean(odd); ReduceMean(v)
ReduceMax(p, one); ReduceMean(j, one); ArgMax<axis=1, select_last_index=1>(x); ArgMax<axis=1>(x)
Expand(x, shape); Expand(v, grown); Expand(p, grown); Expand(hyper, grown4)
Reshape<allowzero=1>(none, flat); Pad(x, pads); Pad(x, two, zero, one); Pad<mode="edge">(x, pads)
Gather(row, ends); Gather(x, nothing); Gather<axis=1>(i, at); Slice(x, at, at); Concat<axis=0>(x, z)
ScatterElements(p, places, yes); ScatterElements<reduction="add">(x, places, ones)
Gather(row, wrap); ReduceSum(hollow, first); ReduceMean(icube, ends); Pow(x, grown)
MatMul(x, cube); MatMul(bounds, cube); MatMul(cube, bounds)
"""


def model_of(node):
    names = [name for name in dict.fromkeys(re.findall(r"\w+", node)) if name in INPUTS]
    inputs = ", ".join(f"{INPUTS[name][0]} {name}" for name in names)
    model = parsed(f"({inputs}) => (y) {{ y = {node} }}", 20, **CONSTANTS)
    return model, {name: INPUTS[name][1] for name in names}


def substituted(model, rule):
    """The model with its node replaced by one substitute, or None if that declines."""

    class Forcing(Legalizer):
        def refuses(self, node):
            return "it is on trial" if node.proto else super().refuses(node)

        def lower(self, node):
            if results := rule(self, node) if node.proto else super().lower(node):
                return results
            raise UnsupportedError("the substitute declines")

    module = legato.load(model).module
    try:
        return legato.Model(carry_out(module, plan(module, BUILT_IN["onnx"]), Forcing)[0]).to_onnx()
    except UnsupportedError as error:
        assert str(error).count("  node ") == 1 and "on trial" in str(error)
        return None


@pytest.mark.parametrize("node", re.split(r"; |\n", CASES.strip()))
def test_a_substitute_that_applies_is_right(node):
    model, wild = model_of(node)
    tame = {name: np.nan_to_num(x).clip(-9, 9) for name, x in wild.items() if "wild" in name}
    for rule in substitutes_for(model.graph.node[0].op_type):
        if rule.inexact and "nan" in node:
            continue
        if (result := substituted(model, rule)) is not None:
            onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
            feeds = wild | tame if rule.inexact else wild
            (got,), (expected,) = (oracles.on_onnxruntime(m, feeds) for m in (result, model))
            tolerance = 2e-6 if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                got, expected, tolerance, tolerance, err_msg=repr(rule.function), strict=True
            )


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("max_by_relu", "Max(x, zero, zero)"),
        ("extreme_by_the_other", "Max(x, z, x)"),
        ("extreme_by_the_other", "Max(u, u2)"),
        ("power_by_products", "Pow(x, unit)"),  # a weight, which may be trained
        ("power_by_products", "Pow(x, int_two)"),
        ("power_by_products", "Pow(odd, inverse)"),
        ("floored_mod", "Mod<fmod=1>(x, z)"),
        ("signed_shift", 'BitShift<direction="LEFT">(u, u2)'),
        ("nonzero_mask", "Cast<to=9>(x)"),
        ("bool_through_floats", "Cast<to=9>(x)"),
        ("where_by_products", "Where(p, i, j)"),
        ("gather_by_product", "Gather(i, at)"),
        ("scatter_by_reducing", "ScatterElements(p, places, yes)"),
        ("reduce_by_halves", "ReduceMax(p, one)"),
        ("max_by_pool", "ReduceMax(u, one)"),
        ("max_by_pool", "ReduceMax(v, first)"),
        ("expand_by_broadcasting", "Expand(v, grown)"),
        ("expand_by_broadcasting", "Expand(p, grown)"),
        ("expand_axis_by_axis", "Expand(hyper, grown4)"),
        ("sum_by_mean", "ReduceSum(hollow, first)"),
        ("reshape_of_nonempty", "Reshape(x, shape)"),
        ("with_merged_axes", "Add(x, bounds)"),
        ("with_equal_ranks", "Add(x, z)"),
        ("without_broadcasting", "Add(x, z)"),
        ("where_at_full_size", "Where(p, x, zero)"),
        ("reshape_of_source", "Reshape<allowzero=1>(none, flat)"),
        ("expand_axis_by_axis", "Expand(x, grown)"),
        ("transpose_of_blocks", "Transpose(x)"),
        ("transpose_in_steps", "Transpose(cube)"),
        ("concat_without_empty_parts", "Concat<axis=0>(x, z)"),
        ("matmul_of_matrices", "MatMul(x, matrix)"),
        ("scatter_on_one_axis", "ScatterElements(row, at, unit)"),
    ],
)
def test_a_substitute_declines_a_node_that_it_is_not_meant_for(name, node):
    model, _ = model_of(node)
    rules = substitutes_for(model.graph.node[0].op_type)
    (rule,) = (rule for rule in rules if rule.function.__name__ == name)
    assert substituted(model, rule) is None
