"""Where a substitute would be wrong or too large, the node is refused."""

import numpy as np
import pytest

import legato
from tests.textual import assert_alike, noise, op_types, parsed

SMALL_POOLS = """allow = ["MaxPool", "AveragePool", "Pad", "Mul"]
limits.MaxPool.kernel_shape.max = 3
limits.AveragePool.kernel_shape.max = 3"""


@pytest.mark.parametrize(
    "graph",
    [
        "(y) { y = AveragePool<kernel_shape = [5, 5]>(x) }",
        "(y) { y = MaxPool<kernel_shape = [5, 5], dilations = [2, 2]>(x) }",
        "(y, i) { y, i = MaxPool<kernel_shape = [5, 5]>(x) }",
    ],
)
def test_a_pool_that_is_no_chain_of_small_pools_is_refused(legalize_for, graph):
    with pytest.raises(legato.LegatoError, match="cannot legalize"):
        legalize_for(SMALL_POOLS, parsed(f"(float[1,1,12,12] x) => {graph}"))


@pytest.mark.parametrize("other", ["Concat<axis = 0>(x, x)", "Add(x, wrong)"])
def test_an_if_whose_branches_cannot_both_run_is_refused(legalize_for, other):
    text = f"""(float[3] x, bool c) => (float[n] y) {{ y = If(c) <
        then_branch = p () => (float[3] u) {{ u = Neg(x) }},
        else_branch = q () => (float[m] v) {{ v = {other} }}> }}"""
    with pytest.raises(legato.LegatoError, match="the target has no If"):
        legalize_for('deny = ["If"]', parsed(text, wrong=noise(2)))


@pytest.mark.parametrize(
    ("count", "going", "said"),
    [(0, "", "no step"), (2000, "", "over 1024 steps, too many"), (2000, "yes", "would have over")],
)
def test_a_loop_of_no_steps_or_too_many_is_refused(legalize_for, count, going, said):
    text = f"""(float[3] x) => (y, rows) {{ y, rows = Loop(count, {going}, x) <body = b (int64 i,
        bool on, float[3] s) => (on, float[3] t, float[3] r) {{ t = Tanh(s)  r = Neg(s) }}> }}"""
    with pytest.raises(legato.LegatoError, match=said):
        legalize_for('deny = ["Loop"]', parsed(text, count=count, yes=True))


@pytest.mark.parametrize(
    ("target", "graph"),
    [
        ('deny = ["ArgMax", "TopK"]', "(float[20000000] x) => (y) { y = ArgMax(x) }"),
        ('deny = ["Pow"]', "(float[3] x) => (y) { y = Pow(x, high) }"),
        (
            'deny = ["Pow"]',
            "(float[2] x) => (y) { e = Constant<value_floats=[2., 3.]>() y = Pow(x, e) }",
        ),
        ('allow = ["Slice", "Concat"]', "(float[900] x) => (y) { y = Gather(x, scattered) }"),
        ('allow = ["Slice", "Concat"]', "(float[9] x) => (y) { y = Gather(x, beyond) }"),
    ],
)
def test_what_is_beyond_a_limit_is_refused(legalize_for, target, graph):
    constants = {"high": np.float32(65), "scattered": np.arange(300)[::-1] * 3}
    with pytest.raises(legato.LegatoError, match="cannot legalize"):
        legalize_for(target, parsed(graph, beyond=[-12], **constants))


def test_a_large_top_k_of_a_symbolic_axis_is_refused_with_the_limit(legalize_for):
    model = parsed("(float[n] x) => (y, i) { y, i = TopK(x, k) }", k=[2000])
    with pytest.raises(legato.LegatoError, match="or the axis fixed at up to 4096"):
        legalize_for('deny = ["TopK"]', model)


def test_equal_infinities_stay_equal_without_comparisons(legalize_for):
    model = parsed("(float[3] x, float[3] z) => (bool[3] y) { y = Equal(x, z) }")
    result = legalize_for('allow = ["Add", "Sub", "Mul", "Max", "Min", "Cast", "Not"]', model)
    assert_alike(result, model, x=np.float32([np.inf, -np.inf, 1]), z=np.float32([np.inf] * 3))


def test_a_cast_to_integers_is_no_mask(legalize_for):
    model = parsed("(float[3] x) => (int32[3] y) { y = Cast<to = 6>(x) }")
    with pytest.raises(legato.LegatoError, match="no Cast"):
        legalize_for('deny_dtypes = ["bool"]\nfaults.Cast = ["out.dtype=int32"]', model)


def test_a_bit_cast_of_floats_is_no_cast(legalize_for):
    model = parsed("(float[3] x) => (int32[3] y) { y = BitCast<to = 6>(x) }", 26)
    with pytest.raises(legato.LegatoError, match="no BitCast"):
        legalize_for('deny = ["BitCast"]', model)


def test_a_where_that_broadcasts_wrongly_gets_whole_operands(legalize_for):
    model = parsed("(bool[3] c, float[2,3] x) => (float[2,3] y) { y = Where(c, x, w) }", w=noise(1))
    result = legalize_for('faults.Where = ["broadcast"]', model)
    assert "Where" in op_types(result)
    assert_alike(result, model, c=np.bool_([1, 0, 1]), x=noise(2, 3))
